/* Widens an answer's bound so that it is a bound to UTC.
 *
 * An answer's own bound, called its "link" here, is to the system clock. The bound to UTC is the
 * link plus the host's bound: how far the system clock can have been from UTC. phcsyncd polls
 * the host's time daemon for that, and publishes it in the UTC file. A table gives the host's
 * bound up to the last poll, and after that poll the bound is extrapolated. An answer takes the
 * worst value within its link of its time. docs/shared-memory.md gives the formulas and the
 * reasons. */
#ifndef PHCSYNC_UTC_H_
#define PHCSYNC_UTC_H_

#include "segment.h"

/* Polls are a second apart. After this long without one, the bound grows at the overdue rate. */
#define PHCSYNC_OVERDUE_NS_ 2000000000u
/* After this long without a poll there is no bound, because the history will record none either. */
#define PHCSYNC_MAX_POLL_GAP_NS_ 10000000000LL

/* A timeline's prediction of CLOCK_REALTIME from RAW. The rate is 0 if there is no live line. */
typedef struct {
    uint64_t time_ns, raw_ns, rate;
} phcsync_system_line_;

/* The host's bound to UTC, as a table and an extrapolation. A history has only the table. */
typedef struct {
    const int64_t *rows_since_ns, *rows_bound_ns;
    uint64_t row_count;
    /* The extrapolation begins at since_ns with bound_ns, and grows at these rates. */
    int64_t since_ns;
    uint64_t bound_ns, growth, overdue_growth;
    /* From line_ns on, the timeline's system line and the poll's diverge at the rate `slew`. */
    int64_t line_ns;
    uint64_t slew;
} phcsync_host_bound_;

/* As phcsync_read_begin_, for the UTC file's seqlock. */
PHCSYNC_INLINE_ uint64_t phcsync_utc_read_begin_(const phcsync_clock *clock)
{
    return __atomic_load_n(&clock->utc_->sequence, __ATOMIC_ACQUIRE);
}

/* As phcsync_read_valid_, for the UTC file's seqlock. */
PHCSYNC_INLINE_ int phcsync_utc_read_valid_(const phcsync_clock *clock, uint64_t sequence)
{
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return PHCSYNC_LOAD_(clock->utc_->sequence) == sequence;
}

/* Returns 0 if the UTC file can be used, and otherwise UNSYNCHRONISED or RETIRED. */
PHCSYNC_INLINE_ int phcsync_utc_refusal_(const phcsync_clock *clock)
{
    if (!clock->utc_)
        return PHCSYNC_UNSYNCHRONISED;
    return PHCSYNC_LOAD_(clock->utc_->retired) ? PHCSYNC_RETIRED : 0;
}

/* Returns a state's system line. If it has none, the newest burst's time is used with a rate of
 * 0, because that time also shows each step. */
PHCSYNC_INLINE_ phcsync_system_line_ phcsync_system_line_of_(const struct phcsync_state_ *state)
{
    phcsync_system_line_ line = {PHCSYNC_LOAD_(state->system_ns),
                                 PHCSYNC_LOAD_(state->newest_raw_ns),
                                 PHCSYNC_LOAD_(state->system_rate)};

    if (__builtin_expect(!line.time_ns, 0)) {
        line.time_ns = PHCSYNC_LOAD_(state->newest_ns);
        line.rate = 0;
    }
    return line;
}

/* Loads the host's bound from the state of the UTC file that `sequence` selects.
 *
 * Either the counter's sampler or the poll of the time daemon may be the first to see a step or
 * a slew of the system clock. Until both have, their predictions of that clock differ by its
 * size. So the difference between the timeline's `line` and the poll's is added to the
 * extrapolated bound. */
