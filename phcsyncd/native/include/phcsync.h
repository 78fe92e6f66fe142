/* phcsync.h: convert a NIC's stamps to CLOCK_REALTIME through phcsyncd's shared memory.
 *
 *     phcsync_clock clock;
 *     phcsync_time t;
 *     if (phcsync_open(&clock, NULL, "mlx5_0") == 0 && phcsync_convert(&clock, stamp, &t) == 0)
 *         use(t.time_ns, t.bound_ns);
 *
 * C11 or C++17; GCC or Clang; 64-bit little-endian Linux. Converting makes no system call, takes
 * no lock and allocates nothing. An open clock may be shared by threads and forks.
 *
 * It needs no library. With PHCSYNC_SHARED defined, it only declares libphcsync's functions.
 *
 * Names that end in an underscore are private. docs/shared-memory.md gives the layout, the
 * search and the memory-ordering argument.
 */
#ifndef PHCSYNC_H
#define PHCSYNC_H

#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#if !defined(__SIZEOF_INT128__) || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "phcsync.h needs a 64-bit little-endian target"
#endif
#if defined(__x86_64__) && !defined(PHCSYNC_NO_SIMD) && !defined(PHCSYNC_SHARED)
#include <immintrin.h>
#define PHCSYNC_AVX2_
#endif

#ifdef PHCSYNC_SHARED
#define PHCSYNC_API_ extern
#elif !defined(PHCSYNC_API_)
#define PHCSYNC_API_ static inline
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Interface ---- */

/* The first four come with a time. None is 0, and the set may grow. */
enum phcsync_status {
    PHCSYNC_SETTLED = 1,      /* final */
    PHCSYNC_LIVE = 2,         /* not yet final */
    PHCSYNC_HOLDOVER = 3,     /* several burst intervals from the nearest burst */
    PHCSYNC_STEPPED = 4,      /* the system clock was stepped; the bound covers the step */
    PHCSYNC_AMBIGUOUS = 5,    /* the counter may have shown it twice (give near_ns), or the time came twice */
    PHCSYNC_NOT_READY = 6,    /* no trustworthy line yet */
    PHCSYNC_STALE = 7,        /* the newest burst is older than the holdover limit */
    PHCSYNC_OUT_OF_RANGE = 8, /* zero, too wide, in the future, or not kept */
    PHCSYNC_RETIRED = 9,      /* the file was replaced: close the clock and open it again */
    PHCSYNC_UNSYNCHRONISED = 10, /* UTC was asked for, and the host had no bound to it then */
    PHCSYNC_UNALIGNED = 11       /* an alignment does not cover it; no function here gives this */
};

/* An answer with no time holds these, so that a test of the bound fails safe. */
#define PHCSYNC_NO_TIME INT64_MIN
#define PHCSYNC_NO_BOUND INT64_MAX

typedef struct {
    int64_t time_ns, bound_ns;
    uint32_t status, epoch;
    uint64_t reserved[2];
} phcsync_time;

/* An answer with no stamp holds 0 and PHCSYNC_NO_BOUND. */
typedef struct {
    uint64_t stamp;
    int64_t bound_ns;
    uint32_t status, epoch;
    uint64_t reserved[2];
} phcsync_stamp;

/* The room that libphcsync.so.1 asks for a clock, in every release. It aligns as a uint64_t. */
#define PHCSYNC_CLOCK_BYTES 1024

#ifdef PHCSYNC_SHARED
typedef struct {
    uint64_t opaque_[PHCSYNC_CLOCK_BYTES / 8];
} phcsync_clock;
#else
/* What this process has learnt of where a timeline's time falls back. See phcsync_survey_. */
#define PHCSYNC_BLOCKS_ 32
#define PHCSYNC_BLOCK_SEGMENTS_ 2048
struct phcsync_falls_ {
    uint64_t sequence; /* one more than that of the last state surveyed */
    uint64_t count;    /* of the ring's segments, in that state */
    int64_t peak_ns;   /* the latest time before any fall, or in any run but the newest */
    int64_t newest[PHCSYNC_BLOCKS_]; /* in each block of the ring, the last segment to begin at one */
};

typedef struct {
    const struct phcsync_header_ *header_;
    const struct phcsync_state_ *states_[2];
    const struct phcsync_segment_ *ring_;
    const uint16_t *hints_;
    uint64_t slot_mask_, hint_mask_, hint_shift_, stamp_mask_, wrap_mask_, bytes_;
    uint64_t raw_shift_ns_; /* by this process's time namespace */
    uint64_t opened_ns_;    /* tells this clock from an earlier one that was mapped at the same address */
    struct phcsync_falls_ falls_;
    const struct phcsync_utc_header_ *utc_; /* NULL if there was no sound UTC file */
    const struct phcsync_utc_state_ *utc_states_[2];
    uint64_t utc_bytes_;
} phcsync_clock;
#endif

/* Returns 0 or -errno: ENOENT no such clock, EINVAL a bad name, EPROTO not a timeline of this
 * version, ESTALE one from an earlier boot. NULL is $PHCSYNCD_RUNTIME_DIR, else /run/phcsyncd. */
PHCSYNC_API_ int phcsync_open(phcsync_clock *clock, const char *runtime_dir, const char *name);
PHCSYNC_API_ void phcsync_close(phcsync_clock *clock);

/* Both return 0 if there is a time, else the status. near_ns is a rough CLOCK_REALTIME of the
 * event. Without it, a value that the counter has shown twice in this boot must be recent.
 *
 * Every function but phcsync_convert_unchecked checks an answer that is not yet final: it compares the
 * system clock with what the daemon expects of it, and adds the difference to the bound. So the bound
 * holds through a step or a slew that the daemon has yet to see. A stamp from the future is
 * OUT_OF_RANGE. A check takes three clock reads, and a thread's earlier stamps share its last one. */
PHCSYNC_API_ int phcsync_convert(const phcsync_clock *clock, uint64_t stamp, phcsync_time *out);
PHCSYNC_API_ int phcsync_convert_near(const phcsync_clock *clock, uint64_t stamp, int64_t near_ns,
                                      phcsync_time *out);

/* The explicit spelling of phcsync_convert. */
PHCSYNC_API_ int phcsync_convert_checked(const phcsync_clock *clock, uint64_t stamp,
                                         phcsync_time *out);

/* Gives the same time with no check. Its bound assumes that the system clock has not been stepped,
 * or slewed by more than the allowance, since the daemon's newest burst. */
PHCSYNC_API_ int phcsync_convert_unchecked(const phcsync_clock *clock, uint64_t stamp,
                                           phcsync_time *out);

/* As phcsync_convert, and with the same time, but the bound is to UTC. It is UNSYNCHRONISED if the
 * host had no such bound then, or if the daemon had published none when the clock was opened. */
PHCSYNC_API_ int phcsync_convert_utc(const phcsync_clock *clock, uint64_t stamp, phcsync_time *out);

/* Returns how many stamps got no time. bound_ns and status may be NULL. */
PHCSYNC_API_ size_t phcsync_convert_many(const phcsync_clock *clock, const uint64_t *stamps,
                                         size_t n, int64_t *time_ns, int64_t *bound_ns,
                                         uint8_t *status);

/* The first stamp whose time is time_ns or later. The counter showed it, or will, within bound_ns of
 * time_ns. Returns 0 if there is a stamp, else the status: AMBIGUOUS if the system clock came to that
 * time twice, and OUT_OF_RANGE if it stepped over it, or if it is not kept or is past the holdover. */
PHCSYNC_API_ int phcsync_to_stamp(const phcsync_clock *clock, int64_t time_ns, phcsync_stamp *out);

/* "settled", "out_of_range" and so on. */
PHCSYNC_API_ const char *phcsync_status_name(uint32_t status);

#ifndef PHCSYNC_SHARED

/* ---- The file. Each word of it is loaded atomically. ---- */

#define PHCSYNC_MAGIC_ 0x00434e5953434850ULL /* "PHCSYNC" */
#define PHCSYNC_VERSION_ 1
#define PHCSYNC_RATE_BITS_ 48
#define PHCSYNC_MAX_RUNS_ 128
#define PHCSYNC_MAX_PROVISIONAL_ 256

struct phcsync_header_ {
    uint64_t magic, version, segment_bytes, state_offset, state_bytes, ring_offset, capacity;
    uint64_t stamp_bits;
    uint64_t sequence, retired; /* these change, and so may tick_ns */
    uint64_t wrap_bits, is_phc, hint_offset, hint_count, hint_shift, tick_ns;
    char boot_id[64], identity[192];
};

/* A position is a stamp with its wraps counted, modulo 2^64. */
struct phcsync_segment_ {
    uint64_t first, time_ns, rate, bound_ns;
    uint64_t span_epoch; /* span in the low half, epoch in the high */
    uint64_t tags;       /* status in the low byte, TAI offset in bits 16 to 31 */
};

/* Consecutive segments of one epoch: the ring's numbers begin to end - 1. */
struct phcsync_run_ {
    uint64_t first, span, begin, end;
    uint64_t gaps_begin, gaps_end; /* the rows of the table of runs that hold the gaps before it */
};

/* An unrecorded time, and the positions that the counter may have shown in it. See model/gaps.py. */
struct phcsync_gap_ {
    uint64_t first, span, since_ns, until_ns, rate;
    uint64_t tags; /* the timing in the low half; above it, 1 if only a stated window reaches the gap */
};
enum { PHCSYNC_RAN_ON_, PHCSYNC_RAN_UP_, PHCSYNC_LOOSE_ };

struct phcsync_state_ {
    uint64_t newest_ns, holdover_ns, unique_span, growth;
    struct phcsync_segment_ live;
    uint64_t live_span, reach, drift_limit, ready, count, run_count, provisional_count;
    uint64_t newest_stamp, newest_raw_ns, system_ns, system_rate, system_growth;
    uint64_t recent_span, rival_span; /* see phcsync_latest_ */
    struct phcsync_run_ runs[PHCSYNC_MAX_RUNS_]; /* newest first, then gaps; runs[0] ends at the reach */
    struct phcsync_segment_ provisional[PHCSYNC_MAX_PROVISIONAL_];
};

/* The host's bound to UTC is a file of its own. */
#define PHCSYNC_UTC_MAGIC_ 0x0043545553434850ULL /* "PHCSUTC" */
#define PHCSYNC_UTC_VERSION_ 1
#define PHCSYNC_UTC_ROWS_ 16384
#define PHCSYNC_UNCOVERED_ (-1)

struct phcsync_utc_header_ {
    uint64_t magic, version, state_offset, state_bytes, reserved[4];
    uint64_t sequence, retired, more_reserved[6];
    char boot_id[64];
};

/* The last poll, and the past: row i holds from rows_since_ns[i] until the next row. */
struct phcsync_utc_state_ {
    int64_t raw_ns, realtime_ns, bound_ns, rate;
    uint64_t growth, overdue_growth, row_count;
    int64_t step_ns, rate_ppb, growth_ppb, state, stratum, terms[6];
    char source[16], reference[64], reason[1024], reserved[32];
    int64_t rows_since_ns[PHCSYNC_UTC_ROWS_], rows_bound_ns[PHCSYNC_UTC_ROWS_];
};

#ifdef __cplusplus
#define PHCSYNC_ASSERT_(fact) static_assert(fact, "the layout of version 1")
#else
#define PHCSYNC_ASSERT_(fact) _Static_assert(fact, "the layout of version 1")
#endif
PHCSYNC_ASSERT_(sizeof(struct phcsync_header_) == 384);
PHCSYNC_ASSERT_(offsetof(struct phcsync_header_, sequence) == 64);
PHCSYNC_ASSERT_(sizeof(struct phcsync_segment_) == 48 && sizeof(struct phcsync_run_) == 48);
PHCSYNC_ASSERT_(sizeof(struct phcsync_gap_) == sizeof(struct phcsync_run_));
PHCSYNC_ASSERT_(offsetof(struct phcsync_state_, live) == 32);
PHCSYNC_ASSERT_(offsetof(struct phcsync_state_, runs) == 192);
PHCSYNC_ASSERT_(sizeof(struct phcsync_state_) == 18624);
PHCSYNC_ASSERT_(sizeof(struct phcsync_utc_header_) == 192);
PHCSYNC_ASSERT_(offsetof(struct phcsync_utc_header_, sequence) == 64);
PHCSYNC_ASSERT_(offsetof(struct phcsync_utc_state_, rows_since_ns) == 1280);

/* ---- Small parts. Arithmetic is unsigned, so that a damaged file can't make it undefined. ---- */

#define PHCSYNC_INLINE_ static inline __attribute__((always_inline))
#define PHCSYNC_OUTLINE_ static __attribute__((noinline, unused))
#define PHCSYNC_LOAD_(word) __atomic_load_n(&(word), __ATOMIC_RELAXED)
#define PHCSYNC_COARSE_LAG_NS_ 100000000ULL /* how far the coarse clock may trail the fine one */
#define PHCSYNC_PREEMPTED_NS_ 10000         /* two clock reads take this long only if interrupted */

__extension__ typedef unsigned __int128 phcsync_wide_;
__extension__ typedef __int128 phcsync_signed_wide_;

/* Under -std=c11 the C library hides these, and a header can't choose the feature macros. */
extern int phcsync_gettime_(int, struct timespec *) __asm__("clock_gettime");
enum { PHCSYNC_REALTIME_ = 0, PHCSYNC_RAW_ = 4, PHCSYNC_REALTIME_COARSE_ = 5, PHCSYNC_BOOTTIME_ = 7 };
enum { PHCSYNC_CLOEXEC_ = 02000000 };

/* Where a stamp lies: `offset` stamps into a segment. So many `before` and `after` it lie there too. */
typedef struct {
    struct phcsync_segment_ segment;
    uint64_t offset, before, after, growth;
    int final;
} phcsync_place_;

