/* The inverse lookup: finds the position at which the system clock showed a given time.
 *
 * Time rises with the position, except where the system clock was stepped back. So each run is
 * cut at its backward steps into "sections", in which time never decreases, and each section
 * that covers the time is inverted. That gives one candidate for each such section, and the
 * answer is ambiguous if there are several.
 *
 * The first half of the file works on any store of segments, and the Python extension uses it
 * for history files too. The second half applies it to shared memory, where
 * phcsync_inverse_lookup_ is the entry point. */
#ifndef PHCSYNC_INVERSE_H_
#define PHCSYNC_INVERSE_H_

#include "check.h"

/* The `now_ns` of an inverse lookup's view. The time asked for may be in the future, so no
 * position may be refused for that. */
#define PHCSYNC_END_OF_TIME_ (INT64_MAX - PHCSYNC_COARSE_LAG_NS_)

/* Segments have nearly equal rates, so two or three guesses find a time unless a forward step is
 * in the way. After PHCSYNC_GUESSES_ the search bisects. A lookup stores at most
 * PHCSYNC_MAX_CANDIDATES_. */
enum { PHCSYNC_GUESSES_ = 8, PHCSYNC_MAX_CANDIDATES_ = 8 };

/* A range of positions in one run, in which time never decreases. */
typedef struct {
    uint64_t run, first, span;
    uint64_t epoch;             /* sections of one epoch give the same time for the same position */
    uint64_t mask;              /* turns a position into its stamp; 0 if the width is not known */
    int64_t since_ns, until_ns; /* the times that it covers, both included */
    /* The times that may have been repeated, though no segment shows it, in the backward step
     * before this section. repeat_until_ns is excluded. */
    int64_t repeat_since_ns, repeat_until_ns;
} phcsync_section_;

/* A position at which the system clock showed the time, with its section's epoch and mask. */
typedef struct {
    phcsync_location_ location;
    uint64_t epoch, mask;
} phcsync_candidate_;

/* An inverse lookup. The caller sets the first three fields, and the rest are the result. */
typedef struct {
    int64_t time_ns;
    uint64_t tolerance_ns; /* a section that ends this close to the time offers its end */
    /* NULL, or a valid range in nanoseconds, which the lookup narrows to the times around time_ns
     * for which it would choose the same sections. */
    phcsync_valid_range_ *range;
    int may_be_repeated; /* there may be a candidate that no segment shows */
    size_t count;        /* of candidates found, which may be more than are stored */
    phcsync_candidate_ candidates[PHCSYNC_MAX_CANDIDATES_];
} phcsync_inverse_;

/* Locates the first of the `span` positions from `first` whose time is time_ns or later. Returns
 * the locator's refusal, or OUT_OF_RANGE if there is no such position. It starts at the offset
 * `at`, and takes each guess from the line of the segment that the last guess found, which is
 * Newton's method. */
PHCSYNC_INLINE_ int phcsync_invert_(phcsync_locator_ *locate, const void *store, uint64_t run,
                                    uint64_t first, uint64_t span, uint64_t at, int64_t time_ns,
                                    phcsync_location_ *location)
{
    uint64_t low = 0, high = span; /* the result is in this range; `span` means none */

    for (int tries = 1;; tries++) {
        int refusal = locate(store, run, first + at, location);

        if (low >= high)
            return high < span ? refusal : PHCSYNC_OUT_OF_RANGE;
        if ((int64_t)phcsync_time_at_(location) < time_ns)
            low = at + 1;
        else if (location->offset &&
                 (int64_t)phcsync_time_on_(&location->segment, location->offset - 1) < time_ns)
            return refusal;
        else
            high = at;
        if (low >= high)
            at = phcsync_min_(high, span - 1);
        else if (tries >= PHCSYNC_GUESSES_)
            at = low + (high - low) / 2;
        else
            at = phcsync_offset_for_time_(&location->segment, at - location->offset, time_ns, low,
                                          high - 1);
    }
}

