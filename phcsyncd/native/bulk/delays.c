/* The time between two columns, and its bound. docs/latency.md derives that. */
#include "bulk.h"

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
        return unfit();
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

static PyObject *add_bounds(PyObject *module, PyObject *args)
{
    BORROWED starts = {0}, ends = {0};
    OWNED result = NULL;

    if (!PyArg_ParseTuple(args, "y*y*", &starts, &ends))
        return NULL;
    if (ends.len != starts.len)
        return unfit();
    const u64 *start_ns = starts.buf, *end_ns = ends.buf;
    u64 *sums_ns = allocate(&result, COUNT(starts, u64) * sizeof *sums_ns);
    for (size_t row = 0; sums_ns && row < COUNT(starts, u64); row++)
        sums_ns[row] = phcsync_min_(start_ns[row] + end_ns[row], INT64_MAX);
    return Py_XNewRef(result);
}

/* One end of each row. */
typedef struct {
    Py_buffer stamps, times, bounds, statuses, epochs;
} End;

static void release_end(End *end)
{
    PyBuffer_Release(&end->stamps);
    PyBuffer_Release(&end->times);
    PyBuffer_Release(&end->bounds);
    PyBuffer_Release(&end->statuses);
    PyBuffer_Release(&end->epochs);
}

static int has_rows(const End *end, size_t count)
{
    return COUNT(end->stamps, u64) == count && COUNT(end->times, i64) == count &&
           COUNT(end->bounds, i64) == count && (size_t)end->statuses.len == count &&
           COUNT(end->epochs, u32) == count;
}

#define AT(type, buffer) (((const type *)(buffer).buf)[row])

static PyObject *narrow_bounds(PyObject *module, PyObject *args)
{
    __attribute__((cleanup(release_end))) End a = {0}, b = {0};
    BORROWED sums = {0};
    uint64_t wrap_mask, rate, floor_ns, always_ns, interval_ns; /* SharedError in __init__.py */

    if (!PyArg_ParseTuple(args, "w*(y*y*y*y*y*)(y*y*y*y*y*)(KKKKK)", &sums, &a.stamps, &a.times, &a.bounds,
                          &a.statuses, &a.epochs, &b.stamps, &b.times, &b.bounds, &b.statuses, &b.epochs,
                          &wrap_mask, &rate, &floor_ns, &always_ns, &interval_ns))
        return NULL;
    const size_t count = COUNT(sums, u64);
    u64 *bounds_ns = sums.buf;
    if (!has_rows(&a, count) || !has_rows(&b, count) || interval_ns - 1 >= NS_PER_S)
        return unfit();
    const uint64_t per_interval = (1ULL << PHCSYNC_RATE_BITS_) / interval_ns + 1;
    for (size_t row = 0; row < count; row++) {
        uint64_t ahead = AT(u64, b.stamps) - AT(u64, a.stamps);
        uint64_t a_ns = AT(u64, a.bounds), b_ns = AT(u64, b.bounds);
        uint64_t ticks = phcsync_min_(ahead & wrap_mask, -ahead & wrap_mask);
        /* By both, as a step between the two may shorten one, and a wrap the other. */
        uint64_t apart_ns = larger(phcsync_apart_(AT(u64, a.times), AT(u64, b.times)),
                                   phcsync_scale_(ticks, rate));

        if (AT(uint8_t, a.statuses) != PHCSYNC_SETTLED || AT(uint8_t, b.statuses) != PHCSYNC_SETTLED ||
            AT(u32, a.epochs) != AT(u32, b.epochs) || apart_ns >= interval_ns || (a_ns | b_ns) >> 32)
            continue;
        uint64_t widest_ns = larger(a_ns, b_ns), excess_ns = larger(widest_ns, floor_ns) - floor_ns;
        uint64_t slope_ns = phcsync_scale_(2 * widest_ns * apart_ns, per_interval) + 1;
        bounds_ns[row] = phcsync_min_(bounds_ns[row], excess_ns + slope_ns + always_ns);
    }
    Py_RETURN_NONE;
}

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
                                 {"narrow_bounds", narrow_bounds, METH_VARARGS, NULL},
                                 {"count_negative", count_negative, METH_VARARGS, NULL},
                                 {NULL}};
