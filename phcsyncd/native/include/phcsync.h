/* phcsync.h: convert a NIC's stamps to CLOCK_REALTIME through phcsyncd's shared memory.
 *
 *     phcsync_clock clock;
 *     phcsync_time t;
 *     if (phcsync_open(&clock, NULL, "mlx5_0") == 0 && phcsync_convert(&clock, stamp, &t) == 0)
 *         use(t.time_ns, t.bound_ns);
 *
 * Header only; C11 or C++17; GCC or Clang; 64-bit little-endian Linux. Converting makes no system
 * call, takes no lock and allocates nothing. An open clock may be shared by threads and forks.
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
#if defined(__x86_64__) && !defined(PHCSYNC_NO_SIMD)
#include <immintrin.h>
#define PHCSYNC_AVX2_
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
    PHCSYNC_AMBIGUOUS = 5,    /* the counter showed this value twice: give near_ns */
    PHCSYNC_NOT_READY = 6,    /* no trustworthy line yet */
    PHCSYNC_STALE = 7,        /* the newest burst is older than the holdover limit */
    PHCSYNC_OUT_OF_RANGE = 8, /* zero, too wide, in the future, or not kept */
    PHCSYNC_RETIRED = 9       /* the file was replaced: close the clock and open it again */
};

/* An answer with no time holds these, so that a test of the bound fails safe. */
#define PHCSYNC_NO_TIME INT64_MIN
#define PHCSYNC_NO_BOUND INT64_MAX

typedef struct {
    int64_t time_ns, bound_ns;
    uint32_t status, epoch;
    uint64_t reserved[2];
} phcsync_time;

typedef struct {
    const struct phcsync_header_ *header_;
    const struct phcsync_state_ *states_[2];
    const struct phcsync_segment_ *ring_;
    const uint16_t *hints_;
    uint64_t slot_mask_, hint_mask_, hint_shift_, stamp_mask_, wrap_mask_, bytes_;
    uint64_t raw_shift_ns_; /* by this process's time namespace */
} phcsync_clock;

/* Returns 0 or -errno: ENOENT no such clock, EINVAL a bad name, EPROTO not a timeline of this
 * version, ESTALE one from an earlier boot. NULL is $PHCSYNCD_RUNTIME_DIR, else /run/phcsyncd. */
static inline int phcsync_open(phcsync_clock *clock, const char *runtime_dir, const char *name);
static inline void phcsync_close(phcsync_clock *clock);

/* Both return 0 if there is a time, else the status. near_ns is a rough CLOCK_REALTIME of the
 * event; without it the stamp is taken to be from the latest wrap. */
static inline int phcsync_convert(const phcsync_clock *clock, uint64_t stamp, phcsync_time *out);
static inline int phcsync_convert_near(const phcsync_clock *clock, uint64_t stamp, int64_t near_ns,
                                       phcsync_time *out);

/* As phcsync_convert, but an answer that is not yet final is held against the system's clocks as
 * they now stand, and its bound grows by the miss. So it holds through a step or a slew that the
 * daemon has yet to see. It reads those clocks three times. */
static inline int phcsync_convert_checked(const phcsync_clock *clock, uint64_t stamp,
                                          phcsync_time *out);

/* Returns how many stamps got no time. bound_ns and status may be NULL. */
static inline size_t phcsync_convert_many(const phcsync_clock *clock, const uint64_t *stamps,
                                          size_t n, int64_t *time_ns, int64_t *bound_ns,
                                          uint8_t *status);

/* "settled", "out_of_range" and so on. */
static inline const char *phcsync_status_name(uint32_t status);

/* ---- The file. Each word of it is loaded atomically. ---- */

#define PHCSYNC_MAGIC_ 0x00434e5953434850ULL /* "PHCSYNC" */
#define PHCSYNC_VERSION_ 1
#define PHCSYNC_RATE_BITS_ 48
#define PHCSYNC_MAX_RUNS_ 128
#define PHCSYNC_MAX_PROVISIONAL_ 256

