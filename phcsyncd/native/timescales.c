/* Moves an answer from CLOCK_REALTIME to TAI or to a PHC's time. timescales.h documents the
 * entry points.
 *
 * TAI is a whole number of seconds ahead, which each segment records. A PHC's time is found by
 * looking up the answer's time backwards in the PHC's own timeline, whose stamps are PHC
 * nanoseconds. */
#include "timescales.h"

#define NS_PER_S 1000000000LL
#define NS_PER_DAY (86400 * NS_PER_S)

/* The time at which the kernel was seen to have a TAI offset, and that offset. It mirrors
 * TaiSetting in model/segment.py. */
typedef struct {
    int64_t since_ns, offset_s;
} TaiSetting;

/* Returns `counts`, or fewer if that many counts could take longer than duration_ns, however
 * their times are rounded. */
static uint64_t counts_within(uint64_t counts, uint64_t rate, uint64_t duration_ns)
{
    phcsync_u128_ most = (phcsync_u128_)duration_ns << PHCSYNC_RATE_BITS_;

    return (phcsync_u128_)counts * rate <= most ? counts : (uint64_t)(most / rate);
}

void limit_range_ns(phcsync_valid_range_ *range, uint64_t rate, uint64_t earlier_ns,
                    uint64_t later_ns)
{
    range->before = counts_within(range->before, rate, earlier_ns);
    range->after = counts_within(range->after, rate, later_ns);
}

/* Returns whether a location's time is from earliest_ns to latest_ns. It limits the valid range
 * to the stamps for which the result is the same. */
static int is_between(const phcsync_location_ *location, int64_t earliest_ns, int64_t latest_ns,
                      phcsync_valid_range_ *range)
{
    int64_t time_ns = (int64_t)phcsync_time_at_(location);
    int is_early = time_ns<earliest_ns, is_late = time_ns> latest_ns;

    if (range) {
        int64_t from_ns = is_early ? INT64_MIN : is_late ? latest_ns + 1 : earliest_ns;
        int64_t to_ns = is_early ? earliest_ns - 1 : is_late ? INT64_MAX : latest_ns;

        phcsync_narrow_range_(range, location->before,
                              location->after); /* this usually saves a division */
        limit_range_ns(range, location->segment.rate, phcsync_distance_(from_ns, time_ns),
                       phcsync_distance_(time_ns, to_ns));
    }
    return !is_early && !is_late;
}

/* Returns the TAI offset at a location, or 0 if it is not known. A segment from before the
 * kernel was given an offset uses the next one that it was given, but only within the same UTC
 * day, because no leap second can lie between the two. */
static int64_t tai_offset_s(const BatchOptions *options, const phcsync_location_ *location,
                            phcsync_valid_range_ *range)
{
    const TaiSetting *setting = options->tai_settings.buf;
    int64_t offset_s = (int16_t)(location->segment.tags >> 16);

    for (size_t left = options->tai_settings.len / sizeof *setting; left && !offset_s;
         left--, setting++)
        if (is_between(location, setting->since_ns / NS_PER_DAY * NS_PER_DAY, setting->since_ns,
                       range))
            offset_s = setting->offset_s;
    return offset_s;
}

int shift_to_tai(const BatchOptions *options, const phcsync_location_ *location, uint64_t *shift_ns,
                 phcsync_valid_range_ *range)
{
    *shift_ns = options->tai ? (uint64_t)tai_offset_s(options, location, range) * NS_PER_S : 0;
    return options->tai && !*shift_ns ? PHCSYNC_OUT_OF_RANGE : 0;
}

/* A NIC's counter and its PHC are read within this time of each other, so the ends of their runs
 * differ by no more. */
#define PHC_EDGE_NS 1000000

/* Returns an answer in PHC time, given a candidate location in the PHC's timeline. The PHC's
 * time is extrapolated from the candidate to the answer's time. A servo may run the PHC a third
 * faster than the system clock, so the sum of the bounds grows by a third, and a third of the
 * extrapolation is added. */
