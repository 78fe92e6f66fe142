/* The reader of JSON Lines: checks each line's syntax, and finds where each member's value is.
 *
 * It builds no value, so no number is rounded. It accepts what Python's json module accepts with
 * strict=False: RFC 8259, and also NaN, Infinity and control characters within strings.
 *
 * Each distinct key of a chunk gets a number. formats/jsonl.py decides which keys belong to which
 * column, and `member_spans` then collects each column's values. */
#include "bulk.h"

/* A line that is nested more deeply counts as invalid. This limits the recursion. */
enum { MAX_DEPTH = 500 };
#define NONE UINT32_MAX

/* One key within one parent. A key is counted twice if only some of its values have members. */
typedef struct {
    Span name;
    u32 parent, has_members;
    /* The key that followed this one when it was last seen. Most lines repeat their keys in order,
     * so this saves nearly every lookup. */
    u32 next;
} Key;

typedef struct {
    u32 row, key;
    Span value;
} Member;

typedef struct {
    const char *text, *end; /* the chunk, and the end of the current line */
    PyObject *numbers;      /* a dict from (parent, name, has_members) to the key's number */
    Key *keys;
    Member *members;
    uint32_t key_count, member_count, row;
    u32 *expected; /* the number of the key that is likely to come next */
} Scanner;

/* ---- Syntax ----
 *
 * Each `after` function takes the start of something, and returns its end, or NULL if it is not
 * valid. */

static inline int is_at(const Scanner *scanner, const char *at, char wanted)
{
    return at < scanner->end && *at == wanted;
}

static inline const char *after_spaces(const Scanner *scanner, const char *at)
{
    while (at < scanner->end && (*at == ' ' || *at == '\t'))
        at++;
    return at;
}

static inline const char *after_digits(const Scanner *scanner, const char *start)
{
    const char *at = end_of_digits(start, scanner->end);

    return at > start ? at : NULL;
}

static const char *after_word(const Scanner *scanner, const char *at, const char *word)
{
    size_t length = strlen(word);

    return (size_t)(scanner->end - at) >= length && !memcmp(at, word, length) ? at + length : NULL;
}

static inline const char *after_number(const Scanner *scanner, const char *at)
{
    at += *at == '-';
    if (is_at(scanner, at, 'I'))
        return after_word(scanner, at, "Infinity");
    at = is_at(scanner, at, '0') ? at + 1 : after_digits(scanner, at);
    if (at && is_at(scanner, at, '.'))
        at = after_digits(scanner, at + 1);
    if (!at || !(is_at(scanner, at, 'e') || is_at(scanner, at, 'E')))
        return at;
    at++;
    return after_digits(scanner, at + (is_at(scanner, at, '-') || is_at(scanner, at, '+')));
}

static inline const char *after_string(const Scanner *scanner, const char *at)
{
    const char *end = scanner->end;

    for (at++; at < end; at++) {
        if (*at == '"')
            return at + 1;
        if (*at == '\\' && code_unit_at(at, end) < 0 &&
            (++at == end || !memchr("btnfr\"\\/", *at, 8)))
            break;
    }
    return NULL;
}

/* Returns a key's number, which is new if the key is, or NONE with an exception set. */
static uint32_t number_of(Scanner *scanner, Key key)
{
    const char *name = scanner->text + key.name.begin;
    size_t length = key.name.end - key.name.begin;
    uint32_t number = *scanner->expected;
    const Key *likely = number == NONE ? NULL : &scanner->keys[number];

    if (!likely || likely->parent != key.parent || likely->has_members != key.has_members ||
        likely->name.end - likely->name.begin != length ||
        memcmp(scanner->text + likely->name.begin, name, length)) {
        OWNED tuple = Py_BuildValue("iy#i", (int)key.parent, name, length, key.has_members);
        PyObject *known = tuple ? PyDict_GetItem(scanner->numbers, tuple) : NULL;
        OWNED found = known ? Py_NewRef(known) : PyLong_FromLong(scanner->key_count);
        if (!tuple || !found || (!known && PyDict_SetItem(scanner->numbers, tuple, found)))
            return NONE;
        if (!known)
            scanner->keys[scanner->key_count++] = key;
        *scanner->expected = number = (uint32_t)PyLong_AsLong(found);
    }
    scanner->expected = &scanner->keys[number].next;
    return number;
}