struct phcsync_header_ {
    uint64_t magic, version, segment_bytes, state_offset, state_bytes, ring_offset, capacity;
    uint64_t stamp_bits;
    uint64_t sequence, retired; /* the only words here that change */
    uint64_t wrap_bits, is_phc, hint_offset, hint_count, hint_shift, reserved;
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
    uint64_t first, span, begin, end, reserved[2];
};

struct phcsync_state_ {
    uint64_t newest_ns, holdover_ns, unique_span, growth;
    struct phcsync_segment_ live;
    uint64_t live_span, reach, drift_limit, ready, count, run_count, provisional_count;
    uint64_t newest_stamp, newest_raw_ns, system_ns, system_rate, system_growth, reserved[2];
    struct phcsync_run_ runs[PHCSYNC_MAX_RUNS_]; /* newest first; runs[0] ends at the reach */
    struct phcsync_segment_ provisional[PHCSYNC_MAX_PROVISIONAL_];
};

#ifdef __cplusplus
#define PHCSYNC_ASSERT_(fact) static_assert(fact, "the layout of version 1")
#else
#define PHCSYNC_ASSERT_(fact) _Static_assert(fact, "the layout of version 1")
#endif
PHCSYNC_ASSERT_(sizeof(struct phcsync_header_) == 384);
PHCSYNC_ASSERT_(offsetof(struct phcsync_header_, sequence) == 64);
PHCSYNC_ASSERT_(sizeof(struct phcsync_segment_) == 48 && sizeof(struct phcsync_run_) == 48);
PHCSYNC_ASSERT_(offsetof(struct phcsync_state_, live) == 32);
PHCSYNC_ASSERT_(offsetof(struct phcsync_state_, runs) == 192);
PHCSYNC_ASSERT_(sizeof(struct phcsync_state_) == 18624);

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

PHCSYNC_INLINE_ uint64_t phcsync_scale_(uint64_t stamps, uint64_t rate)
{
    return (uint64_t)((phcsync_wide_)stamps * rate >> PHCSYNC_RATE_BITS_);
}

