/* A batch of stamps, as finder.c hands it to batch.c. */
#include "search.h"

/* Neighbours mostly share all but their time, so those fields are kept once for each piece of the
 * batch. Spelling them out costs more than converting, and is left until they are asked for. */
typedef struct {
    uint64_t end;
    int64_t bound_ns;
    uint16_t status, boot;
    uint32_t epoch;
} Piece;
_Static_assert(sizeof(Piece) == 24, "PIECE_BYTES in __init__.py");

typedef struct {
    const uint64_t *stamps;
    int64_t *time_ns;
    Piece *pieces;
    size_t count, done, piece_count, refused;
    Finder *finder;
    const Search *search;
    const phcsync_window_ *window; /* NULL for the finder's own */
    const phcsync_pair_ *pair;     /* NULL unless answers are checked */
    int zero_refusal;              /* once one is met, as all get the same */
} Batch;

/* Needs no GIL. */
void convert_batch(Batch *batch);