PHCSYNC_INLINE_ uint64_t phcsync_clock_ns_(int id)
{
    struct timespec now;

    phcsync_gettime_(id, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

PHCSYNC_INLINE_ uint64_t phcsync_min_(uint64_t a, uint64_t b) { return a < b ? a : b; }

PHCSYNC_INLINE_ uint64_t phcsync_max_(uint64_t a, uint64_t b) { return a < b ? b : a; }

PHCSYNC_INLINE_ uint64_t phcsync_apart_(uint64_t a_ns, uint64_t b_ns)
{
    return (int64_t)a_ns < (int64_t)b_ns ? b_ns - a_ns : a_ns - b_ns;
}

/* How much later the first time is than the second, or 0 if it is not later. */
PHCSYNC_INLINE_ uint64_t phcsync_past_(uint64_t a_ns, uint64_t b_ns)
{
    return (int64_t)a_ns > (int64_t)b_ns ? a_ns - b_ns : 0;
}

PHCSYNC_INLINE_ uint64_t phcsync_scale_(uint64_t stamps, uint64_t rate)
{
    return (uint64_t)((phcsync_wide_)stamps * rate >> PHCSYNC_RATE_BITS_);
}

PHCSYNC_INLINE_ uint64_t phcsync_position_(const phcsync_place_ *place)
{
    return place->segment.first + place->offset;
}

PHCSYNC_INLINE_ uint64_t phcsync_time_on_(const struct phcsync_segment_ *segment, uint64_t offset)
{
    return segment->time_ns + phcsync_scale_(offset, segment->rate);
}

PHCSYNC_INLINE_ uint64_t phcsync_time_at_(const phcsync_place_ *place)
{
    return phcsync_time_on_(&place->segment, place->offset);
}

/* Where a segment's line first comes to a time, if it begins at `start`; but from `low` to `high`. */
PHCSYNC_INLINE_ uint64_t phcsync_guess_(const struct phcsync_segment_ *segment, uint64_t start,
                                        int64_t time_ns, uint64_t low, uint64_t high)
{
    int is_earlier = time_ns < (int64_t)segment->time_ns;
    uint64_t rate = phcsync_max_(segment->rate, 1);
    phcsync_wide_ apart = (phcsync_wide_)phcsync_apart_(segment->time_ns, (uint64_t)time_ns)
                          << PHCSYNC_RATE_BITS_;
    phcsync_wide_ stamps = (apart + (is_earlier ? 0 : rate - 1)) / rate;
    uint64_t room = is_earlier ? start : UINT64_MAX - start;
    uint64_t moved = stamps < room ? (uint64_t)stamps : room;

    return phcsync_min_(phcsync_max_(is_earlier ? start - moved : start + moved, low), high);
}

PHCSYNC_INLINE_ void phcsync_copy_(struct phcsync_segment_ *to, const struct phcsync_segment_ *from)
{
    to->first = PHCSYNC_LOAD_(from->first);
    to->time_ns = PHCSYNC_LOAD_(from->time_ns);
    to->rate = PHCSYNC_LOAD_(from->rate);
    to->bound_ns = PHCSYNC_LOAD_(from->bound_ns);
    to->span_epoch = PHCSYNC_LOAD_(from->span_epoch);
    to->tags = PHCSYNC_LOAD_(from->tags);
}

PHCSYNC_INLINE_ int64_t phcsync_last_ns_(const struct phcsync_segment_ *segment)
{
    uint32_t last = (uint32_t)PHCSYNC_LOAD_(segment->span_epoch) - 1;

    return (int64_t)(PHCSYNC_LOAD_(segment->time_ns) + phcsync_scale_(last, PHCSYNC_LOAD_(segment->rate)));
}

/* Returns 0, or OUT_OF_RANGE if the segment ends before the position. */
PHCSYNC_INLINE_ int phcsync_enter_(const struct phcsync_segment_ *segment, uint64_t position,
                                   int final, phcsync_place_ *place)
{
    phcsync_copy_(&place->segment, segment);
    uint64_t span = (uint32_t)place->segment.span_epoch;
    place->offset = position - place->segment.first;
    place->before = place->after = place->growth = 0;
    place->final = final;
    if (place->offset >= span)
        return PHCSYNC_OUT_OF_RANGE;
    place->before = place->offset;
    place->after = span - place->offset - 1;
    return 0;
}

PHCSYNC_INLINE_ int phcsync_answer_(int refusal, const phcsync_place_ *place, phcsync_time *out)
{
    out->reserved[0] = out->reserved[1] = 0;
    if (refusal) {
        out->time_ns = PHCSYNC_NO_TIME;
        out->bound_ns = PHCSYNC_NO_BOUND;
        out->status = (uint32_t)refusal;
        out->epoch = 0;
        return refusal;
    }
    out->time_ns = (int64_t)phcsync_time_at_(place);
    out->bound_ns = (int64_t)(place->segment.bound_ns + phcsync_scale_(place->offset, place->growth));
    out->status = (uint8_t)place->segment.tags;
    out->epoch = (uint32_t)(place->segment.span_epoch >> 32);
    return 0;
}

/* The seqlock. The writer changes only the copy that `sequence` does not name, and only ring
 * slots that the named copy does not use. So what was read is whole if `sequence` stood still. */
PHCSYNC_INLINE_ uint64_t phcsync_read_begin_(const phcsync_clock *clock)
{
    return __atomic_load_n(&clock->header_->sequence, __ATOMIC_ACQUIRE);
}

PHCSYNC_INLINE_ int phcsync_read_whole_(const phcsync_clock *clock, uint64_t sequence)
{
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return PHCSYNC_LOAD_(clock->header_->sequence) == sequence;
}

/* ---- Finding a position in a run ---- */

typedef struct {
    const phcsync_clock *clock;
    const struct phcsync_state_ *state;
    uint64_t now_ns;
} phcsync_view_;

/* Not a status: the place is known, but the counter can't have reached it yet. */
enum { PHCSYNC_FUTURE_ = -1 };

PHCSYNC_INLINE_ uint64_t phcsync_hinted_slot_(const phcsync_clock *clock, uint64_t position)
{
    return PHCSYNC_LOAD_(clock->hints_[position >> clock->hint_shift_ & clock->hint_mask_]);
}

/* Begins to fetch the hinted segment and the next. Those cache misses cost more than all the rest. */
PHCSYNC_INLINE_ void phcsync_prefetch_(const phcsync_clock *clock, uint64_t position)
{
    const struct phcsync_segment_ *hinted =
        &clock->ring_[phcsync_hinted_slot_(clock, position) & clock->slot_mask_];

    __builtin_prefetch(hinted);
    __builtin_prefetch((const void *)((uintptr_t)&hinted->tags + sizeof *hinted));
}

/* The slot that most likely holds the position. */
PHCSYNC_INLINE_ uint64_t phcsync_likely_slot_(const phcsync_clock *clock, uint64_t position)
{
    const struct phcsync_segment_ *ring = clock->ring_;
    uint64_t mask = clock->slot_mask_, slot = phcsync_hinted_slot_(clock, position);

    /* It is often the next one. A branch on that would hold up the cache misses of later calls. */
    return slot + (position - PHCSYNC_LOAD_(ring[slot & mask].first) >=
                   (uint32_t)PHCSYNC_LOAD_(ring[slot & mask].span_epoch));
}

/* Finds the last segment that starts at or before the position. A bisection would miss the cache
 * a dozen times, so first try the slot that the hints give, and the few after it. */
PHCSYNC_INLINE_ int phcsync_in_ring_(const phcsync_clock *clock, const struct phcsync_run_ *run,
                                     uint64_t position, phcsync_place_ *place)
{
    const struct phcsync_segment_ *ring = clock->ring_;
    uint64_t mask = clock->slot_mask_, low = PHCSYNC_LOAD_(run->begin);
    uint64_t left = phcsync_min_(PHCSYNC_LOAD_(run->end) - low, mask);

    phcsync_prefetch_(clock, position);
    uint64_t slot = phcsync_likely_slot_(clock, position);

    for (int tries = 0; tries < 8 && ((slot - low) & mask) < left; tries++, slot++)
        if (!phcsync_enter_(&ring[slot & mask], position, 1, place))
            return 0;
    while (left > 1) {
        uint64_t half = left / 2;
        low += (int64_t)(position - PHCSYNC_LOAD_(ring[(low + half) & mask].first)) < 0 ? 0 : half;
        left -= half;
    }
    return phcsync_enter_(&ring[low & mask], position, 1, place);
}

PHCSYNC_INLINE_ void phcsync_on_live_line_(const struct phcsync_state_ *state, uint64_t position,
                                           phcsync_place_ *place)
{
    phcsync_copy_(&place->segment, &state->live);
    place->offset = position - place->segment.first;
    place->growth = PHCSYNC_LOAD_(state->growth);
    place->final = 0;
}

PHCSYNC_INLINE_ int phcsync_past_newest_(const phcsync_view_ *view, uint64_t position,
                                         phcsync_place_ *place)
{
    uint64_t live_span = PHCSYNC_LOAD_(view->state->live_span);

    phcsync_on_live_line_(view->state, position, place);
    place->before = place->offset;
    place->after = live_span - place->offset - 1;
    if (place->offset < live_span)
        return 0;

    /* In holdover the oscillator's drift counts too: limit * age^2 / 2. */
    uint64_t age_ms = phcsync_scale_(place->offset, place->segment.rate) / 1000000 + 1;
    place->segment.bound_ns += age_ms * age_ms * PHCSYNC_LOAD_(view->state->drift_limit) / 2000000;
    place->segment.tags = (place->segment.tags & ~0xffULL) | PHCSYNC_HOLDOVER;
    place->before = place->after = 0;
    if ((int64_t)phcsync_time_at_(place) <= (int64_t)(view->now_ns + PHCSYNC_COARSE_LAG_NS_))
        return 0;
    place->after = PHCSYNC_LOAD_(view->state->reach) - place->offset - 1;
    return PHCSYNC_FUTURE_;
}

/* Always fills the place, so that even a refusal has a rough time. */
typedef int phcsync_locator_(const void *store, uint64_t run, uint64_t position, phcsync_place_ *);

PHCSYNC_INLINE_ int phcsync_locate_(const void *store, uint64_t run, uint64_t position,
                                    phcsync_place_ *place)
{
    const phcsync_view_ *view = (const phcsync_view_ *)store;
    const struct phcsync_state_ *state = view->state;

    if (run == 0) {
        if (position - PHCSYNC_LOAD_(state->live.first) < PHCSYNC_LOAD_(state->reach))
            return phcsync_past_newest_(view, position, place);
        uint64_t i = phcsync_min_(PHCSYNC_LOAD_(state->provisional_count), PHCSYNC_MAX_PROVISIONAL_);
        if (i && (int64_t)(position - PHCSYNC_LOAD_(state->provisional[0].first)) >= 0) {
            while (--i && (int64_t)(position - PHCSYNC_LOAD_(state->provisional[i].first)) < 0)
                ;
            return phcsync_enter_(&state->provisional[i], position, 0, place);
        }
    }
    return phcsync_in_ring_(view->clock, &state->runs[run], position, place);
}

/* ---- Leeway: how far a stamp could move, and its search still take every turn that it took. A
 * batch answers those neighbours with no search. Any other caller passes NULL. ---- */

typedef struct {
    uint64_t before, after; /* in stamps */
    uint64_t run;           /* the one that was chosen, if there was no window */
    /* How far the times that were compared with the window may move, and the greatest rate among them. */
    uint64_t slack_ns, rate;
} phcsync_leeway_;

PHCSYNC_INLINE_ void phcsync_begin_leeway_(phcsync_leeway_ *leeway, uint64_t stamp, uint64_t stamp_mask)
{
    phcsync_leeway_ all = {stamp - 1, stamp_mask - stamp, 0, UINT64_MAX, 0};

    if (leeway)
        *leeway = all;
}

PHCSYNC_INLINE_ void phcsync_narrow_(phcsync_leeway_ *leeway, uint64_t before, uint64_t after)
{
    if (leeway) {
        leeway->before = phcsync_min_(leeway->before, before);
        leeway->after = phcsync_min_(leeway->after, after);
    }
}

/* The search goes another way from the stamp `edge` on, in any wrap. */
PHCSYNC_INLINE_ void phcsync_stop_at_(phcsync_leeway_ *leeway, uint64_t stamp, uint64_t edge,
                                      uint64_t mask)
{
    phcsync_narrow_(leeway, (stamp - edge) & mask, (edge - stamp - 1) & mask);
}

PHCSYNC_INLINE_ void phcsync_limit_slack_(phcsync_leeway_ *leeway, phcsync_wide_ slack_ns)
{
    if (leeway && slack_ns < leeway->slack_ns)
        leeway->slack_ns = (uint64_t)slack_ns;
}

/* Compares two distances from near_ns. As it moves, one may grow while the other shrinks. */
PHCSYNC_INLINE_ int phcsync_is_nearer_(phcsync_leeway_ *leeway, uint64_t a_ns, uint64_t b_ns)
{
    phcsync_limit_slack_(leeway, (phcsync_max_(a_ns, b_ns) - phcsync_min_(a_ns, b_ns)) / 2);
    return a_ns < b_ns;
}

/* ---- The window rule: a stamp gets a time only if one moment in its window can have shown it ---- */

PHCSYNC_INLINE_ uint64_t phcsync_run_count_(const struct phcsync_state_ *state)
{
    return phcsync_min_(PHCSYNC_LOAD_(state->run_count), PHCSYNC_MAX_RUNS_);
}

PHCSYNC_INLINE_ uint64_t phcsync_gaps_end_(const struct phcsync_state_ *state, uint64_t run)
{
    return phcsync_min_(PHCSYNC_LOAD_(state->runs[run].gaps_end), PHCSYNC_MAX_RUNS_);
}

PHCSYNC_INLINE_ const struct phcsync_gap_ *phcsync_gap_at_(const struct phcsync_state_ *state, uint64_t row)
{
    return (const struct phcsync_gap_ *)(const void *)&state->runs[row];
}

PHCSYNC_INLINE_ int phcsync_is_outside_(const struct phcsync_gap_ *gap)
{
    return PHCSYNC_LOAD_(gap->tags) >> 32 != 0;
}

/* Whether the counter showed the stamp in this run, in any wrap. */
PHCSYNC_INLINE_ int phcsync_holds_(const struct phcsync_run_ *run, uint64_t mask, uint64_t stamp)
{
    return ((stamp - PHCSYNC_LOAD_(run->first)) & mask) < PHCSYNC_LOAD_(run->span);
}

/* Returns how many counts before the last of `span` positions the stamp last came. If it never did,
 * that is `span` or more. */
PHCSYNC_INLINE_ uint64_t phcsync_back_(uint64_t first, uint64_t span, uint64_t mask, uint64_t stamp,
                                       phcsync_leeway_ *leeway)
{
    phcsync_stop_at_(leeway, stamp, first, mask);
    phcsync_stop_at_(leeway, stamp, first + span, mask);
    return (first + span - 1 - stamp) & mask;
}

/* Whether a stamp that came `age` counts before the end of the live line's reach is within `limit`
 * counts of the newest burst. */
PHCSYNC_INLINE_ int phcsync_is_within_(const phcsync_view_ *view, uint64_t age, uint64_t limit, phcsync_leeway_ *leeway)
{
    limit += phcsync_min_(PHCSYNC_LOAD_(view->state->reach), UINT64_MAX - limit);
    if (age <= limit)
        phcsync_narrow_(leeway, limit - age, UINT64_MAX);
    else
        phcsync_narrow_(leeway, UINT64_MAX, age - limit - 1);
    return age <= limit;
}

/* The rule for a question with no window, which is about this boot. A value that the counter can have
 * shown only once in it has that time. Otherwise the stamp must be recent, and have no rival that is
 * nearly as recent, as it may just after a reset. */
PHCSYNC_INLINE_ int phcsync_latest_(const phcsync_view_ *view, uint64_t stamp, phcsync_place_ *place,
                                    phcsync_leeway_ *leeway)
{
    const struct phcsync_state_ *state = view->state;
    const uint64_t mask = view->clock->wrap_mask_, rival_span = PHCSYNC_LOAD_(state->rival_span);
    uint64_t age = 0; /* in counts, from the end of the reach back to the end of the run or gap */
    int refusal = PHCSYNC_FUTURE_, is_recent = 0, is_repeated = 0, has_rival = 0;

    for (uint64_t i = 0, runs = phcsync_run_count_(state); i < runs; i++) {
        uint64_t first = PHCSYNC_LOAD_(state->runs[i].first), span = PHCSYNC_LOAD_(state->runs[i].span);
        uint64_t back = phcsync_back_(first, span, mask, stamp, leeway);

        if (back < span && refusal != PHCSYNC_FUTURE_) {
            is_repeated = 1;
            has_rival |= phcsync_is_within_(view, age + back, rival_span, leeway);
        } else if (back < span) {
            refusal = phcsync_locate_(view, i, first + span - 1 - back, place);
            if (leeway)
                leeway->run = i;
            if (refusal == PHCSYNC_FUTURE_)
                phcsync_narrow_(leeway, place->before, place->after);
            if (refusal == PHCSYNC_FUTURE_ && span - back - 1 > mask)
                refusal = phcsync_locate_(view, i, first + span - 1 - (back += mask + 1), place);
            is_repeated |= span - back - 1 > mask;
            is_recent = phcsync_is_within_(view, age + back, PHCSYNC_LOAD_(state->recent_span), leeway);
        }
        age += span;
        for (uint64_t row = PHCSYNC_LOAD_(state->runs[i].gaps_begin); row < phcsync_gaps_end_(state, i); row++) {
            const struct phcsync_gap_ *gap = phcsync_gap_at_(state, row);
            int is_timed = (uint32_t)PHCSYNC_LOAD_(gap->tags) != PHCSYNC_LOOSE_;

            if (phcsync_is_outside_(gap))
                continue;
            span = PHCSYNC_LOAD_(gap->span);
            back = phcsync_back_(PHCSYNC_LOAD_(gap->first), span, mask, stamp, leeway);
            is_repeated |= back < span;
            /* What came before the oldest run is no rival, or a reset would refuse fresh stamps for good. */
            if (back < span && is_timed && i + 1 < runs)
                has_rival |= phcsync_is_within_(view, age + back, rival_span, leeway);
            age += is_timed ? span : 0;
        }
    }
    if (refusal == PHCSYNC_FUTURE_)
        return PHCSYNC_OUT_OF_RANGE;
    return (is_recent ? has_rival : is_repeated) ? PHCSYNC_AMBIGUOUS : refusal;
}

enum {
    PHCSYNC_ONLY_,     /* the window must hold exactly one moment */
    PHCSYNC_NEAREST_,  /* the moment nearest to near_ns wins, if it is within half a wrap */
    PHCSYNC_RECORDED_  /* as the first, but unrecorded moments do not count; this is for listing them */
};

/* Times of CLOCK_REALTIME. The search begins at near_ns. */
typedef struct {
    int64_t since_ns, until_ns, near_ns;
    int rule;
} phcsync_window_;

/* What a search has found in its window so far. */
typedef struct {
    phcsync_place_ *place; /* the moment nearest to near_ns, with its distance, refusal and epoch */
    uint64_t apart_ns;
    int refusal;
    uint64_t epoch;
    int has_time, has_rival; /* whether any moment has a time, and whether there are several */
    uint64_t gap_apart_ns;   /* likewise for the nearest moment that may lie in a gap */
    int64_t gap_ns;
} phcsync_choice_;

PHCSYNC_INLINE_ phcsync_choice_ phcsync_no_choice_(phcsync_place_ *place)
{
    phcsync_choice_ none = {place, UINT64_MAX, PHCSYNC_OUT_OF_RANGE, 0, 0, 0, UINT64_MAX, 0};

    return none;
}

PHCSYNC_INLINE_ int64_t phcsync_clamp_(int64_t time_ns, int64_t since_ns, int64_t until_ns)
{
    return time_ns < since_ns ? since_ns : time_ns > until_ns ? until_ns : time_ns;
}

/* Whether a time is in the window, or within margin_ns of it. */
PHCSYNC_INLINE_ int phcsync_is_in_(const phcsync_window_ *window, phcsync_signed_wide_ time_ns,
                                   uint64_t margin_ns, phcsync_leeway_ *leeway)
{
    phcsync_signed_wide_ after_ns = time_ns - window->since_ns + margin_ns;
    phcsync_signed_wide_ before_ns = window->until_ns - time_ns + margin_ns;

    phcsync_limit_slack_(leeway, (phcsync_wide_)(after_ns < 0 ? -after_ns : after_ns));
    phcsync_limit_slack_(leeway, (phcsync_wide_)(before_ns < 0 ? -before_ns : before_ns));
    return after_ns >= 0 && before_ns >= 0;
}

/* Counts a moment that is in the window. Returns whether it is now the best. Copies of a run share an
 * epoch, and give one moment for one position. */
PHCSYNC_INLINE_ int phcsync_weigh_(phcsync_choice_ *best, uint64_t epoch, const phcsync_place_ *place,
                                   int refusal, uint64_t apart_ns, phcsync_leeway_ *leeway)
{
    int is_first = best->apart_ns == UINT64_MAX;
    int is_same = !is_first && epoch == best->epoch && phcsync_position_(place) == phcsync_position_(best->place);

    best->has_rival |= !is_first && !is_same;
    best->has_time |= !refusal;
    if (is_same ? !best->refusal : !phcsync_is_nearer_(leeway, apart_ns, best->apart_ns))
        return 0;
    *best->place = *place;
    best->apart_ns = apart_ns;
    best->refusal = refusal;
    best->epoch = epoch;
    return 1;
}

/* One run, as a search sees it. */
typedef struct {
    phcsync_locator_ *locate;
    const void *store;
    uint64_t run, first, span, mask;
} phcsync_wraps_;

PHCSYNC_INLINE_ int phcsync_visit_(const phcsync_wraps_ *wraps, uint64_t offset, phcsync_place_ *place,
                                   phcsync_leeway_ *leeway)
{
    int refusal = wraps->locate(wraps->store, wraps->run, wraps->first + offset, place);

    if (leeway) {
        phcsync_narrow_(leeway, place->before, place->after);
        leeway->rate = phcsync_max_(leeway->rate, place->segment.rate);
    }
    return refusal;
}

PHCSYNC_INLINE_ void phcsync_count_(const phcsync_wraps_ *wraps, const phcsync_window_ *window,
                                    const phcsync_place_ *place, int refusal, phcsync_choice_ *best,
                                    phcsync_leeway_ *leeway)
{
    uint64_t time_ns = phcsync_time_at_(place);

    if (refusal != PHCSYNC_FUTURE_ && !(refusal && window->rule == PHCSYNC_RECORDED_) &&
        phcsync_is_in_(window, (int64_t)time_ns, 0, leeway))
        phcsync_weigh_(best, wraps->run, place, refusal, phcsync_apart_(time_ns, (uint64_t)window->near_ns), leeway);
}

PHCSYNC_INLINE_ phcsync_wide_ phcsync_wrap_ns_(uint64_t mask, uint64_t rate)
{
    return (phcsync_wide_)mask * rate >> PHCSYNC_RATE_BITS_;
}

/* Counts the two wraps on each side of a moment, as far as they may be in the window. */
PHCSYNC_OUTLINE_ void phcsync_count_beside_(const phcsync_wraps_ *wraps, const phcsync_window_ *window,
                                            uint64_t offset, const phcsync_place_ *middle, phcsync_choice_ *best,
                                            phcsync_leeway_ *leeway)
{
    for (int is_later = 0; is_later < 2; is_later++) {
        phcsync_place_ place = *middle;
        uint64_t at = offset;

        for (int i = 0; i < 2 && (is_later ? wraps->span - 1 - at : at) > wraps->mask; i++) {
            phcsync_signed_wide_ wrap_ns = (phcsync_signed_wide_)phcsync_wrap_ns_(wraps->mask, place.segment.rate);
            phcsync_signed_wide_ next_ns = (int64_t)phcsync_time_at_(&place) + (is_later ? wrap_ns : -wrap_ns);

            /* The margin allows for a slew of the system clock. */
            if (!phcsync_is_in_(window, next_ns, (uint64_t)(wrap_ns / 4), leeway))
                break;
            at = is_later ? at + wraps->mask + 1 : at - wraps->mask - 1;
            phcsync_count_(wraps, window, &place, phcsync_visit_(wraps, at, &place, leeway), best, leeway);
        }
    }
}

/* Goes by whole wraps from `offset` to the one nearest to near_ns, and counts that unless it is
 * `counted` already. Returns its offset, or UINT64_MAX. */
PHCSYNC_INLINE_ uint64_t phcsync_walk_(const phcsync_wraps_ *wraps, const phcsync_window_ *window, uint64_t offset,
                                       uint64_t counted, phcsync_choice_ *best, phcsync_leeway_ *leeway)
{
    const uint64_t mask = wraps->mask, near_ns = (uint64_t)window->near_ns;
    phcsync_place_ place;

    /* A jump of whole wraps lands at once, unless the system clock was stepped on the way. */
    for (int tries = 1; offset != counted; tries++) {
        int refusal = phcsync_visit_(wraps, offset, &place, leeway);
        uint64_t time_ns = phcsync_time_at_(&place), apart_ns = phcsync_apart_(time_ns, near_ns), next = offset;
        phcsync_wide_ wrap_ns = phcsync_wrap_ns_(mask, place.segment.rate);

        if (leeway) {
            phcsync_wide_ past_edge_ns = wrap_ns ? (apart_ns + wrap_ns / 2) % wrap_ns : 0;

            phcsync_limit_slack_(leeway, past_edge_ns);
            phcsync_limit_slack_(leeway, wrap_ns - past_edge_ns);
        }
        if (apart_ns > wrap_ns / 2 && wrap_ns && ~mask && tries < 4) {
            uint64_t count = (uint64_t)((apart_ns + wrap_ns / 2) / wrap_ns);

            if ((int64_t)time_ns < (int64_t)near_ns)
                next += phcsync_min_(count, (wraps->span - 1 - offset) / (mask + 1)) * (mask + 1);
            else
                next -= phcsync_min_(count, offset / (mask + 1)) * (mask + 1);
        }
        if (next == offset) {
            if (window->rule == PHCSYNC_NEAREST_ && apart_ns > wrap_ns / 2)
                break;
            phcsync_count_(wraps, window, &place, refusal, best, leeway);
            if (window->rule != PHCSYNC_NEAREST_ && wraps->span - 1 > mask)
                phcsync_count_beside_(wraps, window, offset, &place, best, leeway);
            return offset;
        }
        offset = next;
    }
    return UINT64_MAX;
}

/* Counts the moments of one run. After a step back of the system clock there may be one near to
 * near_ns on each side of the step, so they are sought from both ends. */
PHCSYNC_INLINE_ void phcsync_offer_(const phcsync_wraps_ *wraps, const phcsync_window_ *window, uint64_t stamp,
                                    phcsync_choice_ *best, phcsync_leeway_ *leeway)
{
    uint64_t back = phcsync_back_(wraps->first, wraps->span, wraps->mask, stamp, leeway);

    if (back >= wraps->span)
        return;

    uint64_t latest = wraps->span - 1 - back, earliest = latest & wraps->mask;
    uint64_t counted = phcsync_walk_(wraps, window, earliest, UINT64_MAX, best, leeway);

    if (latest != earliest)
        phcsync_walk_(wraps, window, latest, counted, best, leeway);
}

/* A counter's line, carried across a gap, misses by less than this plus a part of the distance. */
enum { PHCSYNC_LINE_MISS_NS_ = 1000000, PHCSYNC_LINE_MISS_PARTS_ = 1000 };

/* Counts the moments at which a gap's counter may have shown the stamp, on either side of near_ns. */
PHCSYNC_OUTLINE_ void phcsync_count_in_gap_(const struct phcsync_gap_ *gap, uint64_t mask,
                                            const phcsync_window_ *window, uint64_t stamp, phcsync_choice_ *best,
                                            phcsync_leeway_ *leeway)
{
    const uint64_t span = PHCSYNC_LOAD_(gap->span), rate = PHCSYNC_LOAD_(gap->rate);
    const uint64_t since_ns = PHCSYNC_LOAD_(gap->since_ns), until_ns = PHCSYNC_LOAD_(gap->until_ns);
    const uint64_t timing = (uint32_t)PHCSYNC_LOAD_(gap->tags), length_ns = until_ns - since_ns;
    const uint64_t back = phcsync_back_(PHCSYNC_LOAD_(gap->first), span, mask, stamp, leeway);
    const phcsync_wide_ wrap_ns = phcsync_wrap_ns_(mask, rate);
    const int is_up = timing == PHCSYNC_RAN_UP_;

    if (back >= span)
        return;
    if (leeway)
        leeway->rate = phcsync_max_(leeway->rate, rate);

    /* Counts and nanoseconds here run from the end of the gap at which its line is anchored. */
    uint64_t counts = is_up ? back : (span - 1 - back) & mask;
    uint64_t near_ns = (uint64_t)phcsync_clamp_(window->near_ns, (int64_t)since_ns, (int64_t)until_ns);
    uint64_t wanted_ns = is_up ? until_ns - near_ns : near_ns - since_ns;
    uint64_t wraps = timing == PHCSYNC_LOOSE_ || !wrap_ns || !~mask ? 0 : (span - 1 - counts) / (mask + 1);

    if (wraps && wanted_ns > phcsync_scale_(counts, rate)) {
        uint64_t passed = (uint64_t)((wanted_ns - phcsync_scale_(counts, rate)) / wrap_ns);

        passed = phcsync_min_(passed, wraps);
        counts += passed * (mask + 1);
        wraps -= passed;
    }
    for (uint64_t i = 0; i < 2 && i <= wraps; i++, counts += mask + 1) {
        phcsync_wide_ line_ns = (phcsync_wide_)counts * rate >> PHCSYNC_RATE_BITS_;
        uint64_t at_ns = line_ns < length_ns ? (uint64_t)line_ns : length_ns;
        uint64_t miss_ns = PHCSYNC_LINE_MISS_NS_ + at_ns / PHCSYNC_LINE_MISS_PARTS_;
        uint64_t low_ns = at_ns - phcsync_min_(miss_ns, at_ns);
        uint64_t high_ns = timing == PHCSYNC_LOOSE_ ? length_ns : at_ns + phcsync_min_(miss_ns, length_ns - at_ns);

        at_ns = phcsync_min_(phcsync_max_(wanted_ns, low_ns), high_ns);

        int64_t time_ns = (int64_t)(is_up ? until_ns - at_ns : since_ns + at_ns);
        uint64_t apart_ns = phcsync_apart_((uint64_t)time_ns, (uint64_t)window->near_ns);

        if (phcsync_is_in_(window, time_ns, 0, leeway) && apart_ns < best->gap_apart_ns) {
            best->gap_apart_ns = apart_ns;
            best->gap_ns = time_ns;
        }
    }
}

/* Most gaps are ruled out by their times alone. Offer them after the runs. */
PHCSYNC_INLINE_ void phcsync_offer_gap_(const struct phcsync_gap_ *gap, uint64_t mask, const phcsync_window_ *window,
                                        uint64_t stamp, phcsync_choice_ *best, phcsync_leeway_ *leeway)
{
    int64_t time_ns = phcsync_clamp_(window->near_ns, (int64_t)PHCSYNC_LOAD_(gap->since_ns),
                                     (int64_t)PHCSYNC_LOAD_(gap->until_ns));
    uint64_t apart_ns = phcsync_apart_((uint64_t)time_ns, (uint64_t)window->near_ns);

    if (window->rule != PHCSYNC_RECORDED_ && phcsync_is_in_(window, time_ns, 0, NULL) &&
        (window->rule != PHCSYNC_NEAREST_ || phcsync_is_nearer_(leeway, apart_ns, best->apart_ns)))
        phcsync_count_in_gap_(gap, mask, window, stamp, best, leeway);
}

/* Returns 0 if the search's best moment is the answer, or else the status. */
PHCSYNC_INLINE_ int phcsync_choose_(const phcsync_window_ *window, const phcsync_choice_ *best,
                                    phcsync_leeway_ *leeway)
{
    int is_ambiguous = window->rule == PHCSYNC_NEAREST_
                           ? !best->refusal && phcsync_is_nearer_(leeway, best->gap_apart_ns, best->apart_ns)
                           : best->has_time && (best->has_rival || best->gap_apart_ns != UINT64_MAX);

    return is_ambiguous ? PHCSYNC_AMBIGUOUS : best->refusal;
}

/* Searches a timeline. If its live line is in doubt, so is all that the counter has shown since the
 * ring's last segment. */
PHCSYNC_OUTLINE_ void phcsync_search_(const phcsync_view_ *view, const phcsync_window_ *window, uint64_t stamp,
                                      int doubt, phcsync_choice_ *best, phcsync_leeway_ *leeway)
{
    const phcsync_clock *clock = view->clock;
    const struct phcsync_state_ *state = view->state;
    const uint64_t runs = phcsync_run_count_(state), mask = clock->wrap_mask_;

    for (uint64_t i = 0; i < runs; i++) {
        phcsync_wraps_ wraps = {phcsync_locate_, view, i, PHCSYNC_LOAD_(state->runs[i].first),
                                PHCSYNC_LOAD_(state->runs[i].span), mask};

        phcsync_offer_(&wraps, window, stamp, best, leeway);
    }
    for (uint64_t row = runs, end = runs ? phcsync_gaps_end_(state, runs - 1) : 0; row < end; row++)
        phcsync_offer_gap_(phcsync_gap_at_(state, row), mask, window, stamp, best, leeway);
    if (doubt) {
        const struct phcsync_segment_ *last = &clock->ring_[(PHCSYNC_LOAD_(state->count) - 1) & clock->slot_mask_];
        struct phcsync_gap_ since = {0, UINT64_MAX, (uint64_t)phcsync_last_ns_(last) + 1, INT64_MAX, 0, PHCSYNC_LOOSE_};

        phcsync_offer_gap_(&since, mask, window, stamp, best, leeway);
    }
}

PHCSYNC_INLINE_ int phcsync_is_stale_(const struct phcsync_state_ *state, uint64_t now_ns)
{
    uint64_t holdover_ns = PHCSYNC_LOAD_(state->holdover_ns);

    return now_ns - PHCSYNC_LOAD_(state->newest_ns) + holdover_ns > 2 * holdover_ns;
}

/* Returns 0, or the status that refuses every answer that is not final. */
PHCSYNC_INLINE_ int phcsync_doubt_(const struct phcsync_state_ *state, uint64_t now_ns)
{
    if (PHCSYNC_LOAD_(state->newest_ns) && phcsync_is_stale_(state, now_ns))
        return PHCSYNC_STALE;
    return PHCSYNC_LOAD_(state->ready) ? 0 : PHCSYNC_NOT_READY;
}

PHCSYNC_OUTLINE_ int phcsync_decide_(const phcsync_view_ *view, uint64_t stamp, const phcsync_window_ *window,
                                     phcsync_place_ *place, phcsync_leeway_ *leeway)
{
    if (PHCSYNC_LOAD_(view->clock->header_->retired))
        return PHCSYNC_RETIRED;
    if (stamp - 1 >= view->clock->stamp_mask_)
        return PHCSYNC_OUT_OF_RANGE;

    int doubt = phcsync_doubt_(view->state, view->now_ns);

    phcsync_begin_leeway_(leeway, stamp, view->clock->stamp_mask_);
    if (!window)
        return doubt ? doubt : phcsync_latest_(view, stamp, place, leeway);

    phcsync_choice_ best = phcsync_no_choice_(place);

    phcsync_search_(view, window, stamp, doubt, &best, leeway);

    int refusal = phcsync_choose_(window, &best, leeway);
    return doubt && (refusal || !place->final) ? doubt : refusal;
}

/* Returns 0 and the stamp's place, or the status that refuses it. */
PHCSYNC_INLINE_ int phcsync_find_(const phcsync_clock *clock, uint64_t stamp, const phcsync_window_ *window,
                                  uint64_t now_ns, phcsync_place_ *place, phcsync_leeway_ *leeway)
{
    if (!clock->header_)
        return PHCSYNC_RETIRED;
    for (;;) {
        uint64_t sequence = phcsync_read_begin_(clock);
        phcsync_view_ view = {clock, clock->states_[sequence & 1], now_ns};
        int refusal = phcsync_decide_(&view, stamp, window, place, leeway);

        if (phcsync_read_whole_(clock, sequence))
            return refusal;
    }
}

/* ---- Short cuts. Each gives the place that phcsync_find_ would, or returns 0. They take time(),
 * which is the coarse clock's seconds, and cheaper. ---- */

/* Not retired, and not stale at any moment of this second. */
PHCSYNC_INLINE_ int phcsync_is_current_(const phcsync_clock *clock,
                                        const struct phcsync_state_ *state, uint64_t now_s)
{
    uint64_t apart_ns = phcsync_apart_(now_s * 1000000000u + 500000000u, PHCSYNC_LOAD_(state->newest_ns));

    return apart_ns + 500000000u <= PHCSYNC_LOAD_(state->holdover_ns) &&
           !PHCSYNC_LOAD_(clock->header_->retired);
}

/* The common case in a polling loop: on the live line, where no other run competes. */
PHCSYNC_INLINE_ int phcsync_is_fresh_(const phcsync_clock *clock, uint64_t stamp, uint64_t now_s,
                                      phcsync_place_ *place)
{
    if (stamp - 1 >= clock->stamp_mask_) /* also true of any stamp once the clock is closed */
        return 0;

    uint64_t sequence = phcsync_read_begin_(clock);
    const struct phcsync_state_ *state = clock->states_[sequence & 1];

    phcsync_on_live_line_(state, stamp, place);
    place->offset &= clock->wrap_mask_;
    return place->offset < PHCSYNC_LOAD_(state->unique_span) &&
           phcsync_is_current_(clock, state, now_s) && phcsync_read_whole_(clock, sequence);
}

/* The next most common: earlier in the newest run, and either recent or shown only once. */
PHCSYNC_INLINE_ int phcsync_is_recent_(const phcsync_clock *clock, uint64_t stamp, uint64_t now_s,
                                       phcsync_place_ *place)
{
    if (stamp - 1 >= clock->stamp_mask_)
        return 0;

    uint64_t sequence = phcsync_read_begin_(clock), mask = clock->wrap_mask_;
    const struct phcsync_state_ *state = clock->states_[sequence & 1];
    uint64_t span = PHCSYNC_LOAD_(state->runs[0].span), runs = phcsync_run_count_(state);
    uint64_t last = PHCSYNC_LOAD_(state->runs[0].first) + span - 1, back = (last - stamp) & mask;
    phcsync_view_ view = {clock, state, now_s * 1000000000u};

    phcsync_prefetch_(clock, last - back); /* before the checks, which then cost nothing */
    if (runs > 1 || back - PHCSYNC_LOAD_(state->reach) >= PHCSYNC_LOAD_(state->recent_span)) {
        if (!runs || span - back - 1 > mask)
            return 0;
        for (uint64_t row = phcsync_max_(phcsync_gaps_end_(state, runs - 1), runs); row-- > 1;)
            if (phcsync_holds_(&state->runs[row], mask, stamp) &&
                (row < runs || !phcsync_is_outside_(phcsync_gap_at_(state, row))))
                return 0;
    }
    return PHCSYNC_LOAD_(state->ready) && back < span && back >= PHCSYNC_LOAD_(state->reach) &&
           phcsync_is_current_(clock, state, now_s) &&
           !phcsync_locate_(&view, 0, last - back, place) && phcsync_read_whole_(clock, sequence);
}

/* ---- Checking an answer against the system's clocks ---- */

/* CLOCK_REALTIME, and the host's CLOCK_MONOTONIC_RAW at that moment to within error_ns. */
typedef struct {
    uint64_t realtime_ns, raw_ns, error_ns;
} phcsync_pair_;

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

/* A pair, compared with the line that one state expects of the system clock. */
typedef struct {
    /* The line's time at the pair, or 0 if there is no line. It follows RAW and not CLOCK_REALTIME, so
     * it orders the pair against the live line's stamps whatever was done to the system clock. */
    uint64_t line_ns;
    uint64_t now_ns;   /* the later of that and CLOCK_REALTIME: no event so far has a later time */
    uint64_t error_ns; /* the pair's */
    uint64_t miss_ns;  /* the most that the system clock was off the line */
    uint64_t grown_ns; /* how much the live line's bound had grown by then */
} phcsync_check_;

/* adjtimex can change the system clock's rate by a fifth, from its slowest tick to its fastest. So in
 * any interval the clock leaves its line by less than the interval divided by this. */
enum { PHCSYNC_SLEW_DIVISOR_ = 4 };

PHCSYNC_INLINE_ phcsync_check_ phcsync_compare_(const struct phcsync_state_ *state, const phcsync_pair_ *pair)
{
    phcsync_check_ check = {PHCSYNC_LOAD_(state->system_ns), pair->realtime_ns, pair->error_ns, 0, 0};

    if (!check.line_ns)
        return check;
    phcsync_signed_wide_ age_ns = (int64_t)(pair->raw_ns - PHCSYNC_LOAD_(state->newest_raw_ns));
    check.line_ns += (uint64_t)(age_ns * (int64_t)PHCSYNC_LOAD_(state->system_rate) >> PHCSYNC_RATE_BITS_);
    check.now_ns += phcsync_past_(check.line_ns, pair->realtime_ns);
    /* Both terms are limited so that a bound stays within a signed word. */
    check.miss_ns = phcsync_min_(phcsync_apart_(check.line_ns, pair->realtime_ns) + pair->error_ns, INT64_MAX / 2);

    /* A live bound grows up to its stamp, and from there to the pair the system clock may have come
     * back towards its line. The faster of those two rates covers both, and gives every live stamp
     * the same bound. It is in nanoseconds per nanosecond, with 32 fraction bits, rounded up. */
    uint64_t growth = phcsync_max_(
        PHCSYNC_LOAD_(state->growth) / phcsync_max_(PHCSYNC_LOAD_(state->live.rate) >> 32, 1),
        PHCSYNC_LOAD_(state->system_growth) >> (PHCSYNC_RATE_BITS_ - 32)) + 1;
    uint64_t live_ns = phcsync_past_(check.line_ns, PHCSYNC_LOAD_(state->live.time_ns));

    check.grown_ns = phcsync_min_((uint64_t)((phcsync_wide_)live_ns * growth >> 32), INT64_MAX / 8);
    return check;
}

/* With no pair, the result holds only the time of the coarse clock. */
PHCSYNC_INLINE_ phcsync_check_ phcsync_check_if_(const struct phcsync_state_ *state, const phcsync_pair_ *pair)
{
    phcsync_check_ none = {0, pair ? 0 : phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_), 0, 0, 0};

    return pair ? phcsync_compare_(state, pair) : none;
}

PHCSYNC_INLINE_ int phcsync_is_live_(const struct phcsync_state_ *state, const phcsync_place_ *place)
{
    return !place->final && place->segment.first == PHCSYNC_LOAD_(state->live.first);
}

/* Widens a stamp's place by a check that was made after the event. model/bound.py says why that is
 * enough. Returns 0; or NOT_READY with no line; or OUT_OF_RANGE if the place is in the future by more
 * than its bound, as it is when a PHC has been stepped forward. */
PHCSYNC_INLINE_ int phcsync_apply_check_(const struct phcsync_state_ *state, const phcsync_check_ *check,
                                         phcsync_place_ *place, phcsync_leeway_ *leeway)
{
    if (place->final)
        return 0;
    if (!check->line_ns)
        return PHCSYNC_NOT_READY;
    if (phcsync_is_live_(state, place)) { /* any other place is from before the newest burst */
        uint64_t latest_ns = check->now_ns + check->error_ns + place->segment.bound_ns + check->grown_ns;

        if (phcsync_past_(phcsync_time_at_(place), latest_ns))
            return PHCSYNC_OUT_OF_RANGE;
        if (leeway) {
            uint64_t future =
                phcsync_guess_(&place->segment, 0, (int64_t)(latest_ns + 1), place->offset + 1, UINT64_MAX);

            place->after = phcsync_min_(place->after, future - place->offset - 1);
        }
        place->segment.bound_ns += check->grown_ns;
        place->growth = 0;
    }
    place->segment.bound_ns += check->miss_ns;
    return 0;
}

/* As phcsync_find_, and checked by the same state. The pair must be read after the event. */
PHCSYNC_INLINE_ int phcsync_find_checked_(const phcsync_clock *clock, uint64_t stamp,
                                          const phcsync_window_ *window, const phcsync_pair_ *pair,
                                          phcsync_place_ *place, phcsync_leeway_ *leeway)
{
    if (!clock->header_)
        return PHCSYNC_RETIRED;
    for (;;) {
        uint64_t sequence = phcsync_read_begin_(clock);
        const struct phcsync_state_ *state = clock->states_[sequence & 1];
        phcsync_check_ check = phcsync_compare_(state, pair);
        int refusal = phcsync_find_(clock, stamp, window, check.now_ns, place, leeway);

        if (!refusal)
            refusal = phcsync_apply_check_(state, &check, place, leeway);
        if (phcsync_read_whole_(clock, sequence))
            return refusal;
    }
}

/* ---- Sharing one check among the stamps of a poll ----
 *
 * A check covers every event before it. But a stamp's time is known only to within its bound, and the
 * completions of a poll are often younger than that, so they may in truth follow the check by a
 * little. Two things could have happened in between:
 *
 * - A step. Every step changes CLOCK_REALTIME_COARSE, which is cheap to read. So a check is kept only
 *   while that clock shows what it did just before the check, which is for one kernel tick at most.
 * - A slew. The bound gains what the fastest slew could do by the latest that the event can have been.
 */

typedef struct {
    uint64_t coarse_ns, raw_shift_ns; /* the pair serves any clock for as long as these are unchanged */
    phcsync_pair_ pair;
    const struct phcsync_header_ *header; /* these three name the state that it was last compared with */
    uint64_t opened_ns, sequence;
    phcsync_check_ check;
    /* That state's live line, and how many stamps on it phcsync_is_fresh_ would take. */
    struct phcsync_segment_ live;
    uint64_t fresh_span;
    int is_in_use;
} phcsync_last_check_;

PHCSYNC_INLINE_ int phcsync_is_of_clock_(const phcsync_last_check_ *last, const phcsync_clock *clock)
{
    return last->header == clock->header_ && last->opened_ns == clock->opened_ns_;
}

PHCSYNC_INLINE_ void phcsync_compare_last_(phcsync_last_check_ *last, const phcsync_clock *clock,
                                           uint64_t sequence)
{
    const struct phcsync_state_ *state = clock->states_[sequence & 1];

    last->header = clock->header_;
    last->opened_ns = clock->opened_ns_;
    last->sequence = sequence;
    last->check = phcsync_compare_(state, &last->pair);
    phcsync_copy_(&last->live, &state->live);
    last->fresh_span = last->check.line_ns && phcsync_is_current_(clock, state, last->check.now_ns / 1000000000u)
                           ? PHCSYNC_LOAD_(state->unique_span)
                           : 0;
}

PHCSYNC_INLINE_ void phcsync_renew_(phcsync_last_check_ *last, const phcsync_clock *clock, uint64_t sequence,
                                    uint64_t coarse_ns)
{
    last->coarse_ns = coarse_ns;
    last->raw_shift_ns = clock->raw_shift_ns_;
    last->pair = phcsync_read_pair_(clock);
    phcsync_compare_last_(last, clock, sequence);
}

/* Widens a live place by a check that an earlier call made. Returns 0 if the stamp is later than that. */
PHCSYNC_INLINE_ int phcsync_reuse_(const phcsync_check_ *check, phcsync_place_ *place)
{
    uint64_t time_ns = phcsync_time_at_(place), bound_ns = place->segment.bound_ns + check->grown_ns;
    uint64_t late_ns = phcsync_past_(time_ns + bound_ns + check->error_ns, check->line_ns);

    if ((int64_t)time_ns > (int64_t)check->line_ns)
        return 0;
    place->segment.bound_ns =
        bound_ns + check->miss_ns + (late_ns + PHCSYNC_SLEW_DIVISOR_ - 1) / PHCSYNC_SLEW_DIVISOR_;
    place->growth = 0;
    return 1;
}

/* As phcsync_find_checked_, by the last check if that covers the stamp, and otherwise by a new one.
 * coarse_ns must be read after the event. */
PHCSYNC_INLINE_ int phcsync_find_by_last_(const phcsync_clock *clock, phcsync_last_check_ *last,
                                          uint64_t coarse_ns, uint64_t stamp, const phcsync_window_ *window,
                                          phcsync_place_ *place)
{
    if (!clock->header_)
        return PHCSYNC_RETIRED;
    for (;;) {
        uint64_t sequence = phcsync_read_begin_(clock);
        const struct phcsync_state_ *state = clock->states_[sequence & 1];
        int is_reused = last->coarse_ns == coarse_ns && last->raw_shift_ns == clock->raw_shift_ns_, refusal = 0;

        if (is_reused && !(phcsync_is_of_clock_(last, clock) && last->sequence == sequence)) {
            phcsync_compare_last_(last, clock, sequence);
            is_reused = !phcsync_past_(PHCSYNC_LOAD_(state->live.time_ns), last->check.line_ns);
        }
        if (!is_reused)
            phcsync_renew_(last, clock, sequence, coarse_ns);

        uint64_t now_s = last->check.now_ns / 1000000000u;

        if (window || !(phcsync_is_fresh_(clock, stamp, now_s, place) ||
                         phcsync_is_recent_(clock, stamp, now_s, place))) {
            phcsync_place_ found; /* a second, so that the first can stay in registers */

            if (!(refusal = phcsync_find_(clock, stamp, window, last->check.now_ns, &found, NULL)))
                *place = found;
        }
        if (!refusal && is_reused && last->check.line_ns && phcsync_is_live_(state, place)) {
            if (!phcsync_reuse_(&last->check, place)) {
                phcsync_renew_(last, clock, sequence, coarse_ns);
                refusal = phcsync_apply_check_(state, &last->check, place, NULL);
            }
        } else if (!refusal) {
            refusal = phcsync_apply_check_(state, &last->check, place, NULL);
        }
        if (phcsync_read_whole_(clock, sequence))
            return refusal;
    }
}

PHCSYNC_OUTLINE_ int phcsync_convert_slowly_(const phcsync_clock *clock, phcsync_last_check_ *last,
                                             uint64_t coarse_ns, uint64_t stamp, const phcsync_window_ *window,
                                             phcsync_time *out)
{
    phcsync_place_ place = {{0, 0, 0, 0, 0, 0}, 0, 0, 0, 0, 0};

    return phcsync_answer_(phcsync_find_by_last_(clock, last, coarse_ns, stamp, window, &place), &place, out);
}

/* A short cut for a fresh stamp that is later than the last check, by a state that may still stand. */
PHCSYNC_OUTLINE_ int phcsync_convert_later_(const phcsync_clock *clock, phcsync_last_check_ *last, uint64_t stamp,
                                            phcsync_time *out)
{
    const struct phcsync_state_ *state = clock->states_[last->sequence & 1];
    phcsync_place_ place = {last->live, (stamp - last->live.first) & clock->wrap_mask_, 0, 0, 0, 0};

    last->pair = phcsync_read_pair_(clock);
    last->check = phcsync_compare_(state, &last->pair);

    int refusal = phcsync_apply_check_(state, &last->check, &place, NULL);

    if (!phcsync_read_whole_(clock, last->sequence))
        return phcsync_convert_slowly_(clock, last, last->coarse_ns, stamp, NULL, out);
    return phcsync_answer_(refusal, &place, out);
}

/* Answers as phcsync_find_by_last_ would, with short cuts for a polling loop. */
PHCSYNC_INLINE_ int phcsync_convert_by_last_(const phcsync_clock *clock, phcsync_last_check_ *last, uint64_t stamp,
                                             const phcsync_window_ *window, phcsync_time *out)
{
    uint64_t coarse_ns = phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_);
    phcsync_place_ place = {last->live, (stamp - last->live.first) & clock->wrap_mask_, 0, 0, 0, 0};

    /* The first test is also true of any stamp once the clock is closed. */
    if (__builtin_expect(stamp - 1 >= clock->stamp_mask_ || window || last->coarse_ns != coarse_ns ||
                         place.offset >= last->fresh_span || !phcsync_is_of_clock_(last, clock) ||
                         phcsync_read_begin_(clock) != last->sequence ||
                         PHCSYNC_LOAD_(clock->header_->retired), 0))
        return phcsync_convert_slowly_(clock, last, coarse_ns, stamp, window, out);
    if (__builtin_expect(!phcsync_reuse_(&last->check, &place), 0))
        return phcsync_convert_later_(clock, last, stamp, out);
    return phcsync_answer_(0, &place, out);
}

