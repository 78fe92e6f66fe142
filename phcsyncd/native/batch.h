/* A batch of stamps to convert. finder.c fills in a Batch from Python's arguments, and batch.c
 * converts it. include/phcsync/layout.h defines the terms, such as window, pair and checked. */
#include "timescales.h"

/* The bound, status, boot and epoch of consecutive answers, up to the index `end`.
 *
 * Neighbouring answers mostly differ only in their time, so the other fields are run-length
 * encoded. Expanding them into columns costs more than the conversion, and is put off until
 * Python asks for a column. */
typedef struct {
    uint64_t end;
    int64_t bound_ns;
    uint16_t status, boot;
    uint32_t epoch;
} Piece;
_Static_assert(sizeof(Piece) == 24, "PIECE_BYTES in __init__.py");

/* The input, the output and the progress of one batch. */
typedef struct {
    const uint64_t *stamps;
    int64_t *time_ns;
    Piece *pieces; /* with room for one for each stamp */
    size_t count, done, piece_count, refused;
    Finder *finder;
    const BatchOptions *options;
    const phcsync_window_ *window; /* NULL for the finder's default rule */
    const phcsync_pair_ *pair;     /* the system clocks, to check answers against; or NULL */
    int zero_refusal;              /* the status of a zero stamp, once one has been looked up */
} Batch;

/* Converts all the batch's stamps. It may be called without the GIL. */
void convert_batch(Batch *batch);