/* Returns whether a forward step passed over the time. If so, the first location after the time
 * is later by more than its bound, one count and the tolerance. */
PHCSYNC_INLINE_ int phcsync_is_skipped_(const phcsync_location_ *location, int64_t time_ns,
                                        uint64_t tolerance_ns)
{
    uint64_t late_ns = phcsync_time_at_(location) - (uint64_t)time_ns;

    return late_ns >
           tolerance_ns + location->segment.bound_ns + phcsync_scale_(1, location->segment.rate);
}

/* Returns the length of the interval, at the end of a section, in which the system clock was
 * stepped by step_ns. That interval consists of the trailing segments whose bounds cover the
 * step. */
PHCSYNC_INLINE_ uint64_t phcsync_step_interval_ns_(phcsync_locator_ *locate, const void *store,
                                                   const phcsync_section_ *section,
                                                   uint64_t step_ns)
{
    uint64_t left = section->span, length_ns = 0;
    phcsync_location_ location;

    for (int i = 0; left && i < PHCSYNC_MAX_PROVISIONAL_; i++) {
        if (locate(store, section->run, section->first + left - 1, &location) ||
            location.segment.bound_ns < step_ns ||
            (location.final && (uint8_t)location.segment.tags != PHCSYNC_STEPPED))
            break;
        length_ns += phcsync_scale_(location.offset + 1, location.segment.rate) + 1;
        left -= phcsync_min_(left, location.offset + 1);
    }
    return length_ns;
}

/* Fills in the times that a section covers, and those that a backward step before it may have
 * repeated. `before` is the previous section, whose span is 0 if there is none. */
PHCSYNC_INLINE_ void phcsync_measure_section_(phcsync_locator_ *locate, const void *store,
                                              const phcsync_section_ *before,
                                              phcsync_section_ *section)
{
    phcsync_location_ location;

    locate(store, section->run, section->first + section->span - 1, &location);
    section->until_ns = (int64_t)phcsync_time_at_(&location);
    locate(store, section->run, section->first, &location);
    section->since_ns = (int64_t)phcsync_time_at_(&location);
    section->repeat_since_ns = section->repeat_until_ns = 0;
    if (!before->span || before->epoch != section->epoch ||
        before->first + before->span != section->first)
        return;
    if (section->since_ns >= before->until_ns) { /* times between the sections go to the later */
        section->since_ns = (int64_t)((uint64_t)before->until_ns + 1);
        return;
    }
    /* The step happened somewhere in its interval, whose segments all use the time from before
     * the step. So the times that the interval has by the stepped clock may have occurred twice,
     * though no segment shows it. Any that the interval's own segments also have are excluded
     * here, because their bounds cover the step. */
    uint64_t step_back_ns = (uint64_t)before->until_ns - (uint64_t)section->since_ns;
    uint64_t length_ns = phcsync_step_interval_ns_(locate, store, before, step_back_ns);

    section->repeat_since_ns = (int64_t)((uint64_t)section->since_ns - length_ns);
    section->repeat_until_ns =
        (int64_t)((uint64_t)before->until_ns - phcsync_max_(length_ns, step_back_ns));
}

/* Limits the lookup's valid range so that it does not cross from `edge_ns - 1` to `edge_ns`. */
PHCSYNC_INLINE_ void phcsync_clip_times_(const phcsync_inverse_ *inverse, uint64_t edge_ns)
{
    phcsync_clip_range_(inverse->range, (uint64_t)inverse->time_ns, edge_ns, UINT64_MAX);
}

/* Adds the section's candidate to the lookup, if the section covers the time and the candidate
 * is not a duplicate. It also notes whether the time may have been repeated unseen. */
