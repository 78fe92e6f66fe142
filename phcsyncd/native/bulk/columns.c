/* Operations on columns of integers: statistics, selection, grouping and histograms.
 *
 * These are the few array operations that converting and reporting need, written here so that
 * neither depends on NumPy. Each makes one or two passes over a column. */
#include "bulk.h"

/* The fields of ColumnStatistics, in __init__.py. Signed values have their top bit flipped by a
 * `bias`, so that they compare correctly as unsigned. */
typedef struct {
    uint64_t present, first, last, least, most, increase, decrease;
} Statistics;

/* Returns the statistics of the values that are not `absent`. */
static Statistics statistics_of(const u64 *values, size_t count, uint64_t bias, uint64_t absent)
{
    Statistics found = {0, bias, bias, bias, bias, 0, 0};

    for (size_t i = 0; i < count; i++) {
        uint64_t value = values[i] ^ bias;

        if (values[i] == absent)
            continue;
        if (!found.present++)
            found.first = found.last = found.least = found.most = value;
        found.least = phcsync_min_(found.least, value);
        found.most = larger(found.most, value);
        found.increase = larger(found.increase, value - phcsync_min_(value, found.last));
        found.decrease = larger(found.decrease, found.last - phcsync_min_(value, found.last));
        found.last = value;
    }
    return found;
}

#ifdef PHCSYNC_AVX2_
/* As statistics_of, for at least one value, in a form that the compiler can vectorise. The
 * result is valid only if no value is absent, which the caller can tell from `present`. */
__attribute__((target("avx2"))) static Statistics statistics_avx2(const u64 *values, size_t count,
                                                                  uint64_t bias, uint64_t absent)
{
    uint64_t first = values[0] ^ bias, least = first, most = first, increase = 0, decrease = 0;
    uint64_t present = values[0] != absent;

    for (size_t i = 1; i < count; i++) {
        uint64_t value = values[i] ^ bias, last = values[i - 1] ^ bias,
                 lower = phcsync_min_(value, last);

        present += values[i] != absent;
        least = phcsync_min_(least, value), most = larger(most, value);
        increase = larger(increase, value - lower), decrease = larger(decrease, last - lower);
    }
    return (Statistics){present, first, values[count - 1] ^ bias, least, most, increase, decrease};
}
#endif

/* Returns the fields of a column's ColumnStatistics. It tries the vectorised loop first, and the
 * general one if any value is absent. */
static PyObject *column_statistics(PyObject *module, PyObject *args)
{
    BORROWED column = {0};
    uint64_t absent;
    int is_signed;
    Statistics found = {0};

    if (!PyArg_ParseTuple(args, "y*pK", &column, &is_signed, &absent))
        return NULL;
    const size_t count = COUNT(column, u64);
    const uint64_t bias = (uint64_t)is_signed << 63;
#ifdef PHCSYNC_AVX2_
    if (count && __builtin_cpu_supports("avx2"))
        found = statistics_avx2(column.buf, count, bias, absent);
#endif
    if (!count || found.present < count)
        found = statistics_of(column.buf, count, bias, absent);
    return Py_BuildValue(is_signed ? "KLLLLKK" : "KKKKKKK", found.present, found.first ^ bias,
                         found.last ^ bias, found.least ^ bias, found.most ^ bias, found.increase,
                         found.decrease);
}

/* Copies each byte of `over` that is not 0 into `under`. */
static PyObject *overlay(PyObject *module, PyObject *args)
{
    BORROWED under = {0}, over = {0};

    if (!PyArg_ParseTuple(args, "w*y*", &under, &over))
        return NULL;
    uint8_t *to = under.buf;
    const uint8_t *from = over.buf;
    for (size_t i = 0, count = phcsync_min_(under.len, over.len); i < count; i++)
        to[i] = from[i] ? from[i] : to[i];
    Py_RETURN_NONE;
}

