/* Decides when the counter showed a stamp, among all its runs and wraps.
 *
 * A counter that wraps or is reset shows the same value more than once. Each such occurrence is
 * a "candidate". A stamp gets a time only if one candidate can be singled out, and a possible
 * occurrence in an unrecorded gap competes too. There are two rules, which docs/wraps.md
 * describes for users:
 *
 * - With no window, phcsync_lookup_latest_ takes the newest candidate if it is recent or the
 *   only one.
 * - With a window of times, phcsync_search_timeline_ collects the candidates in the window, and
 *   phcsync_selection_status_ judges them. The Python extension applies the same functions to
 *   history files.
 *
 * phcsync_find_ is the entry point for both. The fast paths at the end of the file give the same
 * result for the commonest stamps. */
#ifndef PHCSYNC_LOOKUP_H_
#define PHCSYNC_LOOKUP_H_

#include "carry.h"

/* ---- Lookup with no window ---- */

/* Returns the number of runs, clamped so that a torn or corrupt value can't lead outside the
 * table. */
PHCSYNC_INLINE_ uint64_t phcsync_run_count_(const struct phcsync_state_ *state)
{
    return phcsync_min_(PHCSYNC_LOAD_(state->run_count), PHCSYNC_MAX_RUNS_);
}

/* Returns the row after a run's last gap, clamped likewise. */
PHCSYNC_INLINE_ uint64_t phcsync_gaps_end_(const struct phcsync_state_ *state, uint64_t run)
{
    return phcsync_min_(PHCSYNC_LOAD_(state->runs[run].gaps_end), PHCSYNC_MAX_RUNS_);
}

/* Returns the gap in a row of the table that runs and gaps share. */
PHCSYNC_INLINE_ const struct phcsync_gap_ *phcsync_gap_at_(const struct phcsync_state_ *state,
                                                           uint64_t row)
{
    return (const struct phcsync_gap_ *)(const void *)&state->runs[row];
}

/* Returns whether only a lookup with a window considers this gap, as when it is before this
 * boot. */
PHCSYNC_INLINE_ int phcsync_needs_window_(const struct phcsync_gap_ *gap)
{
    return PHCSYNC_LOAD_(gap->tags) >> 32 != 0;
}

/* Returns whether the counter showed the stamp in this run, in any wrap. */
PHCSYNC_INLINE_ int phcsync_run_contains_(const struct phcsync_run_ *run, uint64_t mask,
                                          uint64_t stamp)
{
    return ((stamp - PHCSYNC_LOAD_(run->first)) & mask) < PHCSYNC_LOAD_(run->span);
}

/* Returns how many counts lie between the stamp's last occurrence and the last of the `span`
 * positions from `first`. The result is `span` or more if the stamp does not occur among them. */
PHCSYNC_INLINE_ uint64_t phcsync_counts_back_(uint64_t first, uint64_t span, uint64_t mask,
                                              uint64_t stamp, phcsync_valid_range_ *range)
{
    phcsync_clip_range_(range, stamp, first, mask);
    phcsync_clip_range_(range, stamp, first + span, mask);
    return (first + span - 1 - stamp) & mask;
}

/* Returns whether an occurrence is at most `limit` counts before the newest burst. Its `age` is
 * counted back from the end of the live line's reach, so the reach is added to the limit. */
PHCSYNC_INLINE_ int phcsync_is_within_age_(const phcsync_view_ *view, uint64_t age, uint64_t limit,
                                           phcsync_valid_range_ *range)
{
    limit += phcsync_min_(PHCSYNC_LOAD_(view->state->reach), UINT64_MAX - limit);
    if (age <= limit)
        phcsync_narrow_range_(range, limit - age, UINT64_MAX);
    else
        phcsync_narrow_range_(range, UINT64_MAX, age - limit - 1);
    return age <= limit;
}

/* Locates the stamp's newest occurrence that is not in the future, and returns a refusal. This
 * is the rule for a lookup with no window, which considers only this boot.
 *
 * If that occurrence is within `recent_span` of the newest burst, it is AMBIGUOUS only if an
 * older run or gap has the same value within `rival_span`, as may happen just after a reset. If
 * it is older, it is AMBIGUOUS if the counter can have shown the value at any other time. */
