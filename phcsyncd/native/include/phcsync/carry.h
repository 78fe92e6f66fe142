/* Gives a stamp that may lack its carry a bound that spans both of its readings.
 *
 * An mlx4 completion holds its stamp as a high part and 16 low bits. If the low bits are zero, the
 * kernel's mlx4_en_get_cqe_ts adds one to the high part, and rdma-core does not. So the event was
 * either at the count that the stamp shows, or 65,536 counts later. These are the stamp's plain
 * reading and its carried reading.
 *
 * Both are looked up, and the answer is the middle of an interval that covers both. That is so even
 * if the carried reading is still in the future, which keeps the time independent of any check. A
 * check then refuses the stamp only if the plain reading is in the future too.
 *
 * Shared memory and the Python extension's archives both use phcsync_span_readings_. Fast paths
 * and batches leave such a stamp to the full lookup. */
#ifndef PHCSYNC_CARRY_H_
#define PHCSYNC_CARRY_H_

#include "locate.h"

enum { PHCSYNC_CARRY_ = 1 << 16 };

/* Returns whether a value is a stamp whose low 16 bits are zero. */
PHCSYNC_INLINE_ int phcsync_is_at_carry_(uint64_t stamp) { return !(uint16_t)stamp && stamp; }

/* Returns whether an open clock's stamp has two readings. The header is read only for one stamp in
 * 65,536, so other clocks pay just for a test of the low bits. */
PHCSYNC_INLINE_ int phcsync_has_two_readings_(const phcsync_clock *clock, uint64_t stamp)
{
    return __builtin_expect(!(uint16_t)stamp, 0) && PHCSYNC_LOAD_(clock->header_->may_lack_carry);
}

/* Returns the length of the first part of a batch, on a clock whose stamps may lack their carry.
 * The part is either one stamp that has two readings, or stamps that each have one. Converting the
 * parts separately keeps the first kind from being answered by a neighbour's line. */
PHCSYNC_INLINE_ size_t phcsync_carry_part_(const uint64_t *stamps, size_t n)
{
    size_t i = 0;

    while (i < n && !phcsync_is_at_carry_(stamps[i]))
        i++;
    return i || !n ? i : 1;
}

/* Widens the location of a carried reading to cover the plain reading too, and moves its time to
 * the middle. It remains the later reading's location, so it is final only if both are, and it has
 * the larger growth. */
PHCSYNC_INLINE_ void phcsync_cover_plain_(phcsync_location_ *carried,
                                          const phcsync_location_ *plain)
{
    struct phcsync_segment_ *segment = &carried->segment;
    /* These times are measured from the carried reading's. */
    phcsync_i128_ plain_ns = (int64_t)(phcsync_time_at_(plain) - phcsync_time_at_(carried));
    phcsync_i128_ own_ns = segment->bound_ns, low_ns = plain_ns - plain->segment.bound_ns,
                  high_ns = plain_ns + plain->segment.bound_ns;
    uint64_t plain_tai_s = (uint64_t)(int16_t)(plain->segment.tags >> 16),
             tai_s = (uint64_t)(int16_t)(segment->tags >> 16);

    low_ns = low_ns < -own_ns ? low_ns : -own_ns;
    high_ns = high_ns > own_ns ? high_ns : own_ns;

    phcsync_i128_ half_ns = (high_ns - low_ns + 1) / 2;

    segment->time_ns += (uint64_t)(low_ns + half_ns);
    /* An answer has one TAI offset, so its bound covers a leap second between the readings. */
    if (plain_tai_s && tai_s)
        half_ns += phcsync_distance_(plain_tai_s, tai_s) * 1000000000u;
    segment->bound_ns = half_ns < INT64_MAX ? (uint64_t)half_ns : INT64_MAX;
    if (plain->final == carried->final && (uint8_t)plain->segment.tags > (uint8_t)segment->tags)
        segment->tags = (segment->tags & ~0xffULL) | (uint8_t)plain->segment.tags;
    carried->before = carried->after = 0;
}

/* A function that looks up one reading as if it were an ordinary stamp, and returns a refusal. It
 * applies the caller's window, or if `beside` is not NULL, takes the occurrence nearest to that. */
typedef int phcsync_reading_finder_(void *search, uint64_t reading, const phcsync_location_ *beside,
                                    phcsync_location_ *);

/* Locates a stamp that has two readings, and returns a refusal. `mask` is the counter's wrap mask.
 *
 * One reading in the caller's window is enough, because the window's edge may lie between them. But
 * both must be recorded, and in one epoch. Otherwise the event may have been at a time that is not
 * known. */
PHCSYNC_NOINLINE_ int phcsync_span_readings_(phcsync_reading_finder_ *find, void *search,
                                             uint64_t stamp, uint64_t mask,
                                             phcsync_location_ *location)
{
    /* Zero is not a stamp, so at the wrap the next count stands in for the carried reading. */
    const uint64_t carry = PHCSYNC_CARRY_ + !((stamp + PHCSYNC_CARRY_) & mask);
    const uint64_t carried = (stamp + carry) & mask;
    phcsync_location_ plain;
    int plain_refusal = find(search, stamp, NULL, &plain);
    int refusal = find(search, carried, NULL, location);

    if (plain_refusal == PHCSYNC_AMBIGUOUS || refusal == PHCSYNC_AMBIGUOUS)
        return PHCSYNC_AMBIGUOUS;
    if (plain_refusal && (refusal || find(search, stamp, location, &plain)))
        return plain_refusal;
    if (refusal && find(search, carried, &plain, location))
        return refusal;
    if (phcsync_position_(location) - phcsync_position_(&plain) != carry ||
        (location->segment.span_epoch ^ plain.segment.span_epoch) >> 32)
        return plain_refusal ? plain_refusal : refusal ? refusal : PHCSYNC_AMBIGUOUS;
    phcsync_cover_plain_(location, &plain);
    return 0;
}

#endif