/* ---- Batches: find one stamp, then follow its line for as long as the stamps stay on it ---- */

/* The `span` stamps from `first` on all lie in one segment. `place` is that of the first. */
typedef struct {
    uint64_t first, span;
    phcsync_place_ place;
} phcsync_line_;

/* Widens the line from the one stamp whose place it holds, as far as the search's leeway allows. */
PHCSYNC_INLINE_ void phcsync_draw_(phcsync_line_ *line, uint64_t stamp, phcsync_leeway_ *leeway)
{
    phcsync_narrow_(leeway, line->place.before, line->place.after);
    line->first = stamp - leeway->before;
    line->span = leeway->before + 1 + leeway->after;
    line->place.offset -= leeway->before;
}

#ifdef PHCSYNC_AVX2_
/* With offset < 2^32 and rate = high * 2^32 + low, offset * rate >> 48 is exactly
 * (offset * high + (offset * low >> 32)) >> 16, and nothing overflows. */
__attribute__((target("avx2"))) static inline size_t
phcsync_follow_avx2_(const phcsync_line_ *line, const uint64_t *stamps, size_t n, int64_t *time_ns)
{
    const phcsync_place_ *place = &line->place;
    const __m256i start = _mm256_set1_epi64x((long long)line->first);
    const __m256i offset = _mm256_set1_epi64x((long long)place->offset);
    const __m256i base = _mm256_set1_epi64x((long long)place->segment.time_ns);
    const __m256i low = _mm256_set1_epi64x((long long)place->segment.rate);
    const __m256i high = _mm256_srli_epi64(low, 32);
    const __m256i most = _mm256_set1_epi64x((long long)(line->span - 1));
    const __m256i sign = _mm256_set1_epi64x(INT64_MIN);
    size_t i = 0;

    for (; i + 4 <= n; i += 4) {
        __m256i d = _mm256_sub_epi64(_mm256_loadu_si256((const __m256i *)(stamps + i)), start);
        if (!_mm256_testz_si256(_mm256_or_si256(d, _mm256_sub_epi64(most, d)), sign))
            break;
        d = _mm256_add_epi64(d, offset);
        __m256i sum = _mm256_add_epi64(_mm256_mul_epu32(d, high),
                                       _mm256_srli_epi64(_mm256_mul_epu32(d, low), 32));
        _mm256_storeu_si256((__m256i *)(time_ns + i),
                            _mm256_add_epi64(base, _mm256_srli_epi64(sum, 16)));
    }
    return i;
}
#endif