PHCSYNC_INLINE_ int phcsync_lookup_latest_(const phcsync_view_ *view, uint64_t stamp,
                                           phcsync_location_ *location, phcsync_valid_range_ *range)
{
    const struct phcsync_state_ *state = view->state;
    const uint64_t mask = view->clock->wrap_mask_, rival_span = PHCSYNC_LOAD_(state->rival_span);
    uint64_t age = 0; /* counts from the end of the reach back to the end of this run or gap */
    /* The same without the gaps, whose values may be many more than the counts of their time. */
    uint64_t least_age = 0;
    int refusal = PHCSYNC_FUTURE_, is_recent = 0, is_repeated = 0, has_conflict = 0;

    for (uint64_t i = 0, runs = phcsync_run_count_(state); i < runs; i++) {
        uint64_t first = PHCSYNC_LOAD_(state->runs[i].first),
                 span = PHCSYNC_LOAD_(state->runs[i].span);
        uint64_t back = phcsync_counts_back_(first, span, mask, stamp, range);

        if (back < span && refusal != PHCSYNC_FUTURE_) {
            is_repeated = 1;
            has_conflict |= phcsync_is_within_age_(view, least_age + back, rival_span, range);
        } else if (back < span) {
            refusal = phcsync_locate_(view, i, first + span - 1 - back, location);
            if (range)
                range->run = i;
            if (refusal == PHCSYNC_FUTURE_)
                phcsync_narrow_range_(range, location->before, location->after);
            if (refusal == PHCSYNC_FUTURE_ && span - back - 1 > mask)
                refusal = phcsync_locate_(view, i, first + span - 1 - (back += mask + 1), location);
            is_repeated |= span - back - 1 > mask;
            is_recent =
                phcsync_is_within_age_(view, age + back, PHCSYNC_LOAD_(state->recent_span), range);
        }
        age += span;
        least_age += span;
        for (uint64_t row = PHCSYNC_LOAD_(state->runs[i].gaps_begin);
             row < phcsync_gaps_end_(state, i); row++) {
            const struct phcsync_gap_ *gap = phcsync_gap_at_(state, row);
            int is_timed = (uint32_t)PHCSYNC_LOAD_(gap->tags) != PHCSYNC_GAP_UNTIMED_;

            if (phcsync_needs_window_(gap))
                continue;
            span = PHCSYNC_LOAD_(gap->span);
            back = phcsync_counts_back_(PHCSYNC_LOAD_(gap->first), span, mask, stamp, range);
            is_repeated |= back < span;
            /* A gap before the oldest run is no conflict. Otherwise a reset would make new
             * stamps ambiguous permanently. */
            if (back < span && is_timed && i + 1 < runs)
                has_conflict |= phcsync_is_within_age_(view, age + back, rival_span, range);
            age += is_timed ? span : 0;
        }
    }
    if (refusal == PHCSYNC_FUTURE_)
        return PHCSYNC_OUT_OF_RANGE;
    return (is_recent ? has_conflict : is_repeated) ? PHCSYNC_AMBIGUOUS : refusal;
}

/* ---- Lookup in a window ---- */

/* The rules by which a lookup with a window selects a candidate. */
enum {
    PHCSYNC_UNIQUE_,  /* the window must contain exactly one candidate */
    PHCSYNC_NEAREST_, /* the candidate nearest to near_ns wins, if it is within half a wrap */
    PHCSYNC_RECORDED_ /* as UNIQUE, but only recorded candidates count; for listing them */
};

/* The times on CLOCK_REALTIME, both ends included, in which to look. The search begins at
 * near_ns. */
typedef struct {
    int64_t since_ns, until_ns, near_ns;
    int rule;
} phcsync_window_;

/* What a search has found in its window so far. */
typedef struct {
    /* The candidate nearest to near_ns. Its distance is UINT64_MAX until there is one. */
    phcsync_location_ *location;
    uint64_t distance_ns;
    int refusal;
    uint64_t epoch;
    int has_time;     /* whether any candidate has a time */
    int has_conflict; /* whether there are several candidates */
    /* The distance and the time of the nearest possible occurrence in a gap. */
    uint64_t gap_distance_ns;
    int64_t gap_ns;
} phcsync_selection_;

