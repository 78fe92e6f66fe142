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

/* In a block of unordered stamps, neighbours share nothing. The block has one piece, with this
 * status, and the room of the next pieces holds a column for each field. */
enum { IN_COLUMNS = 0 };

/* The columns that follow a piece whose status is IN_COLUMNS. */
typedef struct {
    int64_t *bound_ns;
    uint32_t *epoch;
    uint16_t *boot;
    uint8_t *status;
} BlockColumns;

/* Returns the columns of the block of `count` stamps that has this piece. */
static inline BlockColumns columns_after(Piece *piece, size_t count)
{
    BlockColumns columns = {(int64_t *)(piece + 1)};

    columns.epoch = (uint32_t *)(columns.bound_ns + count);
    columns.boot = (uint16_t *)(columns.epoch + count);
    columns.status = (uint8_t *)(columns.boot + count);
    return columns;
}

/* Returns how many pieces' room a block of `count` stamps takes, with its own piece. */
static inline size_t room_of_block(size_t count)
{
    return 1 + (count * (8 + 4 + 2 + 1) + sizeof(Piece) - 1) / sizeof(Piece);
}

/* The input, the output and the progress of one batch. */
typedef struct {
    const uint64_t *stamps;
    int64_t *time_ns;
    Piece *pieces; /* with room for one for each stamp */
    Piece *last;   /* the last piece that was written, or NULL */
    size_t count, done, refused;
    size_t piece_count; /* including the room that blocks' columns take */
    Finder *finder;
    const BatchOptions *options;
    const phcsync_window_ *window; /* NULL for the finder's default rule */
    const phcsync_pair_ *pair;     /* the system clocks, to check answers against; or NULL */
} Batch;

/* Returns whether phcsync_gather_ gives the answers that the batch asks for. */
static inline int can_gather(const Batch *batch)
{
    return batch->finder->clock.header_ && !batch->window && !batch->options->tai &&
           !batch->options->phc;
}

/* Converts all the batch's stamps. It may be called without the GIL. */
void convert_batch(Batch *batch);