/* Answers the leading stamps that lie on the line, and returns how many. They all get the segment's
 * bound, so the line must have no growth, as a checked one has none. */
PHCSYNC_INLINE_ size_t phcsync_follow_(const phcsync_line_ *line, const uint64_t *stamps, size_t n,
                                       int64_t *time_ns, int64_t *bound_ns)
{
    const phcsync_place_ place = line->place;
    const uint64_t first = line->first, span = line->span;
    size_t i = 0;

#ifdef PHCSYNC_AVX2_
    if (n >= 4 && stamps[3] - first < span && place.offset + span <= UINT32_MAX &&
        __builtin_cpu_supports("avx2")) {
        i = phcsync_follow_avx2_(line, stamps, n, time_ns);
        for (size_t j = 0; bound_ns && j < i; j++)
            bound_ns[j] = (int64_t)place.segment.bound_ns;
    }
#endif
    for (; i < n && stamps[i] - first < span; i++) {
        uint64_t offset = stamps[i] - first + place.offset;
        time_ns[i] = (int64_t)(place.segment.time_ns + phcsync_scale_(offset, place.segment.rate));
        if (bound_ns)
            bound_ns[i] = (int64_t)place.segment.bound_ns;
    }
    return i;
}

/* ---- Batches in no order: choose the run and the wrap once, and then only look in the ring ---- */