/* Returns a selection with no candidates, which will store its best one in `location`. */
PHCSYNC_INLINE_ phcsync_selection_ phcsync_empty_selection_(phcsync_location_ *location)
{
    phcsync_selection_ none = {location, UINT64_MAX, PHCSYNC_OUT_OF_RANGE, 0, 0, 0, UINT64_MAX, 0};

    return none;
}

PHCSYNC_INLINE_ int64_t phcsync_clamp_(int64_t time_ns, int64_t since_ns, int64_t until_ns)
{
    return time_ns < since_ns ? since_ns : time_ns > until_ns ? until_ns : time_ns;
}

/* Returns whether a time is in the window, or within margin_ns of it. */
PHCSYNC_INLINE_ int phcsync_is_in_window_(const phcsync_window_ *window, phcsync_i128_ time_ns,
                                          uint64_t margin_ns, phcsync_valid_range_ *range)
{
    phcsync_i128_ after_ns = time_ns - window->since_ns + margin_ns;
    phcsync_i128_ before_ns = window->until_ns - time_ns + margin_ns;

    phcsync_limit_slack_(range, (phcsync_u128_)(after_ns < 0 ? -after_ns : after_ns));
    phcsync_limit_slack_(range, (phcsync_u128_)(before_ns < 0 ? -before_ns : before_ns));
    return after_ns >= 0 && before_ns >= 0;
}

/* Adds a candidate that is in the window to the selection, and returns whether it became the
 * best. A history may hold several copies of a run. They share an epoch, so the same position in
 * two of them is one candidate, for which a copy with a time is preferred. */
PHCSYNC_INLINE_ int phcsync_add_candidate_(phcsync_selection_ *best, uint64_t epoch,
                                           const phcsync_location_ *location, int refusal,
                                           uint64_t distance_ns, phcsync_valid_range_ *range)
{
    int is_first = best->distance_ns == UINT64_MAX;
    int is_same = !is_first && epoch == best->epoch &&
                  phcsync_position_(location) == phcsync_position_(best->location);

    best->has_conflict |= !is_first && !is_same;
    best->has_time |= !refusal;
    if (is_same ? !best->refusal : !phcsync_is_nearer_(range, distance_ns, best->distance_ns))
        return 0;
    *best->location = *location;
    best->distance_ns = distance_ns;
    best->refusal = refusal;
    best->epoch = epoch;
    return 1;
}

/* One run to search, and how to locate its positions. */
typedef struct {
    phcsync_locator_ *locate; /* phcsync_locate_, or the extension's locate_in_archive */
    const void *store;
    uint64_t run, first, span;
    uint64_t mask; /* the counter's wrap mask */
} phcsync_run_source_;

/* Locates the position that is `offset` counts into the run, and limits the valid range to its
 * segment. */
PHCSYNC_INLINE_ int phcsync_locate_offset_(const phcsync_run_source_ *source, uint64_t offset,
                                           phcsync_location_ *location, phcsync_valid_range_ *range)
{
    int refusal = source->locate(source->store, source->run, source->first + offset, location);

    if (range) {
        phcsync_narrow_range_(range, location->before, location->after);
        range->rate = phcsync_max_(range->rate, location->segment.rate);
    }
    return refusal;
}

/* Adds a located position as a candidate if it is in the window, is not in the future, and
 * counts under the window's rule. */
PHCSYNC_INLINE_ void phcsync_add_if_in_window_(const phcsync_run_source_ *source,
                                               const phcsync_window_ *window,
                                               const phcsync_location_ *location, int refusal,
                                               phcsync_selection_ *best,
                                               phcsync_valid_range_ *range)
{
    uint64_t time_ns = phcsync_time_at_(location);

    if (refusal != PHCSYNC_FUTURE_ && !(refusal && window->rule == PHCSYNC_RECORDED_) &&
        phcsync_is_in_window_(window, (int64_t)time_ns, 0, range))
        phcsync_add_candidate_(best, source->run, location, refusal,
                               phcsync_distance_(time_ns, (uint64_t)window->near_ns), range);
}

/* Returns the counter's wrap period at a given rate. */
PHCSYNC_INLINE_ phcsync_u128_ phcsync_wrap_ns_(uint64_t mask, uint64_t rate)
{
    return (phcsync_u128_)mask * rate >> PHCSYNC_RATE_BITS_;
}

/* Adds the candidates up to two wraps before and after the one at `offset`, as far as they may
 * be in the window. They show whether that candidate is unique. */
