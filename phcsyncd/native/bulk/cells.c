/* Builds columns in Arrow's memory layout, which formats/cells.py describes, and finds the types
 * that can hold a column of text without changing any cell. */
#include "bulk.h"

#include <float.h>
#include <math.h>

/* How cells are quoted in their text, and the bits of CellType, as in __init__.py. */
enum { NO_QUOTING, CSV_QUOTING, JSON_QUOTING };
enum { INT = 1, UINT = 2, REAL = 4, BARE_REAL = 8, BOOL = 16 };

int check_offsets(const Py_buffer *offsets, const Py_buffer *values, size_t *longest)
{
    const u32 *at = offsets->buf;
    size_t count = COUNT(*offsets, u32);
    uint32_t most = 0, is_unsorted = 0;

    for (size_t i = 1; i < count; i++) {
        uint32_t length = at[i] - at[i - 1];
        is_unsorted |= at[i] < at[i - 1];
        most = length > most ? length : most;
    }
    *longest = most;
    return count && !is_unsorted && at[count - 1] <= (size_t)values->len;
}

/* ---- Gathering ---- */

long code_unit_at(const char *at, const char *end)
{
    char digits[5] = {0};

    if (end - at < 6 || at[0] != '\\' || at[1] != 'u')
        return -1;
    memcpy(digits, at + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? strtol(digits, NULL, 16) : -1;
}

static char *put_utf8(char *out, long code)
{
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);

    *out++ = (char)(more ? 0xff80 >> more | code >> 6 * more : code);
    while (more--)
        *out++ = (char)(0x80 | (code >> 6 * more & 0x3f));
    return out;
}

/* Appends the inside of a JSON string as UTF-8, which is never longer. Half of a surrogate pair has
 * no UTF-8, so it stays an escape. */
static char *put_unescaped(char *out, const char *at, const char *end)
{
    static const char letters[] = "btnfr\"\\/", meanings[] = "\b\t\n\f\r\"\\/";

    while (at < end) {
        if (*at != '\\' || end - at < 2) {
            *out++ = *at++;
            continue;
        }
        const char *letter = memchr(letters, at[1], sizeof letters - 1);
        long code = code_unit_at(at, end), low = code >> 10 == 0x36 ? code_unit_at(at + 6, end) : -1;
        if (letter)
            *out++ = meanings[letter - letters], at += 2;
        else if (low >> 10 == 0x37)
            out = put_utf8(out, 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff))), at += 12;
        else if (code >= 0 && code >> 11 != 0x1b)
            out = put_utf8(out, code), at += 6;
        else
            *out++ = *at++;
    }
    return out;
}

/* Appends the inside of a quoted cell of CSV, with each doubled quote made single. */
static char *put_unquoted(char *out, const char *at, const char *end)
{
    for (size_t i = 0; i < (size_t)(end - at); i += 1 + (at[i] == '"'))
        *out++ = at[i];
    return out;
}

/* Returns the cells at the given spans as values, offsets and validity, and whether any cell is a
 * JSON string. */
