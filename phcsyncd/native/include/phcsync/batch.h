/* Converts many stamps with few lookups. There are two methods, and a batch moves between them.
 *
 * Ordered stamps mostly share a segment with their neighbours. One lookup gives the segment and
 * its valid range, and the following stamps in that range need only a multiplication, four at a
 * time with AVX2.
 *
 * Unordered stamps seldom share a segment, but they do share a run and a wrap. One lookup gives
 * the mapping from stamps to positions, and the others are then gathered from the ring by its
 * hints, with prefetching. */
#ifndef PHCSYNC_BATCH_H_
#define PHCSYNC_BATCH_H_

#include "check.h"

#if defined(__x86_64__) && !defined(PHCSYNC_NO_SIMD)
#include <immintrin.h>
#define PHCSYNC_AVX2_
#endif

/* ---- Ordered stamps ---- */

/* A range of stamps that all lie in one segment: `span` of them from `first`, which is at
 * `location`. */
typedef struct {
    uint64_t first, span;
    phcsync_location_ location;
} phcsync_line_;

/* Extends a line, which holds the location of one stamp, over the valid range of that stamp's
 * lookup. */
PHCSYNC_INLINE_ void phcsync_extend_line_(phcsync_line_ *line, uint64_t stamp,
                                          phcsync_valid_range_ *range)
{
    phcsync_narrow_range_(range, line->location.before, line->location.after);
    line->first = stamp - range->before;
    line->span = range->before + 1 + range->after;
    line->location.offset -= range->before;
}

#ifdef PHCSYNC_AVX2_
/* Converts stamps four at a time while all four are on the line, and returns how many it
 * converted.
 *
 * AVX2 has only 32-bit multiplication. With offset < 2^32 and rate = high * 2^32 + low, offset *
 * rate >> 48 is exactly (offset * high + (offset * low >> 32)) >> 16, and nothing overflows. */