PHCSYNC_NOINLINE_ void phcsync_add_adjacent_wraps_(const phcsync_run_source_ *source,
                                                   const phcsync_window_ *window, uint64_t offset,
                                                   const phcsync_location_ *middle,
                                                   phcsync_selection_ *best,
                                                   phcsync_valid_range_ *range)
{
    for (int is_later = 0; is_later < 2; is_later++) {
        phcsync_location_ location = *middle;
        uint64_t at = offset;

        for (int i = 0; i < 2 && (is_later ? source->span - 1 - at : at) > source->mask; i++) {
            phcsync_i128_ wrap_ns =
                (phcsync_i128_)phcsync_wrap_ns_(source->mask, location.segment.rate);
            phcsync_i128_ next_ns =
                (int64_t)phcsync_time_at_(&location) + (is_later ? wrap_ns : -wrap_ns);

            /* The margin allows for a slew of the system clock. */
            if (!phcsync_is_in_window_(window, next_ns, (uint64_t)(wrap_ns / 4), range))
                break;
            at = is_later ? at + source->mask + 1 : at - source->mask - 1;
            phcsync_add_if_in_window_(source, window, &location,
                                      phcsync_locate_offset_(source, at, &location, range), best,
                                      range);
        }
    }
}

/* Moves by whole wraps from `offset` to the occurrence nearest to near_ns, and adds that as a
 * candidate. Returns its offset, or UINT64_MAX if it is too far away for PHCSYNC_NEAREST_ or is
 * the offset `added`, which an earlier call has dealt with. */
PHCSYNC_INLINE_ uint64_t phcsync_add_nearest_wrap_(const phcsync_run_source_ *source,
                                                   const phcsync_window_ *window, uint64_t offset,
                                                   uint64_t added, phcsync_selection_ *best,
                                                   phcsync_valid_range_ *range)
{
    const uint64_t mask = source->mask, near_ns = (uint64_t)window->near_ns;
    phcsync_location_ location;

    /* One jump is enough, unless the system clock was stepped on the way. */
    for (int tries = 1; offset != added; tries++) {
        int refusal = phcsync_locate_offset_(source, offset, &location, range);
        uint64_t time_ns = phcsync_time_at_(&location),
                 distance_ns = phcsync_distance_(time_ns, near_ns), next = offset;
        phcsync_u128_ wrap_ns = phcsync_wrap_ns_(mask, location.segment.rate);

        if (range) {
            phcsync_u128_ past_edge_ns = wrap_ns ? (distance_ns + wrap_ns / 2) % wrap_ns : 0;

            phcsync_limit_slack_(range, past_edge_ns);
            phcsync_limit_slack_(range, wrap_ns - past_edge_ns);
        }
        if (distance_ns > wrap_ns / 2 && wrap_ns && ~mask && tries < 4) {
            uint64_t count = (uint64_t)((distance_ns + wrap_ns / 2) / wrap_ns);

            if ((int64_t)time_ns < (int64_t)near_ns)
                next += phcsync_min_(count, (source->span - 1 - offset) / (mask + 1)) * (mask + 1);
            else
                next -= phcsync_min_(count, offset / (mask + 1)) * (mask + 1);
        }
        if (next == offset) {
            if (window->rule == PHCSYNC_NEAREST_ && distance_ns > wrap_ns / 2)
                break;
            phcsync_add_if_in_window_(source, window, &location, refusal, best, range);
            if (window->rule != PHCSYNC_NEAREST_ && source->span - 1 > mask)
                phcsync_add_adjacent_wraps_(source, window, offset, &location, best, range);
            return offset;
        }
        offset = next;
    }
    return UINT64_MAX;
}

/* Adds one run's candidates to the selection. After a backward step of the system clock there
 * may be an occurrence near to near_ns on each side of the step, so the run is searched from
 * both ends. */
PHCSYNC_INLINE_ void phcsync_search_run_(const phcsync_run_source_ *source,
                                         const phcsync_window_ *window, uint64_t stamp,
                                         phcsync_selection_ *best, phcsync_valid_range_ *range)
{
    uint64_t back = phcsync_counts_back_(source->first, source->span, source->mask, stamp, range);

    if (back >= source->span)
        return;

    uint64_t latest = source->span - 1 - back, earliest = latest & source->mask;
    uint64_t added = phcsync_add_nearest_wrap_(source, window, earliest, UINT64_MAX, best, range);

    if (latest != earliest)
        phcsync_add_nearest_wrap_(source, window, latest, added, best, range);
}

