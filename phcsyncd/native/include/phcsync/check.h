/* Checks answers against the system clock, so that bounds hold through a step or a slew that the
 * daemon has not yet seen.
 *
 * The daemon publishes the system line, which predicts CLOCK_REALTIME from RAW. A check reads
 * both clocks, measures how far CLOCK_REALTIME is from that line, and adds the distance to the
 * bound of any answer that is not final. model/bound.py explains why that is enough.
 *
 * A check costs three clock reads, so the second half of this file caches the last one for the
 * other stamps of a poll. phcsync_convert_cached_, at the end, is the path that phcsync_convert
 * takes. */
#ifndef PHCSYNC_CHECK_H_
#define PHCSYNC_CHECK_H_

#include "lookup.h"

/* A reading of CLOCK_REALTIME, and the host's RAW at the same instant to within error_ns. */
typedef struct {
    uint64_t realtime_ns, raw_ns, error_ns;
} phcsync_pair_;

/* Reads CLOCK_REALTIME between two reads of RAW, and retries once if it was interrupted. The
 * time namespace's shift is taken off RAW, because the daemon publishes the host's. */
PHCSYNC_INLINE_ phcsync_pair_ phcsync_read_pair_(const phcsync_clock *clock)
{
    uint64_t realtime_ns, before_ns, after_ns = phcsync_clock_ns_(PHCSYNC_RAW_);
    int tries = 2;

    do {
        before_ns = after_ns;
        realtime_ns = phcsync_clock_ns_(PHCSYNC_REALTIME_);
        after_ns = phcsync_clock_ns_(PHCSYNC_RAW_);
    } while (after_ns - before_ns > PHCSYNC_PREEMPTED_NS_ && --tries);
    uint64_t half_ns = (after_ns - before_ns) / 2;
    phcsync_pair_ pair = {realtime_ns, before_ns + half_ns - clock->raw_shift_ns_,
                          half_ns + 2}; /* both clocks round down */
    return pair;
}

/* The result of comparing a pair with one state's system line. */
typedef struct {
    /* The line's time at the pair, or 0 if there is no line. It is computed from RAW, so it orders
     * the pair against the live line's stamps whatever was done to the system clock. */
    uint64_t line_ns;
    uint64_t now_ns;       /* the later of that and CLOCK_REALTIME; no event so far is later */
    uint64_t error_ns;     /* the pair's own error */
    uint64_t deviation_ns; /* the most that the system clock can have been from the line */
    uint64_t grown_ns;     /* how much the live line's bound had grown by the time of the pair */
} phcsync_check_;

/* adjtimex can change the system clock's rate by a fifth, from its slowest tick to its fastest.
 * So in any interval, a slew moves the clock from its line by less than the interval divided by
 * this. */
enum { PHCSYNC_SLEW_DIVISOR_ = 4 };

/* Compares a pair with a state's system line. */
PHCSYNC_INLINE_ phcsync_check_ phcsync_make_check_(const struct phcsync_state_ *state,
                                                   const phcsync_pair_ *pair)
{
    phcsync_check_ check = {PHCSYNC_LOAD_(state->system_ns), pair->realtime_ns, pair->error_ns, 0,
                            0};

    if (!check.line_ns)
        return check;
    phcsync_i128_ age_ns = (int64_t)(pair->raw_ns - PHCSYNC_LOAD_(state->newest_raw_ns));
    check.line_ns +=
        (uint64_t)(age_ns * (int64_t)PHCSYNC_LOAD_(state->system_rate) >> PHCSYNC_RATE_BITS_);
    check.now_ns += phcsync_later_by_(check.line_ns, pair->realtime_ns);
    /* Both terms are limited so that a bound stays within a signed word. */
    check.deviation_ns = phcsync_min_(
        phcsync_distance_(check.line_ns, pair->realtime_ns) + pair->error_ns, INT64_MAX / 2);

    /* A live bound grows up to its stamp, and between the stamp and the pair the system clock
     * may have come back towards its line. Growing at the faster of those two rates, up to the
     * pair, covers both and gives every live stamp the same bound. The rate is in nanoseconds
     * per nanosecond, with 32 fraction bits, rounded up. */
    uint64_t growth =
        phcsync_max_(PHCSYNC_LOAD_(state->growth) /
                         phcsync_max_(PHCSYNC_LOAD_(state->live.rate) >> 32, 1),
                     PHCSYNC_LOAD_(state->system_growth) >> (PHCSYNC_RATE_BITS_ - 32)) +
        1;
    uint64_t live_ns = phcsync_later_by_(check.line_ns, PHCSYNC_LOAD_(state->live.time_ns));

    check.grown_ns = phcsync_min_((uint64_t)((phcsync_u128_)live_ns * growth >> 32), INT64_MAX / 8);
    return check;
}