PHCSYNC_INLINE_ phcsync_host_bound_ phcsync_load_host_bound_(const phcsync_clock *clock,
                                                             uint64_t sequence,
                                                             const phcsync_system_line_ *line)
{
    const struct phcsync_utc_state_ *state = clock->utc_states_[sequence & 1];
    int64_t poll_ns = PHCSYNC_LOAD_(state->realtime_ns), rate = PHCSYNC_LOAD_(state->rate);
    int64_t later_ns = (int64_t)(line->raw_ns - (uint64_t)PHCSYNC_LOAD_(state->raw_ns));
    phcsync_i128_ elapsed_ns = (phcsync_i128_)later_ns * rate >> PHCSYNC_RATE_BITS_;
    int64_t expected_ns, deviation_ns;
    phcsync_host_bound_ host;

    host.rows_since_ns = state->rows_since_ns;
    host.rows_bound_ns = state->rows_bound_ns;
    host.row_count = phcsync_min_(PHCSYNC_LOAD_(state->row_count), PHCSYNC_UTC_ROWS_);
    host.growth = PHCSYNC_LOAD_(state->growth);
    host.overdue_growth = PHCSYNC_LOAD_(state->overdue_growth);
    host.line_ns = (int64_t)line->time_ns;
    host.slew = line->rate ? phcsync_distance_(line->rate, (uint64_t)rate) : 0;
    if (__builtin_expect(!line->time_ns || elapsed_ns != (int64_t)elapsed_ns ||
                             __builtin_add_overflow(poll_ns, (int64_t)elapsed_ns, &expected_ns) ||
                             __builtin_sub_overflow(host.line_ns, expected_ns, &deviation_ns) ||
                             __builtin_add_overflow(poll_ns, deviation_ns < 0 ? deviation_ns : 0,
                                                    &host.since_ns),
                         0)) {
        host.since_ns = INT64_MIN; /* the lines can't be compared, so no stamp has a bound */
        host.bound_ns = PHCSYNC_NO_BOUND;
    } else {
        host.bound_ns = phcsync_min_((uint64_t)PHCSYNC_LOAD_(state->bound_ns), PHCSYNC_NO_BOUND) +
                        phcsync_distance_((uint64_t)deviation_ns, 0);
    }
    if (later_ns > PHCSYNC_MAX_POLL_GAP_NS_)
        host.bound_ns = PHCSYNC_NO_BOUND;
    return host;
}

/* Computes the earliest and the latest time that an answer allows. Returns 0 if the answer has
 * no bound, or if either time overflows. */
PHCSYNC_INLINE_ int phcsync_time_interval_(int64_t time_ns, int64_t link_ns, int64_t *low_ns,
                                           int64_t *high_ns)
{
    return (uint64_t)link_ns < PHCSYNC_NO_BOUND &&
           !__builtin_sub_overflow(time_ns, link_ns, low_ns) &&
           !__builtin_add_overflow(time_ns, link_ns, high_ns);
}

/* Returns how much a bound grows in age_ns at a fixed-point rate, rounded up. */
PHCSYNC_INLINE_ phcsync_u128_ phcsync_growth_ns_(uint64_t age_ns, uint64_t growth)
{
    return ((phcsync_u128_)age_ns * growth + ((1ULL << PHCSYNC_RATE_BITS_) - 1)) >>
           PHCSYNC_RATE_BITS_;
}

/* Returns the host's bound at high_ns, which must not be before `host->since_ns`, or NO_BOUND. */
PHCSYNC_INLINE_ uint64_t phcsync_extrapolated_bound_(const phcsync_host_bound_ *host,
                                                     int64_t high_ns)
{
    uint64_t age_ns = (uint64_t)high_ns - (uint64_t)host->since_ns;
    phcsync_u128_ sum_ns =
        host->bound_ns +
        phcsync_growth_ns_(phcsync_min_(age_ns, PHCSYNC_OVERDUE_NS_), host->growth);

    if (age_ns > PHCSYNC_OVERDUE_NS_)
        sum_ns += phcsync_growth_ns_(age_ns - PHCSYNC_OVERDUE_NS_, host->overdue_growth);
    if (high_ns > host->line_ns)
        sum_ns += phcsync_growth_ns_((uint64_t)high_ns - (uint64_t)host->line_ns, host->slew);
    return sum_ns < PHCSYNC_NO_BOUND ? (uint64_t)sum_ns : PHCSYNC_NO_BOUND;
}