/* A counter's line that is extrapolated across a gap is wrong by less than 1 ms plus 0.1% of the
 * distance. model/gaps.py uses the same margin. */
enum { PHCSYNC_GAP_MARGIN_NS_ = 1000000, PHCSYNC_GAP_MARGIN_DIVISOR_ = 1000 };

/* Estimates when in a gap the counter may have shown the stamp, and records the nearest such
 * time in the window. It tries the wrap on each side of near_ns. Each estimate is an interval,
 * of which the point nearest to near_ns counts. */
PHCSYNC_NOINLINE_ void phcsync_add_gap_candidates_(const struct phcsync_gap_ *gap, uint64_t mask,
                                                   const phcsync_window_ *window, uint64_t stamp,
                                                   phcsync_selection_ *best,
                                                   phcsync_valid_range_ *range)
{
    const uint64_t span = PHCSYNC_LOAD_(gap->span), rate = PHCSYNC_LOAD_(gap->rate);
    const uint64_t since_ns = PHCSYNC_LOAD_(gap->since_ns), until_ns = PHCSYNC_LOAD_(gap->until_ns);
    const uint64_t timing = (uint32_t)PHCSYNC_LOAD_(gap->tags), length_ns = until_ns - since_ns;
    const uint64_t back = phcsync_counts_back_(PHCSYNC_LOAD_(gap->first), span, mask, stamp, range);
    const phcsync_u128_ wrap_ns = phcsync_wrap_ns_(mask, rate);
    const int is_from_end = timing == PHCSYNC_GAP_FROM_END_;

    if (back >= span)
        return;
    if (range)
        range->rate = phcsync_max_(range->rate, rate);

    /* From here on, counts and nanoseconds are measured from the end of the gap at which its
     * line is anchored. */
    uint64_t counts = is_from_end ? back : (span - 1 - back) & mask;
    uint64_t near_ns =
        (uint64_t)phcsync_clamp_(window->near_ns, (int64_t)since_ns, (int64_t)until_ns);
    uint64_t wanted_ns = is_from_end ? until_ns - near_ns : near_ns - since_ns;
    uint64_t wraps =
        timing == PHCSYNC_GAP_UNTIMED_ || !wrap_ns || !~mask ? 0 : (span - 1 - counts) / (mask + 1);

    if (wraps && wanted_ns > phcsync_scale_(counts, rate)) {
        uint64_t passed = (uint64_t)((wanted_ns - phcsync_scale_(counts, rate)) / wrap_ns);

        passed = phcsync_min_(passed, wraps);
        counts += passed * (mask + 1);
        wraps -= passed;
    }
    for (uint64_t i = 0; i < 2 && i <= wraps; i++, counts += mask + 1) {
        phcsync_u128_ line_ns = (phcsync_u128_)counts * rate >> PHCSYNC_RATE_BITS_;
        uint64_t at_ns = line_ns < length_ns ? (uint64_t)line_ns : length_ns;
        uint64_t deviation_ns = PHCSYNC_GAP_MARGIN_NS_ + at_ns / PHCSYNC_GAP_MARGIN_DIVISOR_;
        uint64_t low_ns = at_ns - phcsync_min_(deviation_ns, at_ns);
        uint64_t high_ns = timing == PHCSYNC_GAP_UNTIMED_
                               ? length_ns
                               : at_ns + phcsync_min_(deviation_ns, length_ns - at_ns);

        at_ns = phcsync_min_(phcsync_max_(wanted_ns, low_ns), high_ns);

        int64_t time_ns = (int64_t)(is_from_end ? until_ns - at_ns : since_ns + at_ns);
        uint64_t distance_ns = phcsync_distance_((uint64_t)time_ns, (uint64_t)window->near_ns);

        if (phcsync_is_in_window_(window, time_ns, 0, range) &&
            distance_ns < best->gap_distance_ns) {
            best->gap_distance_ns = distance_ns;
            best->gap_ns = time_ns;
        }
    }
}

