/* Finds the segment that contains a position, once the run and the wrap are known.
 *
 * A position is on the live line, in a provisional segment or in the ring. For the ring, the
 * daemon publishes a table of hints, indexed by the middle bits of the position, which usually
 * leads to the right slot without a search.
 *
 * The second half of the file tracks the valid range of a lookup, which lets batches skip most
 * lookups. lookup.h decides which run and wrap a stamp belongs to. */
#ifndef PHCSYNC_LOCATE_H_
#define PHCSYNC_LOCATE_H_

#include "segment.h"

/* A timeline as one read under the seqlock sees it. `now_ns` decides what is stale or in the
 * future. */
typedef struct {
    const phcsync_clock *clock;
    const struct phcsync_state_ *state;
    uint64_t now_ns;
} phcsync_view_;

/* An internal refusal: the position is on the live line, but the counter can't have reached it
 * yet. */
enum { PHCSYNC_FUTURE_ = -1 };

/* Returns the hint for a position: usually the ring slot of its segment, or of one shortly
 * before. A hint may be wrong, so the caller must verify it. */
PHCSYNC_INLINE_ uint64_t phcsync_hinted_slot_(const phcsync_clock *clock, uint64_t position)
{
    return PHCSYNC_LOAD_(clock->hints_[position >> clock->hint_shift_ & clock->hint_mask_]);
}

/* Prefetches the hinted segment and the next. Those cache misses cost more than the rest of a
 * lookup. */
PHCSYNC_INLINE_ void phcsync_prefetch_(const phcsync_clock *clock, uint64_t position)
{
    const struct phcsync_segment_ *hinted =
        &clock->ring_[phcsync_hinted_slot_(clock, position) & clock->slot_mask_];

    __builtin_prefetch(hinted);
    __builtin_prefetch((const void *)((uintptr_t)&hinted->tags + sizeof *hinted));
}

/* Returns the hinted slot if its segment contains the position, and otherwise the next slot. */
PHCSYNC_INLINE_ uint64_t phcsync_likely_slot_(const phcsync_clock *clock, uint64_t position)
{
    const struct phcsync_segment_ *ring = clock->ring_;
    uint64_t mask = clock->slot_mask_, slot = phcsync_hinted_slot_(clock, position);

    /* The choice is made by arithmetic. A branch would often be mispredicted, and would then
     * delay the cache misses of later calls. */
    return slot + (position - PHCSYNC_LOAD_(ring[slot & mask].first) >=
                   (uint32_t)PHCSYNC_LOAD_(ring[slot & mask].span_epoch));
}

/* Locates a position among a run's final segments. Returns 0, or OUT_OF_RANGE with the last
 * segment that starts before the position. A binary search would miss the cache a dozen times,
 * so it is used only if the hinted slot and the few after it fail. */
PHCSYNC_INLINE_ int phcsync_locate_in_ring_(const phcsync_clock *clock,
                                            const struct phcsync_run_ *run, uint64_t position,
                                            phcsync_location_ *location)
{
    const struct phcsync_segment_ *ring = clock->ring_;
    uint64_t mask = clock->slot_mask_, low = PHCSYNC_LOAD_(run->begin);
    uint64_t left = phcsync_min_(PHCSYNC_LOAD_(run->end) - low, mask);

    phcsync_prefetch_(clock, position);
    uint64_t slot = phcsync_likely_slot_(clock, position);

    for (int tries = 0; tries < 8 && ((slot - low) & mask) < left; tries++, slot++)
        if (!phcsync_locate_in_segment_(&ring[slot & mask], position, 1, location))
            return 0;
    while (left > 1) {
        uint64_t half = left / 2;
        low += (int64_t)(position - PHCSYNC_LOAD_(ring[(low + half) & mask].first)) < 0 ? 0 : half;
        left -= half;
    }
    return phcsync_locate_in_segment_(&ring[low & mask], position, 1, location);
}

/* Fills in the location of a position on the live line, except for `before` and `after`. */
PHCSYNC_INLINE_ void phcsync_load_live_line_(const struct phcsync_state_ *state, uint64_t position,
                                             phcsync_location_ *location)
{
    phcsync_load_segment_(&location->segment, &state->live);
    location->offset = position - location->segment.first;
    location->growth = PHCSYNC_LOAD_(state->growth);
    location->final = 0;
}

/* Locates a position that is after the newest burst and within the live line's reach. Beyond
 * `live_span` the status becomes HOLDOVER, with a wider bound. Returns 0, or PHCSYNC_FUTURE_ if
 * such a holdover time is later than the present. */
PHCSYNC_INLINE_ int phcsync_extrapolate_(const phcsync_view_ *view, uint64_t position,
                                         phcsync_location_ *location)
{
    uint64_t live_span = PHCSYNC_LOAD_(view->state->live_span);

    phcsync_load_live_line_(view->state, position, location);
    location->before = location->offset;
    location->after = live_span - location->offset - 1;
    if (location->offset < live_span)
        return 0;

    /* In holdover the bound also covers the oscillator's drift: limit * age^2 / 2. */
    uint64_t age_ms = phcsync_scale_(location->offset, location->segment.rate) / 1000000 + 1;
    location->segment.bound_ns +=
        age_ms * age_ms * PHCSYNC_LOAD_(view->state->drift_limit) / 2000000;
    location->segment.tags = (location->segment.tags & ~0xffULL) | PHCSYNC_HOLDOVER;
    location->before = location->after = 0;
    if ((int64_t)phcsync_time_at_(location) <= (int64_t)(view->now_ns + PHCSYNC_COARSE_LAG_NS_))
        return 0;
    location->after = PHCSYNC_LOAD_(view->state->reach) - location->offset - 1;
    return PHCSYNC_FUTURE_;
}

