/* Finds a position among a run's records. They are read and not mapped: a mapped file that is cut
 * short kills its reader with SIGBUS, and each would cost a mapping. */
#include "stored_run.h"

/* Segments are much of a length, so this many guesses by proportion nearly always land. */
#define GUESSES 6
/* A long segment is answered from in pieces of this many positions. */
#define PIECE_SPAN (1ULL << 31)

/* What the file no longer holds reads as zeros, and so as damage. */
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

static int is_part_of(const struct phcsync_segment_ *part, const struct phcsync_segment_ *whole)
{
    uint64_t offset = part->first - whole->first;

    return offset <= span_of(whole) && span_of(part) <= span_of(whole) - offset &&
           epoch_of(part) == epoch_of(whole) && part->rate == whole->rate &&
           part->time_ns == phcsync_time_on_(whole, offset);
}

/* Another history that was written over ours has sound records too, but not our run's ends. */
static int is_same_file(const StoredRun *run, int fd)
{
    Record end;

    if (!read_records(run, fd, 0, 1, &end))
        return 0;
    if (is_sound(&end))
        return is_part_of(&run->first, &end.segment);
    return read_records(run, fd, run->count - 1, 1, &end) && is_part_of(&run->last, &end.segment);
}

/* Cuts the records at the run's ends down to the run, and empties any that is not its own. */
static void admit_record(const StoredRun *run, uint64_t number, Record *record)
{
    struct phcsync_segment_ *segment = &record->segment;
    const struct phcsync_segment_ *end = !number ? &run->first : number == run->count - 1 ? &run->last : NULL;
    int is_valid = is_segment_kind(kind_of(record)) && is_sound(record);

    if (is_valid && end && is_part_of(end, segment))
        *segment = *end;
    if (!is_valid || epoch_of(segment) != epoch_of(&run->first) || segment->first - run->first.first >= run->span)
        segment->span_epoch = segment->tags = 0;
}

static int read_block(StoredRun *run, uint64_t block, Record *records)
{
    int fd = run->fd >= 0 ? run->fd : open(run->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    uint64_t number = block * BLOCK_RECORDS, count = phcsync_min_(run->count - number, BLOCK_RECORDS);
    int is_read = fd >= 0 && read_records(run, fd, number, count, records) && is_same_file(run, fd);

    if (fd >= 0 && fd != run->fd)
        close(fd);
    for (uint64_t i = 0; is_read && i < count; i++)
        admit_record(run, number + i, &records[i]);
    if (is_read && span_of(&records->segment))
        run->block_starts[block] = records->segment.first - run->first.first;
    return is_read;
}

/* Returns NULL for what is not one of the run's sound segments. */
static inline const Record *record_at(StoredRun *run, uint64_t number)
{
    if (run->held)
        return &run->held[number];
    uint64_t key = run->first_key + number / BLOCK_RECORDS;
    Block *block = &run->cache[key % CACHED_BLOCKS];

    if (!block->records || block->key != key) {
        if (!block->records)
            block->records = malloc(BLOCK_RECORDS * sizeof(Record));
        run->is_unreadable = !block->records || !read_block(run, number / BLOCK_RECORDS, block->records);
        block->key = run->is_unreadable ? UINT64_MAX : key;
        if (run->is_unreadable)
            return NULL;
    }
    const Record *record = &block->records[number % BLOCK_RECORDS];

    /* A guess that misses is seldom out by more than one. */
    __builtin_prefetch((const void *)((uintptr_t)record - sizeof *record));
    __builtin_prefetch((const void *)((uintptr_t)record + 2 * sizeof *record - 1));
    return span_of(&record->segment) ? record : NULL;
}

static int holds(const Record *record, uint64_t position)
{
    return position - record->segment.first < span_of(&record->segment);
}

/* Moves a guess to the position's block, as far as the blocks that were once read tell. One that
 * is from far away is then placed in that block by proportion. */
static uint64_t refine(const StoredRun *run, uint64_t number, uint64_t position, int is_far)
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

/* Moves run->recent to the position's segment, if a few jumps find it. */
static int guess(StoredRun *run, uint64_t position)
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
        number = refine(run, number, position, !tries && jump);
        if (!(record = record_at(run, number)))
            return 0;
        if (holds(record, position)) {
            run->recent = *record;
            run->recent_number = number;
            return 1;
        }
    }
    return 0;
}

/* Moves run->recent to the last sound segment that starts at or before the position, stepping over
 * damage. Returns where the next sound one starts. */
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

static void note_hole(StoredRun *run, uint64_t next)
{
    uint64_t after = run->recent_number + 1;
    const Record *record = after < run->count ? record_at(run, after) : NULL;

    run->before_hole = run->recent.segment;
    run->hole_first = run->before_hole.first + span_of(&run->before_hole);
    run->hole_span = next - run->hole_first;
    if (after < run->count && !record)
        run->damaged = after + 1;
}

/* Returns the ordinary segment that stands for a long one at a position, or the last such before it. */
static struct phcsync_segment_ piece_of(const struct phcsync_segment_ *whole, uint64_t position)
{
    uint64_t span = span_of(whole), skipped = phcsync_min_(position - whole->first, span - 1) & -PIECE_SPAN;
    uint64_t mantissa = whole->bound_ns & ((1ULL << LONG_MANTISSA_BITS) - 1);
    unsigned shift = whole->bound_ns >> LONG_MANTISSA_BITS & 63;

    return (struct phcsync_segment_){
        .first = whole->first + skipped,
        .time_ns = phcsync_time_on_(whole, skipped),
        .rate = whole->rate,
        .bound_ns = mantissa > (uint64_t)INT64_MAX >> shift ? INT64_MAX : mantissa << shift,
        .span_epoch = (uint64_t)epoch_of(whole) << 32 | phcsync_min_(span - skipped, PIECE_SPAN),
        .tags = whole->tags - LONG_KIND};
}

static inline int enter(const struct phcsync_segment_ *segment, uint64_t position, phcsync_place_ *place)
{
    if (!is_long(segment) || !span_of(segment))
        return phcsync_enter_(segment, position, 1, place);
    struct phcsync_segment_ piece = piece_of(segment, position);

    return phcsync_enter_(&piece, position, 1, place);
}

static int enter_hole(const StoredRun *run, uint64_t position, phcsync_place_ *place)
{
    enter(&run->before_hole, position, place);
    place->before = position - run->hole_first;
    place->after = run->hole_span - place->before - 1;
    return PHCSYNC_OUT_OF_RANGE;
}

int locate_in_file(StoredRun *run, uint64_t position, phcsync_place_ *place)
{
    if (position - run->hole_first < run->hole_span)
        return enter_hole(run, position, place);
    run->is_unreadable = 0;
    if (!holds(&run->recent, position) && !guess(run, position)) {
        uint64_t next = bisect(run, position);

        if (run->is_unreadable)
            run->has_changed = 1;
        else if (!holds(&run->recent, position))
            note_hole(run, next);
        if (position - run->hole_first < run->hole_span)
            return enter_hole(run, position, place);
    }
    return enter(&run->recent.segment, position, place);
}
