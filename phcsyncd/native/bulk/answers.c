/* Writes the output of a CSV conversion: copies each row of the input, and inserts the cells of
 * its answers.
 *
 * Formatting integers is most of the work. Consecutive rows mostly share a bound, and all but
 * the last eight digits of a time, so each column caches that text and formats only the rest. */
#include "bulk.h"

/* The size of a ShortText. A number has at most 20 characters. */
enum { SHORT_TEXT_BYTES = 32 };

/* A short text, which begins with the delimiter. It is always copied whole, because a copy of
 * fixed length is faster, so the output must have SHORT_TEXT_BYTES to spare. */
typedef struct {
    char bytes[SHORT_TEXT_BYTES - 1];
    uint8_t length;
} ShortText;

/* The status cell for each status number. */
typedef ShortText StatusCells[256];

/* Appends a short text to the output. Like the other put functions, it returns the new end of the
 * output. */
static char *put(char *out, const ShortText *cell)
{
    memcpy(out, cell, sizeof *cell);
    return out + cell->length % sizeof *cell;
}

/* Sets a short text to the delimiter followed by a number in decimal. */
static void format_number(ShortText *cell, char delimiter, int64_t number)
{
    char digits[20], *at = digits + sizeof digits;
    uint64_t rest = number < 0 ? -(uint64_t)number : (uint64_t)number;

    do
        *--at = (char)('0' + rest % 10);
    while (rest /= 10);
    if (number < 0)
        *--at = '-';
    cell->bytes[0] = delimiter;
    cell->length = (uint8_t)(digits + sizeof digits - at + 1);
    memcpy(cell->bytes + 1, at, cell->length - 1);
}

/* Appends a number below 10^8 as exactly eight digits. It splits the number in parallel within
 * one word: into two groups of four digits, then four of two, then eight of one. */
static char *put_eight_digits(char *out, uint64_t number)
{
    uint64_t fours = number / 10000 | number % 10000 << 32;
    uint64_t hundreds = (fours * 10486 >> 20) & 0x0000007f0000007f;
    uint64_t twos = hundreds | (fours - 100 * hundreds) << 16;
    uint64_t tens = (twos * 103 >> 10) & 0x000f000f000f000f;

    *(u64 *)out = (tens | (twos - 10 * tens) << 8) + EACH_BYTE('0');
    return out + 8;
}

/* One column of numbers to write, and the cached text of its last leading digits. */
typedef struct {
    const i64 *values;
    int64_t last_lead;
    ShortText lead;
} Numbers;

/* Appends the delimiter and a number, reusing the column's cached leading digits if they are the
 * same. */
static char *put_number(char *out, Numbers *column, int64_t number, char delimiter)
{
    int is_long = number >= 100000000;
    int64_t lead = is_long ? number / 100000000 : number;

    if (lead != column->last_lead)
        format_number(&column->lead, delimiter, column->last_lead = lead);
    out = put(out, &column->lead);
    return is_long ? put_eight_digits(out, number % 100000000) : out;
}

/* Appends the `depth` numbers of one answer, such as its time and bound. NO_TIME is written as a
 * blank cell, and if the first number is blank then all are. */
static char *put_answer(char *out, Numbers *columns, size_t depth, size_t row, char delimiter,
                        const ShortText *blank)
{
    int is_blank = columns[0].values[row] == PHCSYNC_NO_TIME;

    for (size_t i = 0; i < depth; i++) {
        int64_t number = columns[i].values[row];
        out = is_blank || number == PHCSYNC_NO_TIME
                  ? put(out, blank)
                  : put_number(out, &columns[i], number, delimiter);
    }
    return out;
}

/* The texts of the optional cell that follows a status and names its time axis, end to end. Cell
 * 0 is blank, and cell n + 1 is for code n. */
typedef struct {
    const char *text;
    const u32 *ends;
    size_t count, longest;
} AxisCells;

/* Fills in an AxisCells from its buffers. Returns 0 if the ends are out of order or outside the
 * text. */