/* Makes a check if there is a pair. Otherwise the result has only `now_ns`, from the coarse
 * clock. */
PHCSYNC_INLINE_ phcsync_check_ phcsync_optional_check_(const struct phcsync_state_ *state,
                                                       const phcsync_pair_ *pair)
{
    phcsync_check_ none = {0, pair ? 0 : phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_), 0, 0, 0};

    return pair ? phcsync_make_check_(state, pair) : none;
}

/* Returns whether a location is on the live line, and not in a provisional or final segment. */
PHCSYNC_INLINE_ int phcsync_is_live_(const struct phcsync_state_ *state,
                                     const phcsync_location_ *location)
{
    return !location->final && location->segment.first == PHCSYNC_LOAD_(state->live.first);
}

/* Returns the earliest reading of CLOCK_REALTIME that may be from after the newest burst. It is
 * before that burst if the clock is behind its line, as after a step back. */
PHCSYNC_INLINE_ uint64_t phcsync_repeated_since_ns_(const struct phcsync_state_ *state,
                                                    const phcsync_check_ *check)
{
    return phcsync_later_by_(PHCSYNC_LOAD_(state->live.time_ns),
                             check && check->now_ns == check->line_ns ? check->deviation_ns : 0);
}

/* Widens a reading of CLOCK_REALTIME that may be from after a step back which the daemon has yet
 * to see. The host's bound to UTC does not include that step. */
PHCSYNC_INLINE_ void phcsync_check_itself_(const struct phcsync_state_ *state,
                                           const phcsync_check_ *check, phcsync_location_ *location)
{
    uint64_t time_ns = phcsync_time_at_(location),
             since_ns = phcsync_repeated_since_ns_(state, check);

    if (time_ns < since_ns) {
        location->after = phcsync_min_(location->after, since_ns - time_ns - 1);
        return;
    }
    location->before = phcsync_min_(location->before, time_ns - since_ns);
    location->segment.bound_ns = check->deviation_ns;
    location->segment.tags = PHCSYNC_LIVE;
    location->final = 0;
}

/* Widens the bound of a stamp's location by a check that was made after the event. A final
 * location is left alone.
 *
 * Returns 0, or NOT_READY if there is no system line, or OUT_OF_RANGE if the location is in the
 * future by more than its bound, as it is when a PHC has been stepped forward. If there is a
 * `range`, `location->after` is cut short where the stamps would be in the future. */
PHCSYNC_INLINE_ int phcsync_apply_check_(const struct phcsync_state_ *state,
                                         const phcsync_check_ *check, phcsync_location_ *location,
                                         phcsync_valid_range_ *range)
{
    if (location->final) {
        if (location->final == PHCSYNC_ITSELF_)
            phcsync_check_itself_(state, check, location);
        return 0;
    }
    if (!check->line_ns)
        return PHCSYNC_NOT_READY;
    if (phcsync_is_live_(state, location)) { /* no other location can be in the future */
        uint64_t latest_ns =
            check->now_ns + check->error_ns + location->segment.bound_ns + check->grown_ns;

        if (phcsync_later_by_(phcsync_time_at_(location), latest_ns))
            return PHCSYNC_OUT_OF_RANGE;
        if (range) {
            uint64_t future = phcsync_offset_for_time_(
                &location->segment, 0, (int64_t)(latest_ns + 1), location->offset + 1, UINT64_MAX);

            location->after = phcsync_min_(location->after, future - location->offset - 1);
        }
        location->segment.bound_ns += check->grown_ns;
        location->growth = 0;
    }
    location->segment.bound_ns += check->deviation_ns;
    return 0;
}

/* Looks up a stamp as phcsync_find_ does, and checks it against the same state. The pair must
 * have been read after the event. */
PHCSYNC_INLINE_ int phcsync_find_checked_(const phcsync_clock *clock, uint64_t stamp,
                                          const phcsync_window_ *window, const phcsync_pair_ *pair,
                                          phcsync_location_ *location, phcsync_valid_range_ *range)
{
    if (!clock->header_)
        return PHCSYNC_RETIRED;
    for (;;) {
        uint64_t sequence = phcsync_read_begin_(clock);
        const struct phcsync_state_ *state = clock->states_[sequence & 1];
        phcsync_check_ check = phcsync_make_check_(state, pair);
        int refusal = phcsync_find_(clock, stamp, window, check.now_ns, location, range);

        if (!refusal)
            refusal = phcsync_apply_check_(state, &check, location, range);
        if (phcsync_read_valid_(clock, sequence))
            return refusal;
    }
}

