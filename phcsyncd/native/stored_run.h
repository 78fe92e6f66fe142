/* One run's records, in a history file or in memory, and the state of the search among them.
 *
 * archive.c asks for the location of a position, and stored_run.c finds its record. Records in
 * files are read on demand into a cache of blocks, which all the runs of an Archive share. */
#include "records.h"

/* Records are read 64 at a time. An Archive caches at most 8,192 such blocks, which is 29 MB. */
enum { BLOCK_RECORDS = 64, CACHED_BLOCKS = 8192 };

/* One slot of the cache, which is direct-mapped. */
typedef struct {
    uint64_t key;    /* the block's number among all those of the Archive */
    Record *records; /* a record that is not a valid segment of the run has a span of 0 */
} Block;

/* Where a run's records are, and what earlier searches have learnt about them. */
typedef struct {
    const Record *in_memory; /* all the records, already validated; NULL if they are in a file */
    const char *path;
    int fd;                       /* -1 if the file is opened for each block */
    uint64_t offset, count, span; /* in bytes, records and positions */
    /* The segments at the run's ends when the history was opened. Either may be only a part of its
     * record, where a copy at full detail takes over from a thinned run. */
    struct phcsync_segment_ first, last;
    Block *cache;
    uint64_t first_key;     /* the key of the run's first block */
    uint64_t *block_starts; /* counts from the run's start to each block's; 0 until it is read */

    Record recent; /* the valid segment that was found last, and its number */
    uint64_t recent_number;
    uint64_t hole_first, hole_span; /* the last positions found to be in no valid segment */
    struct phcsync_segment_ before_hole;
    int is_unreadable; /* whether the current search failed to read the file */

    /* Faults that searches have met. Archive.take_corruption reports and clears them. */
    int has_changed;  /* the file could not be read, or holds another history */
    uint64_t corrupt; /* one more than the number of a corrupt record, or 0 */
} StoredRun;

/* Locates a position in the run. Returns 0, or OUT_OF_RANGE if no valid segment contains it, in
 * which case the location still gives a rough time. */
int locate_in_file(StoredRun *run, uint64_t position, phcsync_location_ *location);

/* Returns how many more positions lie in the segment that locate_in_file has just found. In a
 * long segment that can be more than the location's `after`, which ends with the slice. */
static inline uint64_t left_on_line(const StoredRun *run, uint64_t position)
{
    return run->recent.segment.first + span_of(&run->recent.segment) - position - 1;
}
