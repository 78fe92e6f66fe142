/* The fast path for reading delimited text: splits rows into cells, and parses stamps.
 *
 * It handles only regular rows, which are one line each, have the expected number of cells, are
 * not comments, and end with the expected newline. If a chunk has any other row, splitting
 * returns None, and formats/ parses that chunk in Python. Likewise, a cell that is not plainly a
 * stamp is marked INVALID for Python to examine. */
#include "bulk.h"

#include <time.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* ---- Splitting ---- */

/* The text is scanned in blocks of this size, so that a block's special characters fit in a
 * 64-bit mask. */
enum { BLOCK_BYTES = 64 };

/* A chunk of text to split, its dialect, and the output. */
typedef struct {
    const char *text, *newline;
    size_t length, newline_length, width;
    char delimiter;
    Span **spans; /* for each column, its cells; NULL if the column is not wanted */
    u32 *ends;
} Table;

static int is_ending(char c) { return c == '\n' || c == '\r'; }

/* Returns a bit for each delimiter, quote or line ending in the block that begins at `at`. */
static uint64_t special_bits_at(const Table *table, size_t at)
{
    uint64_t bits = 0;
    size_t i = 0, count = phcsync_min_(table->length - at, BLOCK_BYTES);

#ifdef __SSE2__
    for (; i + 16 <= count; i += 16) {
        __m128i bytes = _mm_loadu_si128((const __m128i *)(table->text + at + i));
        __m128i found = _mm_cmpeq_epi8(bytes, _mm_set1_epi8(table->delimiter)) |
                        _mm_cmpeq_epi8(bytes, _mm_set1_epi8('"')) |
                        _mm_cmpeq_epi8(bytes, _mm_set1_epi8('\n')) |
                        _mm_cmpeq_epi8(bytes, _mm_set1_epi8('\r'));
        bits |= (uint64_t)_mm_movemask_epi8(found) << i;
    }
#endif
    for (; i < count; i++) {
        char c = table->text[at + i];
        bits |= (uint64_t)(c == table->delimiter || c == '"' || is_ending(c)) << i;
    }
    return bits;
}

/* Returns the offset just after the quoted cell that opens at `at`. Returns 0 unless the cell is
 * closed on the same line, and directly followed by a delimiter or a line ending. */
static size_t end_of_quoted(const Table *table, size_t at)
{
    const char *text = table->text;

    for (at++; at + 1 < table->length && !is_ending(text[at]); at++)
        if (text[at] == '"' && text[++at] != '"')
            return text[at] == table->delimiter || is_ending(text[at]) ? at : 0;
    return 0;
}

/* Returns whether the table's newline, of one or two bytes, begins at `at`. */
static int is_newline(const Table *table, size_t at)
{
    size_t last = table->newline_length - 1;

    return at + last < table->length && table->text[at] == table->newline[0] &&
           table->text[at + last] == table->newline[last];
}

/* Returns whether a line begins as a comment plainly does, with # and then white space. */
static int is_comment(const Table *table, size_t at)
{
    return table->text[at] == '#' && (uint8_t)table->text[at + 1] <= ' ';
}

/* Records where each row ends, and the spans of the wanted columns. Returns 0 as soon as a row
 * is not regular. The text must end with a newline. If `is_padded`, a run of delimiters counts as
 * one, and those at either end of a line count as none. */
static inline __attribute__((always_inline)) int split(const Table table, const int is_padded)
{
    size_t row = 0, column = 0, begin = 0, skip_to = 0;

    for (size_t block = 0; block < table.length; block += BLOCK_BYTES) {
        for (uint64_t bits = special_bits_at(&table, block); bits; bits &= bits - 1) {
            size_t at = block + __builtin_ctzll(bits);

            if (at < skip_to)
                continue;
            if (table.text[at] == '"') {
                if (at == begin && !(skip_to = end_of_quoted(&table, at)))
                    return 0;
                continue;
            }
            if (!is_padded || at > begin) {
                if (column == table.width || (!column && is_comment(&table, begin)))
                    return 0;
                if (table.spans[column])
                    table.spans[column][row] = (Span){begin, at};
                column++;
            }
            begin = at + 1;
            if (table.text[at] != table.delimiter) {
                if (column != table.width || !is_newline(&table, at))
                    return 0;
                table.ends[row++] = at;
                column = 0;
                skip_to = begin = at + table.newline_length;
            }
        }
    }
    return 1;
}

/* Returns how often a character occurs in the text. */
static size_t count_of(char wanted, const char *text, size_t length)
{
    size_t count = 0;

    for (size_t at = 0; at < length;) {
        uint8_t some = 0; /* 8 bits, so that the compiler can vectorise widely */
        for (size_t end = phcsync_min_(at + 240, length); at < end; at++)
            some += text[at] == wanted;
        count += some;
    }
    return count;
}