PHCSYNC_INLINE_ uint64_t phcsync_time_at_(const phcsync_place_ *place)
{
    return place->segment.time_ns + phcsync_scale_(place->offset, place->segment.rate);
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

/* Finds the last segment that starts at or before the position. A bisection would miss the cache
 * a dozen times, so first try the slot that the hints give, and the few after it. */
PHCSYNC_INLINE_ int phcsync_in_ring_(const phcsync_clock *clock, const struct phcsync_run_ *run,
                                     uint64_t position, phcsync_place_ *place)
{
    const struct phcsync_segment_ *ring = clock->ring_;
    uint64_t mask = clock->slot_mask_, low = PHCSYNC_LOAD_(run->begin);
    uint64_t left = phcsync_min_(PHCSYNC_LOAD_(run->end) - low, mask);
    uint64_t slot = phcsync_hinted_slot_(clock, position);

    /* It is often the next one. A branch on that would hold up the cache misses of later calls. */
    __builtin_prefetch(&ring[(slot + 1) & mask].tags);
    slot += position - PHCSYNC_LOAD_(ring[slot & mask].first) >=
            (uint32_t)PHCSYNC_LOAD_(ring[slot & mask].span_epoch);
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
    uint64_t run;           /* the one that was chosen, if there was no near_ns */
    /* How far near_ns and the times that were held against it may move, together; and the greatest
     * rate among those times. */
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

/* ---- Choosing among wraps and epochs ---- */

PHCSYNC_INLINE_ uint64_t phcsync_run_count_(const struct phcsync_state_ *state)
{
    return phcsync_min_(PHCSYNC_LOAD_(state->run_count), PHCSYNC_MAX_RUNS_);
}

/* Whether the counter showed the stamp in this run, in any wrap. */
PHCSYNC_INLINE_ int phcsync_holds_(const struct phcsync_run_ *run, uint64_t mask, uint64_t stamp)
{
    return ((stamp - PHCSYNC_LOAD_(run->first)) & mask) < PHCSYNC_LOAD_(run->span);
}

/* The stamp's one place within the last wrap's worth of counting. */
PHCSYNC_INLINE_ int phcsync_latest_(const phcsync_view_ *view, uint64_t stamp, phcsync_place_ *place,
                                    phcsync_leeway_ *leeway)
{
    const struct phcsync_state_ *state = view->state;
    uint64_t mask = view->clock->wrap_mask_, left = mask, runs = phcsync_run_count_(state);
    int refusal = PHCSYNC_OUT_OF_RANGE, found = 0;

    for (uint64_t i = 0; i < runs; i++) {
        uint64_t span = PHCSYNC_LOAD_(state->runs[i].span);
        uint64_t last = PHCSYNC_LOAD_(state->runs[i].first) + span - 1;
        uint64_t back = (last - stamp) & mask;

        phcsync_stop_at_(leeway, stamp, last + 1, mask);
        phcsync_stop_at_(leeway, stamp, last + 1 - span, mask);
        phcsync_stop_at_(leeway, stamp, last - left, mask);
        if (back < span && back <= left) {
            if (found)
                return PHCSYNC_AMBIGUOUS;
            refusal = phcsync_locate_(view, i, last - back, place);
            if (leeway)
                leeway->run = i;
            if (refusal == PHCSYNC_FUTURE_)
                phcsync_narrow_(leeway, place->before, place->after);
            if (refusal == PHCSYNC_FUTURE_ && span - back - 1 > mask)
                refusal = phcsync_locate_(view, i, last - back - mask - 1, place);
            found = refusal != PHCSYNC_FUTURE_;
        }
        span -= i ? 0 : PHCSYNC_LOAD_(state->reach);
        if (span > left)
            break;
        left -= span;
    }
    return found ? refusal : PHCSYNC_OUT_OF_RANGE;
}

/* The best place so far in a search by near_ns. */
typedef struct {
    uint64_t apart_ns;
    int refusal;
    phcsync_place_ *place;
} phcsync_choice_;

/* Offers `best` the one wrap of a run that lies within half a wrap of near_ns, if it has one. */
PHCSYNC_INLINE_ void phcsync_offer_(phcsync_locator_ *locate, const void *store, uint64_t run,
                                    uint64_t first, uint64_t span, uint64_t mask, uint64_t stamp,
                                    uint64_t near_ns, phcsync_choice_ *best, phcsync_leeway_ *leeway)
{
    uint64_t offset = (stamp - first) & mask;
    phcsync_place_ place;

    phcsync_stop_at_(leeway, stamp, first, mask);
    phcsync_stop_at_(leeway, stamp, first + span, mask);
    /* A jump of whole wraps lands at once, unless the system clock was stepped on the way. */
    for (int tries = 0; offset < span && tries < 4; tries++) {
        int refusal = locate(store, run, first + offset, &place);
        uint64_t time_ns = phcsync_time_at_(&place), apart_ns = phcsync_apart_(time_ns, near_ns);
        phcsync_wide_ wrap_ns = (phcsync_wide_)mask * place.segment.rate >> PHCSYNC_RATE_BITS_;

        if (leeway) {
            phcsync_wide_ past_edge_ns = wrap_ns ? (apart_ns + wrap_ns / 2) % wrap_ns : 0;

            phcsync_narrow_(leeway, place.before, place.after);
            phcsync_limit_slack_(leeway, past_edge_ns);
            phcsync_limit_slack_(leeway, wrap_ns - past_edge_ns);
            leeway->rate = phcsync_max_(leeway->rate, place.segment.rate);
        }
        if (apart_ns <= wrap_ns / 2) {
            if (refusal != PHCSYNC_FUTURE_ && phcsync_is_nearer_(leeway, apart_ns, best->apart_ns)) {
                best->apart_ns = apart_ns;
                best->refusal = refusal;
                *best->place = place;
            }
            return;
        }
        if (!wrap_ns || !~mask)
            return;
        uint64_t wraps = (uint64_t)((apart_ns + wrap_ns / 2) / wrap_ns);
        if ((int64_t)time_ns < (int64_t)near_ns)
            offset += phcsync_min_(wraps, (span - 1 - offset) / (mask + 1)) * (mask + 1);
        else
            offset -= phcsync_min_(wraps, offset / (mask + 1)) * (mask + 1);
    }
}

PHCSYNC_OUTLINE_ int phcsync_nearest_(const phcsync_view_ *view, uint64_t stamp, uint64_t near_ns,
                                      phcsync_place_ *place, phcsync_leeway_ *leeway)
{
    phcsync_choice_ best = {UINT64_MAX, PHCSYNC_OUT_OF_RANGE, place};

    for (uint64_t i = 0, runs = phcsync_run_count_(view->state); i < runs; i++)
        phcsync_offer_(phcsync_locate_, view, i, PHCSYNC_LOAD_(view->state->runs[i].first),
                       PHCSYNC_LOAD_(view->state->runs[i].span), view->clock->wrap_mask_, stamp,
                       near_ns, &best, leeway);
    return best.refusal;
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

PHCSYNC_OUTLINE_ int phcsync_decide_(const phcsync_view_ *view, uint64_t stamp, const int64_t *near_ns,
                                     phcsync_place_ *place, phcsync_leeway_ *leeway)
{
    if (PHCSYNC_LOAD_(view->clock->header_->retired))
        return PHCSYNC_RETIRED;
    if (stamp - 1 >= view->clock->stamp_mask_)
        return PHCSYNC_OUT_OF_RANGE;

    int doubt = phcsync_doubt_(view->state, view->now_ns);

    phcsync_begin_leeway_(leeway, stamp, view->clock->stamp_mask_);
    if (!near_ns)
        return doubt ? doubt : phcsync_latest_(view, stamp, place, leeway);

    int refusal = phcsync_nearest_(view, stamp, (uint64_t)*near_ns, place, leeway);
    return doubt && (refusal || !place->final) ? doubt : refusal;
}

/* Returns 0 and the stamp's place, or the status that refuses it. */
PHCSYNC_INLINE_ int phcsync_find_(const phcsync_clock *clock, uint64_t stamp, const int64_t *near_ns,
                                  uint64_t now_ns, phcsync_place_ *place, phcsync_leeway_ *leeway)
{
    if (!clock->header_)
        return PHCSYNC_RETIRED;
    for (;;) {
        uint64_t sequence = phcsync_read_begin_(clock);
        phcsync_view_ view = {clock, clock->states_[sequence & 1], now_ns};
        int refusal = phcsync_decide_(&view, stamp, near_ns, place, leeway);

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

/* The next most common: earlier in the newest run, and in no other. */
PHCSYNC_INLINE_ int phcsync_is_recent_(const phcsync_clock *clock, uint64_t stamp, uint64_t now_s,
                                       phcsync_place_ *place)
{
    if (stamp - 1 >= clock->stamp_mask_)
        return 0;

    uint64_t sequence = phcsync_read_begin_(clock), mask = clock->wrap_mask_;
    const struct phcsync_state_ *state = clock->states_[sequence & 1];
    uint64_t span = PHCSYNC_LOAD_(state->runs[0].span);
    uint64_t last = PHCSYNC_LOAD_(state->runs[0].first) + span - 1, back = (last - stamp) & mask;
    uint64_t slot = phcsync_hinted_slot_(clock, last - back);
    phcsync_view_ view = {clock, state, now_s * 1000000000u};

    /* The ring's cache misses cost more than all the rest, so they start before the checks. */
    __builtin_prefetch(&clock->ring_[slot & clock->slot_mask_]);
    __builtin_prefetch(&clock->ring_[(slot + 1) & clock->slot_mask_].tags);
    for (uint64_t i = phcsync_run_count_(state); i-- > 1;)
        if (phcsync_holds_(&state->runs[i], mask, stamp))
            return 0;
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

/* Widens a place that is not final by how far the system clock is from the line that the daemon
 * expects of it. model/bound.py says why that is enough. Returns 0, or NOT_READY with no line. */
PHCSYNC_INLINE_ int phcsync_check_(const struct phcsync_state_ *state, const phcsync_pair_ *pair,
                                   phcsync_place_ *place)
{
    uint64_t line_ns = PHCSYNC_LOAD_(state->system_ns);

    if (place->final)
        return 0;
    if (!line_ns)
        return PHCSYNC_NOT_READY;
    phcsync_signed_wide_ age_ns = (int64_t)(pair->raw_ns - PHCSYNC_LOAD_(state->newest_raw_ns));
    line_ns += (uint64_t)(age_ns * (int64_t)PHCSYNC_LOAD_(state->system_rate) >> PHCSYNC_RATE_BITS_);

    uint64_t miss_ns = phcsync_apart_(line_ns, pair->realtime_ns) + pair->error_ns;
    uint64_t since_ns = line_ns - phcsync_time_at_(place);
    if (place->growth && (int64_t)since_ns > 0)
        miss_ns += phcsync_scale_(since_ns, PHCSYNC_LOAD_(state->system_growth));
    place->segment.bound_ns += phcsync_min_(miss_ns, INT64_MAX / 2); /* the sum must stay signed */
    return 0;
}

/* As phcsync_find_, and checked by the same state. The pair must be read after the event. */
PHCSYNC_INLINE_ int phcsync_find_checked_(const phcsync_clock *clock, uint64_t stamp,
                                          const int64_t *near_ns, const phcsync_pair_ *pair,
                                          phcsync_place_ *place, phcsync_leeway_ *leeway)
{
    if (!clock->header_)
        return PHCSYNC_RETIRED;
    for (;;) {
        uint64_t sequence = phcsync_read_begin_(clock);
        int refusal = 0;

        if (near_ns || leeway || !phcsync_is_fresh_(clock, stamp, pair->realtime_ns / 1000000000u, place))
            refusal = phcsync_find_(clock, stamp, near_ns, pair->realtime_ns, place, leeway);
        if (!refusal)
            refusal = phcsync_check_(clock->states_[sequence & 1], pair, place);
        if (phcsync_read_whole_(clock, sequence))
            return refusal;
    }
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

/* Answers the leading stamps that lie on the line, and returns how many. */
PHCSYNC_INLINE_ size_t phcsync_follow_(const phcsync_line_ *line, const uint64_t *stamps, size_t n,
                                       int64_t *time_ns, int64_t *bound_ns)
{
    const phcsync_place_ place = line->place;
    const uint64_t first = line->first, span = line->span;
    size_t i = 0;

#ifdef PHCSYNC_AVX2_
    if (n >= 4 && stamps[3] - first < span && place.offset + span <= UINT32_MAX &&
        !(bound_ns && place.growth) && __builtin_cpu_supports("avx2")) {
        i = phcsync_follow_avx2_(line, stamps, n, time_ns);
        for (size_t j = 0; bound_ns && j < i; j++)
            bound_ns[j] = (int64_t)place.segment.bound_ns;
    }
#endif
    for (; i < n && stamps[i] - first < span; i++) {
        uint64_t offset = stamps[i] - first + place.offset;
        time_ns[i] = (int64_t)(place.segment.time_ns + phcsync_scale_(offset, place.segment.rate));
        if (bound_ns)
            bound_ns[i] = (int64_t)(place.segment.bound_ns + phcsync_scale_(offset, place.growth));
    }
    return i;
}

/* ---- Batches in no order: choose the run and the wrap once, and then only look in the ring ---- */

/* A line that answers fewer stamps than the first did not pay for its search, so the second many are
 * then gathered. */
enum { PHCSYNC_SHORT_LINE_ = 8, PHCSYNC_GATHERED_ = 128 };

/* The `span` stamps from `first` on are settled, in one run, at the positions from `position` on. */
typedef struct {
    uint64_t first, span, position;
    const struct phcsync_run_ *run;
} phcsync_zone_;

/* Answers by a whole search, and moves the zone to the stamp if that is settled. */
PHCSYNC_OUTLINE_ void phcsync_find_zone_(const phcsync_view_ *view, uint64_t stamp,
                                         const phcsync_pair_ *pair, phcsync_zone_ *zone,
                                         phcsync_time *out)
{
    phcsync_place_ place;
    phcsync_leeway_ leeway;
    int refusal = phcsync_decide_(view, stamp, NULL, &place, &leeway);

    if (!refusal && pair)
        refusal = phcsync_check_(view->state, pair, &place);
    if (phcsync_answer_(refusal, &place, out) || !place.final)
        return;

    const struct phcsync_run_ *run = &view->state->runs[leeway.run];
    const struct phcsync_segment_ *last =
        &view->clock->ring_[(PHCSYNC_LOAD_(run->end) - 1) & view->clock->slot_mask_];
    uint64_t position = place.segment.first + place.offset;
    uint64_t end = PHCSYNC_LOAD_(last->first) + (uint32_t)PHCSYNC_LOAD_(last->span_epoch);

    zone->first = stamp - leeway.before;
    zone->span = leeway.before + 1 + phcsync_min_(leeway.after, end - position - 1);
    zone->position = position - leeway.before;
    zone->run = run;
}

/* Answers each stamp, all by one state. They are checked if there is a pair. */
PHCSYNC_INLINE_ void phcsync_gather_(const phcsync_clock *clock, const uint64_t *stamps, size_t n,
                                     const phcsync_pair_ *pair, phcsync_time *__restrict answers)
{
    uint64_t sequence, now_ns = pair ? pair->realtime_ns : phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_);

    if (!clock->header_) {
        for (size_t i = 0; i < n; i++)
            phcsync_answer_(PHCSYNC_RETIRED, NULL, &answers[i]);
        return;
    }
    do {
        sequence = phcsync_read_begin_(clock);
        phcsync_view_ view = {clock, clock->states_[sequence & 1], now_ns};
        phcsync_zone_ zone = {0, 0, 0, NULL};

        for (size_t i = 0; i < n; i++) {
            uint64_t into = stamps[i] - zone.first;
            phcsync_place_ place;

            if (__builtin_expect(into < zone.span, 1))
                phcsync_answer_(phcsync_in_ring_(clock, zone.run, zone.position + into, &place), &place,
                                &answers[i]);
            else if (!stamps[i] && zone.span) /* with a zone, the clock is not retired */
                phcsync_answer_(PHCSYNC_OUT_OF_RANGE, NULL, &answers[i]);
            else
                phcsync_find_zone_(&view, stamps[i], pair, &zone, &answers[i]);
        }
    } while (!phcsync_read_whole_(clock, sequence));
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
    return 0;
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
 * so their bounds would be wide and still hold. */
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

static inline int phcsync_open(phcsync_clock *clock, const char *runtime_dir, const char *name)
{
    static const char allowed[] = "_.-0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    char path[4096];
    struct stat about;

    memset(clock, 0, sizeof *clock);
    if (!name || !*name || strlen(name) > 63 || name[strspn(name, allowed)] || strchr("_.-", *name))
        return -EINVAL;
    if (!runtime_dir || !*runtime_dir)
        runtime_dir = getenv("PHCSYNCD_RUNTIME_DIR");
    if (!runtime_dir || !*runtime_dir)
        runtime_dir = "/run/phcsyncd";
    if ((size_t)snprintf(path, sizeof path, "%s/clocks/v1/%s", runtime_dir, name) >= sizeof path)
        return -ENAMETOOLONG;

    int fd = open(path, O_RDONLY | O_NONBLOCK | PHCSYNC_CLOEXEC_);
    if (fd < 0)
        return -errno;
    if (fstat(fd, &about) || !S_ISREG(about.st_mode) || !about.st_size) {
        close(fd);
        return -EPROTO;
    }
    void *file = mmap(NULL, (size_t)about.st_size, PROT_READ, MAP_SHARED, fd, 0);
    int error = file == MAP_FAILED ? -errno : 0;
    close(fd);
    if (error)
        return error;
    error = phcsync_attach_(clock, file, (uint64_t)about.st_size);
    if (!error && phcsync_is_from_earlier_boot_(clock))
        error = -ESTALE;
    if (error) {
        munmap(file, (size_t)about.st_size);
        memset(clock, 0, sizeof *clock);
        return error;
    }
    clock->raw_shift_ns_ = phcsync_raw_shift_ns_();
    return 0;
}

static inline void phcsync_close(phcsync_clock *clock)
{
    if (clock->header_)
        munmap((void *)(uintptr_t)clock->header_, clock->bytes_);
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

static inline int phcsync_convert(const phcsync_clock *clock, uint64_t stamp, phcsync_time *out)
{
    uint64_t now_s = (uint64_t)time(NULL);
    phcsync_place_ place;

    if (__builtin_expect(phcsync_is_fresh_(clock, stamp, now_s, &place), 1))
        return phcsync_answer_(0, &place, out);
    return phcsync_convert_older_(clock, stamp, now_s, out);
}

static inline int phcsync_convert_near(const phcsync_clock *clock, uint64_t stamp, int64_t near_ns,
                                       phcsync_time *out)
{
    uint64_t now_ns = phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_);
    phcsync_place_ place;

    return phcsync_answer_(phcsync_find_(clock, stamp, &near_ns, now_ns, &place, NULL), &place, out);
}

static inline int phcsync_convert_checked(const phcsync_clock *clock, uint64_t stamp,
                                          phcsync_time *out)
{
    phcsync_pair_ pair = phcsync_read_pair_(clock);
    phcsync_place_ place;

    return phcsync_answer_(phcsync_find_checked_(clock, stamp, NULL, &pair, &place, NULL), &place, out);
}

/* Converts the first stamp and those after it that share its line. Returns how many: 0 if it has no
 * time. */
PHCSYNC_INLINE_ size_t phcsync_convert_line_(const phcsync_clock *clock, const uint64_t *stamps,
                                             size_t n, int64_t *time_ns, int64_t *bound_ns,
                                             uint8_t *status)
{
    uint64_t now_ns = phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_);
    phcsync_leeway_ leeway;
    phcsync_line_ line;

    if (phcsync_find_(clock, stamps[0], NULL, now_ns, &line.place, &leeway))
        return 0;
    phcsync_draw_(&line, stamps[0], &leeway);
    size_t done = phcsync_follow_(&line, stamps, n, time_ns, bound_ns);
    if (status)
        memset(status, (uint8_t)line.place.segment.tags, done);
    return done;
}

static inline size_t phcsync_convert_many(const phcsync_clock *clock, const uint64_t *stamps,
                                          size_t n, int64_t *time_ns, int64_t *bound_ns,
                                          uint8_t *status)
{
    phcsync_time answers[PHCSYNC_GATHERED_];
    size_t refused = 0;

    for (size_t i = 0; i < n;) {
        size_t done = phcsync_convert_line_(clock, stamps + i, n - i, time_ns + i,
                                            bound_ns ? bound_ns + i : NULL, status ? status + i : NULL);
        i += done;
        if (done >= PHCSYNC_SHORT_LINE_ || i == n)
            continue;
        size_t count = phcsync_min_(n - i, PHCSYNC_GATHERED_);
        phcsync_gather_(clock, stamps + i, count, NULL, answers);
        for (size_t j = 0; j < count; j++, i++) {
            time_ns[i] = answers[j].time_ns;
            if (bound_ns)
                bound_ns[i] = answers[j].bound_ns;
            if (status)
                status[i] = (uint8_t)answers[j].status;
            refused += answers[j].time_ns == PHCSYNC_NO_TIME;
        }
    }
    return refused;
}

static inline const char *phcsync_status_name(uint32_t status)
{
    static const char *const names[] = {"settled",   "live",  "holdover",     "stepped", "ambiguous",
                                        "not_ready", "stale", "out_of_range", "retired"};

    return status - 1 < sizeof names / sizeof *names ? names[status - 1] : "unknown";
}

#ifdef __cplusplus
}
#endif
#endif
