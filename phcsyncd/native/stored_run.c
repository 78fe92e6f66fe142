/* Finds the record that contains a position, in one stored run.
 *
 * The search first tries the record that it found last, then a few guesses by interpolation, and
 * then a binary search that steps over corrupt records. A record's checksum is verified when its
 * block is read.
 *
 * Files are read with pread and are not mapped, because a mapped file that is truncated kills
 * its reader with SIGBUS, and because each file would cost a mapping. */
#include "stored_run.h"

/* Segments are of similar lengths, so this many guesses by interpolation nearly always succeed. */
#define GUESSES 6
/* A long segment is used in slices of this many positions, so that each has a 32-bit span. */
#define SLICE_SPAN (1ULL << 31)

/* Reads `count` of the run's records from `number` on, and returns whether that succeeded.
 * Anything past the end of the file reads as zeros, and so as corrupt. */
static int read_records(const StoredRun *run, int fd, uint64_t number, uint64_t count, Record *into)
{
    size_t bytes = count * sizeof(Record);
    ssize_t got;

    do
        got = pread(fd, into, bytes, (off_t)(run->offset + number * sizeof(Record)));
    while (got < 0 && errno == EINTR);
    if (got >= 0)
        memset((char *)into + got, 0, bytes - (size_t)got);
    return got >= 0;
}

/* Returns whether one segment lies within another, on the same line. */
static int is_part_of(const struct phcsync_segment_ *part, const struct phcsync_segment_ *whole)
{
    uint64_t offset = part->first - whole->first;

    return offset <= span_of(whole) && span_of(part) <= span_of(whole) - offset &&
           epoch_of(part) == epoch_of(whole) && part->rate == whole->rate &&
           part->time_ns == phcsync_time_on_(whole, offset);
}

/* Returns whether the file still holds this run. Another history that was written over it would
 * have valid records too, so the run's first record is compared, or its last if the first is
 * corrupt. */
static int is_same_file(const StoredRun *run, int fd)
{
    Record end;

    if (!read_records(run, fd, 0, 1, &end))
        return 0;
    if (is_valid_record(&end))
        return is_part_of(&run->first, &end.segment);
    return read_records(run, fd, run->count - 1, 1, &end) && is_part_of(&run->last, &end.segment);
}

/* Prepares a record that has just been read. The run's first and last records are trimmed to the
 * run. A record that is corrupt, or is not a segment of this run, is given a span of 0. */
static void validate_record(const StoredRun *run, uint64_t number, Record *record)
{
    struct phcsync_segment_ *segment = &record->segment;
    const struct phcsync_segment_ *end = !number                    ? &run->first
                                         : number == run->count - 1 ? &run->last
                                                                    : NULL;
    int is_valid = is_segment_kind(kind_of(record)) && is_valid_record(record);

    if (is_valid && end && is_part_of(end, segment))
        *segment = *end;
    if (!is_valid || epoch_of(segment) != epoch_of(&run->first) ||
        segment->first - run->first.first >= run->span)
        segment->span_epoch = segment->tags = 0;
}

/* Reads and validates one block of records, and notes where it starts. Returns 0 if the file
 * can't be read or holds another history. */