enum {
    PHCSYNC_SHORT_LINE_ = 8, /* a search costs about as much as gathering this many stamps */
    PHCSYNC_GATHERED_ = 256, /* at a time */
    PHCSYNC_AHEAD_ = 12      /* so many stamps take as long as a segment does to reach the cache */
};

/* The `span` stamps from `first` on are those of the positions from `position` on, in the run that has
 * the `count` segments from number `begin`. They have no other place. */
typedef struct {
    uint64_t first, span, position, begin, count;
} phcsync_zone_;

/* Answers, kept here until they are known to be whole, as a caller may convert in place. */
typedef struct {
    int64_t time_ns[PHCSYNC_GATHERED_], bound_ns[PHCSYNC_GATHERED_];
    uint32_t epoch[PHCSYNC_GATHERED_];
    uint8_t status[PHCSYNC_GATHERED_];
    size_t refused;
} phcsync_gathered_;

PHCSYNC_INLINE_ void phcsync_put_(int refusal, const phcsync_place_ *place, phcsync_gathered_ *out, size_t i)
{
    phcsync_time answer;

    out->refused += phcsync_answer_(refusal, place, &answer) != 0;
    out->time_ns[i] = answer.time_ns;
    out->bound_ns[i] = answer.bound_ns;
    out->epoch[i] = answer.epoch;
    out->status[i] = (uint8_t)answer.status;
}

/* Answers one stamp by a whole search, and moves the zone to it if it is settled. */
PHCSYNC_INLINE_ void phcsync_find_zone_(const phcsync_view_ *view, uint64_t stamp, const phcsync_check_ *check,
                                        phcsync_zone_ *zone, phcsync_gathered_ *out, size_t i)
{
    phcsync_place_ place;
    phcsync_leeway_ leeway;
    int refusal = phcsync_decide_(view, stamp, NULL, &place, &leeway);

    if (!refusal && check)
        refusal = phcsync_apply_check_(view->state, check, &place, NULL);
    phcsync_put_(refusal, &place, out, i);
    if (refusal || !place.final)
        return;
    zone->first = stamp - leeway.before;
    zone->span = leeway.before + 1 + leeway.after;
    zone->position = phcsync_position_(&place) - leeway.before;
    zone->begin = PHCSYNC_LOAD_(view->state->runs[leeway.run].begin);
    zone->count = PHCSYNC_LOAD_(view->state->runs[leeway.run].end) - zone->begin;
}

/* Answers from stamp `i` on, for as long as they are in the zone and the hints lead to them. Returns
 * where it stopped. Its cost is that of its instructions, so it loads only the words that it needs. */
PHCSYNC_INLINE_ size_t phcsync_gather_zone_(const phcsync_clock *clock, const phcsync_zone_ zone,
                                            const uint64_t *stamps, size_t i, size_t n, int is_times_only,
                                            phcsync_gathered_ *__restrict out)
{
    const struct phcsync_segment_ *ring = clock->ring_, *segment;
    const uint64_t mask = clock->slot_mask_;

    for (; i < n && stamps[i] - zone.first < zone.span; i++) {
        uint64_t position = stamps[i] - zone.first + zone.position, offset, span_epoch;
        uint64_t slot = phcsync_likely_slot_(clock, position);

        if (i + PHCSYNC_AHEAD_ < n)
            phcsync_prefetch_(clock, stamps[i + PHCSYNC_AHEAD_] - zone.first + zone.position);
        for (uint64_t last = slot + 4;; slot++) {
            segment = &ring[slot & mask];
            offset = position - PHCSYNC_LOAD_(segment->first);
            span_epoch = PHCSYNC_LOAD_(segment->span_epoch);
            if (__builtin_expect(offset < (uint32_t)span_epoch, 1))
                break;
            if (slot == last)
                return i;
        }
        if (((slot - zone.begin) & mask) >= zone.count)
            break;
        out->time_ns[i] = (int64_t)(PHCSYNC_LOAD_(segment->time_ns) +
                                    phcsync_scale_(offset, PHCSYNC_LOAD_(segment->rate)));
        if (!is_times_only) {
            out->bound_ns[i] = (int64_t)PHCSYNC_LOAD_(segment->bound_ns);
            out->epoch[i] = (uint32_t)(span_epoch >> 32);
            out->status[i] = (uint8_t)PHCSYNC_LOAD_(segment->tags);
        }
    }
    return i;
}

/* Answers up to PHCSYNC_GATHERED_ stamps, all by one state. They are checked if there is a pair. */
PHCSYNC_OUTLINE_ void phcsync_gather_(const phcsync_clock *clock, const uint64_t *stamps, size_t n,
                                      const phcsync_pair_ *pair, int is_times_only, phcsync_gathered_ *out)
{
    uint64_t sequence;

    do {
        sequence = phcsync_read_begin_(clock);
        phcsync_check_ check = phcsync_check_if_(clock->states_[sequence & 1], pair);
        phcsync_view_ view = {clock, clock->states_[sequence & 1], check.now_ns};
        phcsync_zone_ zone = {0, 0, 0, 0, 0};

        out->refused = 0;
        for (size_t i = 0; i < n;) {
            phcsync_find_zone_(&view, stamps[i], pair ? &check : NULL, &zone, out, i);
            i = is_times_only ? phcsync_gather_zone_(clock, zone, stamps, i + 1, n, 1, out)
                              : phcsync_gather_zone_(clock, zone, stamps, i + 1, n, 0, out);
        }
    } while (!phcsync_read_whole_(clock, sequence));
}

/* ---- From a time to a position. Time rises with the position, but for a step back of the system
 * clock: a fall. So each run is cut at its falls into stretches, and each stretch is inverted. ---- */

/* A time may be still to come. To a view from here, no place is in the future. */
#define PHCSYNC_END_OF_TIME_ (INT64_MAX - PHCSYNC_COARSE_LAG_NS_)

/* Lines are so nearly alike that two or three guesses land, unless a step forward is in the way. */
enum { PHCSYNC_GUESSES_ = 8, PHCSYNC_MAX_MOMENTS_ = 8 };

