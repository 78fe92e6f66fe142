/* The building blocks: clock reads, the arithmetic of one segment, and the reader's half of the
 * seqlock.
 *
 * Arithmetic is unsigned, even on times that are signed, so that a corrupt file or a torn read
 * can't cause undefined behaviour. Range tests rely on that too: `x - first < span` is false on
 * either side of the range, and `stamp - 1 >= stamp_mask` is true of a stamp that is zero or too
 * wide.
 *
 * Throughout the implementation, a "refusal" is 0 if there is an answer, and otherwise the
 * status that says why there is none. */
#ifndef PHCSYNC_SEGMENT_H_
#define PHCSYNC_SEGMENT_H_

#include "layout.h"

#define PHCSYNC_INLINE_ static inline __attribute__((always_inline))
#define PHCSYNC_NOINLINE_ static __attribute__((noinline, unused))
#define PHCSYNC_LOAD_(word) __atomic_load_n(&(word), __ATOMIC_RELAXED)
#define PHCSYNC_COARSE_LAG_NS_ 100000000ULL /* the most that the coarse clock lags the fine */
#define PHCSYNC_PREEMPTED_NS_ 10000         /* two clock reads take this long only if interrupted */

__extension__ typedef unsigned __int128 phcsync_u128_;
__extension__ typedef __int128 phcsync_i128_;

/* clock_gettime and its constants, under private names. With -std=c11 the C library hides them,
 * and a header can't choose its user's feature macros. */
extern int phcsync_gettime_(int, struct timespec *) __asm__("clock_gettime");
enum {
    PHCSYNC_REALTIME_ = 0,
    PHCSYNC_RAW_ = 4,
    PHCSYNC_REALTIME_COARSE_ = 5,
    PHCSYNC_BOOTTIME_ = 7
};
enum { PHCSYNC_CLOEXEC_ = 02000000 };

/* The value of a location's `final` if it is a reading of CLOCK_REALTIME. */
enum { PHCSYNC_ITSELF_ = 2 };

/* Where a position lies on a timeline. Its time and its bound follow from this. */
typedef struct {
    struct phcsync_segment_ segment; /* a private copy, whose bound a check may widen */
    uint64_t offset;                 /* in counts from the start of the segment */
    uint64_t before, after;          /* this many neighbours on each side are in the same segment */
    uint64_t growth;                 /* the bound grows at this rate with the offset */
    int final;                       /* set if it can't change: from the ring or from a file */
} phcsync_location_;