static PyObject *gather_cells(PyObject *module, PyObject *args)
{
    BORROWED text = {0}, span_buffer = {0};
    OWNED values = NULL;
    OWNED offset_array = NULL;
    OWNED validity = NULL;
    int quoting, has_strings = 0, has_nulls = 0;

    if (!PyArg_ParseTuple(args, "y*y*i", &text, &span_buffer, &quoting))
        return NULL;
    const Span *spans = span_buffer.buf;
    size_t rows = COUNT(span_buffer, Span), total = 0;
    for (size_t row = 0; row < rows; total += spans[row].end - spans[row].begin, row++)
        if (!lies_in(spans[row], &text))
            return invalid_arguments();
    if (total > INT32_MAX)
        return invalid_arguments();
    char *start = allocate(&values, total + 16), *out = start;
    u32 *offsets = start ? allocate(&offset_array, (rows + 1) * sizeof *offsets) : NULL;
    uint8_t *bits = offsets ? allocate(&validity, (rows + 7) / 8) : NULL;
    if (!bits)
        return NULL;
    memset(bits, 0xff, (rows + 7) / 8);
    offsets[0] = 0;
    for (size_t row = 0; row < rows; row++) {
        const char *at = (const char *)text.buf + spans[row].begin;
        size_t length = spans[row].end - spans[row].begin;
        int is_quoted = quoting != NO_QUOTING && length >= 2 && *at == '"';
        int is_string = is_quoted && quoting == JSON_QUOTING;
        if (is_quoted)
            out = (is_string ? put_unescaped : put_unquoted)(out, at + 1, at + length - 1);
        else if (length <= 16 && spans[row].begin + 16ULL <= (size_t)text.len)
            memcpy(out, at, 16), out += length; /* a copy of fixed length is faster */
        else
            out = mempcpy(out, at, length);
        offsets[row + 1] = out - start;
        has_strings |= is_string;
        if (offsets[row + 1] == offsets[row] && !is_string)
            bits[row / 8] ^= 1 << row % 8, has_nulls = 1;
    }
    if (!shrink(values, out - start) || !(has_nulls || shrink(validity, 0)))
        return NULL;
    return PyTuple_Pack(4, values, offset_array, validity, has_strings ? Py_True : Py_False);
}

/* Returns the validity of an int64 column, in which a row is null if it or the same row of another
 * column is NO_TIME. */
static PyObject *validity_of_times(PyObject *module, PyObject *args)
{
    BORROWED numbers = {0}, firsts = {0};
    OWNED validity = NULL;
    int has_nulls = 0;

    if (!PyArg_ParseTuple(args, "y*y*", &numbers, &firsts))
        return NULL;
    if (numbers.len != firsts.len)
        return invalid_arguments();
    size_t rows = COUNT(numbers, i64);
    uint8_t *bits = allocate(&validity, (rows + 7) / 8);
    if (!bits)
        return NULL;
    for (size_t first = 0; first < rows; first += 8) {
        unsigned nulls = 0;
        for (size_t row = first; row < phcsync_min_(first + 8, rows); row++)
            nulls |= ((((const i64 *)numbers.buf)[row] == PHCSYNC_NO_TIME) |
                      (((const i64 *)firsts.buf)[row] == PHCSYNC_NO_TIME)) << (row - first);
        bits[first / 8] = ~nulls, has_nulls |= nulls;
    }
    return has_nulls || shrink(validity, 0) ? Py_NewRef(validity) : NULL;
}

/* ---- Types ---- */

char *put_python_real(char *out, const char *at, size_t length, int is_bare)
{
    char copy[LONGEST_REAL + 1] = {0};

    if (length > LONGEST_REAL)
        return (char *)invalid_arguments();
    double real = PyOS_string_to_double(memcpy(copy, at, length), NULL, NULL);
    char *text = PyErr_Occurred()
                     ? NULL
                     : PyOS_double_to_string(real, 'r', 0, is_bare ? 0 : Py_DTSF_ADD_DOT_0, NULL);
    out = text ? mempcpy(out, text, strlen(text)) : NULL;
    PyMem_Free(text);
    return out;
}

/* Returns whether Python prints the double that a cell means as that same cell. */
static int is_python_real(const char *at, size_t length)
{
    char text[LONGEST_REAL], *end = put_python_real(text, at, length, 0);

    PyErr_Clear();
    return end && (size_t)(end - text) == length && !memcmp(text, at, length);
}

/* Returns 1 if an unsigned number is certainly the shortest decimal of some double, and otherwise
 * 0. It is much faster than `is_python_real`, which decides the other cases. The number must
 * have 16 or 17 digits, and be from 10^-4 up to 10^15.
 *
 * A decimal is the shortest if it rounds to the double, is nearer to it than the other decimals of
 * its length, and neither shorter neighbour rounds to it. The distances are exact integers, in
 * units of 10^-places of the double's last bit. */