/* Positions of one run through which time never falls. */
typedef struct {
    uint64_t run, first, span;
    uint64_t epoch; /* stretches that share it give one time for one position */
    uint64_t mask;  /* from a position to its stamp, or 0 if that is not known */
    int64_t since_ns, until_ns;
    /* The times that may have come again, unseen, on the way to it. The second is not among them. */
    int64_t doubt_since_ns, doubt_until_ns;
} phcsync_stretch_;

typedef struct {
    phcsync_place_ place;
    uint64_t epoch, mask;
} phcsync_moment_;

/* A search for each moment at which it was time_ns. A stretch that ends within edge_ns of that time
 * gives its end. */
typedef struct {
    int64_t time_ns;
    uint64_t edge_ns;
    int is_doubted; /* there may be one that no segment shows */
    size_t count;   /* which may be more than are kept */
    phcsync_moment_ moments[PHCSYNC_MAX_MOMENTS_];
} phcsync_hunt_;

/* Finds the first of `span` positions whose time is time_ns or later, beginning with the one that is
 * `at` into them. Each guess is by the last one's line, which is Newton's method. */
PHCSYNC_INLINE_ int phcsync_invert_(phcsync_locator_ *locate, const void *store, uint64_t run,
                                    uint64_t first, uint64_t span, uint64_t at, int64_t time_ns,
                                    phcsync_place_ *place)
{
    uint64_t low = 0, high = span; /* it lies from one to the other, and `span` means nowhere */

    for (int tries = 1;; tries++) {
        int refusal = locate(store, run, first + at, place);

        if (low >= high)
            return high < span ? refusal : PHCSYNC_OUT_OF_RANGE;
        if ((int64_t)phcsync_time_at_(place) < time_ns)
            low = at + 1;
        else if (place->offset && (int64_t)phcsync_time_on_(&place->segment, place->offset - 1) < time_ns)
            return refusal;
        else
            high = at;
        if (low >= high)
            at = phcsync_min_(high, span - 1);
        else if (tries >= PHCSYNC_GUESSES_)
            at = low + (high - low) / 2;
        else
            at = phcsync_guess_(&place->segment, at - place->offset, time_ns, low, high - 1);
    }
}

/* Whether a step forward passed over the time, so that the first place after it is long after. */
PHCSYNC_INLINE_ int phcsync_is_skipped_(const phcsync_place_ *place, int64_t time_ns, uint64_t edge_ns)
{
    uint64_t late_ns = phcsync_time_at_(place) - (uint64_t)time_ns;

    return late_ns > edge_ns + place->segment.bound_ns + phcsync_scale_(1, place->segment.rate);
}

/* How long the interval was, at a stretch's end, in which the system clock was stepped by step_ns.
 * Its segments are those whose bounds cover the step. */
PHCSYNC_INLINE_ uint64_t phcsync_stepped_ns_(phcsync_locator_ *locate, const void *store,
                                             const phcsync_stretch_ *stretch, uint64_t step_ns)
{
    uint64_t left = stretch->span, length_ns = 0;
    phcsync_place_ place;

    for (int i = 0; left && i < PHCSYNC_MAX_PROVISIONAL_; i++) {
        if (locate(store, stretch->run, stretch->first + left - 1, &place) ||
            place.segment.bound_ns < step_ns ||
            (place.final && (uint8_t)place.segment.tags != PHCSYNC_STEPPED))
            break;
        length_ns += phcsync_scale_(place.offset + 1, place.segment.rate) + 1;
        left -= phcsync_min_(left, place.offset + 1);
    }
    return length_ns;
}

/* Fills in a stretch's times. `before` is the one before it, whose span is 0 if there is none. */
PHCSYNC_INLINE_ void phcsync_measure_(phcsync_locator_ *locate, const void *store,
                                      const phcsync_stretch_ *before, phcsync_stretch_ *stretch)
{
    phcsync_place_ place;

    locate(store, stretch->run, stretch->first + stretch->span - 1, &place);
    stretch->until_ns = (int64_t)phcsync_time_at_(&place);
    locate(store, stretch->run, stretch->first, &place);
    stretch->since_ns = (int64_t)phcsync_time_at_(&place);
    stretch->doubt_since_ns = stretch->doubt_until_ns = 0;
    if (!before->span || before->epoch != stretch->epoch || before->first + before->span != stretch->first)
        return;
    if (stretch->since_ns >= before->until_ns) { /* the times between two stamps go to the later */
        stretch->since_ns = (int64_t)((uint64_t)before->until_ns + 1);
        return;
    }
    /* The step came somewhere in its interval, whose segments have the times from before it. So the
     * times that it has by the clock after the step came twice, though no segment shows it. Those
     * that are among its own are left to its bound. */
    uint64_t fall_ns = (uint64_t)before->until_ns - (uint64_t)stretch->since_ns;
    uint64_t length_ns = phcsync_stepped_ns_(locate, store, before, fall_ns);

    stretch->doubt_since_ns = (int64_t)((uint64_t)stretch->since_ns - length_ns);
    stretch->doubt_until_ns = (int64_t)((uint64_t)before->until_ns - phcsync_max_(length_ns, fall_ns));
}

/* Adds the stretch's moment to the hunt, if it has one that is new. */
PHCSYNC_INLINE_ void phcsync_consider_(phcsync_locator_ *locate, const void *store,
                                       const phcsync_stretch_ *stretch, phcsync_hunt_ *hunt)
{
    int64_t since_ns = stretch->since_ns, until_ns = stretch->until_ns, time_ns = hunt->time_ns;
    phcsync_moment_ moment;

    hunt->is_doubted |= stretch->doubt_since_ns <= time_ns && time_ns < stretch->doubt_until_ns;
    time_ns = phcsync_clamp_(time_ns, since_ns, until_ns);
    if (since_ns > until_ns || phcsync_apart_((uint64_t)time_ns, (uint64_t)hunt->time_ns) > hunt->edge_ns)
        return;

    phcsync_wide_ part = (phcsync_wide_)((uint64_t)time_ns - (uint64_t)since_ns) * (stretch->span - 1);
    uint64_t at = (uint64_t)(part / phcsync_max_((uint64_t)until_ns - (uint64_t)since_ns, 1));

    if (phcsync_invert_(locate, store, stretch->run, stretch->first, stretch->span, at, time_ns,
                        &moment.place)) {
        hunt->is_doubted = 1;
        return;
    }
    if (phcsync_is_skipped_(&moment.place, time_ns, hunt->edge_ns))
        return;
    /* Copies of a run give one moment, though a fast counter has several stamps for a nanosecond. */
    for (size_t i = 0; i < hunt->count && i < PHCSYNC_MAX_MOMENTS_; i++) {
        const phcsync_moment_ *other = &hunt->moments[i];
        uint64_t apart = phcsync_apart_(phcsync_position_(&other->place), phcsync_position_(&moment.place));

        if (other->epoch == stretch->epoch && apart < UINT32_MAX &&
            !phcsync_scale_(apart, moment.place.segment.rate))
            return;
    }
    moment.epoch = stretch->epoch;
    moment.mask = stretch->mask;
    if (hunt->count++ < PHCSYNC_MAX_MOMENTS_)
        hunt->moments[hunt->count - 1] = moment;
}

/* Answers with a place that is at time_ns or just after it, unless there is a refusal. */
PHCSYNC_INLINE_ int phcsync_answer_stamp_(int refusal, const phcsync_place_ *place, uint64_t mask,
                                          int64_t time_ns, phcsync_stamp *out)
{
    phcsync_time at;

    phcsync_answer_(refusal, place, &at);
    out->reserved[0] = out->reserved[1] = out->stamp = 0;
    out->bound_ns = at.bound_ns;
    out->status = at.status;
    out->epoch = at.epoch;
    if (refusal)
        return refusal;

    uint64_t late_ns = (uint64_t)at.time_ns - (uint64_t)time_ns;

    out->stamp = phcsync_position_(place) & mask;
    if (!out->stamp) { /* which would mean no stamp, so it is the next */
        out->stamp = 1;
        late_ns += phcsync_scale_(1, place->segment.rate) + 1;
    }
    out->bound_ns = (int64_t)phcsync_min_((uint64_t)at.bound_ns + late_ns, INT64_MAX);
    return 0;
}

/* Answers from a hunt that has ended with this refusal, or 0. */
PHCSYNC_INLINE_ int phcsync_conclude_(int refusal, const phcsync_hunt_ *hunt, phcsync_stamp *out)
{
    const phcsync_moment_ *moment = &hunt->moments[0];

    if (!refusal && (hunt->count > 1 || hunt->is_doubted))
        refusal = PHCSYNC_AMBIGUOUS;
    else if (!refusal && !moment->mask)
        refusal = PHCSYNC_OUT_OF_RANGE;
    return phcsync_answer_stamp_(refusal, &moment->place, refusal ? 0 : moment->mask, hunt->time_ns, out);
}

/* ---- The falls of a timeline. Its file does not list them, so a reader looks at each segment once,
 * and notes what it saw in its own phcsync_clock. Threads share the notes with no lock: they only ever
 * rise, and too high a note costs nothing but a longer look. ---- */

/* A run's segments in order: the ring's, and in the newest run the provisional and the live. */
typedef struct {
    const phcsync_view_ *view;
    uint64_t begin, settled, count;
} phcsync_chain_;

PHCSYNC_INLINE_ phcsync_chain_ phcsync_chain_of_(const phcsync_view_ *view, uint64_t run)
{
    const struct phcsync_state_ *state = view->state;
    uint64_t begin = PHCSYNC_LOAD_(state->runs[run].begin);
    uint64_t settled = phcsync_min_(PHCSYNC_LOAD_(state->runs[run].end) - begin, view->clock->slot_mask_);
    phcsync_chain_ chain = {view, begin, settled, settled};

    if (run == 0 && PHCSYNC_LOAD_(state->ready))
        chain.count += phcsync_min_(PHCSYNC_LOAD_(state->provisional_count), PHCSYNC_MAX_PROVISIONAL_) + 1;
    return chain;
}

PHCSYNC_INLINE_ const struct phcsync_segment_ *phcsync_link_(const phcsync_chain_ *chain, uint64_t i)
{
    const phcsync_view_ *view = chain->view;

    if (i < chain->settled)
        return &view->clock->ring_[(chain->begin + i) & view->clock->slot_mask_];
    return i + 1 < chain->count ? &view->state->provisional[i - chain->settled] : &view->state->live;
}

PHCSYNC_INLINE_ int phcsync_falls_at_(const phcsync_chain_ *chain, uint64_t i)
{
    return (int64_t)PHCSYNC_LOAD_(phcsync_link_(chain, i)->time_ns) <
           phcsync_last_ns_(phcsync_link_(chain, i - 1));
}

PHCSYNC_INLINE_ struct phcsync_falls_ *phcsync_notes_(const phcsync_clock *clock)
{
    return (struct phcsync_falls_ *)(uintptr_t)&clock->falls_; /* they change no answer */
}

PHCSYNC_INLINE_ int64_t *phcsync_block_note_(const phcsync_chain_ *chain, uint64_t i)
{
    uint64_t block = (chain->begin + i) / PHCSYNC_BLOCK_SEGMENTS_;

    return &phcsync_notes_(chain->view->clock)->newest[block % PHCSYNC_BLOCKS_];
}

PHCSYNC_INLINE_ void phcsync_raise_(int64_t *note, int64_t value)
{
    int64_t old = PHCSYNC_LOAD_(*note);

    while (old < value && !__atomic_compare_exchange_n(note, &old, value, 1, __ATOMIC_RELAXED,
                                                       __ATOMIC_RELAXED))
        ;
}

/* Notes the falls that are new in this state. `sequence` and `count` say how much the other notes
 * cover, so they are stored after those, with release, and loaded before them, with acquire. */
PHCSYNC_OUTLINE_ void phcsync_survey_(const phcsync_view_ *view, uint64_t sequence)
{
    struct phcsync_falls_ *notes = phcsync_notes_(view->clock);
    uint64_t seen = __atomic_load_n(&notes->count, __ATOMIC_ACQUIRE);
    uint64_t count = PHCSYNC_LOAD_(view->state->count);
    int64_t peak_ns = 0;

    for (uint64_t run = 0, runs = phcsync_run_count_(view->state); run < runs; run++) {
        phcsync_chain_ chain = phcsync_chain_of_(view, run);
        uint64_t known = seen > chain.begin ? phcsync_min_(seen - chain.begin, chain.settled) : 0;

        for (uint64_t i = phcsync_max_(known, 1); i <= chain.count; i++) {
            if (i < chain.count ? !phcsync_falls_at_(&chain, i) : run == 0)
                continue;
            int64_t last_ns = phcsync_last_ns_(phcsync_link_(&chain, i - 1));
            peak_ns = last_ns > peak_ns ? last_ns : peak_ns;
            if (i < chain.settled)
                phcsync_raise_(phcsync_block_note_(&chain, i), (int64_t)(chain.begin + i));
        }
    }
    if (!phcsync_read_whole_(view->clock, sequence))
        return;
    phcsync_raise_(&notes->peak_ns, peak_ns);
    __atomic_store_n(&notes->count, count, __ATOMIC_RELEASE);
    __atomic_store_n(&notes->sequence, sequence + 1, __ATOMIC_RELEASE);
}

/* Returns the first link from `i` on that begins at a fall, or the chain's count. */
PHCSYNC_INLINE_ uint64_t phcsync_next_fall_(const phcsync_chain_ *chain, uint64_t i)
{
    while (i < chain->count) {
        uint64_t number = chain->begin + i;

        if (i < chain->settled && PHCSYNC_LOAD_(*phcsync_block_note_(chain, i)) < (int64_t)number)
            i = phcsync_min_(i + PHCSYNC_BLOCK_SEGMENTS_ - number % PHCSYNC_BLOCK_SEGMENTS_, chain->settled);
        else if (phcsync_falls_at_(chain, i))
            break;
        else
            i++;
    }
    return i;
}

PHCSYNC_OUTLINE_ int phcsync_locate_anywhere_(const void *view, uint64_t run, uint64_t position,
                                              phcsync_place_ *place)
{
    return phcsync_locate_(view, run, position, place);
}

PHCSYNC_OUTLINE_ void phcsync_hunt_everywhere_(const phcsync_view_ *view, phcsync_hunt_ *hunt)
{
    phcsync_stretch_ before = {0, 0, 0, 0, 0, 0, 0, 0, 0}, stretch = before;

    stretch.mask = view->clock->wrap_mask_;
    for (stretch.run = phcsync_run_count_(view->state); stretch.run--;) {
        const struct phcsync_run_ *run = &view->state->runs[stretch.run];
        uint64_t end = PHCSYNC_LOAD_(run->first) + PHCSYNC_LOAD_(run->span);
        phcsync_chain_ chain = phcsync_chain_of_(view, stretch.run);

        for (uint64_t i = 0; i < chain.count; before = stretch) {
            stretch.first = PHCSYNC_LOAD_(phcsync_link_(&chain, i)->first);
            stretch.epoch = PHCSYNC_LOAD_(phcsync_link_(&chain, i)->span_epoch) >> 32;
            i = phcsync_next_fall_(&chain, i + 1);
            stretch.span = (i < chain.count ? PHCSYNC_LOAD_(phcsync_link_(&chain, i)->first) : end) -
                           stretch.first;
            phcsync_measure_(phcsync_locate_anywhere_, view, &before, &stretch);
            phcsync_consider_(phcsync_locate_anywhere_, view, &stretch, hunt);
        }
    }
}