/* ---- Sharing one check among the stamps of a poll ----
 *
 * A check covers every event before it. But a stamp's time is known only to within its bound,
 * and the completions of a poll are often younger than that, so an event may in truth be
 * slightly later than the check. Two things could have happened in between:
 *
 * - A step. Every step changes CLOCK_REALTIME_COARSE, which is cheap to read. So a check is
 *   reused only while that clock shows what it did just before the check, which is for one
 *   kernel tick at most.
 * - A slew. The bound is widened by what the fastest slew could do up to the latest time that
 *   the event can have had. */

/* The cache of the last check. There is one for each thread in C, and one for each clock in
 * Python. */
typedef struct {
    /* The pair can be reused, for any clock, while these two values are unchanged. */
    uint64_t coarse_ns, raw_shift_ns;
    phcsync_pair_ pair;
    /* These three identify the clock and the state that the pair was last compared with. */
    const struct phcsync_header_ *header;
    uint64_t opened_ns, sequence;
    phcsync_check_ check;
    /* That state's live line, and how many stamps on it phcsync_try_live_line_ would accept. */
    struct phcsync_segment_ live;
    uint64_t fast_span;
    int is_in_use; /* set during a conversion, so that a signal handler can tell */
} phcsync_last_check_;

/* Returns whether the cached check was made for this clock. */
PHCSYNC_INLINE_ int phcsync_is_same_clock_(const phcsync_last_check_ *last,
                                           const phcsync_clock *clock)
{
    return last->header == clock->header_ && last->opened_ns == clock->opened_ns_;
}

/* Compares the cached pair with the state that `sequence` selects, and caches the result. */
PHCSYNC_INLINE_ void phcsync_update_check_(phcsync_last_check_ *last, const phcsync_clock *clock,
                                           uint64_t sequence)
{
    const struct phcsync_state_ *state = clock->states_[sequence & 1];

    last->header = clock->header_;
    last->opened_ns = clock->opened_ns_;
    last->sequence = sequence;
    last->check = phcsync_make_check_(state, &last->pair);
    phcsync_load_segment_(&last->live, &state->live);
    last->fast_span =
        last->check.line_ns && phcsync_is_current_(clock, state, last->check.now_ns / 1000000000u)
            ? PHCSYNC_LOAD_(state->unique_span)
            : 0;
}

/* Reads a new pair into the cache, and compares it with the state that `sequence` selects. */
PHCSYNC_INLINE_ void phcsync_renew_check_(phcsync_last_check_ *last, const phcsync_clock *clock,
                                          uint64_t sequence, uint64_t coarse_ns)
{
    last->coarse_ns = coarse_ns;
    last->raw_shift_ns = clock->raw_shift_ns_;
    last->pair = phcsync_read_pair_(clock);
    phcsync_update_check_(last, clock, sequence);
}

/* Widens a location on the live line by a check that an earlier call made, and returns 1.
 * Returns 0 if the stamp is later than the check, and so needs a new one. */
PHCSYNC_INLINE_ int phcsync_reuse_check_(const phcsync_check_ *check, phcsync_location_ *location)
{
    uint64_t time_ns = phcsync_time_at_(location),
             bound_ns = location->segment.bound_ns + check->grown_ns;
    uint64_t late_ns = phcsync_later_by_(time_ns + bound_ns + check->error_ns, check->line_ns);

    if ((int64_t)time_ns > (int64_t)check->line_ns)
        return 0;
    location->segment.bound_ns = bound_ns + check->deviation_ns +
                                 (late_ns + PHCSYNC_SLEW_DIVISOR_ - 1) / PHCSYNC_SLEW_DIVISOR_;
    location->growth = 0;
    return 1;
}

/* Looks up and checks a stamp as phcsync_find_checked_ does, but uses the cached check if that
 * covers the stamp, and otherwise renews it. coarse_ns must have been read after the event. */