static const char *after_items(Scanner *, const char *at, uint32_t parent, int is_recorded, int);

/* Passes any value. If it is an object and `key` is not NONE, its members are recorded. */
static inline const char *after_value(Scanner *scanner, const char *at, uint32_t key, int depth)
{
    if (at == scanner->end)
        return NULL;
    switch (*at) {
    case '"':
        return after_string(scanner, at);
    case '{':
    case '[':
        return after_items(scanner, at, key, key != NONE, depth + 1);
    case 't':
        return after_word(scanner, at, "true");
    case 'f':
        return after_word(scanner, at, "false");
    case 'n':
        return after_word(scanner, at, "null");
    case 'N':
        return after_word(scanner, at, "NaN");
    default:
        return after_number(scanner, at);
    }
}

static inline int has_members(const Scanner *scanner, const char *at)
{
    return is_at(scanner, at, '{') && !is_at(scanner, after_spaces(scanner, at + 1), '}');
}

static inline const char *after_member(Scanner *scanner, const char *name, uint32_t parent,
                                       int is_recorded, int depth)
{
    const char *text = scanner->text;
    const char *name_end = is_at(scanner, name, '"') ? after_string(scanner, name) : NULL;
    const char *colon = name_end ? after_spaces(scanner, name_end) : NULL;

    if (!colon || !is_at(scanner, colon, ':'))
        return NULL;
    const char *value = after_spaces(scanner, colon + 1);
    if (!is_recorded)
        return after_value(scanner, value, NONE, depth);
    Key key = {{name - text, name_end - text}, parent, has_members(scanner, value), NONE};
    uint32_t number = number_of(scanner, key);
    const char *end = number == NONE ? NULL : after_value(scanner, value, number, depth);
    if (end)
        scanner->members[scanner->member_count++] =
            (Member){scanner->row, number, {value - text, (*value == 'n' ? value : end) - text}};
    return end;
}

/* Passes an object or an array. An array is one value, so nothing within it is recorded. */
static const char *after_items(Scanner *scanner, const char *at, uint32_t parent, int is_recorded,
                               int depth)
{
    char closing = *at == '{' ? '}' : ']';

    if (depth > MAX_DEPTH)
        return NULL;
    at = after_spaces(scanner, at + 1);
    if (is_at(scanner, at, closing))
        return at + 1;
    for (;; at = after_spaces(scanner, at + 1)) {
        at = closing == '}' ? after_member(scanner, at, parent, is_recorded, depth)
                            : after_value(scanner, at, NONE, depth);
        if (!at)
            return NULL;
        at = after_spaces(scanner, at);
        if (!is_at(scanner, at, ','))
            return is_at(scanner, at, closing) ? at + 1 : NULL;
    }
}

/* ---- Lines ---- */

/* Returns the first of some character from `at`, or else `end`. */
static const char *find(const char *at, const char *end, char wanted)
{
    return memchr(at, wanted, end - at) ?: end;
}

