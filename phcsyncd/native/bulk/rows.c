/* Writes rows of text: copies the input, and inserts a cell of each column at each row's cut.
 *
 * This serves every text output. A table that keeps its format gains the cells of its answers. A
 * table from another format is inserted whole, into a text that has only the ends of the lines.
 * The columns have Arrow's memory layout, which formats/cells.py describes. */
#include "bulk.h"

/* How a column's cells are written, as in __init__.py. */
enum { SIGNED, UNSIGNED, VERBATIM, ESCAPED, REALS, BARE_REALS };

/* Short texts are copied as a block of this size, because a copy of fixed length is faster. The
 * output must therefore have this much to spare. No number is longer. */
enum { BLOCK_BYTES = 32 };

/* Appends the text from `at`, in a buffer that ends at `limit`. Like the other put functions, it
 * returns the new end of the output. */
static inline char *put(char *out, const char *at, size_t length, const char *limit)
{
    if (length > BLOCK_BYTES || limit - at < BLOCK_BYTES)
        return mempcpy(out, at, length);
    memcpy(out, at, BLOCK_BYTES);
    return out + length;
}

/* A text that is written for many rows, with a copy of its start that can be read as a block. */
typedef struct {
    const char *whole;
    Py_ssize_t length;
    char start[BLOCK_BYTES];
} Repeated;

static inline char *put_repeated(char *out, const Repeated *text)
{
    if (text->length > BLOCK_BYTES)
        return mempcpy(out, text->whole, text->length);
    memcpy(out, text->start, BLOCK_BYTES);
    return out + text->length;
}

typedef struct {
    int style, is_quoted;
    /* What precedes a cell, including any opening quote, and what replaces both for a null. */
    Repeated before, blank;
    Py_buffer values, offsets, validity, codes;
    int has_byte_codes, has_special_bytes;
    /* The leading digits of the last long number, or the last short number, and their text. */
    uint64_t last_lead;
    Repeated lead;
} Column;

/* ---- Integers ---- */

/* Returns a number below 10^8 as eight digits from 0 to 9, with the first in the lowest byte. It
 * splits the number in parallel: into two groups of four digits, four of two, and eight of one. */
static inline uint64_t eight_digits_of(uint64_t number)
{
    uint64_t fours = number / 10000 | number % 10000 << 32;
    uint64_t hundreds = (fours * 10486 >> 20) & 0x0000007f0000007f;
    uint64_t twos = hundreds | (fours - 100 * hundreds) << 16;
    uint64_t tens = (twos * 103 >> 10) & 0x000f000f000f000f;

    return tens | (twos - 10 * tens) << 8;
}

/* Appends the last eight digits of a number. */
static inline char *put_last_digits(char *out, uint64_t number)
{
    *(u64 *)out = eight_digits_of(number % 100000000) + EACH_BYTE('0');
    return out + 8;
}

static char *put_decimal(char *out, uint64_t number)
{
    if (number >= 100000000)
        return put_last_digits(put_decimal(out, number / 100000000), number);
    uint64_t digits = eight_digits_of(number);
    int zeros = __builtin_ctzll(digits | 1ULL << 56) / 8;
    *(u64 *)out = (digits + EACH_BYTE('0')) >> 8 * zeros;
    return out + 8 - zeros;
}

/* Appends an integer. Consecutive rows mostly share a bound, and all but the last eight digits of
 * a time, so the column keeps that text. */
static inline char *put_integer(char *out, Column *column, uint64_t number)
{
    if (column->style == SIGNED && (int64_t)number < 0)
        *out++ = '-', number = -number;
    int is_long = number >= 100000000;
    uint64_t lead = is_long ? number / 100000000 : number;

    if (lead == column->last_lead) {
        out = put_repeated(out, &column->lead);
    } else {
        column->last_lead = lead;
        column->lead.length = put_decimal(column->lead.start, lead) - column->lead.start;
        out = put_decimal(out, lead);
    }
    return is_long ? put_last_digits(out, number) : out;
}

/* ---- Text ---- */

/* Returns whether a byte needs escaping in JSON, whose `delimiter` is 0, or quotes in CSV. */
static inline int is_special(char c, char delimiter)
{
    return delimiter ? (c == delimiter) | (c == '"') | (c == '\n') | (c == '\r')
                     : ((uint8_t)c < ' ') | (c == '"') | (c == '\\');
}

