/* The implementation of phcsync.h, which includes this file. Programs include only phcsync.h,
 * where the public functions are documented.
 *
 * This file defines the conversion functions, from these parts. Each part uses only those above
 * it.
 *
 *   layout.h    The structures in shared memory, and the terms that the other parts use.
 *   segment.h   The arithmetic of one segment, and the seqlock.
 *   locate.h    From a position to its segment.
 *   carry.h     The two readings of an mlx4 stamp that may lack its carry.
 *   lookup.h    From a stamp to its position, among the counter's wraps and resets.
 *   check.h     The check against the system clock, and its cache.
 *   batch.h     Many stamps with few lookups.
 *   inverse.h   From a time to a position.
 *   utc.h       The bound to UTC.
 *   open.h      phcsync_open and phcsync_close. */
#ifndef PHCSYNC_IMPLEMENTATION_H_
#define PHCSYNC_IMPLEMENTATION_H_

#include "batch.h"
#include "inverse.h"
#include "utc.h"
#include "open.h"

/* Returns a caller's stamp as the daemon would have read it, outside any time namespace. */
PHCSYNC_INLINE_ uint64_t phcsync_host_stamp_(const phcsync_clock *clock, uint64_t stamp)
{
    return stamp ? stamp - clock->stamp_shift_ns_ : 0;
}

/* Converts a stamp that is not on the live line, with no check. It is out of line so that a
 * polling loop inlines only the first fast path. */
PHCSYNC_NOINLINE_ int phcsync_convert_unchecked_slow_(const phcsync_clock *clock, uint64_t stamp,
                                                      uint64_t now_s, phcsync_time *out)
{
    phcsync_location_ recent, found; /* two, so that `recent` can stay in registers */

    if (phcsync_try_newest_run_(clock, stamp, now_s, &recent))
        return phcsync_fill_answer_(0, &recent, out);
    uint64_t now_ns = phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_);
    return phcsync_fill_answer_(phcsync_find_(clock, stamp, NULL, now_ns, &found, NULL), &found,
                                out);
}

PHCSYNC_API_ int phcsync_convert_unchecked(const phcsync_clock *clock, uint64_t stamp,
                                           phcsync_time *out)
{
    uint64_t now_s = (uint64_t)time(NULL);
    phcsync_location_ location;

    stamp = phcsync_host_stamp_(clock, stamp);
    if (__builtin_expect(phcsync_try_live_line_(clock, stamp, now_s, &location), 1))
        return phcsync_fill_answer_(0, &location, out);
    return phcsync_convert_unchecked_slow_(clock, stamp, now_s, out);
}

/* libphcsync overrides this to choose a faster model of thread-local storage. */
#ifndef PHCSYNC_THREAD_LOCAL_
#define PHCSYNC_THREAD_LOCAL_ __thread
#endif

/* Each translation unit has its own last check for each thread. */
static PHCSYNC_THREAD_LOCAL_ phcsync_last_check_ phcsync_thread_check_;

/* Converts in a signal handler that has interrupted another conversion. The thread's cached
 * check may be half written, so this uses a temporary cache. */
PHCSYNC_NOINLINE_ int phcsync_convert_nested_(const phcsync_clock *clock, uint64_t stamp,
                                              const phcsync_window_ *window, phcsync_time *out)
{
    phcsync_last_check_ own;

    memset(&own, 0, sizeof own);
    return phcsync_convert_slow_(clock, &own, phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_), stamp,
                                 window, out);
}

/* Converts and checks a stamp with the thread's cached check, which it marks as in use
 * meanwhile. */