/* Returns the items of a column at the given rows. Items have 1, 4 or 8 bytes. */
static PyObject *take(PyObject *module, PyObject *args)
{
    BORROWED column = {0}, rows = {0};
    OWNED result = NULL;
    size_t size;

    if (!PyArg_ParseTuple(args, "y*ny*", &column, &size, &rows))
        return NULL;
    if (size != 1 && size != 4 && size != 8)
        return invalid_arguments();
    size_t count = COUNT(rows, u32), limit = column.len / size;
    void *out = allocate(&result, count * size);
    for (size_t i = 0; out && i < count; i++) {
        size_t row = ((const u32 *)rows.buf)[i];
        if (row >= limit)
            return invalid_arguments();
        if (size == 8)
            ((u64 *)out)[i] = ((const u64 *)column.buf)[row];
        else if (size == 4)
            ((u32 *)out)[i] = ((const u32 *)column.buf)[row];
        else
            ((uint8_t *)out)[i] = ((const uint8_t *)column.buf)[row];
    }
    return Py_XNewRef(result);
}

/* Sorts row numbers by their codes. Returns the sorted rows, each row's index among them, and
 * where each code's rows end. It is a counting sort, and so is stable. */
static PyObject *sort_rows(PyObject *module, PyObject *args)
{
    BORROWED column = {0};
    OWNED order = NULL;
    OWNED inverse = NULL;
    OWNED group_ends = NULL;
    unsigned int groups;

    if (!PyArg_ParseTuple(args, "y*I", &column, &groups))
        return NULL;
    const u32 *codes = column.buf;
    size_t count = COUNT(column, u32);
    u32 *rows, *places, *ends;
    if (!(rows = allocate(&order, count * sizeof *rows)) ||
        !(places = allocate(&inverse, count * sizeof *places)) ||
        !(ends = allocate(&group_ends, groups * sizeof *ends)))
        return NULL;
    memset(ends, 0, groups * sizeof *ends);
    for (size_t row = 0; row < count; row++) {
        if (codes[row] >= groups)
            return invalid_arguments();
        ends[codes[row]]++;
    }
    for (uint32_t group = 0, begin = 0; group < groups; group++) {
        uint32_t size = ends[group];
        ends[group] = begin;
        begin += size;
    }
    for (size_t row = 0; row < count; row++)
        rows[places[row] = ends[codes[row]]++] = row;
    return PyTuple_Pack(3, order, inverse, group_ends);
}

/* Returns a column's distinct values in order of first appearance, and each row's index among
 * them. The search is linear, so it suits a column with few values that mostly come in runs. */
static PyObject *number_values(PyObject *module, PyObject *args)
{
    BORROWED column = {0};
    OWNED distinct = NULL;
    OWNED numbers = NULL;
    size_t found = 0, last = 0;

    if (!PyArg_ParseTuple(args, "y*", &column))
        return NULL;
    const u32 *values = column.buf;
    const size_t count = COUNT(column, u32);
    u32 *seen, *codes;
    if (!(seen = allocate(&distinct, count * sizeof *seen)) ||
        !(codes = allocate(&numbers, count * sizeof *codes)))
        return NULL;
    /* All the values are equal if the column equals itself shifted by one row. */
    const int is_uniform = count && !memcmp(values, values + 1, (count - 1) * sizeof *values);
    if (is_uniform)
        seen[found++] = values[0], memset(codes, 0, count * sizeof *codes);
    for (size_t row = 0; !is_uniform && row < count; row++) {
        if (!found || seen[last] != values[row]) {
            for (last = 0; last < found && seen[last] != values[row];)
                last++;
            if (last == found)
                seen[found++] = values[row];
        }
        codes[row] = last;
    }
    return shrink(distinct, found * sizeof *seen) ? PyTuple_Pack(2, distinct, numbers) : NULL;
}