static size_t count_special(const char *at, size_t length, char delimiter)
{
    size_t count = 0;

    for (size_t i = 0; i < length;) {
        uint8_t some = 0; /* 8 bits, so that the compiler can vectorise widely */
        for (size_t end = phcsync_min_(i + 240, length); i < end; i++)
            some += is_special(at[i], delimiter);
        count += some;
    }
    return count;
}

/* Appends a cell of CSV in quotes. */
static char *put_in_quotes(char *out, const char *at, size_t length)
{
    *out++ = '"';
    for (size_t i = 0; i < length; i++)
        if ((*out++ = at[i]) == '"')
            *out++ = '"';
    *out++ = '"';
    return out;
}

/* Appends the inside of a JSON string. */
static char *put_json_string(char *out, const char *at, size_t length)
{
    static const char letters[] = {['\b'] = 'b', ['\t'] = 't', ['\n'] = 'n', ['\f'] = 'f',
                                   ['\r'] = 'r', ['"'] = '"',  ['\\'] = '\\'};

    for (size_t i = 0; i < length; i++) {
        uint8_t c = at[i];
        if (!is_special(c, 0))
            *out++ = c;
        else if (letters[c])
            *out++ = '\\', *out++ = letters[c];
        else
            out += sprintf(out, "\\u%04x", c);
    }
    return out;
}

/* Appends a real that pyarrow printed, in Python's spelling, which is the one that `fitting_types`
 * accepts. The two differ in whole numbers, and in when and how they use an exponent. JSON has no
 * NaN or infinity, so those become null. Returns NULL with an exception set on failure. */
static inline char *put_real(char *out, const char *at, size_t length, const char *limit,
                             int is_bare, char delimiter)
{
    const char *end = at + length, *first = at + (length && *at == '-');
    const char *point = end_of_digits(first, end);

    if (point == end) {
        out = put(out, at, length, limit);
        return is_bare ? out : mempcpy(out, ".0", 2);
    }
    if (point == first)
        return delimiter ? mempcpy(out, at, length) : mempcpy(out, "null", 4);
    if (end_of_digits(point + 1, end) < end || *point != '.' ||
        (end - first > 6 && !memcmp(first, "0.0000", 6)))
        return put_python_real(out, at, length, is_bare);
    return put(out, at, length, limit);
}

/* Appends one cell of a column of text. Returns NULL with an exception set on failure. */
static inline char *put_text(char *out, const Column *column, size_t row, char delimiter)
{
    const u32 *offsets = column->offsets.buf;
    const char *values = column->values.buf, *limit = values + column->values.len;

    if (column->codes.len)
        row = column->has_byte_codes ? ((const uint8_t *)column->codes.buf)[row]
                                     : ((const u32 *)column->codes.buf)[row];
    if (row + 1 >= COUNT(column->offsets, u32))
        return (char *)invalid_arguments();
    const char *at = values + offsets[row];
    size_t length = offsets[row + 1] - offsets[row];

    if (column->style >= REALS)
        return put_real(out, at, length, limit, column->style == BARE_REALS, delimiter);
    /* In CSV, quotes also tell an empty text from a null. */
    if (length ? column->has_special_bytes && count_special(at, length, delimiter)
               : column->style == ESCAPED)
        return delimiter ? put_in_quotes(out, at, length) : put_json_string(out, at, length);
    return put(out, at, length, limit);
}

/* ---- Rows ---- */

/* Fills in a Column from its tuple, and adds to *most_bytes the most that its cells can take.
 * Returns 0 with an exception set if the buffers do not suit that many rows. */