/* Returns the end of each row and a dict of the wanted columns' spans, or None if any row is not
 * regular. */
static PyObject *split_rows(PyObject *module, PyObject *args)
{
    BORROWED text = {0}, newline = {0}, columns = {0};
    OWNED ends = NULL;
    OWNED pointers = NULL;
    Table table;

    if (!PyArg_ParseTuple(args, "y*cy*ny*", &text, &table.delimiter, &newline, &table.width,
                          &columns))
        return NULL;
    table.text = text.buf, table.length = text.len;
    table.newline = newline.buf, table.newline_length = newline.len;
    if (table.length > UINT32_MAX || table.newline_length - 1 > 1 || table.width - 1 > UINT32_MAX ||
        is_ending(table.delimiter) || !is_ending(table.newline[table.newline_length - 1]))
        return invalid_arguments();
    if (table.length < table.newline_length ||
        !is_newline(&table, table.length - table.newline_length))
        Py_RETURN_NONE;

    size_t rows = count_of(table.newline[table.newline_length - 1], table.text, table.length);
    if (table.width > table.length / rows)
        Py_RETURN_NONE;
    OWNED found = PyDict_New();
    if (!found || !(table.ends = allocate(&ends, rows * sizeof(u32))) ||
        !(table.spans = allocate(&pointers, table.width * sizeof(Span *))))
        return NULL;
    memset(table.spans, 0, table.width * sizeof(Span *));
    for (size_t i = 0; i < COUNT(columns, u32); i++) {
        size_t column = ((const u32 *)columns.buf)[i];
        if (column >= table.width)
            return invalid_arguments();
        OWNED key = PyLong_FromSize_t(column);
        OWNED spans = NULL;
        if (!key || !(table.spans[column] = allocate(&spans, rows * sizeof(Span))) ||
            PyDict_SetItem(found, key, spans))
            return NULL;
    }
    const int is_regular = table.delimiter == ' ' ? split(table, 1) : split(table, 0);
    return is_regular ? PyTuple_Pack(2, ends, found) : Py_NewRef(Py_None);
}

/* ---- Reading cells ---- */

/* Returns the value of eight decimal digits, given as bytes less '0' with the first in the
 * lowest byte. It sets a bit in *faults if any byte is not a digit. */
static inline uint64_t eight_digits(uint64_t eight, uint64_t *faults)
{
    *faults |= ((eight + EACH_BYTE(0x80 - 10)) | eight) & EACH_BYTE(0x80);
    eight = (eight * 10 + (eight >> 8)) & 0x00ff00ff00ff00ff;
    eight = (eight * 100 + (eight >> 16)) & 0x0000ffff0000ffff;
    return (uint32_t)(eight * 10000 + (eight >> 32));
}

/* Parses 1 to 20 decimal digits, eight at a time. Returns whether they are all digits and the
 * number fits in 64 bits. */
static inline int read_decimal(const char *at, const char *end, uint64_t *number)
{
    size_t length = end - at, odd = (length - 1) % 8 + 1;
    uint64_t first = 0, faults = 0;

    if (length - 1 >= 20)
        return 0;
    if (length >= 8)
        first = *(const u64 *)at;
    else
        memcpy(&first, at, length);
    uint64_t sum = eight_digits((first ^ EACH_BYTE('0')) << 8 * (8 - odd), &faults);
    for (at += odd; at < end; at += 8) {
        faults |= __builtin_mul_overflow(sum, 100000000, &sum);
        uint64_t low = eight_digits(*(const u64 *)at ^ EACH_BYTE('0'), &faults);
        faults |= __builtin_add_overflow(sum, low, &sum);
    }
    *number = sum;
    return !faults;
}

/* Parses "0x" and 1 to 16 hexadecimal digits. Returns whether the text has that form. */
static int read_hex(const char *at, const char *end, uint64_t *number)
{
    if (end - at < 3 || end - at > 18 || at[0] != '0' || (at[1] | 0x20) != 'x')
        return 0;
    *number = 0;
    for (at += 2; at < end; at++) {
        if (((uint8_t)(*at - '0') > 9) & ((uint8_t)((*at | 0x20) - 'a') > 5))
            return 0;
        *number = *number << 4 | ((*at & 15) + 9 * (*at >> 6));
    }
    return 1;
}

/* Parses seconds with a decimal point into nanoseconds. Returns the number of decimal places,
 * from 1 to 9, or 0 if the text does not have that form or overflows. */
