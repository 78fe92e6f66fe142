/* Moves a stamp's place onto another timescale. */
#include "search.h"

#define NS_PER_S 1000000000LL
#define NS_PER_DAY (86400 * NS_PER_S)

/* TaiSetting in model/segment.py. */
typedef struct {
    int64_t since_ns, offset_s;
} TaiSetting;

/* The most of `stamps` that take no longer than this, however their times are rounded. */
static uint64_t stamps_within(uint64_t stamps, uint64_t rate, uint64_t duration_ns)
{
    phcsync_wide_ most = (phcsync_wide_)duration_ns << PHCSYNC_RATE_BITS_;

    return (phcsync_wide_)stamps * rate <= most ? stamps : (uint64_t)(most / rate);
}

void keep_within_ns(phcsync_leeway_ *leeway, uint64_t rate, uint64_t earlier_ns, uint64_t later_ns)
{
    leeway->before = stamps_within(leeway->before, rate, earlier_ns);
    leeway->after = stamps_within(leeway->after, rate, later_ns);
}

/* Whether the place's time is in a range. The leeway is kept to stamps of which the same is true. */
static int is_between(const phcsync_place_ *place, int64_t earliest_ns, int64_t latest_ns,
                      phcsync_leeway_ *leeway)
{
    int64_t time_ns = (int64_t)phcsync_time_at_(place);
    int is_early = time_ns < earliest_ns, is_late = time_ns > latest_ns;

    if (leeway) {
        int64_t from_ns = is_early ? INT64_MIN : is_late ? latest_ns + 1 : earliest_ns;
        int64_t to_ns = is_early ? earliest_ns - 1 : is_late ? INT64_MAX : latest_ns;

        phcsync_narrow_(leeway, place->before, place->after); /* which mostly saves dividing */
        keep_within_ns(leeway, place->segment.rate, phcsync_apart_(from_ns, time_ns),
                       phcsync_apart_(time_ns, to_ns));
    }
    return !is_early && !is_late;
}

/* A segment from before the kernel was told the offset borrows the next that it was told, but only
 * within the UTC day, as no leap second can lie between. Returns 0 if there is none. */
static int64_t tai_offset_s(const Search *search, const phcsync_place_ *place, phcsync_leeway_ *leeway)
{
    const TaiSetting *setting = search->tai_settings.buf;
    int64_t offset_s = (int16_t)(place->segment.tags >> 16);

    for (size_t left = search->tai_settings.len / sizeof *setting; left && !offset_s; left--, setting++)
        if (is_between(place, setting->since_ns / NS_PER_DAY * NS_PER_DAY, setting->since_ns, leeway))
            offset_s = setting->offset_s;
    return offset_s;
}

int shift_to_tai(const Search *search, const phcsync_place_ *place, uint64_t *shift_ns, phcsync_leeway_ *leeway)
{
    *shift_ns = search->tai ? (uint64_t)tai_offset_s(search, place, leeway) * NS_PER_S : 0;
    return search->tai && !*shift_ns ? PHCSYNC_OUT_OF_RANGE : 0;
}

/* A NIC's two clocks are read this close together, so their runs end this close together. */
#define PHC_EDGE_NS 1000000

/* The PHC's time, carried on from the moment to the answer's time. A servo may run the PHC a third
 * faster than the system clock, and the bounds with it. */
static phcsync_time on_phc(const phcsync_time *answer, const phcsync_place_ *moment)
{
    phcsync_time at;

    phcsync_answer_(0, moment, &at);
    uint64_t bounds_ns = phcsync_min_((uint64_t)answer->bound_ns + (uint64_t)at.bound_ns, INT64_MAX);
    uint64_t bound_ns = bounds_ns + bounds_ns / 3 + phcsync_apart_(answer->time_ns, at.time_ns) / 3 + 1;

    return (phcsync_time){phcsync_position_(moment) + answer->time_ns - at.time_ns,
                          phcsync_min_(bound_ns, INT64_MAX), phcsync_max_(answer->status, at.status),
                          answer->epoch};
}

int move_to_phc(const Finder *finder, Finder *phc, const phcsync_pair_ *pair, uint64_t stamp, phcsync_time *answer)
{
    phcsync_hunt_ hunt;

    if (phc == finder) {
        answer->time_ns = (int64_t)stamp;
        answer->bound_ns = 0;
        return 0;
    }
    hunt.time_ns = answer->time_ns;
    hunt.edge_ns = PHC_EDGE_NS + (uint64_t)answer->bound_ns;
    int refusal = phc->hunt(phc, answer->status == PHCSYNC_SETTLED ? NULL : pair, &hunt);

    if (refusal || hunt.count > PHCSYNC_MAX_MOMENTS_)
        return phcsync_answer_(refusal ? refusal : PHCSYNC_AMBIGUOUS, NULL, answer);

    /* Near the end of a run there are two. The better one will do, if they agree. */
    phcsync_time best = on_phc(answer, &hunt.moments[0].place);

    for (size_t i = 1; i < hunt.count; i++) {
        phcsync_time other = on_phc(answer, &hunt.moments[i].place);
        best = other.bound_ns < best.bound_ns ? other : best;
    }
    for (size_t i = 0; hunt.count > 1 && i < hunt.count; i++) {
        phcsync_time other = on_phc(answer, &hunt.moments[i].place);
        if (phcsync_apart_(other.time_ns, best.time_ns) > (uint64_t)other.bound_ns + best.bound_ns)
            return phcsync_answer_(PHCSYNC_AMBIGUOUS, NULL, answer);
    }
    *answer = best;
    return 0;
}