__attribute__((target("avx2"))) static inline size_t phcsync_convert_on_line_avx2_(
    const phcsync_line_ *line, const uint64_t *stamps, size_t n, int64_t *time_ns)
{
    const phcsync_location_ *location = &line->location;
    const __m256i start = _mm256_set1_epi64x((long long)line->first);
    const __m256i offset = _mm256_set1_epi64x((long long)location->offset);
    const __m256i base = _mm256_set1_epi64x((long long)location->segment.time_ns);
    const __m256i low = _mm256_set1_epi64x((long long)location->segment.rate);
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

/* Converts stamps until one is not on the line, and returns how many it converted. They all get
 * the segment's bound, so the line's `growth` must be 0, as it is after a check. */
PHCSYNC_INLINE_ size_t phcsync_convert_on_line_(const phcsync_line_ *line, const uint64_t *stamps,
                                                size_t n, int64_t *time_ns, int64_t *bound_ns)
{
    const phcsync_location_ location = line->location;
    const uint64_t first = line->first, span = line->span;
    size_t i = 0;

#ifdef PHCSYNC_AVX2_
    if (n >= 4 && stamps[3] - first < span && location.offset + span <= UINT32_MAX &&
        __builtin_cpu_supports("avx2")) {
        i = phcsync_convert_on_line_avx2_(line, stamps, n, time_ns);
        for (size_t j = 0; bound_ns && j < i; j++)
            bound_ns[j] = (int64_t)location.segment.bound_ns;
    }
#endif
    for (; i < n && stamps[i] - first < span; i++) {
        uint64_t offset = stamps[i] - first + location.offset;
        time_ns[i] =
            (int64_t)(location.segment.time_ns + phcsync_scale_(offset, location.segment.rate));
        if (bound_ns)
            bound_ns[i] = (int64_t)location.segment.bound_ns;
    }
    return i;
}

/* ---- Unordered stamps ---- */

/* The sizes that tune gathering, in stamps. */
enum {
    PHCSYNC_SHORT_LINE_ = 8,     /* a lookup costs about as much as gathering this many */
    PHCSYNC_GATHERED_ = 256,     /* this many are gathered in one read under the seqlock */
    PHCSYNC_PREFETCH_AHEAD_ = 12 /* this many take as long as a segment takes to reach the cache */
};

/* Maps the `span` stamps from `first` to the positions from `position`, with no ambiguity. Those
 * positions are in the run that has the `count` segments from number `begin` of the ring. */
typedef struct {
    uint64_t first, span, position, begin, count;
} phcsync_stamp_map_;

/* A buffer for gathered answers. They are held here until the read is validated, because a
 * caller may convert in place, and a retry needs the stamps again. */
typedef struct {
    int64_t time_ns[PHCSYNC_GATHERED_], bound_ns[PHCSYNC_GATHERED_];
    uint32_t epoch[PHCSYNC_GATHERED_];
    uint8_t status[PHCSYNC_GATHERED_];
    size_t refused;
} phcsync_gathered_;

/* Stores the answer for stamp `i` in the buffer. */
PHCSYNC_INLINE_ void phcsync_store_gathered_(int refusal, const phcsync_location_ *location,
                                             phcsync_gathered_ *out, size_t i)
{
    phcsync_time answer;

    out->refused += phcsync_fill_answer_(refusal, location, &answer) != 0;
    out->time_ns[i] = answer.time_ns;
    out->bound_ns[i] = answer.bound_ns;
    out->epoch[i] = answer.epoch;
    out->status[i] = (uint8_t)answer.status;
}

/* Converts stamp `i` by a full lookup. If the answer is final, it sets the map to that lookup's
 * valid range. */
PHCSYNC_INLINE_ void phcsync_lookup_and_map_(const phcsync_view_ *view, uint64_t stamp,
                                             const phcsync_check_ *check, phcsync_stamp_map_ *map,
                                             phcsync_gathered_ *out, size_t i)
{
    phcsync_location_ location;
    phcsync_valid_range_ range;
    int refusal = phcsync_lookup_(view, stamp, NULL, &location, &range);

    if (!refusal && check)
        refusal = phcsync_apply_check_(view->state, check, &location, NULL);
    phcsync_store_gathered_(refusal, &location, out, i);
    if (refusal || !location.final)
        return;
    if (location.final == PHCSYNC_ITSELF_) {
        map->first = PHCSYNC_LOAD_(view->state->runs[0].first);
        map->span = phcsync_later_by_(phcsync_repeated_since_ns_(view->state, check), map->first);
        return;
    }
    map->first = stamp - range.before;
    map->span = range.before + 1 + range.after;
    map->position = phcsync_position_(&location) - range.before;
    map->begin = PHCSYNC_LOAD_(view->state->runs[range.run].begin);
    map->count = PHCSYNC_LOAD_(view->state->runs[range.run].end) - map->begin;
}

/* Converts from stamp `i` on, while the stamps are in the map and the hints lead to their
 * segments. Returns the index at which it stopped. Prefetching hides the cache misses, so the
 * cost is the number of instructions, and it loads only the words that it needs. */
PHCSYNC_INLINE_ size_t phcsync_gather_mapped_(const phcsync_clock *clock,
                                              const phcsync_stamp_map_ map, const uint64_t *stamps,
                                              size_t i, size_t n, int is_times_only,
                                              phcsync_gathered_ *__restrict out)
{
    const struct phcsync_segment_ *ring = clock->ring_, *segment;
    const uint64_t mask = clock->slot_mask_;

    if (clock->is_realtime_) { /* as phcsync_locate_itself_ */
        for (; i < n && stamps[i] - map.first < map.span; i++) {
            out->time_ns[i] = (int64_t)stamps[i];
            out->bound_ns[i] = 0;
            out->epoch[i] = 1;
            out->status[i] = PHCSYNC_SETTLED;
        }
        return i;
    }
    for (; i < n && stamps[i] - map.first < map.span; i++) {
        uint64_t position = stamps[i] - map.first + map.position, offset, span_epoch;
        uint64_t slot = phcsync_likely_slot_(clock, position);

        if (i + PHCSYNC_PREFETCH_AHEAD_ < n)
            phcsync_prefetch_(clock,
                              stamps[i + PHCSYNC_PREFETCH_AHEAD_] - map.first + map.position);
        for (uint64_t last = slot + 4;; slot++) {
            segment = &ring[slot & mask];
            offset = position - PHCSYNC_LOAD_(segment->first);
            span_epoch = PHCSYNC_LOAD_(segment->span_epoch);
            if (__builtin_expect(offset < (uint32_t)span_epoch, 1))
                break;
            if (slot == last)
                return i;
        }
        if (((slot - map.begin) & mask) >= map.count)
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

/* Converts up to PHCSYNC_GATHERED_ stamps in any order, all by one state. They are checked if
 * there is a pair. With is_times_only, the caller may read only `time_ns` and `refused` from the
 * buffer. */
PHCSYNC_NOINLINE_ void phcsync_gather_(const phcsync_clock *clock, const uint64_t *stamps, size_t n,
                                       const phcsync_pair_ *pair, int is_times_only,
                                       phcsync_gathered_ *out)
{
    uint64_t sequence;

    do {
        sequence = phcsync_read_begin_(clock);
        phcsync_check_ check = phcsync_optional_check_(clock->states_[sequence & 1], pair);
        phcsync_view_ view = {clock, clock->states_[sequence & 1], check.now_ns};
        phcsync_stamp_map_ map = {0, 0, 0, 0, 0};

        out->refused = 0;
        for (size_t i = 0; i < n;) {
            phcsync_lookup_and_map_(&view, stamps[i], pair ? &check : NULL, &map, out, i);
            i = is_times_only ? phcsync_gather_mapped_(clock, map, stamps, i + 1, n, 1, out)
                              : phcsync_gather_mapped_(clock, map, stamps, i + 1, n, 0, out);
        }
    } while (!phcsync_read_valid_(clock, sequence));
}

#endif