static int read_dotted(const char *at, const char *end, uint64_t *number)
{
    const char *dot = end - at > 10 && end[-10] == '.' ? end - 10 : memchr(at, '.', end - at);
    uint64_t s, ns;

    if (!dot || dot - at > 11 || end - dot > 10 || !read_decimal(at, dot, &s) ||
        !read_decimal(dot + 1, end, &ns))
        return 0;
    const int places = (int)(end - dot - 1);
    for (int i = places; i < 9; i++)
        ns *= 10;
    return __builtin_mul_overflow(s, NS_PER_S, number) ||
                   __builtin_add_overflow(*number, ns, number)
               ? 0
               : places;
}

/* ---- Reading dates. ISO_TIME in stamps.py defines the forms. ---- */

/* A date's mask is DATED plus its number of decimal places, as in columns.py. */
enum { DATED = 224, S_PER_DAY = 86400 };

/* The part of a cell that has not been read yet. */
typedef struct {
    const char *at, *end;
    int has_failed;
} Cursor;

/* Consumes the next character if it is this one, or its capital. Returns whether it was. */
static inline int skip(Cursor *text, char wanted)
{
    const int is_next = text->at < text->end && (*text->at | (wanted >= 'a' ? 0x20 : 0)) == wanted;

    text->at += is_next;
    return is_next;
}

/* Consumes two digits and returns their value. The cursor fails unless that is at most `most`. */
static inline int two_digits(Cursor *text, unsigned most)
{
    if (text->end - text->at >= 2) {
        const unsigned tens = (uint8_t)(text->at[0] - '0'), ones = (uint8_t)(text->at[1] - '0');

        text->at += 2;
        if (ones <= 9 && tens * 10 + ones <= most)
            return tens * 10 + ones;
    }
    text->has_failed = 1;
    return 0;
}

/* Consumes a date, and returns the days since 1970. It sets *is_basic if it has no hyphens. */
static inline int64_t read_days(Cursor *text, int *is_basic)
{
    static const int before_month[] = {0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365};
    const int century = two_digits(text, 22), year = century * 100 + two_digits(text, 99);

    *is_basic = !skip(text, '-');
    const int month = two_digits(text, 12);
    text->has_failed |= !*is_basic && !skip(text, '-');
    const int day = two_digits(text, 31), is_leap = !(year % 4) && (year % 100 || !(year % 400));
    if (year < 1969 || !month || !day ||
        day > before_month[month] - before_month[month - 1] + (is_leap && month == 2))
        return text->has_failed = 1;
    const int leap_days = (year - 1) / 4 - (year - 1) / 100 + (year - 1) / 400 - 477;
    return (year - 1970) * 365 + leap_days + before_month[month - 1] + (is_leap && month > 2) +
           day - 1;
}

/* Consumes a zone, and returns how many seconds it is ahead of UTC. */
static inline int read_offset_s(Cursor *text)
{
    skip(text, ' ');
    if (skip(text, 'z'))
        return 0;
    if (skip(text, 'u')) {
        text->has_failed |= !skip(text, 't') || !skip(text, 'c');
        return 0;
    }
    const int is_behind = skip(text, '-');
    text->has_failed |= !is_behind && !skip(text, '+');
    int minutes = 60 * two_digits(text, is_behind ? 12 : 14);
    if (skip(text, ':') || text->at < text->end)
        minutes += two_digits(text, 59);
    return 60 * (is_behind ? -minutes : minutes);
}

/* Returns whether the host's zone is UTC from the day before this one to the day after, so that
 * a time with no zone plainly has one reading. `*utc_day` remembers the last such day. */
static int is_host_on_utc(int64_t day, int64_t *utc_day)
{
    for (int64_t each = day - 1; day != *utc_day && each <= day + 2; each++) {
        const time_t midnight = each * S_PER_DAY;
        struct tm local;

        if (!localtime_r(&midnight, &local) || local.tm_gmtoff)
            return 0;
    }
    *utc_day = day;
    return 1;
}

/* Parses an ISO 8601 or FIX time into nanoseconds. Returns its value for the mask, or 0 if the
 * text is not plainly such a time. */
static uint8_t read_date(const char *at, const char *end, uint64_t *time_ns, int64_t *utc_day)
{
    Cursor text = {at, end, 0};
    int is_basic, places = 0;
    uint64_t ns = 0;

    const int64_t day = read_days(&text, &is_basic);
    const int is_fix = is_basic && skip(&text, '-');
    if (text.has_failed || !(is_fix || skip(&text, 't') || skip(&text, ' ')))
        return 0;
    int64_t s = day * S_PER_DAY + 3600 * two_digits(&text, 23);
    const int has_colons = skip(&text, ':');
    s += 60 * two_digits(&text, 59);
    text.has_failed |= has_colons ? !skip(&text, ':') : is_fix;
    s += two_digits(&text, 59);
    if (skip(&text, '.') || skip(&text, ',')) {
        const char *first = text.at;

        while (text.at < end && (uint8_t)(*text.at - '0') <= 9)
            text.at++;
        places = phcsync_min_(text.at - first, 9);
        text.has_failed |= !read_decimal(first, first + places, &ns);
        for (int i = places; i < 9; i++)
            ns *= 10;
    }
    if (text.at < end)
        s -= read_offset_s(&text);
    else if (!is_fix && !is_host_on_utc(day, utc_day))
        return 0;
    if (text.has_failed || text.at < end || s < 0)
        return 0;
    *time_ns = s * NS_PER_S + ns;
    return *time_ns <= INT64_MAX ? DATED + places : 0;
}