PHCSYNC_INLINE_ int phcsync_convert_in_thread_(const phcsync_clock *clock, uint64_t stamp,
                                               const phcsync_window_ *window, phcsync_time *out)
{
    phcsync_last_check_ *last = &phcsync_thread_check_;

    stamp = phcsync_host_stamp_(clock, stamp);
    if (PHCSYNC_LOAD_(last->is_in_use))
        return phcsync_convert_nested_(clock, stamp, window, out);
    __atomic_store_n(&last->is_in_use, 1, __ATOMIC_RELAXED);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    int refusal = phcsync_convert_cached_(clock, last, stamp, window, out);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    __atomic_store_n(&last->is_in_use, 0, __ATOMIC_RELAXED);
    return refusal;
}

/* The body of phcsync_convert. It is out of line so that the compiler can't keep the address of
 * the thread's cache across calls, which would be wrong for a fiber that moves to another
 * thread. */
PHCSYNC_NOINLINE_ int phcsync_convert_latest_(const phcsync_clock *clock, uint64_t stamp,
                                              phcsync_time *out)
{
    return phcsync_convert_in_thread_(clock, stamp, NULL, out);
}

/* The body of phcsync_convert_near, which is out of line for the same reason. */
PHCSYNC_NOINLINE_ int phcsync_convert_nearest_(const phcsync_clock *clock, uint64_t stamp,
                                               int64_t near_ns, phcsync_time *out)
{
    phcsync_window_ window = {INT64_MIN, INT64_MAX, near_ns, PHCSYNC_NEAREST_};

    return phcsync_convert_in_thread_(clock, stamp, &window, out);
}

PHCSYNC_API_ int phcsync_convert(const phcsync_clock *clock, uint64_t stamp, phcsync_time *out)
{
    return phcsync_convert_latest_(clock, stamp, out);
}

PHCSYNC_API_ int phcsync_convert_near(const phcsync_clock *clock, uint64_t stamp, int64_t near_ns,
                                      phcsync_time *out)
{
    return phcsync_convert_nearest_(clock, stamp, near_ns, out);
}

PHCSYNC_API_ int phcsync_convert_checked(const phcsync_clock *clock, uint64_t stamp,
                                         phcsync_time *out)
{
    return phcsync_convert(clock, stamp, out);
}

/* Converts the stamp and reads the system line under one sequence, so that both are from one
 * state, and then widens the bound. */
PHCSYNC_API_ int phcsync_convert_utc(const phcsync_clock *clock, uint64_t stamp, phcsync_time *out)
{
    phcsync_system_line_ line;
    uint64_t sequence;

    if (!clock->header_)
        return phcsync_fill_answer_(PHCSYNC_RETIRED, NULL, out);
    do {
        sequence = phcsync_read_begin_(clock);
        int refusal = phcsync_convert(clock, stamp, out);

        if (refusal)
            return refusal;
        line = phcsync_system_line_of_(clock->states_[sequence & 1]);
    } while (!phcsync_read_valid_(clock, sequence));
    return phcsync_widen_to_utc_(clock, &line, out);
}

/* Converts the first stamp and the following ones that share its segment. Returns how many it
 * converted, which is 0 if the first has no time. */
PHCSYNC_INLINE_ size_t phcsync_convert_prefix_(const phcsync_clock *clock,
                                               const phcsync_pair_ *pair, const uint64_t *stamps,
                                               size_t n, int64_t *time_ns, int64_t *bound_ns,
                                               uint8_t *status)
{
    phcsync_valid_range_ range;
    phcsync_line_ line;

    if (phcsync_find_checked_(clock, stamps[0], NULL, pair, &line.location, &range))
        return 0;
    phcsync_extend_line_(&line, stamps[0], &range);
    size_t done = phcsync_convert_on_line_(&line, stamps, n, time_ns, bound_ns);
    if (status)
        memset(status, (uint8_t)line.location.segment.tags, done);
    return done;
}

/* Converts a segment at a time while the stamps are ordered. Whenever a segment yields only a
 * few, it gathers the next block of stamps instead. */
