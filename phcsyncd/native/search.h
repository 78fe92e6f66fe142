/* What is asked beside the stamps, for one of them (reader.c) or a batch (batch.c). */
#include "native.h"

/* Search, in __init__.py. */
typedef struct {
    int tai, checked;
    Py_buffer tai_settings;
    Finder *phc; /* NULL unless PHC time is wanted */
} Search;

/* Reads the system's clocks into `pair` and returns it, or returns NULL if nothing is to be checked. */
static inline const phcsync_pair_ *pair_for(const Finder *finder, const Search *search, phcsync_pair_ *pair)
{
    if (!search->checked || !finder->clock.header_)
        return NULL;
    *pair = phcsync_read_pair_(&finder->clock);
    return pair;
}

/* Makes the window in which one moment must lie. It is searched from its middle. */
static inline phcsync_window_ window_between(int64_t since_ns, int64_t until_ns)
{
    return (phcsync_window_){since_ns, until_ns, since_ns / 2 + until_ns / 2 + (since_ns % 2 + until_ns % 2) / 2,
                             PHCSYNC_ONLY_};
}

/* Keeps the leeway to stamps whose times are at most so much earlier and later, at this rate. */
void keep_within_ns(phcsync_leeway_ *, uint64_t rate, uint64_t earlier_ns, uint64_t later_ns);

/* Moves a stamp's answer from CLOCK_REALTIME onto PHC time, or makes it a refusal. Returns as
 * phcsync_answer_. If the PHC's finder is the stamp's own, the stamp is that time already. With a pair,
 * the PHC's timeline is checked too, as it may be the later of the two to learn of a step. */
int move_to_phc(const Finder *, Finder *phc, const phcsync_pair_ *, uint64_t stamp, phcsync_time *answer);

/* Returns 0 and what moves the place's time onto TAI, if that was asked for; or OUT_OF_RANGE. */
int shift_to_tai(const Search *, const phcsync_place_ *, uint64_t *shift_ns, phcsync_leeway_ *);