PHCSYNC_INLINE_ int phcsync_find_cached_(const phcsync_clock *clock, phcsync_last_check_ *last,
                                         uint64_t coarse_ns, uint64_t stamp,
                                         const phcsync_window_ *window, phcsync_location_ *location)
{
    if (!clock->header_)
        return PHCSYNC_RETIRED;
    for (;;) {
        uint64_t sequence = phcsync_read_begin_(clock);
        const struct phcsync_state_ *state = clock->states_[sequence & 1];
        int is_reused = last->coarse_ns == coarse_ns && last->raw_shift_ns == clock->raw_shift_ns_,
            refusal = 0;

        if (is_reused && !(phcsync_is_same_clock_(last, clock) && last->sequence == sequence)) {
            phcsync_update_check_(last, clock, sequence);
            is_reused = !phcsync_later_by_(PHCSYNC_LOAD_(state->live.time_ns), last->check.line_ns);
        }
        if (!is_reused)
            phcsync_renew_check_(last, clock, sequence, coarse_ns);

        uint64_t now_s = last->check.now_ns / 1000000000u;

        if (window || !(phcsync_try_live_line_(clock, stamp, now_s, location) ||
                        phcsync_try_newest_run_(clock, stamp, now_s, location))) {
            phcsync_location_ found; /* separate, so that `location` can stay in registers */

            if (!(refusal = phcsync_find_(clock, stamp, window, last->check.now_ns, &found, NULL)))
                *location = found;
        }
        if (!refusal && is_reused && last->check.line_ns && phcsync_is_live_(state, location)) {
            if (!phcsync_reuse_check_(&last->check, location)) {
                phcsync_renew_check_(last, clock, sequence, coarse_ns);
                refusal = phcsync_apply_check_(state, &last->check, location, NULL);
            }
        } else if (!refusal) {
            refusal = phcsync_apply_check_(state, &last->check, location, NULL);
        }
        if (phcsync_read_valid_(clock, sequence))
            return refusal;
    }
}

/* Converts any stamp with the cache. It is out of line to keep the fast path small. */
PHCSYNC_NOINLINE_ int phcsync_convert_slow_(const phcsync_clock *clock, phcsync_last_check_ *last,
                                            uint64_t coarse_ns, uint64_t stamp,
                                            const phcsync_window_ *window, phcsync_time *out)
{
    phcsync_location_ location = {{0, 0, 0, 0, 0, 0}, 0, 0, 0, 0, 0};

    return phcsync_fill_answer_(
        phcsync_find_cached_(clock, last, coarse_ns, stamp, window, &location), &location, out);
}

/* Converts a stamp that is on the cached live line but later than the cached check, by making a
 * new check. If the state has changed meanwhile, it falls back to the slow path. */
PHCSYNC_NOINLINE_ int phcsync_convert_rechecked_(const phcsync_clock *clock,
                                                 phcsync_last_check_ *last, uint64_t stamp,
                                                 phcsync_time *out)
{
    const struct phcsync_state_ *state = clock->states_[last->sequence & 1];
    phcsync_location_ location = {
        last->live, (stamp - last->live.first) & clock->wrap_mask_, 0, 0, 0, 0};

    last->pair = phcsync_read_pair_(clock);
    last->check = phcsync_make_check_(state, &last->pair);

    int refusal = phcsync_apply_check_(state, &last->check, &location, NULL);

    if (!phcsync_read_valid_(clock, last->sequence))
        return phcsync_convert_slow_(clock, last, last->coarse_ns, stamp, NULL, out);
    return phcsync_fill_answer_(refusal, &location, out);
}

/* Converts and checks one stamp, with the answer that phcsync_find_cached_ would give. In a
 * polling loop the stamp is usually on the cached live line, and neither the state nor the
 * coarse clock has changed, so the answer comes from the cache alone. */
PHCSYNC_INLINE_ int phcsync_convert_cached_(const phcsync_clock *clock, phcsync_last_check_ *last,
                                            uint64_t stamp, const phcsync_window_ *window,
                                            phcsync_time *out)
{
    uint64_t coarse_ns = phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_);
    phcsync_location_ location = {
        last->live, (stamp - last->live.first) & clock->wrap_mask_, 0, 0, 0, 0};

    /* The first test is also true of any stamp once the clock is closed. */
    if (__builtin_expect(phcsync_needs_lookup_(clock, stamp) || window ||
                             last->coarse_ns != coarse_ns || location.offset >= last->fast_span ||
                             !phcsync_is_same_clock_(last, clock) ||
                             phcsync_read_begin_(clock) != last->sequence ||
                             PHCSYNC_LOAD_(clock->header_->retired),
                         0))
        return phcsync_convert_slow_(clock, last, coarse_ns, stamp, window, out);
    if (__builtin_expect(!phcsync_reuse_check_(&last->check, &location), 0))
        return phcsync_convert_rechecked_(clock, last, stamp, out);
    return phcsync_fill_answer_(0, &location, out);
}

#endif
