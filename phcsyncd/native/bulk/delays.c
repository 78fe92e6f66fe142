/* The delay between a start column and an end column, and its bound, for `phcsyncd latency`.
 *
 * A delay is normally the difference of two converted times, and its bound is the sum of theirs.
 * If both stamps come from one epoch of one counter, the difference of the counts usually gives
 * a much tighter bound. docs/latency.md derives both. */
#include "bulk.h"

/* Returns the rows in which both times are positive, and the delays and the bounds of those
 * rows. */
static PyObject *subtract_times(PyObject *module, PyObject *args)
{
    BORROWED starts = {0}, ends = {0}, bounds = {0};
    OWNED kept_rows = NULL;
    OWNED kept_delays = NULL;
    OWNED kept_bounds = NULL;
    size_t kept = 0;

    if (!PyArg_ParseTuple(args, "y*y*y*", &starts, &ends, &bounds))
        return NULL;
    const size_t count = COUNT(starts, i64);
    const i64 *start_ns = starts.buf, *end_ns = ends.buf, *bound_ns = bounds.buf;
    u32 *rows;
    i64 *delays_ns, *bounds_ns;
    if (ends.len != starts.len || bounds.len != starts.len)
        return invalid_arguments();
    if (!(rows = allocate(&kept_rows, count * sizeof *rows)) ||
        !(delays_ns = allocate(&kept_delays, count * sizeof *delays_ns)) ||
        !(bounds_ns = allocate(&kept_bounds, count * sizeof *bounds_ns)))
        return NULL;
    for (size_t row = 0; row < count; row++) {
        if (start_ns[row] > 0 && end_ns[row] > 0) {
            rows[kept] = row;
            delays_ns[kept] = end_ns[row] - start_ns[row];
            bounds_ns[kept++] = bound_ns[row];
        }
    }
    if (!shrink(kept_rows, kept * sizeof *rows) || !shrink(kept_delays, kept * sizeof *delays_ns) ||
        !shrink(kept_bounds, kept * sizeof *bounds_ns))
        return NULL;
    return PyTuple_Pack(3, kept_rows, kept_delays, kept_bounds);
}

/* Returns the sum of two columns of bounds, saturating at INT64_MAX. */
static PyObject *add_bounds(PyObject *module, PyObject *args)
{
    BORROWED starts = {0}, ends = {0};
    OWNED result = NULL;

    if (!PyArg_ParseTuple(args, "y*y*", &starts, &ends))
        return NULL;
    if (ends.len != starts.len)
        return invalid_arguments();
    const u64 *start_ns = starts.buf, *end_ns = ends.buf;
    u64 *sums_ns = allocate(&result, COUNT(starts, u64) * sizeof *sums_ns);
    for (size_t row = 0; sums_ns && row < COUNT(starts, u64); row++)
        sums_ns[row] = phcsync_min_(start_ns[row] + end_ns[row], INT64_MAX);
    return Py_XNewRef(result);
}

/* The columns for one end of the delays. A row's code numbers its epoch among those of all the
 * clocks. */
typedef struct {
    Py_buffer stamps, times, codes;
} End;

/* One epoch's rate, as CountedRate in __init__.py. A rate of 0 marks an epoch whose counts can't
 * give a delay. */
typedef struct {
    u64 wrap_mask, rate, rate_error, tick_ns, may_lack_carry;
} CountedRate;

static void release_end(End *end)
{
    PyBuffer_Release(&end->stamps);
    PyBuffer_Release(&end->times);
    PyBuffer_Release(&end->codes);
}

/* Returns whether each of an end's columns has `count` rows. */
static int has_rows(const End *end, size_t count)
{
    return COUNT(end->stamps, u64) == count && COUNT(end->times, i64) == count &&
           COUNT(end->codes, u32) == count;
}

/* The item of a buffer at the enclosing loop's `row`. */
#define AT(type, buffer) (((const type *)(buffer).buf)[row])

/* Half a nanosecond, in a rate's fixed-point units. */
#define HALF (1ULL << (PHCSYNC_RATE_BITS_ - 1))
/* Longer than any delay, and short enough that a few such terms add up within 63 bits. */
#define LONGEST_NS (1ULL << 60)

/* Returns counts * rate + fraction in whole nanoseconds, rounded down and limited to LONGEST_NS. */
static inline uint64_t scaled(uint64_t counts, uint64_t rate, uint64_t fraction)
{
    const unsigned __int128 ns =
        ((unsigned __int128)counts * rate + fraction) >> PHCSYNC_RATE_BITS_;

    return ns < LONGEST_NS ? (uint64_t)ns : LONGEST_NS;
}

/* Returns half the counts between a stamp's two readings, or 0 if it has only one. The stamp is
 * taken to be this much later, and may then be wrong by as much either way. */
