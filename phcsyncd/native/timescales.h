/* The options of a conversion, and the timescales that they can ask for: TAI, or a PHC's time.
 *
 * Single conversions (reader.c) and batches (batch.c) share these. Both first find the time on
 * CLOCK_REALTIME, and then move it with the functions of timescales.c. */
#include "native.h"

/* What is asked for besides the stamps. BatchOptions, in __init__.py, documents the fields. */
typedef struct {
    int tai, checked;
    Py_buffer tai_settings;
    Finder *phc; /* NULL unless PHC time is wanted */
} BatchOptions;

/* Reads the system's clocks into `pair` and returns it. Returns NULL if no check is wanted, or
 * if the finder is an Archive, whose answers are all final. */
static inline const phcsync_pair_ *pair_for(const Finder *finder, const BatchOptions *options,
                                            phcsync_pair_ *pair)
{
    if (!options->checked || !finder->clock.header_)
        return NULL;
    *pair = phcsync_read_pair_(&finder->clock);
    return pair;
}

/* Returns a window that must contain exactly one candidate. The search starts at its middle,
 * which is computed so that it can't overflow. */
static inline phcsync_window_ window_between(int64_t since_ns, int64_t until_ns)
{
    return (phcsync_window_){since_ns, until_ns,
                             since_ns / 2 + until_ns / 2 + (since_ns % 2 + until_ns % 2) / 2,
                             PHCSYNC_UNIQUE_};
}

/* Limits a valid range to the stamps that are at most earlier_ns before its own and later_ns
 * after it, at the given rate. */
void limit_range_ns(phcsync_valid_range_ *, uint64_t rate, uint64_t earlier_ns, uint64_t later_ns);

/* Moves a stamp's answer from CLOCK_REALTIME to a PHC's time, by an inverse lookup in the PHC's
 * own timeline. Returns 0, or a status with which it has replaced the answer.
 *
 * If `phc` is the stamp's own finder, the stamp is that time already. If there is a pair, the
 * PHC's timeline is checked too, because it may learn of a step later than the stamp's does. */
int move_to_phc(const Finder *, Finder *phc, const phcsync_pair_ *, uint64_t stamp,
                phcsync_time *answer);

/* Sets *shift_ns to what must be added to a location's time: the TAI offset if TAI was asked
 * for, and otherwise 0. Returns 0, or OUT_OF_RANGE if the offset is not known. */
int shift_to_tai(const BatchOptions *, const phcsync_location_ *, uint64_t *shift_ns,
                 phcsync_valid_range_ *);