PHCSYNC_API_ size_t phcsync_convert_many(const phcsync_clock *clock, const uint64_t *stamps,
                                         size_t n, int64_t *time_ns, int64_t *bound_ns,
                                         uint8_t *status)
{
    phcsync_gathered_ answers;
    size_t refused = 0;

    if (!clock->header_) { /* closed */
        for (size_t i = 0; i < n; i++) {
            time_ns[i] = PHCSYNC_NO_TIME;
            if (bound_ns)
                bound_ns[i] = PHCSYNC_NO_BOUND;
            if (status)
                status[i] = PHCSYNC_RETIRED;
        }
        return n;
    }

    if (clock->stamp_shift_ns_) {
        for (size_t i = 0; i < n; i++)
            time_ns[i] = (int64_t)phcsync_host_stamp_(clock, stamps[i]);
        stamps = (const uint64_t *)time_ns;
    }

    /* One pair checks all the stamps, so that their order does not affect their bounds. */
    phcsync_pair_ pair = phcsync_read_pair_(clock);

    /* The stamps before `end` are converted together. On most clocks that is all of them. */
    for (size_t i = 0, end = PHCSYNC_LOAD_(clock->header_->may_lack_carry) ? 0 : n; i < n;) {
        if (i == end)
            end += phcsync_carry_part_(stamps + i, n - i);

        size_t done =
            phcsync_convert_prefix_(clock, &pair, stamps + i, end - i, time_ns + i,
                                    bound_ns ? bound_ns + i : NULL, status ? status + i : NULL);
        i += done;
        if (done >= PHCSYNC_SHORT_LINE_ || i == end)
            continue;
        size_t count = phcsync_min_(end - i, PHCSYNC_GATHERED_);
        for (size_t j = i; j < i + count; j += 8) { /* a cache line at a time */
            __builtin_prefetch(&time_ns[j], 1);
            __builtin_prefetch(&stamps[phcsync_min_(j + count, n - 1)]);
        }
        phcsync_gather_(clock, stamps + i, count, &pair, !bound_ns && !status, &answers);
        memcpy(time_ns + i, answers.time_ns, count * sizeof *time_ns);
        if (bound_ns)
            memcpy(bound_ns + i, answers.bound_ns, count * sizeof *bound_ns);
        if (status)
            memcpy(status + i, answers.status, count);
        refused += answers.refused;
        i += count;
    }
    return refused;
}

/* Converts any time to a stamp, by the full inverse lookup. */
PHCSYNC_NOINLINE_ int phcsync_to_stamp_slow_(const phcsync_clock *clock, int64_t time_ns,
                                             const phcsync_pair_ *pair, phcsync_stamp *out)
{
    phcsync_inverse_ inverse;

    inverse.time_ns = time_ns;
    inverse.tolerance_ns = 0;
    inverse.range = NULL;
    return phcsync_inverse_answer_(phcsync_inverse_lookup_(clock, pair, &inverse), &inverse, out);
}

/* Always reads a new pair, because no cached check covers a time in the future. */
PHCSYNC_API_ int phcsync_to_stamp(const phcsync_clock *clock, int64_t time_ns, phcsync_stamp *out)
{
    phcsync_pair_ pair = phcsync_read_pair_(clock);
    phcsync_location_ location;

    int refusal = __builtin_expect(phcsync_try_live_inverse_(clock, time_ns, &pair, &location), 1)
                      ? phcsync_fill_stamp_(0, &location, clock->wrap_mask_, time_ns, out)
                      : phcsync_to_stamp_slow_(clock, time_ns, &pair, out);

    if (!refusal)
        out->stamp += clock->stamp_shift_ns_;
    return refusal;
}

PHCSYNC_API_ const char *phcsync_status_name(uint32_t status)
{
    static const char *const names[] = {"settled",   "live",           "holdover", "stepped",
                                        "ambiguous", "not_ready",      "stale",    "out_of_range",
                                        "retired",   "unsynchronised", "unaligned"};

    return status - 1 < sizeof names / sizeof *names ? names[status - 1] : "unknown";
}

#endif