/* Returns the numbers of the rows whose int64 value is greater than `limit`. */
static PyObject *rows_above(PyObject *module, PyObject *args)
{
    BORROWED column = {0};
    OWNED result = NULL;
    long long limit;
    size_t found = 0;

    if (!PyArg_ParseTuple(args, "y*L", &column, &limit))
        return NULL;
    u32 *rows = allocate(&result, COUNT(column, i64) * sizeof *rows);
    if (!rows)
        return NULL;
    for (size_t row = 0; row < COUNT(column, i64); row++)
        if (((const i64 *)column.buf)[row] > limit)
            rows[found++] = row;
    return shrink(result, found * sizeof *rows) ? Py_NewRef(result) : NULL;
}

/* Returns a / b, by a 32-bit division if both fit. On older processors, a 64-bit division takes
 * longer than all the rest of count_bins's loop. */
static uint64_t quotient(uint64_t a, uint64_t b)
{
    return (a | b) >> 32 ? a / b : (uint32_t)a / (uint32_t)b;
}

/* Adds a column's values to a histogram whose bins are `width` wide and begin at `low`. Returns
 * how many values are below the first bin. Values above the last bin are ignored. */
static PyObject *count_bins(PyObject *module, PyObject *args)
{
    BORROWED column = {0}, bins = {0};
    uint64_t low, width;
    size_t below = 0;

    if (!PyArg_ParseTuple(args, "y*LKw*", &column, &low, &width, &bins))
        return NULL;
    if (!width)
        return invalid_arguments();
    const i64 *values = column.buf;
    u64 *counts = bins.buf;
    const size_t count = COUNT(column, i64), bin_count = COUNT(bins, u64);
    const int shift = width & (width - 1) ? -1 : __builtin_ctzll(width);
    for (size_t row = 0; row < count; row++) {
        uint64_t past = (uint64_t)values[row] - low;

        if (values[row] < (int64_t)low) {
            below++;
            continue;
        }
        uint64_t bin = shift >= 0 ? past >> shift : quotient(past, width);
        if (bin < bin_count)
            counts[bin]++;
    }
    return PyLong_FromSize_t(below);
}

/* Returns a Column's values in nanoseconds, and a mask that is INVALID where one has no such
 * value, which is then 0. A row whose byte in `skipped` is not 0 is copied unchanged. */
static PyObject *stamps_as_ns(PyObject *module, PyObject *args)
{
    BORROWED column = {0}, skipped = {0};
    OWNED result = NULL;
    OWNED faults = NULL;
    uint64_t unit_ns;
    int is_packed;

    if (!PyArg_ParseTuple(args, "y*y*Kp", &column, &skipped, &unit_ns, &is_packed))
        return NULL;
    const u64 *values = column.buf;
    const uint8_t *is_skipped = skipped.buf;
    const size_t count = COUNT(column, u64), skipped_count = skipped.len;
    u64 *times_ns = allocate(&result, count * sizeof *times_ns);
    uint8_t *mask = times_ns ? allocate(&faults, count) : NULL;
    if (!mask)
        return NULL;
    for (size_t row = 0; row < count; row++) {
        uint64_t value = values[row], low = (uint32_t)value;
        int is_bad = 0;

        if (row >= skipped_count || !is_skipped[row]) {
            if (is_packed)
                is_bad = low >= NS_PER_S, value = (value >> 32) * NS_PER_S + low;
            is_bad |= __builtin_mul_overflow(value, unit_ns, &value);
        }
        times_ns[row] = is_bad ? 0 : value;
        mask[row] = is_bad ? INVALID : 0;
    }
    return PyTuple_Pack(2, result, faults);
}

PyMethodDef column_functions[] = {{"column_statistics", column_statistics, METH_VARARGS, NULL},
                                  {"overlay", overlay, METH_VARARGS, NULL},
                                  {"stamps_as_ns", stamps_as_ns, METH_VARARGS, NULL},
                                  {"take", take, METH_VARARGS, NULL},
                                  {"sort_rows", sort_rows, METH_VARARGS, NULL},
                                  {"number_values", number_values, METH_VARARGS, NULL},
                                  {"rows_above", rows_above, METH_VARARGS, NULL},
                                  {"count_bins", count_bins, METH_VARARGS, NULL},
                                  {NULL}};