static int read_column(Column *column, PyObject *tuple, size_t rows, char delimiter,
                       size_t *most_bytes)
{
    Repeated *before = &column->before, *blank = &column->blank;

    if (!PyArg_ParseTuple(tuple, "ipy#y#y*y*y*y*", &column->style, &column->is_quoted,
                          &before->whole, &before->length, &blank->whole, &blank->length,
                          &column->values, &column->offsets, &column->validity, &column->codes))
        return 0;
    memcpy(before->start, before->whole, phcsync_min_(before->length, BLOCK_BYTES));
    memcpy(blank->start, blank->whole, phcsync_min_(blank->length, BLOCK_BYTES));
    column->last_lead = UINT64_MAX;
    column->has_byte_codes = (size_t)column->codes.len == rows;
    if (column->validity.len && 8 * (size_t)column->validity.len < rows)
        return !!invalid_arguments();
    *most_bytes += rows * larger(before->length + column->is_quoted, blank->length);
    if (column->style <= UNSIGNED) {
        *most_bytes += rows * sizeof "-9223372036854775808";
        return COUNT(column->values, u64) >= rows || invalid_arguments();
    }

    const u32 *offsets = column->offsets.buf;
    size_t count = COUNT(column->offsets, u32), longest;
    if (!check_offsets(&column->offsets, &column->values, &longest) ||
        (column->codes.len && !column->has_byte_codes && COUNT(column->codes, u32) != rows))
        return !!invalid_arguments();
    const char *first = (const char *)column->values.buf + offsets[0];
    size_t length = offsets[count - 1] - offsets[0];
    size_t special = column->style == ESCAPED ? count_special(first, length, delimiter) : 0;
    column->has_special_bytes = special > 0;
    /* An escape adds at most five bytes, and quotes add two. */
    *most_bytes += column->codes.len ? rows * longest * (special ? 6 : 1) : length + 5 * special;
    *most_bytes += rows * (column->style >= REALS ? LONGEST_REAL : 2);
    return 1;
}

/* Appends the cells of one row. Returns NULL with an exception set on failure. */
static inline char *put_row(char *out, Column *column, const Column *end, size_t row,
                            char delimiter)
{
    for (; column < end; column++) {
        if (!is_valid(&column->validity, row)) {
            out = put_repeated(out, &column->blank);
            continue;
        }
        out = put_repeated(out, &column->before);
        if (column->style <= UNSIGNED)
            out = put_integer(out, column, ((const u64 *)column->values.buf)[row]);
        else if (!(out = put_text(out, column, row, delimiter)))
            return NULL;
        *out = '"';
        out += column->is_quoted;
    }
    return out;
}

static PyObject *insert_columns(const Py_buffer *text, const Py_buffer *cuts, char delimiter,
                                PyObject *tuples, Column *columns, size_t width)
{
    OWNED result = NULL;
    const char *from = text->buf;
    size_t rows = COUNT(*cuts, u32), length = text->len, most_bytes = length + BLOCK_BYTES, done = 0;

    for (size_t i = 0; i < width; i++)
        if (!read_column(&columns[i], PyList_GetItem(tuples, i), rows, delimiter, &most_bytes))
            return NULL;
    char *start = allocate(&result, most_bytes), *out = start;
    for (size_t row = 0; out && row < rows; row++) {
        size_t cut = ((const u32 *)cuts->buf)[row];
        if (cut < done || cut > length)
            return invalid_arguments();
        out = put(out, from + done, cut - done, from + length);
        out = put_row(out, columns, columns + width, row, delimiter);
        done = cut;
    }
    if (!out)
        return NULL;
    out = mempcpy(out, from + done, length - done);
    return shrink(result, out - start) ? Py_NewRef(result) : NULL;
}

/* Returns the text with a cell of each column inserted at each cut. */
static PyObject *insert_cells(PyObject *module, PyObject *args)
{
    BORROWED text = {0}, cuts = {0};
    PyObject *tuples;
    char delimiter;

    if (!PyArg_ParseTuple(args, "y*y*cO!", &text, &cuts, &delimiter, &PyList_Type, &tuples))
        return NULL;
    size_t width = PyList_Size(tuples);
    Column *columns = PyMem_Calloc(width, sizeof *columns);
    if (!columns)
        return PyErr_NoMemory();
    PyObject *result = insert_columns(&text, &cuts, delimiter, tuples, columns, width);
    for (Column *each = columns; each < columns + width; each++) {
        PyBuffer_Release(&each->values), PyBuffer_Release(&each->offsets);
        PyBuffer_Release(&each->validity), PyBuffer_Release(&each->codes);
    }
    PyMem_Free(columns);
    return result;
}

PyMethodDef row_functions[] = {{"insert_cells", insert_cells, METH_VARARGS, NULL}, {NULL}};