static inline uint64_t half_carry(const CountedRate *counter, uint64_t stamp)
{
    return counter->may_lack_carry && phcsync_is_at_carry_(stamp) ? PHCSYNC_CARRY_ / 2 : 0;
}

/* Recomputes each row's delay from its counts, where both stamps are from the same epoch. If
 * that delay is the better one, the row's bound is replaced in place, and its end time becomes
 * its start plus the delay. Returns the column of end times. */
static PyObject *count_delays(PyObject *module, PyObject *args)
{
    __attribute__((cleanup(release_end))) End a = {0}, b = {0};
    BORROWED sums = {0}, steps = {0}, rates = {0};
    OWNED result = NULL;

    if (!PyArg_ParseTuple(args, "w*(y*y*y*)(y*y*y*)y*y*", &sums, &a.stamps, &a.times, &a.codes,
                          &b.stamps, &b.times, &b.codes, &steps, &rates))
        return NULL;
    const size_t count = COUNT(sums, u64);
    if (!has_rows(&a, count) || !has_rows(&b, count) || (steps.len && COUNT(steps, u64) != count))
        return invalid_arguments();
    /* Stores may alias anything, so what the loop reads is first copied to locals. */
    const End from = a, to = b;
    const u64 *steps_ns = steps.len ? steps.buf : NULL;
    u64 *bounds_ns = sums.buf;
    i64 *ends_ns = allocate(&result, count * sizeof *ends_ns);
    CountedRate counter = {0};
    uint64_t last_code = UINT64_MAX, half_wrap_ns = 0;
    for (size_t row = 0; ends_ns && row < count; row++) {
        const int64_t start_ns = AT(i64, from.times), end_ns = ends_ns[row] = AT(i64, to.times);
        const uint32_t code = AT(u32, from.codes);
        const uint64_t sum_ns = bounds_ns[row], step_ns = steps_ns ? steps_ns[row] : 0;

        if (code != last_code) {
            counter = code < COUNT(rates, CountedRate) ? ((const CountedRate *)rates.buf)[code]
                                                       : (CountedRate){0};
            half_wrap_ns = scaled(counter.wrap_mask / 2, counter.rate, 0), last_code = code;
        }
        if (!counter.rate || code != AT(u32, to.codes) || start_ns <= 0 || end_ns <= 0 ||
            (sum_ns | step_ns | counter.tick_ns) >= LONGEST_NS)
            continue;
        const uint64_t start = AT(u64, from.stamps), start_half = half_carry(&counter, start);
        const uint64_t end = AT(u64, to.stamps), end_half = half_carry(&counter, end);
        const uint64_t ahead = (end + end_half - start - start_half) & counter.wrap_mask;
        const uint64_t counts = phcsync_min_(ahead, -ahead & counter.wrap_mask);
        const uint64_t length_ns = scaled(counts, counter.rate, HALF);
        const int64_t counted_ns = (int64_t)(start_ns + (counts == ahead ? length_ns : -length_ns));
        const uint64_t deviation_ns = phcsync_distance_(counted_ns, end_ns);
        /* The bound includes the half nanosecond by which the delay was rounded, and is itself
         * rounded up. */
        uint64_t own_ns = scaled(counts, counter.rate_error, 3 * HALF) + counter.tick_ns + step_ns;

        if (start_half | end_half)
            own_ns += scaled(start_half + end_half, counter.rate + counter.rate_error, 2 * HALF);

        /* The counts can be used only if the times rule out a whole wrap more or fewer. */
        if (counted_ns <= 0 || length_ns == LONGEST_NS || deviation_ns + sum_ns >= half_wrap_ns)
            continue;
        /* Use the counts if their bound is tighter, or if the times disagree with them, which
         * means that the system clock was stepped or slewed in between. */
        if (own_ns < sum_ns || deviation_ns > own_ns + sum_ns)
            ends_ns[row] = counted_ns, bounds_ns[row] = own_ns;
    }
    return Py_XNewRef(result);
}

/* Returns how many delays are negative, and how many of those are negative by more than their
 * bound. */
static PyObject *count_negative(PyObject *module, PyObject *args)
{
    BORROWED delays = {0}, bounds = {0};
    size_t negative = 0, beyond = 0;

    if (!PyArg_ParseTuple(args, "y*y*", &delays, &bounds))
        return NULL;
    for (size_t row = 0; row < COUNT(delays, i64); row++) {
        if (AT(i64, delays) < 0) {
            negative++;
            beyond += row < COUNT(bounds, u64) && -AT(u64, delays) > AT(u64, bounds);
        }
    }
    return Py_BuildValue("nn", negative, beyond);
}

PyMethodDef delay_functions[] = {{"subtract_times", subtract_times, METH_VARARGS, NULL},
                                 {"add_bounds", add_bounds, METH_VARARGS, NULL},
                                 {"count_delays", count_delays, METH_VARARGS, NULL},
                                 {"count_negative", count_negative, METH_VARARGS, NULL},
                                 {NULL}};
