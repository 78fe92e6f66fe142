/* Writes answers into the rows of delimited text. */
#include "bulk.h"

/* A number has at most 20 characters. Short pieces are copied at this fixed length, which is
 * quicker than at their own, so whatever they are copied to has as much to spare. */
enum { PIECE_BYTES = 32, ANSWER_BYTES = 2 * 21 + PIECE_BYTES };

typedef struct {
    char bytes[PIECE_BYTES - 1];
    uint8_t length;
} Piece;

/* What follows a row with each status: after its bound, or in place of all three cells. */
typedef Piece Endings[256];

static char *put(char *out, const Piece *piece)
{
    memcpy(out, piece, sizeof *piece);
    return out + piece->length % sizeof *piece;
}

static void spell(Piece *piece, char delimiter, int64_t number)
{
    char digits[20], *at = digits + sizeof digits;
    uint64_t rest = number < 0 ? -(uint64_t)number : (uint64_t)number;

    do
        *--at = (char)('0' + rest % 10);
    while (rest /= 10);
    if (number < 0)
        *--at = '-';
    piece->bytes[0] = delimiter;
    piece->length = (uint8_t)(digits + sizeof digits - at + 1);
    memcpy(piece->bytes + 1, at, piece->length - 1);
}

/* All at once: into two fours, four twos and eight digits. */
static char *put_eight_digits(char *out, uint64_t number)
{
    uint64_t fours = number / 10000 | number % 10000 << 32;
    uint64_t hundreds = (fours * 10486 >> 20) & 0x0000007f0000007f;
    uint64_t twos = hundreds | (fours - 100 * hundreds) << 16;
    uint64_t tens = (twos * 103 >> 10) & 0x000f000f000f000f;

    *(u64 *)out = (tens | (twos - 10 * tens) << 8) + EACH_BYTE('0');
    return out + 8;
}

/* One converted column. Neighbours mostly share a bound and a time's leading digits. */
typedef struct {
    const i64 *time_ns, *bound_ns;
    const uint8_t *status;
    int64_t last_lead, last_bound_ns;
    Piece lead, bound;
} Answers;

static char *put_answer(char *out, Answers *column, size_t row, char delimiter, const Endings endings)
{
    int64_t time_ns = column->time_ns[row], lead = time_ns / 100000000;

    if (time_ns != PHCSYNC_NO_TIME) {
        if (lead <= 0 || lead != column->last_lead)
            spell(&column->lead, delimiter, lead > 0 ? lead : time_ns);
        if (column->bound_ns[row] != column->last_bound_ns || !column->bound.length)
            spell(&column->bound, delimiter, column->bound_ns[row]);
        column->last_lead = lead, column->last_bound_ns = column->bound_ns[row];
        out = put(out, &column->lead);
        out = lead > 0 ? put_eight_digits(out, time_ns % 100000000) : out;
        out = put(out, &column->bound);
    }
    return put(out, &endings[column->status[row]]);
}

static PyObject *insert_answers(PyObject *module, PyObject *args)
{
    BORROWED text = {0}, cuts = {0}, padding = {0}, endings = {0}, times = {0}, bounds = {0}, status = {0};
    OWNED state = NULL;
    OWNED result = NULL;
    char delimiter;

    if (!PyArg_ParseTuple(args, "y*y*y*cy*y*y*y*", &text, &cuts, &padding, &delimiter, &endings, &times,
                          &bounds, &status))
        return NULL;
    size_t rows = COUNT(cuts, u32), answers = status.len, width = rows ? answers / rows : 0, done = 0;
    if (endings.len != sizeof(Endings) || COUNT(times, i64) != answers || COUNT(bounds, i64) != answers)
        return unfit();
    size_t most = text.len + rows * padding.len + answers * ANSWER_BYTES + PIECE_BYTES;
    Answers *columns = allocate(&state, width * sizeof *columns);
    char *start = columns ? allocate(&result, most) : NULL, *out = start;
    if (!start)
        return NULL;
    for (size_t i = 0; i < width; i++)
        columns[i] = (Answers){(const i64 *)times.buf + i * rows, (const i64 *)bounds.buf + i * rows,
                               (const uint8_t *)status.buf + i * rows};
    for (size_t row = 0; row < rows; row++) {
        size_t cut = ((const u32 *)cuts.buf)[row];
        if (cut < done || cut > (size_t)text.len)
            return unfit();
        out = mempcpy(out, (const char *)text.buf + done, cut - done);
        out = padding.len ? mempcpy(out, padding.buf, padding.len) : out;
        for (size_t i = 0; i < width; i++)
            out = put_answer(out, &columns[i], row, delimiter, endings.buf);
        done = cut;
    }
    out = mempcpy(out, (const char *)text.buf + done, text.len - done);
    return shrink(result, out - start) ? Py_NewRef(result) : NULL;
}

PyMethodDef answer_functions[] = {{"insert_answers", insert_answers, METH_VARARGS, NULL}, {NULL}};