static phcsync_time on_phc(const phcsync_time *answer, const phcsync_location_ *candidate)
{
    phcsync_time at;

    phcsync_fill_answer_(0, candidate, &at);
    uint64_t bounds_ns =
        phcsync_min_((uint64_t)answer->bound_ns + (uint64_t)at.bound_ns, INT64_MAX);
    uint64_t bound_ns =
        bounds_ns + bounds_ns / 3 + phcsync_distance_(answer->time_ns, at.time_ns) / 3 + 1;

    return (phcsync_time){phcsync_position_(candidate) + answer->time_ns - at.time_ns,
                          phcsync_min_(bound_ns, INT64_MAX),
                          phcsync_max_(answer->status, at.status), answer->epoch};
}

/* Returns the PhcRange of a finished inverse lookup. It is empty unless there is one candidate,
 * whose bound does not grow, and the time is within that candidate's segment. The rate must be
 * from a third to three, as any PHC's is: phc_time_on then can't overflow, and a candidate is at
 * most 2 ns late, which adds nothing to the bound in on_phc. */
static PhcRange range_of(const phcsync_inverse_ *inverse)
{
    const phcsync_location_ *at = &inverse->candidates[0].location;
    const struct phcsync_segment_ *segment = &at->segment;
    /* The segment's first nanosecond is left out, because the previous segment may have it too. */
    uint64_t since_ns = phcsync_time_on_(segment, at->offset - at->before) + 1;
    uint64_t until_ns = phcsync_time_on_(segment, phcsync_min_(at->offset + at->after, UINT32_MAX));

    if (inverse->count > 1 || at->growth || segment->rate < RATE_ONE / 3 ||
        segment->rate > 3 * RATE_ONE || phcsync_later_by_(since_ns, inverse->time_ns) ||
        phcsync_later_by_(inverse->time_ns, until_ns))
        return (PhcRange){SAME_TIME, 0, 0};

    uint64_t reciprocal = (uint64_t)((phcsync_u128_)RATE_ONE * RATE_ONE / segment->rate) + 1;

    return (PhcRange){{segment->first, segment->time_ns, segment->rate, reciprocal},
                      phcsync_min_(inverse->range->before, inverse->time_ns - since_ns),
                      phcsync_min_(inverse->range->after, until_ns - inverse->time_ns)};
}

int move_to_phc(const Finder *finder, Finder *phc, const phcsync_pair_ *pair, uint64_t stamp,
                phcsync_time *answer, PhcRange *range)
{
    phcsync_valid_range_ valid = {UINT64_MAX, UINT64_MAX};
    phcsync_inverse_ inverse;

    if (phc == finder) {
        answer->time_ns = (int64_t)stamp;
        answer->bound_ns = 0;
        return 0;
    }
    inverse.time_ns = answer->time_ns;
    inverse.tolerance_ns = PHC_EDGE_NS + (uint64_t)answer->bound_ns;
    inverse.range = range ? &valid : NULL;
    /* This calls timeline_invert or archive_invert. */
    int refusal = phc->invert(phc, answer->status == PHCSYNC_SETTLED ? NULL : pair, &inverse);

    if (refusal == NO_MEMORY)
        refusal = PHCSYNC_OUT_OF_RANGE;
    if (refusal || inverse.may_be_repeated || inverse.count > PHCSYNC_MAX_CANDIDATES_)
        return phcsync_fill_answer_(refusal ? refusal : PHCSYNC_AMBIGUOUS, NULL, answer);

    /* Near the end of a run there are two candidates. The one with the smaller bound is used,
     * provided that all agree within their bounds. */
    phcsync_time best = on_phc(answer, &inverse.candidates[0].location);

    for (size_t i = 1; i < inverse.count; i++) {
        phcsync_time other = on_phc(answer, &inverse.candidates[i].location);
        best = other.bound_ns < best.bound_ns ? other : best;
    }
    for (size_t i = 0; inverse.count > 1 && i < inverse.count; i++) {
        phcsync_time other = on_phc(answer, &inverse.candidates[i].location);
        if (phcsync_distance_(other.time_ns, best.time_ns) >
            (uint64_t)other.bound_ns + best.bound_ns)
            return phcsync_fill_answer_(PHCSYNC_AMBIGUOUS, NULL, answer);
    }
    *answer = best;
    if (range)
        *range = range_of(&inverse);
    return 0;
}
