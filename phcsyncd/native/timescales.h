/* The options of a conversion, and the timescales that they can ask for: TAI, or a PHC's time.
 *
 * Single conversions (reader.c) and batches (lines.c) share these. Both first find the time on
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

#define RATE_ONE (1ULL << PHCSYNC_RATE_BITS_)

/* A segment of a PHC's timeline, prepared for moving many times onto it. */
typedef struct {
    uint64_t first, time_ns, rate;
    uint64_t reciprocal; /* counts per nanosecond, in the fixed point of a rate, rounded up */
} PhcLine;

/* The PhcLine that leaves every time as it is. */
#define SAME_TIME ((PhcLine){0, 0, RATE_ONE, RATE_ONE})

/* A PhcLine, and how far an answer's time can move while move_to_phc still gives the time on that
 * line, with the same bound and status. If both distances are 0, the line must not be used. */
typedef struct {
    PhcLine line;
    uint64_t earlier_ns, later_ns;
} PhcRange;

/* Returns the PHC time that move_to_phc would, for a time within a PhcRange. That is the first
 * position at or after the time, less the nanoseconds by which it is later.
 *
 * The reciprocal replaces a division. It gives that position or the one before, and in the second
 * case `late`, which is in the fixed point of a rate, is negative. */
static inline uint64_t phc_time_on(const PhcLine *line, uint64_t time_ns)
{
    uint64_t elapsed_ns = time_ns - line->time_ns;
    uint64_t counts = phcsync_scale_(elapsed_ns, line->reciprocal);
    uint64_t late = counts * line->rate - (elapsed_ns << PHCSYNC_RATE_BITS_), is_short = late >> 63;

    late += line->rate & -is_short;
    return line->first + counts + is_short - (late >> PHCSYNC_RATE_BITS_);
}

/* Moves a stamp's answer from CLOCK_REALTIME to a PHC's time, by an inverse lookup in the PHC's
 * own timeline. Returns 0, or a status with which it has replaced the answer.
 *
 * If `phc` is the stamp's own finder, the stamp is that time already. If there is a pair, the
 * PHC's timeline is checked too, because it may learn of a step later than the stamp's does.
 *
 * A batch passes a `range`, which is filled in if there is a time from another finder. */
int move_to_phc(const Finder *, Finder *phc, const phcsync_pair_ *, uint64_t stamp,
                phcsync_time *answer, PhcRange *range);

/* Sets *shift_ns to what must be added to a location's time: the TAI offset if TAI was asked
 * for, and otherwise 0. Returns 0, or OUT_OF_RANGE if the offset is not known. */
int shift_to_tai(const BatchOptions *, const phcsync_location_ *, uint64_t *shift_ns,
                 phcsync_valid_range_ *);