/* Returns the last of a table's rows that begins at or before time_ns, or 0 if there is none. */
PHCSYNC_INLINE_ uint64_t phcsync_find_row_(const int64_t *rows_since_ns, uint64_t count,
                                           int64_t time_ns)
{
    uint64_t i = 0;

    for (uint64_t left = count; left > 1; left -= left / 2)
        i += PHCSYNC_LOAD_(rows_since_ns[i + left / 2]) <= time_ns ? left / 2 : 0;
    return i;
}

/* Returns the largest bound in the table from low_ns to high_ns. Time that no row covers gives
 * NO_BOUND, unless it is from extrapolated_ns on, where the extrapolation applies instead. */
PHCSYNC_NOINLINE_ uint64_t phcsync_table_bound_(const int64_t *rows_since_ns,
                                                const int64_t *rows_bound_ns, uint64_t count,
                                                int64_t extrapolated_ns, int64_t low_ns,
                                                int64_t high_ns)
{
    uint64_t i = phcsync_find_row_(rows_since_ns, count, low_ns), worst_ns = 0;

    if ((!count || PHCSYNC_LOAD_(rows_since_ns[i]) > low_ns) && low_ns < extrapolated_ns)
        return PHCSYNC_NO_BOUND;
    for (; i < count; i++) {
        int64_t since_ns = PHCSYNC_LOAD_(rows_since_ns[i]),
                bound_ns = PHCSYNC_LOAD_(rows_bound_ns[i]);

        if (since_ns > high_ns)
            break;
        if (bound_ns != PHCSYNC_UNCOVERED_ ||
            (since_ns < extrapolated_ns && low_ns < extrapolated_ns))
            worst_ns = phcsync_max_(worst_ns, phcsync_min_((uint64_t)bound_ns, PHCSYNC_NO_BOUND));
    }
    return worst_ns;
}

/* Returns an answer's bound to UTC, which is its link plus the host's bound, or NO_BOUND. */
PHCSYNC_INLINE_ int64_t phcsync_utc_bound_(const phcsync_host_bound_ *host, int64_t time_ns,
                                           int64_t link_ns)
{
    uint64_t count = host->row_count, host_ns;
    int64_t low_ns, high_ns;

    if (!phcsync_time_interval_(time_ns, link_ns, &low_ns, &high_ns))
        return PHCSYNC_NO_BOUND;
    host_ns = high_ns < host->since_ns ? 0 : phcsync_extrapolated_bound_(host, high_ns);
    /* The table's last row is always uncovered, so a time after its start needs no search. */
    if (low_ns < host->since_ns ||
        (count && low_ns < PHCSYNC_LOAD_(host->rows_since_ns[count - 1])))
        host_ns =
            phcsync_max_(host_ns, phcsync_table_bound_(host->rows_since_ns, host->rows_bound_ns,
                                                       count, host->since_ns, low_ns, high_ns));
    return (int64_t)phcsync_min_(host_ns + (uint64_t)link_ns, PHCSYNC_NO_BOUND);
}

/* Widens an answer that has a time to UTC, or replaces it with a refusal, and returns the
 * refusal. `line` must come from the same state as the answer, because a later state may know of
 * a step that the answer did not. */
PHCSYNC_INLINE_ int phcsync_widen_to_utc_(const phcsync_clock *clock,
                                          const phcsync_system_line_ *line, phcsync_time *answer)
{
    int refusal = phcsync_utc_refusal_(clock);
    uint64_t sequence;
    int64_t bound_ns;

    if (refusal)
        return phcsync_fill_answer_(refusal, NULL, answer);
    do {
        sequence = phcsync_utc_read_begin_(clock);
        phcsync_host_bound_ host = phcsync_load_host_bound_(clock, sequence, line);

        bound_ns = phcsync_utc_bound_(&host, answer->time_ns, answer->bound_ns);
    } while (!phcsync_utc_read_valid_(clock, sequence));
    answer->bound_ns = bound_ns;
    return bound_ns == PHCSYNC_NO_BOUND ? phcsync_fill_answer_(PHCSYNC_UNSYNCHRONISED, NULL, answer)
                                        : 0;
}

#endif