/* A short cut: past the peak, only the newest stretch has the time, and all before it is earlier. */
PHCSYNC_INLINE_ int phcsync_hunt_newest_(const phcsync_view_ *view, phcsync_hunt_ *hunt)
{
    const struct phcsync_state_ *state = view->state;
    uint64_t first = PHCSYNC_LOAD_(state->runs[0].first), span = PHCSYNC_LOAD_(state->runs[0].span);
    phcsync_moment_ *moment = &hunt->moments[0];
    struct phcsync_segment_ live;

    phcsync_copy_(&live, &state->live);
    uint64_t at = phcsync_guess_(&live, live.first - first, hunt->time_ns, 0, span - 1);

    if ((phcsync_signed_wide_)hunt->time_ns - hunt->edge_ns <= PHCSYNC_LOAD_(view->clock->falls_.peak_ns) ||
        !PHCSYNC_LOAD_(state->ready) ||
        phcsync_invert_(phcsync_locate_, view, 0, first, span, at, hunt->time_ns, &moment->place) ||
        phcsync_position_(&moment->place) == first || phcsync_is_skipped_(&moment->place, hunt->time_ns, 0))
        return 0;
    moment->mask = view->clock->wrap_mask_;
    hunt->count = 1;
    return 1;
}

/* Widens the place of a time, which unlike a stamp's may be in the future. Returns 0, or the status
 * that refuses it. */
PHCSYNC_INLINE_ int phcsync_check_time_(const struct phcsync_state_ *state, const phcsync_pair_ *pair,
                                        const phcsync_check_ *check, phcsync_place_ *place)
{
    uint64_t time_ns = phcsync_time_at_(place), live_ns = PHCSYNC_LOAD_(state->live.time_ns);
    /* If so, the system clock has been stepped or slewed, and the daemon has yet to see it. */
    int has_left = check->miss_ns > 2 * check->error_ns + PHCSYNC_LOAD_(state->live.bound_ns) + check->grown_ns;

    if (place->final) /* a step back makes the times that it went over come again */
        return has_left && phcsync_past_(check->line_ns, pair->realtime_ns) &&
                       phcsync_past_(time_ns + check->miss_ns, live_ns)
                   ? PHCSYNC_AMBIGUOUS
                   : 0;
    if (has_left) /* and it may go on leaving its line, at a rate that nobody knows yet */
        place->segment.bound_ns += phcsync_max_(phcsync_past_(time_ns, pair->realtime_ns),
                                                phcsync_past_(time_ns, check->line_ns)) / PHCSYNC_SLEW_DIVISOR_;
    if (!check->line_ns || !phcsync_past_(time_ns, check->line_ns))
        return phcsync_apply_check_(state, check, place, NULL);
    place->segment.bound_ns += check->miss_ns;
    return 0;
}

/* Returns 0 if the hunt found any moment, or else the status. They are checked if there is a pair. */
PHCSYNC_INLINE_ int phcsync_hunt_in_(const phcsync_clock *clock, const phcsync_pair_ *pair,
                                     phcsync_hunt_ *hunt)
{
    uint64_t sequence;
    int refusal;

    if (!clock->header_)
        return PHCSYNC_RETIRED;
    do {
        sequence = phcsync_read_begin_(clock);
        phcsync_view_ view = {clock, clock->states_[sequence & 1], PHCSYNC_END_OF_TIME_};
        phcsync_check_ check = phcsync_check_if_(view.state, pair);
        int doubt = phcsync_doubt_(view.state, check.now_ns);

        if (PHCSYNC_LOAD_(clock->header_->retired))
            return PHCSYNC_RETIRED;
        if (__atomic_load_n(&clock->falls_.sequence, __ATOMIC_ACQUIRE) != sequence + 1)
            phcsync_survey_(&view, sequence);
        hunt->count = 0;
        hunt->is_doubted = 0;
        if (!phcsync_hunt_newest_(&view, hunt))
            phcsync_hunt_everywhere_(&view, hunt);
        refusal = hunt->count ? 0 : doubt ? doubt : PHCSYNC_OUT_OF_RANGE;
        for (size_t i = 0; !refusal && i < hunt->count && i < PHCSYNC_MAX_MOMENTS_; i++) {
            phcsync_place_ *place = &hunt->moments[i].place;
            refusal = doubt && !place->final ? doubt : pair ? phcsync_check_time_(view.state, pair, &check, place) : 0;
        }
    } while (!phcsync_read_whole_(clock, sequence));
    return refusal;
}

/* The common case for a scheduled send: on the live line, past the peak. Gives the place that a hunt
 * would, or returns 0. */
PHCSYNC_INLINE_ int phcsync_is_soon_(const phcsync_clock *clock, int64_t time_ns, const phcsync_pair_ *pair,
                                     phcsync_place_ *place)
{
    if (!clock->header_)
        return 0;

    uint64_t sequence = phcsync_read_begin_(clock);
    const struct phcsync_state_ *state = clock->states_[sequence & 1];
    phcsync_view_ view = {clock, state, PHCSYNC_END_OF_TIME_};
    phcsync_check_ check = phcsync_compare_(state, pair);
    struct phcsync_segment_ live;

    phcsync_copy_(&live, &state->live);
    if (__atomic_load_n(&clock->falls_.sequence, __ATOMIC_ACQUIRE) != sequence + 1 ||
        time_ns <= PHCSYNC_LOAD_(clock->falls_.peak_ns) || time_ns <= (int64_t)live.time_ns ||
        !PHCSYNC_LOAD_(state->ready) || !phcsync_is_current_(clock, state, check.now_ns / 1000000000u))
        return 0;

    uint64_t offset = phcsync_guess_(&live, 0, time_ns, 0, UINT64_MAX);

    return offset < PHCSYNC_LOAD_(state->reach) && !phcsync_past_newest_(&view, live.first + offset, place) &&
           !phcsync_check_time_(state, pair, &check, place) && phcsync_read_whole_(clock, sequence);
}

/* ---- The bound to UTC: an answer's own, which is its link, plus the host's. The table has the host's
 * up to the last poll, and the present carries it on. docs/shared-memory.md gives the reasons. ---- */

#define PHCSYNC_OVERDUE_NS_ 2000000000u /* polls are a second apart */
#define PHCSYNC_UNWATCHED_NS_ 10000000000LL /* the history will claim nothing for so long a gap */

/* CLOCK_REALTIME by RAW, as a timeline has it. With no live line the rate is 0. */
typedef struct {
    uint64_t time_ns, raw_ns, rate;
} phcsync_system_line_;

/* What is known of the host's bound. A history has only the rows. */
typedef struct {
    const int64_t *rows_since_ns, *rows_bound_ns;
    uint64_t row_count;
    int64_t since_ns; /* the present's part begins here, with this bound */
    uint64_t bound_ns, growth, overdue_growth;
    int64_t line_ns; /* from here on, the timeline leaves the present's line at this rate */
    uint64_t slew;
} phcsync_host_;

/* A row that was met before, as far as the present's part leaves it alone. Both ends are within it. */
typedef struct {
    int64_t since_ns, until_ns;
    uint64_t bound_ns;
} phcsync_row_;
#define PHCSYNC_NO_ROW_ {INT64_MAX, INT64_MIN, 0}

PHCSYNC_INLINE_ uint64_t phcsync_utc_begin_(const phcsync_clock *clock)
{
    return __atomic_load_n(&clock->utc_->sequence, __ATOMIC_ACQUIRE);
}

PHCSYNC_INLINE_ int phcsync_utc_whole_(const phcsync_clock *clock, uint64_t sequence)
{
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return PHCSYNC_LOAD_(clock->utc_->sequence) == sequence;
}

/* Returns 0, or the status that refuses every bound to UTC. */
PHCSYNC_INLINE_ int phcsync_utc_doubt_(const phcsync_clock *clock)
{
    if (!clock->utc_)
        return PHCSYNC_UNSYNCHRONISED;
    return PHCSYNC_LOAD_(clock->utc_->retired) ? PHCSYNC_RETIRED : 0;
}

PHCSYNC_INLINE_ phcsync_system_line_ phcsync_system_line_of_(const struct phcsync_state_ *state)
{
    phcsync_system_line_ line = {PHCSYNC_LOAD_(state->system_ns), PHCSYNC_LOAD_(state->newest_raw_ns),
                                 PHCSYNC_LOAD_(state->system_rate)};

    if (__builtin_expect(!line.time_ns, 0)) { /* the newest burst's time also follows each step */
        line.time_ns = PHCSYNC_LOAD_(state->newest_ns);
        line.rate = 0;
    }
    return line;
}

/* Either the sampler or the watcher may be the first to see a step or a slew. Until both have, their
 * lines miss each other by as much. */
PHCSYNC_INLINE_ phcsync_host_ phcsync_host_of_(const phcsync_clock *clock, uint64_t sequence,
                                               const phcsync_system_line_ *line)
{
    const struct phcsync_utc_state_ *state = clock->utc_states_[sequence & 1];
    int64_t poll_ns = PHCSYNC_LOAD_(state->realtime_ns), rate = PHCSYNC_LOAD_(state->rate);
    int64_t later_ns = (int64_t)(line->raw_ns - (uint64_t)PHCSYNC_LOAD_(state->raw_ns));
    phcsync_signed_wide_ carried_ns = (phcsync_signed_wide_)later_ns * rate >> PHCSYNC_RATE_BITS_;
    int64_t expected_ns, miss_ns;
    phcsync_host_ host;

    host.rows_since_ns = state->rows_since_ns;
    host.rows_bound_ns = state->rows_bound_ns;
    host.row_count = phcsync_min_(PHCSYNC_LOAD_(state->row_count), PHCSYNC_UTC_ROWS_);
    host.growth = PHCSYNC_LOAD_(state->growth);
    host.overdue_growth = PHCSYNC_LOAD_(state->overdue_growth);
    host.line_ns = (int64_t)line->time_ns;
    host.slew = line->rate ? phcsync_apart_(line->rate, (uint64_t)rate) : 0;
    if (__builtin_expect(!line->time_ns || carried_ns != (int64_t)carried_ns ||
                         __builtin_add_overflow(poll_ns, (int64_t)carried_ns, &expected_ns) ||
                         __builtin_sub_overflow(host.line_ns, expected_ns, &miss_ns) ||
                         __builtin_add_overflow(poll_ns, miss_ns < 0 ? miss_ns : 0, &host.since_ns), 0)) {
        host.since_ns = INT64_MIN; /* any stamp may be from after the poll */
        host.bound_ns = PHCSYNC_NO_BOUND;
    } else {
        host.bound_ns = phcsync_min_((uint64_t)PHCSYNC_LOAD_(state->bound_ns), PHCSYNC_NO_BOUND) +
                        phcsync_apart_((uint64_t)miss_ns, 0);
    }
    if (later_ns > PHCSYNC_UNWATCHED_NS_)
        host.bound_ns = PHCSYNC_NO_BOUND;
    return host;
}

/* Returns 0 if an answer has no bound, or reaches past what a time can hold. */
PHCSYNC_INLINE_ int phcsync_reach_(int64_t time_ns, int64_t link_ns, int64_t *low_ns, int64_t *high_ns)
{
    return (uint64_t)link_ns < PHCSYNC_NO_BOUND && !__builtin_sub_overflow(time_ns, link_ns, low_ns) &&
           !__builtin_add_overflow(time_ns, link_ns, high_ns);
}

/* Never too little, and too much by at most 1 ns. */
PHCSYNC_INLINE_ phcsync_wide_ phcsync_grown_(uint64_t age_ns, uint64_t growth)
{
    return ((phcsync_wide_)age_ns * growth + ((1ULL << PHCSYNC_RATE_BITS_) - 1)) >> PHCSYNC_RATE_BITS_;
}

PHCSYNC_INLINE_ uint64_t phcsync_present_part_(const phcsync_host_ *host, int64_t high_ns)
{
    uint64_t age_ns = (uint64_t)high_ns - (uint64_t)host->since_ns;
    phcsync_wide_ sum_ns = host->bound_ns + phcsync_grown_(phcsync_min_(age_ns, PHCSYNC_OVERDUE_NS_), host->growth);

    if (age_ns > PHCSYNC_OVERDUE_NS_)
        sum_ns += phcsync_grown_(age_ns - PHCSYNC_OVERDUE_NS_, host->overdue_growth);
    if (high_ns > host->line_ns)
        sum_ns += phcsync_grown_((uint64_t)high_ns - (uint64_t)host->line_ns, host->slew);
    return sum_ns < PHCSYNC_NO_BOUND ? (uint64_t)sum_ns : PHCSYNC_NO_BOUND;
}

/* The worst row from low_ns to high_ns. Uncovered time has no bound, unless it is the present's. */
PHCSYNC_OUTLINE_ uint64_t phcsync_table_part_(const int64_t *rows_since_ns, const int64_t *rows_bound_ns,
                                              uint64_t count, int64_t present_ns, int64_t low_ns,
                                              int64_t high_ns, phcsync_row_ *row)
{
    uint64_t i = 0, worst_ns = 0;

    for (uint64_t left = count; left > 1; left -= left / 2)
        i += PHCSYNC_LOAD_(rows_since_ns[i + left / 2]) <= low_ns ? left / 2 : 0;
    if ((!count || PHCSYNC_LOAD_(rows_since_ns[i]) > low_ns) && low_ns < present_ns)
        return PHCSYNC_NO_BOUND;
    for (; i < count; i++) {
        int64_t since_ns = PHCSYNC_LOAD_(rows_since_ns[i]), bound_ns = PHCSYNC_LOAD_(rows_bound_ns[i]);

        if (since_ns > high_ns)
            break;
        if (bound_ns != PHCSYNC_UNCOVERED_ || (since_ns < present_ns && low_ns < present_ns))
            worst_ns = phcsync_max_(worst_ns, phcsync_min_((uint64_t)bound_ns, PHCSYNC_NO_BOUND));
        if (row && i + 1 < count) {
            int64_t next_ns = PHCSYNC_LOAD_(rows_since_ns[i + 1]);

            row->since_ns = since_ns;
            row->until_ns = (int64_t)((uint64_t)(next_ns < present_ns ? next_ns : present_ns) - 1);
            row->bound_ns = phcsync_min_((uint64_t)bound_ns, PHCSYNC_NO_BOUND);
            if (row->until_ns == INT64_MAX) /* it wrapped */
                row->since_ns = INT64_MAX;
        }
    }
    return worst_ns;
}

/* The link plus the host's bound, or NO_BOUND. A batch passes a row, to spare most searches. */
PHCSYNC_INLINE_ int64_t phcsync_utc_bound_(const phcsync_host_ *host, int64_t time_ns, int64_t link_ns,
                                           phcsync_row_ *row)
{
    uint64_t count = host->row_count, host_ns;
    int64_t low_ns, high_ns;

    if (!phcsync_reach_(time_ns, link_ns, &low_ns, &high_ns))
        return PHCSYNC_NO_BOUND;
    if (row && row->since_ns <= low_ns && high_ns <= row->until_ns) {
        host_ns = row->bound_ns;
    } else {
        host_ns = high_ns < host->since_ns ? 0 : phcsync_present_part_(host, high_ns);
        /* The last row is uncovered, so a fresh stamp needs no search. */
        if (low_ns < host->since_ns || (count && low_ns < PHCSYNC_LOAD_(host->rows_since_ns[count - 1])))
            host_ns = phcsync_max_(host_ns, phcsync_table_part_(host->rows_since_ns, host->rows_bound_ns, count,
                                                                host->since_ns, low_ns, high_ns, row));
    }
    return (int64_t)phcsync_min_(host_ns + (uint64_t)link_ns, PHCSYNC_NO_BOUND);
}