/* Adds a gap's possible occurrences to the selection. Most gaps are ruled out by their times
 * alone. Call it after searching the runs, so that it can skip a gap that is farther away than
 * the best candidate. */
PHCSYNC_INLINE_ void phcsync_search_gap_(const struct phcsync_gap_ *gap, uint64_t mask,
                                         const phcsync_window_ *window, uint64_t stamp,
                                         phcsync_selection_ *best, phcsync_valid_range_ *range)
{
    int64_t time_ns = phcsync_clamp_(window->near_ns, (int64_t)PHCSYNC_LOAD_(gap->since_ns),
                                     (int64_t)PHCSYNC_LOAD_(gap->until_ns));
    uint64_t distance_ns = phcsync_distance_((uint64_t)time_ns, (uint64_t)window->near_ns);

    if (window->rule != PHCSYNC_RECORDED_ && phcsync_is_in_window_(window, time_ns, 0, NULL) &&
        (window->rule != PHCSYNC_NEAREST_ ||
         phcsync_is_nearer_(range, distance_ns, best->distance_ns)))
        phcsync_add_gap_candidates_(gap, mask, window, stamp, best, range);
}

/* Judges a finished search. Returns 0 if its best candidate is the answer, and otherwise the
 * status. */
PHCSYNC_INLINE_ int phcsync_selection_status_(const phcsync_window_ *window,
                                              const phcsync_selection_ *best,
                                              phcsync_valid_range_ *range)
{
    int is_ambiguous =
        window->rule == PHCSYNC_NEAREST_
            ? !best->refusal && phcsync_is_nearer_(range, best->gap_distance_ns, best->distance_ns)
            : best->has_time && (best->has_conflict || best->gap_distance_ns != UINT64_MAX);

    return is_ambiguous ? PHCSYNC_AMBIGUOUS : best->refusal;
}

/* Adds the candidates of all a timeline's runs and gaps to the selection. If the live line can't
 * be used (`live_refusal` is not 0), all time since the ring's last segment counts as a gap in
 * which the counter may have shown any value. */
PHCSYNC_NOINLINE_ void phcsync_search_timeline_(const phcsync_view_ *view,
                                                const phcsync_window_ *window, uint64_t stamp,
                                                int live_refusal, phcsync_selection_ *best,
                                                phcsync_valid_range_ *range)
{
    const phcsync_clock *clock = view->clock;
    const struct phcsync_state_ *state = view->state;
    const uint64_t runs = phcsync_run_count_(state), mask = clock->wrap_mask_;

    for (uint64_t i = 0; i < runs; i++) {
        phcsync_run_source_ source = {phcsync_locate_,
                                      view,
                                      i,
                                      PHCSYNC_LOAD_(state->runs[i].first),
                                      PHCSYNC_LOAD_(state->runs[i].span),
                                      mask};

        phcsync_search_run_(&source, window, stamp, best, range);
    }
    for (uint64_t row = runs, end = runs ? phcsync_gaps_end_(state, runs - 1) : 0; row < end; row++)
        phcsync_search_gap_(phcsync_gap_at_(state, row), mask, window, stamp, best, range);
    if (live_refusal) {
        const struct phcsync_segment_ *last =
            &clock->ring_[(PHCSYNC_LOAD_(state->count) - 1) & clock->slot_mask_];
        /* This gap has every position, and lasts from the last segment's end for ever. */
        struct phcsync_gap_ since = {
            0,         UINT64_MAX, (uint64_t)phcsync_last_time_ns_(last) + 1,
            INT64_MAX, 0,          PHCSYNC_GAP_UNTIMED_};

        phcsync_search_gap_(&since, mask, window, stamp, best, range);
    }
}

/* ---- The full lookup ---- */

/* Returns whether the newest burst is more than the holdover limit from now_ns, in either
 * direction. */
PHCSYNC_INLINE_ int phcsync_is_stale_(const struct phcsync_state_ *state, uint64_t now_ns)
{
    uint64_t holdover_ns = PHCSYNC_LOAD_(state->holdover_ns);

    return now_ns - PHCSYNC_LOAD_(state->newest_ns) + holdover_ns > 2 * holdover_ns;
}