static int read_block(StoredRun *run, uint64_t block, Record *records)
{
    int fd = run->fd >= 0 ? run->fd : open(run->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    uint64_t number = block * BLOCK_RECORDS,
             count = phcsync_min_(run->count - number, BLOCK_RECORDS);
    int is_read = fd >= 0 && read_records(run, fd, number, count, records) && is_same_file(run, fd);

    if (fd >= 0 && fd != run->fd)
        close(fd);
    for (uint64_t i = 0; is_read && i < count; i++)
        validate_record(run, number + i, &records[i]);
    if (is_read && span_of(&records->segment))
        run->block_starts[block] = records->segment.first - run->first.first;
    return is_read;
}

/* Returns a record by its number, through the cache. Returns NULL if it is not a valid segment
 * of the run, or if it can't be read, in which case `is_unreadable` is set. */
static inline const Record *record_at(StoredRun *run, uint64_t number)
{
    if (run->in_memory)
        return &run->in_memory[number];
    uint64_t key = run->first_key + number / BLOCK_RECORDS;
    Block *block = &run->cache[key % CACHED_BLOCKS];

    if (!block->records || block->key != key) {
        if (!block->records)
            block->records = malloc(BLOCK_RECORDS * sizeof(Record));
        run->is_unreadable =
            !block->records || !read_block(run, number / BLOCK_RECORDS, block->records);
        block->key = run->is_unreadable ? UINT64_MAX : key;
        if (run->is_unreadable)
            return NULL;
    }
    const Record *record = &block->records[number % BLOCK_RECORDS];

    /* Prefetch both neighbours, because a wrong guess is seldom out by more than one record. */
    __builtin_prefetch((const void *)((uintptr_t)record - sizeof *record));
    __builtin_prefetch((const void *)((uintptr_t)record + 2 * sizeof *record - 1));
    return span_of(&record->segment) ? record : NULL;
}

/* Returns whether a record's segment contains the position. */
static int contains(const Record *record, uint64_t position)
{
    return position - record->segment.first < span_of(&record->segment);
}

/* Improves a guessed record number, using the known starts of the blocks that have been read
 * before. It moves the guess to the position's block. If the guess was a long jump (`is_far`),
 * it also interpolates within that block. */
static uint64_t refine_guess(const StoredRun *run, uint64_t number, uint64_t position, int is_far)
{
    uint64_t block = number / BLOCK_RECORDS, last = (run->count - 1) / BLOCK_RECORDS;
    uint64_t offset = position - run->first.first;
    const uint64_t *starts = run->block_starts;

    while (block && starts[block] > offset)
        number = block-- * BLOCK_RECORDS - 1;
    while (block < last && starts[block + 1] && starts[block + 1] <= offset)
        number = ++block * BLOCK_RECORDS;
    if (is_far && block < last && (starts[block] || !block) && starts[block] <= offset &&
        offset < starts[block + 1])
        return block * BLOCK_RECORDS +
               (offset - starts[block]) / ((starts[block + 1] - starts[block]) / BLOCK_RECORDS + 1);
    return number;
}

/* Looks for the position's record by jumping from run->recent, as if all segments had the mean
 * span. Returns 1 with the record in run->recent, or 0 if GUESSES jumps do not find it. */
static int find_by_interpolation(StoredRun *run, uint64_t position)
{
    int64_t mean_span = (int64_t)(run->span / run->count % INT64_MAX) + 1;
    uint64_t number = run->recent_number;
    const Record *record = &run->recent;

    for (int tries = 0; tries < GUESSES; tries++) {
        int64_t ahead = (int64_t)(position - record->segment.first), jump = ahead / mean_span;

        if (ahead < 0)
            number -= phcsync_min_(jump ? -(uint64_t)jump : 1, number);
        else
            number += phcsync_min_(jump ? (uint64_t)jump : 1, run->count - 1 - number);
        number = refine_guess(run, number, position, !tries && jump);
        if (!(record = record_at(run, number)))
            return 0;
        if (contains(record, position)) {
            run->recent = *record;
            run->recent_number = number;
            return 1;
        }
    }
    return 0;
}

/* Sets run->recent to the last valid segment that starts at or before the position, by a binary
 * search that steps over corrupt records. Returns the position at which the next valid segment
 * starts. */
static uint64_t bisect(StoredRun *run, uint64_t position)
{
    uint64_t low = 0, high = run->count, next = run->first.first + run->span;

    run->recent.segment = run->first;
    while (high - low > 1 && !run->is_unreadable) {
        uint64_t middle = low + (high - low) / 2, probe = middle;
        const Record *record = NULL;

        while (probe < high && !run->is_unreadable && !(record = record_at(run, probe)))
            probe++;
        if (probe == high || run->is_unreadable) {
            high = middle;
        } else if ((int64_t)(position - record->segment.first) >= 0) {
            low = probe;
            run->recent = *record;
        } else {
            high = middle;
            next = record->segment.first;
        }
    }
    run->recent_number = low;
    return next;
}

/* Caches the hole from the end of run->recent to the position `next`. If the record after
 * run->recent is corrupt, it is noted for Archive.take_corruption. */
static void note_hole(StoredRun *run, uint64_t next)
{
    uint64_t after = run->recent_number + 1;
    const Record *record = after < run->count ? record_at(run, after) : NULL;

    run->before_hole = run->recent.segment;
    run->hole_first = run->before_hole.first + span_of(&run->before_hole);
    run->hole_span = next - run->hole_first;
    if (after < run->count && !record)
        run->corrupt = after + 1;
}

/* Returns the slice of a long segment that contains a position, as an ordinary segment. For a
 * position past the end, it returns the last slice. */
static struct phcsync_segment_ slice_of(const struct phcsync_segment_ *whole, uint64_t position)
{
    uint64_t span = span_of(whole),
             skipped = phcsync_min_(position - whole->first, span - 1) & -SLICE_SPAN;
    uint64_t mantissa = whole->bound_ns & ((1ULL << LONG_MANTISSA_BITS) - 1);
    unsigned shift = whole->bound_ns >> LONG_MANTISSA_BITS & 63;

    return (struct phcsync_segment_){
        .first = whole->first + skipped,
        .time_ns = phcsync_time_on_(whole, skipped),
        .rate = whole->rate,
        .bound_ns = mantissa > (uint64_t)INT64_MAX >> shift ? INT64_MAX : mantissa << shift,
        .span_epoch = (uint64_t)epoch_of(whole) << 32 | phcsync_min_(span - skipped, SLICE_SPAN),
        .tags = whole->tags - LONG_KIND};
}

/* As phcsync_locate_in_segment_, for an ordinary or a long segment. The location is always
 * final, because a stored segment is never revised. */
static inline int locate_in_segment(const struct phcsync_segment_ *segment, uint64_t position,
                                    phcsync_location_ *location)
{
    if (!is_long(segment) || !span_of(segment))
        return phcsync_locate_in_segment_(segment, position, 1, location);
    struct phcsync_segment_ slice = slice_of(segment, position);

    return phcsync_locate_in_segment_(&slice, position, 1, location);
}

/* Fills in a rough location for a position in the cached hole, from the segment before the hole,
 * and returns OUT_OF_RANGE. */
static int locate_in_hole(const StoredRun *run, uint64_t position, phcsync_location_ *location)
{
    locate_in_segment(&run->before_hole, position, location);
    location->before = position - run->hole_first;
    location->after = run->hole_span - location->before - 1;
    return PHCSYNC_OUT_OF_RANGE;
}

int locate_in_file(StoredRun *run, uint64_t position, phcsync_location_ *location)
{
    if (position - run->hole_first < run->hole_span)
        return locate_in_hole(run, position, location);
    run->is_unreadable = 0;
    if (!contains(&run->recent, position) && !find_by_interpolation(run, position)) {
        uint64_t next = bisect(run, position);

        if (run->is_unreadable)
            run->has_changed = 1;
        else if (!contains(&run->recent, position))
            note_hole(run, next);
        if (position - run->hole_first < run->hole_span)
            return locate_in_hole(run, position, location);
    }
    return locate_in_segment(&run->recent.segment, position, location);
}