/* Widens an answer that has a time, by the line of the state that gave it. Returns as phcsync_answer_. */
PHCSYNC_INLINE_ int phcsync_widen_(const phcsync_clock *clock, const phcsync_system_line_ *line,
                                   phcsync_time *answer)
{
    int refusal = phcsync_utc_doubt_(clock);
    uint64_t sequence;
    int64_t bound_ns;

    if (refusal)
        return phcsync_answer_(refusal, NULL, answer);
    do {
        sequence = phcsync_utc_begin_(clock);
        phcsync_host_ host = phcsync_host_of_(clock, sequence, line);

        bound_ns = phcsync_utc_bound_(&host, answer->time_ns, answer->bound_ns, NULL);
    } while (!phcsync_utc_whole_(clock, sequence));
    answer->bound_ns = bound_ns;
    return bound_ns == PHCSYNC_NO_BOUND ? phcsync_answer_(PHCSYNC_UNSYNCHRONISED, NULL, answer) : 0;
}

/* ---- Opening ---- */

/* Checks every size once and keeps its own copy, so that no later damage leads out of the file. */
static inline int phcsync_attach_(phcsync_clock *clock, const void *file, uint64_t bytes)
{
    const char *base = (const char *)file;
    struct phcsync_header_ h;

    memset(clock, 0, sizeof *clock);
    if (bytes < sizeof h)
        return -EPROTO;
    memcpy(&h, file, sizeof h);
    if (h.magic != PHCSYNC_MAGIC_ || h.version != PHCSYNC_VERSION_ ||
        h.segment_bytes != sizeof(struct phcsync_segment_) ||
        h.state_bytes < sizeof(struct phcsync_state_) ||
        (h.state_offset | h.state_bytes | h.ring_offset | h.hint_offset) % 8 ||
        h.state_offset > bytes ||
        h.state_bytes > (bytes - h.state_offset) / 2 || h.ring_offset > bytes || !h.capacity ||
        h.capacity & (h.capacity - 1) || h.capacity > (bytes - h.ring_offset) / h.segment_bytes ||
        h.hint_offset > bytes || !h.hint_count || h.hint_count > (bytes - h.hint_offset) / 2 ||
        h.hint_shift > 63 || h.stamp_bits - 1 > 63 || h.wrap_bits - 1 > 63)
        return -EPROTO;
    clock->header_ = (const struct phcsync_header_ *)file;
    for (uint64_t i = 0; i < 2; i++)
        clock->states_[i] =
            (const struct phcsync_state_ *)(const void *)(base + h.state_offset + i * h.state_bytes);
    clock->ring_ = (const struct phcsync_segment_ *)(const void *)(base + h.ring_offset);
    clock->hints_ = (const uint16_t *)(const void *)(base + h.hint_offset);
    clock->slot_mask_ = h.capacity - 1;
    clock->hint_mask_ = h.hint_count - 1;
    clock->hint_shift_ = h.hint_shift;
    clock->stamp_mask_ = UINT64_MAX >> (64 - h.stamp_bits);
    clock->wrap_mask_ = UINT64_MAX >> (64 - h.wrap_bits);
    clock->bytes_ = bytes;
    clock->opened_ns_ = phcsync_clock_ns_(PHCSYNC_RAW_);
    return 0;
}

/* Likewise for the UTC file. It must be of the timeline's boot, or their RAW would differ. */
static inline int phcsync_attach_utc_(phcsync_clock *clock, const void *file, uint64_t bytes)
{
    struct phcsync_utc_header_ h;

    if (bytes < sizeof h)
        return -EPROTO;
    memcpy(&h, file, sizeof h);
    if (h.magic != PHCSYNC_UTC_MAGIC_ || h.version != PHCSYNC_UTC_VERSION_ ||
        h.state_bytes < sizeof(struct phcsync_utc_state_) || (h.state_offset | h.state_bytes) % 8 ||
        h.state_offset < sizeof h || h.state_offset > bytes || h.state_bytes > (bytes - h.state_offset) / 2)
        return -EPROTO;
    if (memcmp(h.boot_id, clock->header_->boot_id, sizeof h.boot_id))
        return -ESTALE;
    clock->utc_ = (const struct phcsync_utc_header_ *)file;
    for (uint64_t i = 0; i < 2; i++)
        clock->utc_states_[i] = (const struct phcsync_utc_state_ *)(const void *)(
            (const char *)file + h.state_offset + i * h.state_bytes);
    clock->utc_bytes_ = bytes;
    return 0;
}

/* Maps a whole file. Returns 0 or -errno. */
static inline int phcsync_map_(const char *path, void **file, size_t *bytes)
{
    int fd = open(path, O_RDONLY | O_NONBLOCK | PHCSYNC_CLOEXEC_);
    struct stat about;

    if (fd < 0)
        return -errno;
    if (fstat(fd, &about) || !S_ISREG(about.st_mode) || !about.st_size) {
        close(fd);
        return -EPROTO;
    }
    *bytes = (size_t)about.st_size;
    *file = mmap(NULL, *bytes, PROT_READ, MAP_SHARED, fd, 0);
    int error = *file == MAP_FAILED ? -errno : 0;
    close(fd);
    return error;
}

/* Reads the start of a small file as a string, which is empty if that fails. */
static inline void phcsync_read_text_(const char *path, char *text, size_t bytes)
{
    int fd = open(path, O_RDONLY | PHCSYNC_CLOEXEC_);
    ssize_t got = fd < 0 ? 0 : read(fd, text, bytes - 1);

    text[got < 0 ? 0 : got] = 0;
    if (fd >= 0)
        close(fd);
}

/* The file's first line is for the monotonic clocks. Were this wrong, checks would miss by as much,
 * so their answers would be wide or refused. */
static inline uint64_t phcsync_raw_shift_ns_(void)
{
    char text[64];
    long long s, ns;

    phcsync_read_text_("/proc/self/timens_offsets", text, sizeof text);
    return sscanf(text, "%*s %lld %lld", &s, &ns) == 2 ? (uint64_t)s * 1000000000u + (uint64_t)ns : 0;
}

/* A container may have a boot id of its own, so the newest burst must also predate the boot. */
static inline int phcsync_is_from_earlier_boot_(const phcsync_clock *clock)
{
    const struct phcsync_state_ *state = clock->states_[phcsync_read_begin_(clock) & 1];
    uint64_t newest_ns = PHCSYNC_LOAD_(state->newest_ns);
    uint64_t age_ns = phcsync_apart_(phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_), newest_ns);
    char id[37];

    if (!newest_ns || age_ns < phcsync_clock_ns_(PHCSYNC_BOOTTIME_))
        return 0;
    phcsync_read_text_("/proc/sys/kernel/random/boot_id", id, sizeof id);
    return strlen(id) == sizeof id - 1 && memcmp(id, clock->header_->boot_id, sizeof id - 1) != 0;
}

PHCSYNC_API_ int phcsync_open(phcsync_clock *clock, const char *runtime_dir, const char *name)
{
    static const char allowed[] = "_.-0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    char path[4096];
    void *file = NULL;
    size_t bytes = 0;

    memset(clock, 0, sizeof *clock);
    if (!name || !*name || strlen(name) > 63 || name[strspn(name, allowed)] || strchr("_.-", *name))
        return -EINVAL;
    if (!runtime_dir || !*runtime_dir)
        runtime_dir = getenv("PHCSYNCD_RUNTIME_DIR");
    if (!runtime_dir || !*runtime_dir)
        runtime_dir = "/run/phcsyncd";
    if ((size_t)snprintf(path, sizeof path, "%s/clocks/v1/%s", runtime_dir, name) >= sizeof path)
        return -ENAMETOOLONG;

    int error = phcsync_map_(path, &file, &bytes);
    if (error)
        return error;
    error = phcsync_attach_(clock, file, bytes);
    if (!error && phcsync_is_from_earlier_boot_(clock))
        error = -ESTALE;
    if (error) {
        munmap(file, bytes);
        memset(clock, 0, sizeof *clock);
        return error;
    }
    clock->raw_shift_ns_ = phcsync_raw_shift_ns_();
    if ((size_t)snprintf(path, sizeof path, "%s/utc/v1", runtime_dir) < sizeof path &&
        !phcsync_map_(path, &file, &bytes) && phcsync_attach_utc_(clock, file, bytes))
        munmap(file, bytes);
    return 0;
}

PHCSYNC_API_ void phcsync_close(phcsync_clock *clock)
{
    if (clock->header_)
        munmap((void *)(uintptr_t)clock->header_, clock->bytes_);
    if (clock->utc_)
        munmap((void *)(uintptr_t)clock->utc_, clock->utc_bytes_);
    memset(clock, 0, sizeof *clock);
}

/* ---- Converting ---- */

/* Out of line, so that a polling loop holds only the first short cut. */
PHCSYNC_OUTLINE_ int phcsync_convert_older_(const phcsync_clock *clock, uint64_t stamp,
                                            uint64_t now_s, phcsync_time *out)
{
    phcsync_place_ recent, found; /* two, so that the first can stay in registers */

    if (phcsync_is_recent_(clock, stamp, now_s, &recent))
        return phcsync_answer_(0, &recent, out);
    uint64_t now_ns = phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_);
    return phcsync_answer_(phcsync_find_(clock, stamp, NULL, now_ns, &found, NULL), &found, out);
}

PHCSYNC_API_ int phcsync_convert_unchecked(const phcsync_clock *clock, uint64_t stamp, phcsync_time *out)
{
    uint64_t now_s = (uint64_t)time(NULL);
    phcsync_place_ place;

    if (__builtin_expect(phcsync_is_fresh_(clock, stamp, now_s, &place), 1))
        return phcsync_answer_(0, &place, out);
    return phcsync_convert_older_(clock, stamp, now_s, out);
}

#ifndef PHCSYNC_THREAD_LOCAL_
#define PHCSYNC_THREAD_LOCAL_ __thread
#endif

/* Each translation unit has its own last check for each thread. */
static PHCSYNC_THREAD_LOCAL_ phcsync_last_check_ phcsync_thread_check_;

/* A signal handler that interrupts a conversion must leave the thread's check alone. */
PHCSYNC_OUTLINE_ int phcsync_convert_nested_(const phcsync_clock *clock, uint64_t stamp, const phcsync_window_ *window,
                                             phcsync_time *out)
{
    phcsync_last_check_ own;

    memset(&own, 0, sizeof own);
    return phcsync_convert_slowly_(clock, &own, phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_), stamp, window, out);
}

PHCSYNC_INLINE_ int phcsync_convert_in_thread_(const phcsync_clock *clock, uint64_t stamp, const phcsync_window_ *window,
                                                phcsync_time *out)
{
    phcsync_last_check_ *last = &phcsync_thread_check_;

    if (PHCSYNC_LOAD_(last->is_in_use))
        return phcsync_convert_nested_(clock, stamp, window, out);
    __atomic_store_n(&last->is_in_use, 1, __ATOMIC_RELAXED);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    int refusal = phcsync_convert_by_last_(clock, last, stamp, window, out);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    __atomic_store_n(&last->is_in_use, 0, __ATOMIC_RELAXED);
    return refusal;
}

/* These two are out of line, so that a fiber that moves to another thread can't go on using the
 * address of the first thread's check. */
PHCSYNC_OUTLINE_ int phcsync_convert_latest_(const phcsync_clock *clock, uint64_t stamp, phcsync_time *out)
{
    return phcsync_convert_in_thread_(clock, stamp, NULL, out);
}

PHCSYNC_OUTLINE_ int phcsync_convert_nearest_(const phcsync_clock *clock, uint64_t stamp, int64_t near_ns,
                                              phcsync_time *out)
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

PHCSYNC_API_ int phcsync_convert_utc(const phcsync_clock *clock, uint64_t stamp, phcsync_time *out)
{
    phcsync_system_line_ line;
    uint64_t sequence;

    if (!clock->header_)
        return phcsync_answer_(PHCSYNC_RETIRED, NULL, out);
    do {
        sequence = phcsync_read_begin_(clock);
        int refusal = phcsync_convert(clock, stamp, out);

        if (refusal)
            return refusal;
        line = phcsync_system_line_of_(clock->states_[sequence & 1]);
    } while (!phcsync_read_whole_(clock, sequence));
    return phcsync_widen_(clock, &line, out);
}

/* Converts the first stamp and those after it that share its line. Returns how many: 0 if it has no
 * time. */
PHCSYNC_INLINE_ size_t phcsync_convert_line_(const phcsync_clock *clock, const phcsync_pair_ *pair,
                                             const uint64_t *stamps, size_t n, int64_t *time_ns,
                                             int64_t *bound_ns, uint8_t *status)
{
    phcsync_leeway_ leeway;
    phcsync_line_ line;

    if (phcsync_find_checked_(clock, stamps[0], NULL, pair, &line.place, &leeway))
        return 0;
    phcsync_draw_(&line, stamps[0], &leeway);
    size_t done = phcsync_follow_(&line, stamps, n, time_ns, bound_ns);
    if (status)
        memset(status, (uint8_t)line.place.segment.tags, done);
    return done;
}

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

    phcsync_pair_ pair = phcsync_read_pair_(clock); /* one for all, so that their order does not matter */

    for (size_t i = 0; i < n;) {
        size_t done = phcsync_convert_line_(clock, &pair, stamps + i, n - i, time_ns + i,
                                            bound_ns ? bound_ns + i : NULL, status ? status + i : NULL);
        i += done;
        if (done >= PHCSYNC_SHORT_LINE_ || i == n)
            continue;
        size_t count = phcsync_min_(n - i, PHCSYNC_GATHERED_);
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

PHCSYNC_OUTLINE_ int phcsync_to_older_stamp_(const phcsync_clock *clock, int64_t time_ns, const phcsync_pair_ *pair,
                                             phcsync_stamp *out)
{
    phcsync_hunt_ hunt;

    hunt.time_ns = time_ns;
    hunt.edge_ns = 0;
    return phcsync_conclude_(phcsync_hunt_in_(clock, pair, &hunt), &hunt, out);
}

PHCSYNC_API_ int phcsync_to_stamp(const phcsync_clock *clock, int64_t time_ns, phcsync_stamp *out)
{
    phcsync_pair_ pair = phcsync_read_pair_(clock); /* no earlier check covers a time that is to come */
    phcsync_place_ place;

    if (__builtin_expect(phcsync_is_soon_(clock, time_ns, &pair, &place), 1))
        return phcsync_answer_stamp_(0, &place, clock->wrap_mask_, time_ns, out);
    return phcsync_to_older_stamp_(clock, time_ns, &pair, out);
}

PHCSYNC_API_ const char *phcsync_status_name(uint32_t status)
{
    static const char *const names[] = {"settled",   "live",  "holdover",     "stepped", "ambiguous",
                                        "not_ready", "stale", "out_of_range", "retired", "unsynchronised",
                                        "unaligned"};

    return status - 1 < sizeof names / sizeof *names ? names[status - 1] : "unknown";
}

#endif /* PHCSYNC_SHARED */

#ifdef __cplusplus
}
#endif
#endif
