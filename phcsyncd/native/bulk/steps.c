/* Loops for following a log of stamps across the counter's wraps.
 *
 * Consecutive stamps in a log are usually much less than half a wrap apart. So the sum of the
 * steps between them, each taken the shorter way round, tells how far the log has advanced, even
 * over several wraps. */
#include "bulk.h"

static uint64_t magnitude(int64_t value) { return value < 0 ? -(uint64_t)value : (uint64_t)value; }

/* Sums the steps between consecutive stamps, skipping values that are zero or too wide, and
 * returns the fields of a StepSum. It stops before a step that is longer than `longest_allowed`,
 * or that would take the sum beyond `reach`. */
static PyObject *add_steps(PyObject *module, PyObject *args)
{
    BORROWED column = {0};
    uint64_t last, longest = 0;
    unsigned int stamp_bits, wrap_bits;
    int64_t longest_allowed, reach, travel = 0, least = 0, most = 0;
    size_t i = 0, present = 0;

    if (!PyArg_ParseTuple(args, "y*KIILL", &column, &last, &stamp_bits, &wrap_bits,
                          &longest_allowed, &reach))
        return NULL;
    if (stamp_bits - 1 > 63 || wrap_bits - 1 > 63)
        return invalid_arguments();
    const uint64_t stamp_mask = UINT64_MAX >> (64 - stamp_bits);
    const int unused_bits = 64 - wrap_bits;

    for (const size_t count = COUNT(column, u64); i < count; i++) {
        const uint64_t stamp = ((const u64 *)column.buf)[i];

        if (stamp - 1 >= stamp_mask)
            continue;
        if (longest_allowed < 0) /* a negative limit only finds the first stamp */
            break;
        const int64_t step = last ? (int64_t)((stamp - last) << unused_bits) >> unused_bits : 0;
        const int64_t sum = (int64_t)((uint64_t)travel + (uint64_t)step);

        if (phcsync_min_(magnitude(step), INT64_MAX) > (uint64_t)longest_allowed ||
            phcsync_min_(magnitude(sum), INT64_MAX) > (uint64_t)reach)
            break;
        travel = sum;
        least = sum < least ? sum : least;
        most = sum > most ? sum : most;
        longest = larger(longest, magnitude(step));
        last = stamp;
        present++;
    }
    return Py_BuildValue("KKKLLLK", (uint64_t)i, (uint64_t)present, last, travel, least, most,
                         longest);
}

/* Scatters times into a column that is indexed by row, skipping NO_TIME. Returns the index of
 * the last time that it copied, or -1. */
static PyObject *place_times(PyObject *module, PyObject *args)
{
    BORROWED by_row = {0}, rows = {0}, times = {0};
    size_t begin;
    Py_ssize_t last = -1;

    if (!PyArg_ParseTuple(args, "w*nz*y*", &by_row, &begin, &rows, &times))
        return NULL;
    const size_t count = COUNT(times, i64), row_count = COUNT(by_row, i64);

    if (rows.buf && COUNT(rows, u32) != count)
        return invalid_arguments();
    for (size_t i = 0; i < count; i++) {
        const int64_t time_ns = ((const i64 *)times.buf)[i];
        const size_t row = rows.buf ? ((const u32 *)rows.buf)[i] : begin + i;

        if (row >= row_count)
            return invalid_arguments();
        if (time_ns != PHCSYNC_NO_TIME) {
            ((i64 *)by_row.buf)[row] = time_ns;
            last = (Py_ssize_t)i;
        }
    }
    return PyLong_FromSsize_t(last);
}

PyMethodDef step_functions[] = {{"add_steps", add_steps, METH_VARARGS, NULL},
                                {"place_times", place_times, METH_VARARGS, NULL},
                                {NULL}};