/* Reads one of the system's clocks. */
PHCSYNC_INLINE_ uint64_t phcsync_clock_ns_(int id)
{
    struct timespec now;

    phcsync_gettime_(id, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

PHCSYNC_INLINE_ uint64_t phcsync_min_(uint64_t a, uint64_t b) { return a < b ? a : b; }

PHCSYNC_INLINE_ uint64_t phcsync_max_(uint64_t a, uint64_t b) { return a < b ? b : a; }

/* Returns the absolute difference between two signed times. */
PHCSYNC_INLINE_ uint64_t phcsync_distance_(uint64_t a_ns, uint64_t b_ns)
{
    return (int64_t)a_ns < (int64_t)b_ns ? b_ns - a_ns : a_ns - b_ns;
}

/* Returns how much later the first time is than the second, or 0 if it is not later. */
PHCSYNC_INLINE_ uint64_t phcsync_later_by_(uint64_t a_ns, uint64_t b_ns)
{
    return (int64_t)a_ns > (int64_t)b_ns ? a_ns - b_ns : 0;
}

/* Multiplies a number of counts by a fixed-point rate, and rounds down to nanoseconds. */
PHCSYNC_INLINE_ uint64_t phcsync_scale_(uint64_t counts, uint64_t rate)
{
    return (uint64_t)((phcsync_u128_)counts * rate >> PHCSYNC_RATE_BITS_);
}

/* Returns the position of a location. */
PHCSYNC_INLINE_ uint64_t phcsync_position_(const phcsync_location_ *location)
{
    return location->segment.first + location->offset;
}

/* Returns the time on a segment's line, `offset` counts from its start. */
PHCSYNC_INLINE_ uint64_t phcsync_time_on_(const struct phcsync_segment_ *segment, uint64_t offset)
{
    return segment->time_ns + phcsync_scale_(offset, segment->rate);
}

/* Returns the time of a location. */
PHCSYNC_INLINE_ uint64_t phcsync_time_at_(const phcsync_location_ *location)
{
    return phcsync_time_on_(&location->segment, location->offset);
}

/* Inverts a segment's line: returns the first offset whose time is time_ns or later, clamped to
 * the range from `low` to `high`. Offsets are numbered so that the segment begins at `start`.
 * The line is extended in both directions, so the result may lie outside the segment. */
PHCSYNC_INLINE_ uint64_t phcsync_offset_for_time_(const struct phcsync_segment_ *segment,
                                                  uint64_t start, int64_t time_ns, uint64_t low,
                                                  uint64_t high)
{
    int is_earlier = time_ns < (int64_t)segment->time_ns;
    uint64_t rate = phcsync_max_(segment->rate, 1);
    phcsync_u128_ distance = (phcsync_u128_)phcsync_distance_(segment->time_ns, (uint64_t)time_ns)
                             << PHCSYNC_RATE_BITS_;
    phcsync_u128_ counts = (distance + (is_earlier ? 0 : rate - 1)) / rate;
    uint64_t room = is_earlier ? start : UINT64_MAX - start;
    uint64_t moved = counts < room ? (uint64_t)counts : room;

    return phcsync_min_(phcsync_max_(is_earlier ? start - moved : start + moved, low), high);
}

/* Copies a segment out of shared memory, with an atomic load for each word. */
PHCSYNC_INLINE_ void phcsync_load_segment_(struct phcsync_segment_ *to,
                                           const struct phcsync_segment_ *from)
{
    to->first = PHCSYNC_LOAD_(from->first);
    to->time_ns = PHCSYNC_LOAD_(from->time_ns);
    to->rate = PHCSYNC_LOAD_(from->rate);
    to->bound_ns = PHCSYNC_LOAD_(from->bound_ns);
    to->span_epoch = PHCSYNC_LOAD_(from->span_epoch);
    to->tags = PHCSYNC_LOAD_(from->tags);
}

/* Returns the time of a segment's last position. */
PHCSYNC_INLINE_ int64_t phcsync_last_time_ns_(const struct phcsync_segment_ *segment)
{
    uint32_t last = (uint32_t)PHCSYNC_LOAD_(segment->span_epoch) - 1;

    return (int64_t)(PHCSYNC_LOAD_(segment->time_ns) +
                     phcsync_scale_(last, PHCSYNC_LOAD_(segment->rate)));
}

/* Fills in the location of a position in a given segment. Returns 0, or OUT_OF_RANGE if the
 * segment does not contain the position. Even then the location gives a time, by extending the
 * line. */
PHCSYNC_INLINE_ int phcsync_locate_in_segment_(const struct phcsync_segment_ *segment,
                                               uint64_t position, int final,
                                               phcsync_location_ *location)
{
    phcsync_load_segment_(&location->segment, segment);
    uint64_t span = (uint32_t)location->segment.span_epoch;
    location->offset = position - location->segment.first;
    location->before = location->after = location->growth = 0;
    location->final = final;
    if (location->offset >= span)
        return PHCSYNC_OUT_OF_RANGE;
    location->before = location->offset;
    location->after = span - location->offset - 1;
    return 0;
}

/* Fills in a caller's answer from a location, and returns `refusal`. If that is not 0, the
 * answer has no time and `location` may be NULL. */
PHCSYNC_INLINE_ int phcsync_fill_answer_(int refusal, const phcsync_location_ *location,
                                         phcsync_time *out)
{
    out->reserved[0] = out->reserved[1] = 0;
    if (refusal) {
        out->time_ns = PHCSYNC_NO_TIME;
        out->bound_ns = PHCSYNC_NO_BOUND;
        out->status = (uint32_t)refusal;
        out->epoch = 0;
        return refusal;
    }
    out->time_ns = (int64_t)phcsync_time_at_(location);
    out->bound_ns =
        (int64_t)(location->segment.bound_ns + phcsync_scale_(location->offset, location->growth));
    out->status = (uint8_t)location->segment.tags;
    out->epoch = (uint32_t)(location->segment.span_epoch >> 32);
    return 0;
}

/* Begins a read under the seqlock, and returns the sequence, whose low bit selects the state to
 * read.
 *
 * The writer changes only the other copy of the state, and only ring slots that the selected
 * copy does not use. So a read is consistent if the sequence is unchanged at its end, and a
 * writer that stops halfway blocks no reader. Until phcsync_read_valid_ has passed, any value
 * may be torn: clamp counts and mask ring numbers before using them. docs/shared-memory.md gives
 * the memory-ordering argument. */
PHCSYNC_INLINE_ uint64_t phcsync_read_begin_(const phcsync_clock *clock)
{
    return __atomic_load_n(&clock->header_->sequence, __ATOMIC_ACQUIRE);
}

/* Ends a read under the seqlock. Returns whether it was consistent; if not, the caller must
 * retry. */
PHCSYNC_INLINE_ int phcsync_read_valid_(const phcsync_clock *clock, uint64_t sequence)
{
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return PHCSYNC_LOAD_(clock->header_->sequence) == sequence;
}

#endif