/* Returns the fields of JsonIndex. */
static PyObject *index_json_lines(PyObject *module, PyObject *args)
{
    BORROWED text = {0};
    OWNED numbers = PyDict_New();
    OWNED key_array = NULL;
    OWNED member_array = NULL;
    OWNED line_array = NULL;
    OWNED cut_array = NULL;
    OWNED empty_array = NULL;
    OWNED invalid_array = NULL;
    OWNED used_array = NULL;

    if (!numbers || !PyArg_ParseTuple(args, "y*", &text))
        return NULL;
    if (text.len > INT32_MAX)
        return invalid_arguments();
    /* A key takes at least three bytes, and a line that is not blank at least two. */
    size_t most_keys = text.len / 3 + 1, most_lines = text.len / 2 + 1, invalid_count = 0;
    Scanner scanner = {text.buf, .numbers = numbers};
    u32 *lines, *cuts, *invalid, first_key = NONE, line = 0;
    uint8_t *is_empty, *is_used;
    if (!(scanner.keys = allocate(&key_array, most_keys * sizeof(Key))) ||
        !(scanner.members = allocate(&member_array, most_keys * sizeof(Member))) ||
        !(lines = allocate(&line_array, most_lines * sizeof *lines)) ||
        !(cuts = allocate(&cut_array, most_lines * sizeof *cuts)) ||
        !(is_empty = allocate(&empty_array, most_lines)) ||
        !(invalid = allocate(&invalid_array, most_lines * sizeof *invalid)))
        return NULL;

    const char *at = text.buf, *end = at + text.len;
    for (const char *lf = find(at, end, '\n'), *cr = find(at, end, '\r'); at < end; line++) {
        lf = lf < at ? find(at, end, '\n') : lf;
        cr = cr < at ? find(at, end, '\r') : cr;
        scanner.end = lf < cr ? lf : cr;
        scanner.expected = &first_key;
        uint32_t members_before = scanner.member_count;
        /* In joined files, any line may begin with a byte order mark. */
        at = after_spaces(&scanner, after_word(&scanner, at, "\xef\xbb\xbf") ?: at);
        const char *after = is_at(&scanner, at, '{') ? after_items(&scanner, at, NONE, 1, 1) : NULL;
        if (after && after_spaces(&scanner, after) == scanner.end) {
            lines[scanner.row] = line, cuts[scanner.row] = after - 1 - scanner.text;
            is_empty[scanner.row++] = scanner.member_count == members_before;
        } else if (PyErr_Occurred()) {
            return NULL;
        } else if (at < scanner.end) {
            invalid[invalid_count++] = line, scanner.member_count = members_before;
        }
        at = lf < end && lf == cr + 1 ? lf + 1 : scanner.end + (scanner.end < end);
    }

    if (!(is_used = allocate(&used_array, scanner.key_count)))
        return NULL;
    memset(is_used, 0, scanner.key_count);
    for (size_t i = 0; i < scanner.member_count; i++)
        is_used[scanner.members[i].key] = 1;
    if (!shrink(member_array, scanner.member_count * sizeof(Member)) ||
        !shrink(line_array, scanner.row * sizeof *lines) ||
        !shrink(cut_array, scanner.row * sizeof *cuts) || !shrink(empty_array, scanner.row) ||
        !shrink(invalid_array, invalid_count * sizeof *invalid))
        return NULL;
    return Py_BuildValue("IOOOOOOO", line, numbers, used_array, member_array, empty_array,
                         line_array, cut_array, invalid_array);
}

/* ---- Columns ---- */

static int are_same(const char *text, Span a, Span b)
{
    return a.end - a.begin == b.end - b.begin &&
           !memcmp(text + a.begin, text + b.begin, a.end - a.begin);
}

/* Returns the span of each column's value in each row, and a byte that is 1 if there are two. */
static PyObject *member_spans(PyObject *module, PyObject *args)
{
    BORROWED text = {0}, members = {0}, columns = {0}, ranks = {0};
    OWNED span_array = NULL;
    OWNED conflict_array = NULL;
    OWNED rank_array = NULL;
    unsigned rows, width;

    if (!PyArg_ParseTuple(args, "y*y*IIy*y*", &text, &members, &rows, &width, &columns, &ranks))
        return NULL;
    size_t count = (size_t)rows * width;
    if (count > INT32_MAX || COUNT(columns, u32) != (size_t)ranks.len)
        return invalid_arguments();
    Span *spans = allocate(&span_array, count * sizeof *spans);
    uint8_t *is_conflict = spans ? allocate(&conflict_array, count) : NULL;
    uint8_t *best = is_conflict ? allocate(&rank_array, count) : NULL;
    if (!best)
        return NULL;
    memset(spans, 0, count * sizeof *spans), memset(is_conflict, 0, count), memset(best, 0, count);
    for (size_t i = 0; i < COUNT(members, Member); i++) {
        Member member = ((const Member *)members.buf)[i];
        if (member.key >= (size_t)ranks.len)
            return invalid_arguments();
        size_t rank = ((const uint8_t *)ranks.buf)[member.key];
        size_t column = ((const u32 *)columns.buf)[member.key], at = column * rows + member.row;
        if (!rank)
            continue;
        if (column >= width || member.row >= rows || !lies_in(member.value, &text))
            return invalid_arguments();
        if (rank > best[at])
            spans[at] = member.value, best[at] = rank, is_conflict[at] = 0;
        else if (rank == best[at] && !are_same(text.buf, spans[at], member.value))
            spans[at] = (Span){0, 0}, is_conflict[at] = 1;
    }
    return PyTuple_Pack(2, span_array, conflict_array);
}

PyMethodDef json_functions[] = {{"index_json_lines", index_json_lines, METH_VARARGS, NULL},
                                {"member_spans", member_spans, METH_VARARGS, NULL},
                                {NULL}};
