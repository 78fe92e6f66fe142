/* One run in a history file or in memory, as archive.c asks stored_run.c for its segments. */
#include "records.h"

/* Records are read a block at a time, and an Archive keeps at most this many: 29 MB. */
enum { BLOCK_RECORDS = 64, CACHED_BLOCKS = 8192 };

typedef struct {
    uint64_t key;    /* its number among all the Archive's blocks */
    Record *records; /* any that is not one of the run's sound segments has a span of 0 */
} Block;

typedef struct {
    const Record *held; /* all of them, and sound, if they are in no file */
    const char *path;
    int fd; /* -1 if the file is opened for each block */
    uint64_t offset, count, span;
    /* As they were when the history was opened. Either may be only a part of its record, where a copy
     * at full detail takes over from a thinned run. */
    struct phcsync_segment_ first, last;
    Block *cache;
    uint64_t first_key;
    uint64_t *block_starts; /* how far into the run each begins, or 0 until it has been read */

    Record recent; /* the sound segment found last */
    uint64_t recent_number;
    uint64_t hole_first, hole_span; /* the positions last found to be in no sound segment */
    struct phcsync_segment_ before_hole;
    int is_unreadable; /* in this search */

    /* What searches have met, until Archive.take_damage tells of it. */
    int has_changed;
    uint64_t damaged; /* one more than a damaged record's number */
} StoredRun;

/* Returns 0 or OUT_OF_RANGE. Even then the place has a rough time. */
int locate_in_file(StoredRun *run, uint64_t position, phcsync_place_ *place);

/* After locate_in_file has returned 0: how many more positions lie on the same line. In a long segment
 * that is more than the place's `after`, which ends with the piece. */
static inline uint64_t left_on_line(const StoredRun *run, uint64_t position)
{
    return run->recent.segment.first + span_of(&run->recent.segment) - position - 1;
}