PHCSYNC_INLINE_ void phcsync_search_section_(phcsync_locator_ *locate, const void *store,
                                             const phcsync_section_ *section,
                                             phcsync_inverse_ *inverse)
{
    int64_t since_ns = section->since_ns, until_ns = section->until_ns, time_ns = inverse->time_ns;
    phcsync_candidate_ candidate;

    inverse->may_be_repeated |=
        section->repeat_since_ns <= time_ns && time_ns < section->repeat_until_ns;
    phcsync_clip_times_(inverse, (uint64_t)section->repeat_since_ns);
    phcsync_clip_times_(inverse, (uint64_t)section->repeat_until_ns);
    phcsync_clip_times_(inverse, (uint64_t)since_ns - inverse->tolerance_ns);
    phcsync_clip_times_(inverse, (uint64_t)until_ns + inverse->tolerance_ns + 1);
    time_ns = phcsync_clamp_(time_ns, since_ns, until_ns);
    if (since_ns > until_ns ||
        phcsync_distance_((uint64_t)time_ns, (uint64_t)inverse->time_ns) > inverse->tolerance_ns)
        return;

    phcsync_u128_ part =
        (phcsync_u128_)((uint64_t)time_ns - (uint64_t)since_ns) * (section->span - 1);
    uint64_t at = (uint64_t)(part / phcsync_max_((uint64_t)until_ns - (uint64_t)since_ns, 1));

    if (phcsync_invert_(locate, store, section->run, section->first, section->span, at, time_ns,
                        &candidate.location)) {
        inverse->may_be_repeated = 1;
        return;
    }
    if (phcsync_is_skipped_(&candidate.location, time_ns, inverse->tolerance_ns)) {
        phcsync_narrow_range_(inverse->range, 0, 0); /* it may have a candidate for the next time */
        return;
    }
    /* Copies of a run give the same candidate. A fast counter has several counts in a
     * nanosecond, so positions less than a nanosecond apart count as the same. */
    for (size_t i = 0; i < inverse->count && i < PHCSYNC_MAX_CANDIDATES_; i++) {
        const phcsync_candidate_ *other = &inverse->candidates[i];
        uint64_t distance = phcsync_distance_(phcsync_position_(&other->location),
                                              phcsync_position_(&candidate.location));

        if (other->epoch == section->epoch && distance < UINT32_MAX &&
            !phcsync_scale_(distance, candidate.location.segment.rate)) {
            phcsync_narrow_range_(inverse->range, 0, 0); /* they may differ at the next time */
            return;
        }
    }
    candidate.epoch = section->epoch;
    candidate.mask = section->mask;
    if (inverse->count++ < PHCSYNC_MAX_CANDIDATES_)
        inverse->candidates[inverse->count - 1] = candidate;
}

/* Fills in a caller's answer from a location at or just after time_ns, and returns `refusal`.
 * The bound is widened by how much later the location is. */
PHCSYNC_INLINE_ int phcsync_fill_stamp_(int refusal, const phcsync_location_ *location,
                                        uint64_t mask, int64_t time_ns, phcsync_stamp *out)
{
    phcsync_time at;

    phcsync_fill_answer_(refusal, location, &at);
    out->reserved[0] = out->reserved[1] = out->stamp = 0;
    out->bound_ns = at.bound_ns;
    out->status = at.status;
    out->epoch = at.epoch;
    if (refusal)
        return refusal;

    uint64_t late_ns = (uint64_t)at.time_ns - (uint64_t)time_ns;

    out->stamp = phcsync_position_(location) & mask;
    if (!out->stamp) { /* 0 would mean no stamp, so give the next value */
        out->stamp = 1;
        late_ns += phcsync_scale_(1, location->segment.rate) + 1;
    }
    out->bound_ns = (int64_t)phcsync_min_((uint64_t)at.bound_ns + late_ns, INT64_MAX);
    return 0;
}

/* Fills in a caller's answer from a finished inverse lookup and the refusal that it returned.
 * Returns 0 if there is exactly one candidate and its stamp is known, and otherwise the status. */