/* Returns 0 if answers that are not final can be given, and otherwise STALE or NOT_READY. */
PHCSYNC_INLINE_ int phcsync_live_refusal_(const struct phcsync_state_ *state, uint64_t now_ns)
{
    if (PHCSYNC_LOAD_(state->newest_ns) && phcsync_is_stale_(state, now_ns))
        return PHCSYNC_STALE;
    return PHCSYNC_LOAD_(state->ready) ? 0 : PHCSYNC_NOT_READY;
}

/* The arguments of a lookup in one state, for phcsync_lookup_reading_. */
typedef struct {
    const phcsync_view_ *view;
    const phcsync_window_ *window;
    int live_refusal;
} phcsync_reading_search_;

/* Returns a window in which the occurrence nearest to a location wins. */
PHCSYNC_INLINE_ phcsync_window_ phcsync_window_beside_(const phcsync_location_ *location)
{
    phcsync_window_ window = {INT64_MIN, INT64_MAX, (int64_t)phcsync_time_at_(location),
                              PHCSYNC_NEAREST_};

    return window;
}

/* The phcsync_reading_finder_ for shared memory. */
PHCSYNC_NOINLINE_ int phcsync_lookup_reading_(void *arguments, uint64_t reading,
                                              const phcsync_location_ *beside,
                                              phcsync_location_ *location)
{
    const phcsync_reading_search_ *search = (const phcsync_reading_search_ *)arguments;

    if (!beside && !search->window)
        return phcsync_lookup_latest_(search->view, reading, location, NULL);

    phcsync_window_ window = beside ? phcsync_window_beside_(beside) : *search->window;
    phcsync_selection_ best = phcsync_empty_selection_(location);

    phcsync_search_timeline_(search->view, &window, reading, search->live_refusal, &best, NULL);
    return phcsync_selection_status_(&window, &best, NULL);
}

/* Does the work of phcsync_lookup_ for a valid stamp that has two readings. */
PHCSYNC_NOINLINE_ int phcsync_lookup_readings_(const phcsync_view_ *view, uint64_t stamp,
                                               const phcsync_window_ *window,
                                               phcsync_location_ *location,
                                               phcsync_valid_range_ *range)
{
    phcsync_reading_search_ search = {view, window,
                                      phcsync_live_refusal_(view->state, view->now_ns)};

    if (search.live_refusal && !window)
        return search.live_refusal;
    phcsync_init_range_(range, stamp, view->clock->stamp_mask_);
    phcsync_narrow_range_(range, 0, 0);

    int refusal = phcsync_span_readings_(phcsync_lookup_reading_, &search, stamp,
                                         view->clock->wrap_mask_, location);
    return search.live_refusal && (refusal || !location->final) ? search.live_refusal : refusal;
}

/* Looks up a stamp in one state, by the window's rule or, if `window` is NULL, by
 * phcsync_lookup_latest_. Returns a refusal. With a window, a final answer is given even if the
 * daemon has stopped. The caller must validate the read. */
PHCSYNC_NOINLINE_ int phcsync_lookup_(const phcsync_view_ *view, uint64_t stamp,
                                      const phcsync_window_ *window, phcsync_location_ *location,
                                      phcsync_valid_range_ *range)
{
    if (PHCSYNC_LOAD_(view->clock->header_->retired))
        return PHCSYNC_RETIRED;
    if (stamp - 1 >= view->clock->stamp_mask_)
        return PHCSYNC_OUT_OF_RANGE;
    if (phcsync_has_two_readings_(view->clock, stamp))
        return phcsync_lookup_readings_(view, stamp, window, location, range);

    int live_refusal = phcsync_live_refusal_(view->state, view->now_ns);

    phcsync_init_range_(range, stamp, view->clock->stamp_mask_);
    if (!window)
        return live_refusal ? live_refusal : phcsync_lookup_latest_(view, stamp, location, range);

    phcsync_selection_ best = phcsync_empty_selection_(location);

    phcsync_search_timeline_(view, window, stamp, live_refusal, &best, range);

    int refusal = phcsync_selection_status_(window, &best, range);
    return live_refusal && (refusal || !location->final) ? live_refusal : refusal;
}