static int read_axis_cells(AxisCells *cells, const Py_buffer *text, const Py_buffer *ends)
{
    *cells = (AxisCells){text->buf, ends->buf, COUNT(*ends, u32), 0};
    for (size_t i = 0, begin = 0; i < cells->count; begin = cells->ends[i++]) {
        if (cells->ends[i] < begin || cells->ends[i] > (size_t)text->len)
            return 0;
        cells->longest = larger(cells->longest, cells->ends[i] - begin);
    }
    return 1;
}

/* Appends one of the cells, by its number. */
static char *put_axis_cell(char *out, const AxisCells *cells, size_t number)
{
    size_t begin = number ? cells->ends[number - 1] : 0;

    return mempcpy(out, cells->text + begin, cells->ends[number] - begin);
}

/* Returns the text with each row's answers inserted at that row's cut. Each row has `width`
 * answers, each of which is `depth` numbers, a status, and optionally an axis. */
static PyObject *insert_answers(PyObject *module, PyObject *args)
{
    BORROWED text = {0}, cuts = {0}, padding = {0}, blank = {0}, status_cells = {0}, numbers = {0},
             status = {0};
    BORROWED axis_text = {0}, axis_ends = {0}, axis_codes = {0};
    OWNED state = NULL;
    OWNED result = NULL;
    char delimiter;
    AxisCells axes;

    if (!PyArg_ParseTuple(args, "y*y*y*cy*y*y*y*y*y*y*", &text, &cuts, &padding, &delimiter, &blank,
                          &status_cells, &numbers, &status, &axis_text, &axis_ends, &axis_codes))
        return NULL;
    size_t rows = COUNT(cuts, u32), answers = status.len, width = rows ? answers / rows : 0,
           done = 0;
    size_t depth = answers ? COUNT(numbers, i64) / answers : 1;
    if (blank.len != sizeof(ShortText) || status_cells.len != sizeof(StatusCells) || !depth)
        return invalid_arguments();
    if (!read_axis_cells(&axes, &axis_text, &axis_ends) ||
        (axes.count && COUNT(axis_codes, u32) != answers))
        return invalid_arguments();
    size_t most = text.len + rows * padding.len + (answers * (depth + 1) + 1) * SHORT_TEXT_BYTES +
                  answers * axes.longest;
    Numbers *columns = allocate(&state, width * depth * sizeof *columns);
    char *start = columns ? allocate(&result, most) : NULL, *out = start;
    if (!start)
        return NULL;
    for (size_t i = 0; i < width * depth; i++)
        columns[i] = (Numbers){(const i64 *)numbers.buf + i * rows, PHCSYNC_NO_TIME};
    for (size_t row = 0; row < rows; row++) {
        size_t cut = ((const u32 *)cuts.buf)[row];
        if (cut < done || cut > (size_t)text.len)
            return invalid_arguments();
        out = mempcpy(out, (const char *)text.buf + done, cut - done);
        out = padding.len ? mempcpy(out, padding.buf, padding.len) : out;
        for (size_t i = 0; i < width; i++) {
            out = put_answer(out, &columns[i * depth], depth, row, delimiter, blank.buf);
            out = put(out, (const ShortText *)status_cells.buf +
                               ((const uint8_t *)status.buf)[i * rows + row]);
            if (axes.count) {
                /* Cell 0 is the blank one, so the cell for an axis is one after its code. */
                size_t cell = ((const u32 *)axis_codes.buf)[i * rows + row] + (size_t)1;
                if (cell >= axes.count)
                    return invalid_arguments();
                out = put_axis_cell(out, &axes,
                               columns[i * depth].values[row] == PHCSYNC_NO_TIME ? 0 : cell);
            }
        }
        done = cut;
    }
    out = mempcpy(out, (const char *)text.buf + done, text.len - done);
    return shrink(result, out - start) ? Py_NewRef(result) : NULL;
}

PyMethodDef answer_functions[] = {{"insert_answers", insert_answers, METH_VARARGS, NULL}, {NULL}};