PHCSYNC_INLINE_ int phcsync_inverse_answer_(int refusal, const phcsync_inverse_ *inverse,
                                            phcsync_stamp *out)
{
    const phcsync_candidate_ *candidate = &inverse->candidates[0];

    if (!refusal && (inverse->count > 1 || inverse->may_be_repeated))
        refusal = PHCSYNC_AMBIGUOUS;
    else if (!refusal && !candidate->mask)
        refusal = PHCSYNC_OUT_OF_RANGE;
    return phcsync_fill_stamp_(refusal, &candidate->location, refusal ? 0 : candidate->mask,
                               inverse->time_ns, out);
}

/* ---- The inverse lookup in shared memory ----
 *
 * A timeline does not list its backward steps. So a reader examines each segment once, and keeps
 * an index in its own phcsync_clock. Threads share the index with no lock: its entries only ever
 * increase, and an entry that is too high only makes a search longer. */

/* A run's segments in order: those in the ring and, for the newest run, the provisional segments
 * and the live line. */
typedef struct {
    const phcsync_view_ *view;
    uint64_t begin;   /* the ring's number for the first */
    uint64_t settled; /* how many are in the ring */
    uint64_t count;   /* how many there are in all */
} phcsync_segment_list_;

/* Returns the list of a run's segments. */
PHCSYNC_INLINE_ phcsync_segment_list_ phcsync_list_run_(const phcsync_view_ *view, uint64_t run)
{
    const struct phcsync_state_ *state = view->state;
    uint64_t begin = PHCSYNC_LOAD_(state->runs[run].begin);
    uint64_t settled =
        phcsync_min_(PHCSYNC_LOAD_(state->runs[run].end) - begin, view->clock->slot_mask_);
    phcsync_segment_list_ list = {view, begin, settled, settled};

    if (run == 0 && PHCSYNC_LOAD_(state->ready))
        list.count +=
            phcsync_min_(PHCSYNC_LOAD_(state->provisional_count), PHCSYNC_MAX_PROVISIONAL_) + 1;
    return list;
}

/* Returns segment `i` of the list, in shared memory. */
PHCSYNC_INLINE_ const struct phcsync_segment_ *phcsync_list_at_(const phcsync_segment_list_ *list,
                                                                uint64_t i)
{
    const phcsync_view_ *view = list->view;

    if (i < list->settled)
        return &view->clock->ring_[(list->begin + i) & view->clock->slot_mask_];
    return i + 1 < list->count ? &view->state->provisional[i - list->settled] : &view->state->live;
}

/* Returns whether segment `i` begins at an earlier time than the one before it ends. */
PHCSYNC_INLINE_ int phcsync_steps_back_at_(const phcsync_segment_list_ *list, uint64_t i)
{
    return (int64_t)PHCSYNC_LOAD_(phcsync_list_at_(list, i)->time_ns) <
           phcsync_last_time_ns_(phcsync_list_at_(list, i - 1));
}

/* Returns the clock's index, for writing. It is a cache that changes no answer, so callers may
 * treat the clock as const. */
PHCSYNC_INLINE_ struct phcsync_step_index_ *phcsync_step_index_of_(const phcsync_clock *clock)
{
    return (struct phcsync_step_index_ *)(uintptr_t)&clock->step_index_;
}

/* Returns the index's entry for the block of the ring that holds segment `i` of the list. */
PHCSYNC_INLINE_ int64_t *phcsync_block_entry_(const phcsync_segment_list_ *list, uint64_t i)
{
    uint64_t block = (list->begin + i) / PHCSYNC_BLOCK_SEGMENTS_;

    return &phcsync_step_index_of_(list->view->clock)->newest[block % PHCSYNC_BLOCKS_];
}