static int is_shortest_decimal(const char *at, const char *point, const char *end)
{
    uint64_t digits = 0, fives = 1;
    int exponent, places = (int)(end - point - 1);

    for (; at < point; at++)
        digits = 10 * digits + (*at - '0');
    for (at++; at < end; at++)
        digits = 10 * digits + (*at - '0'), fives *= 5;
    __int128 last_bit = (__int128)fives << places;
    double real = (double)((long double)digits / fives) / (1 << places);
    uint64_t mantissa = (uint64_t)(frexp(real, &exponent) * 0x1p53);
    __int128 last_digit = (__int128)1 << (53 - exponent);
    __int128 error = digits * last_digit - mantissa * last_bit, size = error < 0 ? -error : error;
    __int128 to_lower = digits % 10 * last_digit - error, to_higher = 10 * last_digit - to_lower;

    /* The doubles below a power of two are closer together, which this does not allow for. */
    return mantissa > 1ULL << 52 && 2 * size < last_bit && 2 * size < last_digit &&
           2 * to_lower > last_bit && 2 * to_higher > last_bit;
}

/* Returns the types that can hold an integer, given as its sign and digits with no leading zero. */
static int types_of_integer(const char *digits, size_t count, int is_negative)
{
    const char *most = is_negative ? "9223372036854775808" : "9223372036854775807";
    int fits_int = count < 19 || (count == 19 && memcmp(digits, most, 19) <= 0);
    int fits_uint = count < 20 || (count == 20 && memcmp(digits, "18446744073709551615", 20) <= 0);

    if (is_negative && *digits == '0')
        return 0;
    return INT * fits_int | UINT * (fits_uint && !is_negative) | BARE_REAL * (count <= DBL_DIG);
}

/* Returns the types in which a cell that is not empty would be printed again as the same text. */
static int types_of_cell(const char *cell, size_t length)
{
    const char *end = cell + length, *first = cell + (*cell == '-');
    const char *point = end_of_digits(first, end);
    size_t whole = point - first;

    if (!whole) {
        if ((length == 4 && !memcmp(cell, "true", 4)) || (length == 5 && !memcmp(cell, "false", 5)))
            return BOOL;
        return 0;
    }
    if (whole > 1 && *first == '0')
        return 0;
    if (point == end)
        return types_of_integer(first, whole, first > cell);
    if (*point == '.' && end_of_digits(point + 1, end) == end && whole <= DBL_DIG) {
        size_t places = end - point - 1, leading = *first == '0';
        while (leading && leading <= places && point[leading] == '0')
            leading++;
        size_t significant = whole + places - leading;
        if (places == 1 && end[-1] == '0')
            return REAL;
        /* Python gives a number below 0.0001 an exponent. */
        if (!places || end[-1] == '0' || leading > 4 || significant > 17)
            return 0;
        if (significant <= DBL_DIG || is_shortest_decimal(first, point, end))
            return REAL | BARE_REAL;
    }
    if (!is_python_real(cell, length))
        return 0;
    return end[-2] == '.' && end[-1] == '0' ? REAL : REAL | BARE_REAL;
}

/* Returns those of the given types that can hold every cell. Only text can be empty. */
static PyObject *fitting_types(PyObject *module, PyObject *args)
{
    BORROWED values = {0}, offset_buffer = {0}, validity = {0};
    size_t longest;
    int types;

    if (!PyArg_ParseTuple(args, "y*y*y*i", &values, &offset_buffer, &validity, &types))
        return NULL;
    if (!check_offsets(&offset_buffer, &values, &longest) ||
        (validity.len && 8 * (size_t)validity.len + 1 < COUNT(offset_buffer, u32)))
        return invalid_arguments();
    const u32 *offsets = offset_buffer.buf;
    for (size_t i = 1; types && i < COUNT(offset_buffer, u32); i++)
        if (offsets[i] > offsets[i - 1])
            types &= types_of_cell((char *)values.buf + offsets[i - 1], offsets[i] - offsets[i - 1]);
        else if (is_valid(&validity, i - 1))
            types = 0;
    return PyLong_FromLong(types);
}

PyMethodDef cell_functions[] = {{"gather_cells", gather_cells, METH_VARARGS, NULL},
                                {"validity_of_times", validity_of_times, METH_VARARGS, NULL},
                                {"fitting_types", fitting_types, METH_VARARGS, NULL},
                                {NULL}};