/* Looks up a stamp under the seqlock, with no check. Returns 0 and the location, or the status. */
PHCSYNC_INLINE_ int phcsync_find_(const phcsync_clock *clock, uint64_t stamp,
                                  const phcsync_window_ *window, uint64_t now_ns,
                                  phcsync_location_ *location, phcsync_valid_range_ *range)
{
    if (!clock->header_)
        return PHCSYNC_RETIRED;
    for (;;) {
        uint64_t sequence = phcsync_read_begin_(clock);
        phcsync_view_ view = {clock, clock->states_[sequence & 1], now_ns};
        int refusal = phcsync_lookup_(&view, stamp, window, location, range);

        if (phcsync_read_valid_(clock, sequence))
            return refusal;
    }
}

/* ---- Fast paths ----
 *
 * Each returns 1 with the location that phcsync_find_ would give, or 0 if the caller must use
 * phcsync_find_. They take the present in whole seconds, because time() is cheaper than reading
 * the coarse clock. */

/* Returns whether the fast paths must leave a value to the full lookup, because it is not a stamp
 * or has two readings. That is true of any value once the clock is closed. */
PHCSYNC_INLINE_ int phcsync_needs_lookup_(const phcsync_clock *clock, uint64_t stamp)
{
    return stamp - 1 >= clock->stamp_mask_ || phcsync_has_two_readings_(clock, stamp);
}

/* Returns whether the timeline is not retired, and is not stale at any instant of the second
 * now_s. */
PHCSYNC_INLINE_ int phcsync_is_current_(const phcsync_clock *clock,
                                        const struct phcsync_state_ *state, uint64_t now_s)
{
    uint64_t distance_ns =
        phcsync_distance_(now_s * 1000000000u + 500000000u, PHCSYNC_LOAD_(state->newest_ns));

    return distance_ns + 500000000u <= PHCSYNC_LOAD_(state->holdover_ns) &&
           !PHCSYNC_LOAD_(clock->header_->retired);
}

/* Handles the usual stamp in a polling loop: it is on the live line, and no other run contains
 * it. */
PHCSYNC_INLINE_ int phcsync_try_live_line_(const phcsync_clock *clock, uint64_t stamp,
                                           uint64_t now_s, phcsync_location_ *location)
{
    if (phcsync_needs_lookup_(clock, stamp))
        return 0;

    uint64_t sequence = phcsync_read_begin_(clock);
    const struct phcsync_state_ *state = clock->states_[sequence & 1];

    phcsync_load_live_line_(state, stamp, location);
    location->offset &= clock->wrap_mask_;
    return location->offset < PHCSYNC_LOAD_(state->unique_span) &&
           phcsync_is_current_(clock, state, now_s) && phcsync_read_valid_(clock, sequence);
}

/* Handles a stamp from the newest run, before the newest burst. Unless it is recent and there is
 * only one run, the counter must have shown it only once. */
PHCSYNC_INLINE_ int phcsync_try_newest_run_(const phcsync_clock *clock, uint64_t stamp,
                                            uint64_t now_s, phcsync_location_ *location)
{
    if (phcsync_needs_lookup_(clock, stamp))
        return 0;

    uint64_t sequence = phcsync_read_begin_(clock), mask = clock->wrap_mask_;
    const struct phcsync_state_ *state = clock->states_[sequence & 1];
    uint64_t span = PHCSYNC_LOAD_(state->runs[0].span), runs = phcsync_run_count_(state);
    uint64_t last = PHCSYNC_LOAD_(state->runs[0].first) + span - 1, back = (last - stamp) & mask;
    phcsync_view_ view = {clock, state, now_s * 1000000000u};

    phcsync_prefetch_(clock, last - back); /* overlaps the cache miss with the tests below */
    if (runs > 1 || back - PHCSYNC_LOAD_(state->reach) >= PHCSYNC_LOAD_(state->recent_span)) {
        if (!runs || span - back - 1 > mask)
            return 0;
        for (uint64_t row = phcsync_max_(phcsync_gaps_end_(state, runs - 1), runs); row-- > 1;)
            if (phcsync_run_contains_(&state->runs[row], mask, stamp) &&
                (row < runs || !phcsync_needs_window_(phcsync_gap_at_(state, row))))
                return 0;
    }
    return PHCSYNC_LOAD_(state->ready) && back < span && back >= PHCSYNC_LOAD_(state->reach) &&
           phcsync_is_current_(clock, state, now_s) &&
           !phcsync_locate_(&view, 0, last - back, location) &&
           phcsync_read_valid_(clock, sequence);
}

#endif