/* Atomically raises a word to `value`, if it is lower. */
PHCSYNC_INLINE_ void phcsync_atomic_max_(int64_t *word, int64_t value)
{
    int64_t old = PHCSYNC_LOAD_(*word);

    while (old < value &&
           !__atomic_compare_exchange_n(word, &old, value, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        ;
}

/* Brings the index up to date with a state, by examining the segments that it has not yet seen.
 *
 * `sequence` and `count` say how much the other entries cover. So they are stored after those
 * entries, with release, and only if the read was consistent; and they are loaded before them,
 * with acquire. */
PHCSYNC_NOINLINE_ void phcsync_index_steps_(const phcsync_view_ *view, uint64_t sequence)
{
    struct phcsync_step_index_ *steps = phcsync_step_index_of_(view->clock);
    uint64_t seen = __atomic_load_n(&steps->count, __ATOMIC_ACQUIRE);
    uint64_t count = PHCSYNC_LOAD_(view->state->count);
    int64_t peak_ns = 0;

    for (uint64_t run = 0, runs = phcsync_run_count_(view->state); run < runs; run++) {
        phcsync_segment_list_ list = phcsync_list_run_(view, run);
        uint64_t known = seen > list.begin ? phcsync_min_(seen - list.begin, list.settled) : 0;

        for (uint64_t i = phcsync_max_(known, 1); i <= list.count; i++) {
            if (i < list.count ? !phcsync_steps_back_at_(&list, i) : run == 0)
                continue;
            int64_t last_ns = phcsync_last_time_ns_(phcsync_list_at_(&list, i - 1));
            peak_ns = last_ns > peak_ns ? last_ns : peak_ns;
            if (i < list.settled)
                phcsync_atomic_max_(phcsync_block_entry_(&list, i), (int64_t)(list.begin + i));
        }
    }
    if (!phcsync_read_valid_(view->clock, sequence))
        return;
    phcsync_atomic_max_(&steps->peak_ns, peak_ns);
    __atomic_store_n(&steps->count, count, __ATOMIC_RELEASE);
    __atomic_store_n(&steps->sequence, sequence + 1, __ATOMIC_RELEASE);
}

/* Returns the first segment from `i` on that begins at a backward step, or the list's count if
 * there is none. It skips the blocks in which the index shows none. */
PHCSYNC_INLINE_ uint64_t phcsync_next_step_back_(const phcsync_segment_list_ *list, uint64_t i)
{
    while (i < list->count) {
        uint64_t number = list->begin + i;

        if (i < list->settled && PHCSYNC_LOAD_(*phcsync_block_entry_(list, i)) < (int64_t)number)
            i = phcsync_min_(i + PHCSYNC_BLOCK_SEGMENTS_ - number % PHCSYNC_BLOCK_SEGMENTS_,
                             list->settled);
        else if (phcsync_steps_back_at_(list, i))
            break;
        else
            i++;
    }
    return i;
}

/* phcsync_locate_ as a real function, so that the slow path does not inline it several times. */
PHCSYNC_NOINLINE_ int phcsync_locate_noinline_(const void *view, uint64_t run, uint64_t position,
                                               phcsync_location_ *location)
{
    return phcsync_locate_(view, run, position, location);
}

/* Cuts every run into sections, oldest first, and searches each for the time. */
PHCSYNC_NOINLINE_ void phcsync_invert_all_(const phcsync_view_ *view, phcsync_inverse_ *inverse)
{
    phcsync_section_ before = {0, 0, 0, 0, 0, 0, 0, 0, 0}, section = before;

    section.mask = view->clock->wrap_mask_;
    for (section.run = phcsync_run_count_(view->state); section.run--;) {
        const struct phcsync_run_ *run = &view->state->runs[section.run];
        uint64_t end = PHCSYNC_LOAD_(run->first) + PHCSYNC_LOAD_(run->span);
        phcsync_segment_list_ list = phcsync_list_run_(view, section.run);

        for (uint64_t i = 0; i < list.count; before = section) {
            section.first = PHCSYNC_LOAD_(phcsync_list_at_(&list, i)->first);
            section.epoch = PHCSYNC_LOAD_(phcsync_list_at_(&list, i)->span_epoch) >> 32;
            i = phcsync_next_step_back_(&list, i + 1);
            section.span =
                (i < list.count ? PHCSYNC_LOAD_(phcsync_list_at_(&list, i)->first) : end) -
                section.first;
            phcsync_measure_section_(phcsync_locate_noinline_, view, &before, &section);
            phcsync_search_section_(phcsync_locate_noinline_, view, &section, inverse);
        }
    }
}

/* The fast path for a time after the index's `peak_ns`. Only the newest section can have such a
 * time, and all positions before that section are earlier, so the newest run can be inverted
 * whole. Returns 1 with the one candidate, or 0 if the caller must search every section. */
PHCSYNC_INLINE_ int phcsync_invert_newest_(const phcsync_view_ *view, phcsync_inverse_ *inverse)
{
    const struct phcsync_state_ *state = view->state;
    uint64_t first = PHCSYNC_LOAD_(state->runs[0].first), span = PHCSYNC_LOAD_(state->runs[0].span);
    phcsync_candidate_ *candidate = &inverse->candidates[0];
    struct phcsync_segment_ live;

    phcsync_load_segment_(&live, &state->live);
    uint64_t at =
        phcsync_offset_for_time_(&live, live.first - first, inverse->time_ns, 0, span - 1);
    int64_t peak_ns = PHCSYNC_LOAD_(view->clock->step_index_.peak_ns);

    phcsync_clip_times_(inverse, (uint64_t)peak_ns + inverse->tolerance_ns + 1);
    if ((phcsync_i128_)inverse->time_ns - inverse->tolerance_ns <= peak_ns ||
        !PHCSYNC_LOAD_(state->ready) ||
        phcsync_invert_(phcsync_locate_, view, 0, first, span, at, inverse->time_ns,
                        &candidate->location) ||
        phcsync_position_(&candidate->location) == first ||
        phcsync_is_skipped_(&candidate->location, inverse->time_ns, 0))
        return 0;
    candidate->mask = view->clock->wrap_mask_;
    inverse->count = 1;
    return 1;
}

/* Widens the bound of a candidate by a check. Unlike a stamp's location, it may be in the
 * future. Returns 0, or the status that refuses it. If there is a `range`, it and the location's
 * `after` are limited to the times that the check treats alike. */
PHCSYNC_INLINE_ int phcsync_check_time_(const struct phcsync_state_ *state,
                                        const phcsync_pair_ *pair, const phcsync_check_ *check,
                                        phcsync_location_ *location, phcsync_valid_range_ *range)
{
    uint64_t time_ns = phcsync_time_at_(location), live_ns = PHCSYNC_LOAD_(state->live.time_ns);
    /* Whether the system clock has been stepped or slewed, and the daemon has yet to see it. */
    int has_deviated = check->deviation_ns >
                       2 * check->error_ns + PHCSYNC_LOAD_(state->live.bound_ns) + check->grown_ns;

    if (has_deviated || (!location->final && phcsync_later_by_(time_ns, check->line_ns)))
        phcsync_narrow_range_(range, 0, 0);
    else if (range && !location->final)
        location->after = phcsync_offset_for_time_(
                              &location->segment, 0, (int64_t)(check->line_ns + 1),
                              location->offset + 1, location->offset + 1 + location->after) -
                          location->offset - 1;
    if (location->final) /* a backward step repeats the times that it went over */
        return has_deviated && phcsync_later_by_(check->line_ns, pair->realtime_ns) &&
                       phcsync_later_by_(time_ns + check->deviation_ns, live_ns)
                   ? PHCSYNC_AMBIGUOUS
                   : 0;
    if (has_deviated) /* it may go on deviating, at a rate that is not yet known */
        location->segment.bound_ns += phcsync_max_(phcsync_later_by_(time_ns, pair->realtime_ns),
                                                   phcsync_later_by_(time_ns, check->line_ns)) /
                                      PHCSYNC_SLEW_DIVISOR_;
    if (!check->line_ns || !phcsync_later_by_(time_ns, check->line_ns))
        return phcsync_apply_check_(state, check, location, NULL);
    location->segment.bound_ns += check->deviation_ns;
    return 0;
}

/* Finds the candidates for `inverse->time_ns` in shared memory, under the seqlock. They are
 * checked if there is a pair. Returns 0 if there is at least one and none is refused, and
 * otherwise the status. */
PHCSYNC_INLINE_ int phcsync_inverse_lookup_(const phcsync_clock *clock, const phcsync_pair_ *pair,
                                            phcsync_inverse_ *inverse)
{
    uint64_t sequence;
    int refusal;

    if (!clock->header_)
        return PHCSYNC_RETIRED;
    do {
        sequence = phcsync_read_begin_(clock);
        phcsync_view_ view = {clock, clock->states_[sequence & 1], PHCSYNC_END_OF_TIME_};
        phcsync_check_ check = phcsync_optional_check_(view.state, pair);
        int live_refusal = phcsync_live_refusal_(view.state, check.now_ns);

        if (PHCSYNC_LOAD_(clock->header_->retired))
            return PHCSYNC_RETIRED;
        if (__atomic_load_n(&clock->step_index_.sequence, __ATOMIC_ACQUIRE) != sequence + 1)
            phcsync_index_steps_(&view, sequence);
        inverse->count = 0;
        inverse->may_be_repeated = 0;
        if (!phcsync_invert_newest_(&view, inverse))
            phcsync_invert_all_(&view, inverse);
        refusal = inverse->count ? 0 : live_refusal ? live_refusal : PHCSYNC_OUT_OF_RANGE;
        for (size_t i = 0; !refusal && i < inverse->count && i < PHCSYNC_MAX_CANDIDATES_; i++) {
            phcsync_location_ *location = &inverse->candidates[i].location;

            if (live_refusal && !location->final)
                refusal = live_refusal;
            else if (pair)
                refusal = phcsync_check_time_(view.state, pair, &check, location, inverse->range);
        }
    } while (!phcsync_read_valid_(clock, sequence));
    return refusal;
}

/* The fast path for a scheduled send: a time on the live line, after `peak_ns`, with the index
 * up to date. Returns 1 with the location that phcsync_inverse_lookup_ would give, or 0 if the
 * caller must use that. */
PHCSYNC_INLINE_ int phcsync_try_live_inverse_(const phcsync_clock *clock, int64_t time_ns,
                                              const phcsync_pair_ *pair,
                                              phcsync_location_ *location)
{
    if (!clock->header_)
        return 0;

    uint64_t sequence = phcsync_read_begin_(clock);
    const struct phcsync_state_ *state = clock->states_[sequence & 1];
    phcsync_view_ view = {clock, state, PHCSYNC_END_OF_TIME_};
    phcsync_check_ check = phcsync_make_check_(state, pair);
    struct phcsync_segment_ live;

    phcsync_load_segment_(&live, &state->live);
    if (__atomic_load_n(&clock->step_index_.sequence, __ATOMIC_ACQUIRE) != sequence + 1 ||
        time_ns <= PHCSYNC_LOAD_(clock->step_index_.peak_ns) || time_ns <= (int64_t)live.time_ns ||
        !PHCSYNC_LOAD_(state->ready) ||
        !phcsync_is_current_(clock, state, check.now_ns / 1000000000u))
        return 0;

    uint64_t offset = phcsync_offset_for_time_(&live, 0, time_ns, 0, UINT64_MAX);

    return offset < PHCSYNC_LOAD_(state->reach) &&
           !phcsync_extrapolate_(&view, live.first + offset, location) &&
           !phcsync_check_time_(state, pair, &check, location, NULL) &&
           phcsync_read_valid_(clock, sequence);
}

#endif