/* ---- Reading columns ---- */

/* Parses a cell in any supported form, ignoring quotes and surrounding spaces. Returns the
 * cell's value for the Column's mask, which is 0 for a plain integer. */
static uint8_t read_cell(const char *at, const char *end, uint64_t *stamp, int64_t *utc_day)
{
    if (end - at >= 2 && *at == '"' && end[-1] == '"')
        at++, end--;
    while (at < end && *at == ' ')
        at++;
    while (at < end && end[-1] == ' ')
        end--;
    if (read_hex(at, end, stamp) || read_decimal(at, end, stamp))
        return 0;
    const int places = read_dotted(at, end, stamp);
    if (places)
        return places == 9 ? DOTTED : SHORT + places;
    const uint8_t dated = read_date(at, end, stamp, utc_day);
    if (dated)
        return dated;
    *stamp = 0;
    return at == end ? BLANK : INVALID;
}

/* Parses the cells at the given spans, and returns a Column's values and mask. The mask is empty
 * if it would be all zeros. */
static PyObject *read_stamps(PyObject *module, PyObject *args)
{
    BORROWED text = {0}, spans = {0};
    OWNED values = NULL;
    OWNED masks = NULL;

    if (!PyArg_ParseTuple(args, "y*y*", &text, &spans))
        return NULL;
    size_t rows = COUNT(spans, Span);
    int64_t utc_day = INT64_MIN;
    uint64_t *stamps = allocate(&values, rows * sizeof *stamps);
    uint8_t *mask = stamps ? allocate(&masks, rows) : NULL, any = 0;
    if (!mask)
        return NULL;
    for (size_t row = 0; row < rows; row++) {
        Span span = ((const Span *)spans.buf)[row];
        if (!lies_in(span, &text))
            return invalid_arguments();
        const char *at = (const char *)text.buf + span.begin,
                   *end = (const char *)text.buf + span.end;
        any |= mask[row] =
            read_decimal(at, end, &stamps[row]) ? 0 : read_cell(at, end, &stamps[row], &utc_day);
    }
    return any || shrink(masks, 0) ? PyTuple_Pack(2, values, masks) : NULL;
}

/* Returns a quoted cell as a str, without its outer quotes and with doubled quotes made single. */
static PyObject *unquoted(const char *at, size_t length, const char *errors)
{
    OWNED scratch = NULL;
    char *plain = allocate(&scratch, length);
    size_t kept = 0;

    if (!plain)
        return NULL;
    for (size_t i = 1; i + 1 < length; i += 1 + (at[i] == '"'))
        plain[kept++] = at[i];
    return PyUnicode_DecodeUTF8(plain, kept, errors);
}

/* Returns the cells at the given spans as a list of str, decoded from UTF-8. */
static PyObject *read_texts(PyObject *module, PyObject *args)
{
    BORROWED text = {0}, spans = {0};
    const char *errors;

    if (!PyArg_ParseTuple(args, "y*y*s", &text, &spans, &errors))
        return NULL;
    OWNED cells = PyList_New(COUNT(spans, Span));
    PyObject *cell = NULL;
    const char *above = NULL;
    size_t above_length = 0;
    for (size_t row = 0; cells && row < COUNT(spans, Span); row++) {
        Span span = ((const Span *)spans.buf)[row];
        if (!lies_in(span, &text))
            return invalid_arguments();
        const char *at = (const char *)text.buf + span.begin;
        size_t length = span.end - span.begin;
        /* A column of labels mostly repeats the cell above, whose string can be shared. */
        if (cell && length == above_length && !memcmp(at, above, length))
            Py_INCREF(cell);
        else
            cell = length && *at == '"' ? unquoted(at, length, errors)
                                        : PyUnicode_DecodeUTF8(at, length, errors);
        above = at, above_length = length;
        if (!cell || PyList_SetItem(cells, row, cell))
            return NULL;
    }
    return Py_XNewRef(cells);
}

PyMethodDef text_functions[] = {{"split_rows", split_rows, METH_VARARGS, NULL},
                                {"read_stamps", read_stamps, METH_VARARGS, NULL},
                                {"read_texts", read_texts, METH_VARARGS, NULL},
                                {NULL}};