/* Locates a reading of CLOCK_REALTIME from before the live line. It is its own time, so that
 * timeline needs no ring: the segment is made up, as long as a span allows. */
PHCSYNC_INLINE_ int phcsync_locate_itself_(const struct phcsync_state_ *state, uint64_t position,
                                           phcsync_location_ *location)
{
    const uint64_t longest = 1ULL << 31;
    uint64_t first = phcsync_max_(position & -longest, PHCSYNC_LOAD_(state->runs[0].first));
    uint64_t end = phcsync_min_((position & -longest) + longest, PHCSYNC_LOAD_(state->live.first));
    struct phcsync_segment_ itself = {
        first, first, 1ULL << PHCSYNC_RATE_BITS_, 0, 1ULL << 32 | (uint32_t)(end - first),
        PHCSYNC_SETTLED};

    return phcsync_locate_in_segment_(&itself, position, PHCSYNC_ITSELF_, location);
}

/* A function that locates a position in a numbered run of some store, and returns a refusal. It
 * always fills in the location, so that even a refusal has a rough time. The searches take such
 * a function so that they also serve the Python extension's history files. It is
 * phcsync_locate_ for shared memory, and locate_in_archive, in archive.c, for those files. */
typedef int phcsync_locator_(const void *store, uint64_t run, uint64_t position,
                             phcsync_location_ *);

/* The locator for shared memory, where `store` is a phcsync_view_. Only the newest run, number
 * 0, has a live line and provisional segments. */
PHCSYNC_INLINE_ int phcsync_locate_(const void *store, uint64_t run, uint64_t position,
                                    phcsync_location_ *location)
{
    const phcsync_view_ *view = (const phcsync_view_ *)store;
    const struct phcsync_state_ *state = view->state;

    if (run == 0) {
        if (position - PHCSYNC_LOAD_(state->live.first) < PHCSYNC_LOAD_(state->reach))
            return phcsync_extrapolate_(view, position, location);
        if (__builtin_expect(view->clock->is_realtime_ != 0, 0))
            return phcsync_locate_itself_(state, position, location);
        uint64_t i =
            phcsync_min_(PHCSYNC_LOAD_(state->provisional_count), PHCSYNC_MAX_PROVISIONAL_);
        if (i && (int64_t)(position - PHCSYNC_LOAD_(state->provisional[0].first)) >= 0) {
            while (--i && (int64_t)(position - PHCSYNC_LOAD_(state->provisional[i].first)) < 0)
                ;
            return phcsync_locate_in_segment_(&state->provisional[i], position, 0, location);
        }
    }
    return phcsync_locate_in_ring_(view->clock, &state->runs[run], position, location);
}

/* ---- The valid range ---- */

/* The range of counter values around a stamp for which a lookup makes all the same decisions,
 * and so selects the same segment. Batches use it to avoid repeating the lookup. Each comparison
 * in a lookup narrows the range. A caller with one stamp passes NULL, and the tracking is
 * skipped. */
typedef struct {
    uint64_t before, after; /* its extent on each side of the stamp, in counts */
    uint64_t run;           /* the run that was selected, if the lookup had no window */
    /* A lookup with a window also compares times. They may move by slack_ns before any comparison
     * changes. `rate` is the highest rate among them, which converts that slack to counts. */
    uint64_t slack_ns, rate;
} phcsync_valid_range_;

/* Starts the range as every valid stamp, from 1 to stamp_mask. */
PHCSYNC_INLINE_ void phcsync_init_range_(phcsync_valid_range_ *range, uint64_t stamp,
                                         uint64_t stamp_mask)
{
    phcsync_valid_range_ all = {stamp - 1, stamp_mask - stamp, 0, UINT64_MAX, 0};

    if (range)
        *range = all;
}

/* Limits the range to at most `before` and `after` counts on either side of the stamp. */
PHCSYNC_INLINE_ void phcsync_narrow_range_(phcsync_valid_range_ *range, uint64_t before,
                                           uint64_t after)
{
    if (range) {
        range->before = phcsync_min_(range->before, before);
        range->after = phcsync_min_(range->after, after);
    }
}

/* Limits the range so that it does not cross the boundary between `edge - 1` and `edge`, in any
 * wrap. */
PHCSYNC_INLINE_ void phcsync_clip_range_(phcsync_valid_range_ *range, uint64_t stamp, uint64_t edge,
                                         uint64_t mask)
{
    phcsync_narrow_range_(range, (stamp - edge) & mask, (edge - stamp - 1) & mask);
}

/* Records that a comparison of times would change if they moved by more than slack_ns. */
PHCSYNC_INLINE_ void phcsync_limit_slack_(phcsync_valid_range_ *range, phcsync_u128_ slack_ns)
{
    if (range && slack_ns < range->slack_ns)
        range->slack_ns = (uint64_t)slack_ns;
}

/* Returns whether the distance a_ns is less than b_ns. As the stamp moves, one distance may grow
 * while the other shrinks, so the slack is half of their difference. */
PHCSYNC_INLINE_ int phcsync_is_nearer_(phcsync_valid_range_ *range, uint64_t a_ns, uint64_t b_ns)
{
    phcsync_limit_slack_(range, (phcsync_max_(a_ns, b_ns) - phcsync_min_(a_ns, b_ns)) / 2);
    return a_ns < b_ns;
}

#endif
