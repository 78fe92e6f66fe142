/* Finder, the base of Timeline and Archive: converts batches. */
#include "native.h"

#define NS_PER_S 1000000000LL
#define NS_PER_DAY (86400 * NS_PER_S)

/* What a batch asks for: Search in __init__.py. */
typedef struct {
    int follow, tai, checked;
    int64_t earliest_ns, latest_ns;
    Py_buffer tai_settings;
} Search;

/* TaiSetting in model/segment.py. */
typedef struct {
    int64_t since_ns, offset_s;
} TaiSetting;

/* Moves a place onto TAI. A segment from before the kernel was told the offset borrows the next
 * that it was told, but only within the UTC day, as no leap second can lie between. */
static int shift_to_tai(const Search *search, phcsync_place_ *place)
{
    const TaiSetting *setting = search->tai_settings.buf;
    int64_t offset_s = (int16_t)(place->segment.tags >> 16), time_ns = (int64_t)phcsync_time_at_(place);

    for (size_t left = search->tai_settings.len / sizeof *setting; left && !offset_s; left--, setting++)
        if (time_ns <= setting->since_ns && time_ns / NS_PER_DAY == setting->since_ns / NS_PER_DAY)
            offset_s = setting->offset_s;
    place->segment.time_ns += (uint64_t)offset_s * NS_PER_S;
    return offset_s ? 0 : PHCSYNC_OUT_OF_RANGE;
}

/* Where a search by near_ns stands. When it follows an ordered file, each stamp is sought near the
 * one before; across stamps that get no time it moves by dead reckoning, or it would lose a wrap. */
typedef struct {
    int64_t near_ns;
    uint64_t stamp, rate;
} Cursor;

static void advance(Cursor *cursor, uint64_t mask, uint64_t stamp, const phcsync_place_ *place)
{
    uint64_t ahead = (stamp - cursor->stamp) & mask;

    if (place) {
        cursor->near_ns = (int64_t)phcsync_time_at_(place);
        cursor->rate = place->segment.rate;
    } else if (cursor->stamp && stamp && ahead <= mask / 4 && mask >> 56 == 0) {
        cursor->near_ns = (int64_t)((uint64_t)cursor->near_ns + phcsync_scale_(ahead, cursor->rate));
    } else if (cursor->stamp) {
        return;
    }
    cursor->stamp = stamp;
}

/* Neighbours mostly share all but their time, so those fields are kept once for each piece of the
 * batch. Spelling them out costs more than converting, and is left until they are asked for. */
typedef struct {
    uint64_t end;
    int64_t bound_ns;
    uint32_t status, epoch;
} Piece;
_Static_assert(sizeof(Piece) == 24, "PIECE_BYTES in __init__.py");

typedef struct {
    const uint64_t *stamps;
    int64_t *time_ns;
    Piece *pieces;
    size_t count, piece_count, refused;
} Batch;

static void add_piece(Batch *batch, size_t end, const phcsync_time *answer)
{
    Piece *next = &batch->pieces[batch->piece_count];

    if (batch->piece_count && next[-1].bound_ns == answer->bound_ns &&
        next[-1].status == answer->status && next[-1].epoch == answer->epoch)
        next[-1].end = end;
    else
        batch->pieces[batch->piece_count++] = (Piece){end, answer->bound_ns, answer->status, answer->epoch};
}

static void convert_along_lines(const phcsync_clock *clock, Batch *batch, const phcsync_pair_ *pair)
{
    phcsync_batch_ search = {0, 0};

    for (size_t i = 0; i < batch->count;) {
        phcsync_place_ place;
        phcsync_time answer;
        int refusal = pair ? phcsync_find_checked_(clock, batch->stamps[i], NULL, pair, &place)
                           : phcsync_find_next_(clock, &search, batch->stamps[i], &place);

        batch->refused += phcsync_answer_(refusal, &place, &answer) != 0;
        if (refusal || place.growth)
            batch->time_ns[i++] = answer.time_ns;
        else
            i += phcsync_follow_(&place, batch->stamps + i, batch->count - i, batch->time_ns + i, NULL);
        add_piece(batch, i, &answer);
    }
}

static int is_within(const Search *search, const phcsync_place_ *place)
{
    int64_t time_ns = (int64_t)phcsync_time_at_(place);

    return search->earliest_ns <= time_ns && time_ns <= search->latest_ns;
}

static void convert_each(Finder *finder, Batch *batch, Cursor *cursor, const Search *search,
                         const phcsync_pair_ *pair)
{
    const int64_t *near_ns = cursor ? &cursor->near_ns : NULL;

    for (size_t i = 0; i < batch->count; i++) {
        phcsync_place_ place;
        phcsync_time answer;
        uint64_t stamp = batch->stamps[i];
        int refusal = pair ? phcsync_find_checked_(&finder->clock, stamp, near_ns, pair, &place)
                           : finder->find(finder, stamp, near_ns, &place);

        if (cursor && search->follow)
            advance(cursor, finder->wrap_mask, stamp, refusal ? NULL : &place);
        if (!refusal && !is_within(search, &place))
            refusal = PHCSYNC_OUT_OF_RANGE;
        if (!refusal && search->tai)
            refusal = shift_to_tai(search, &place);
        batch->refused += phcsync_answer_(refusal, &place, &answer) != 0;
        batch->time_ns[i] = answer.time_ns;
        add_piece(batch, i + 1, &answer);
    }
}

static void convert(Finder *finder, Batch *batch, Cursor *cursor, const Search *search)
{
    int is_live = finder->clock.header_ != NULL; /* all that a history holds is final */
    phcsync_pair_ now, *pair = NULL;

    if (is_live && search->checked) {
        now = phcsync_read_pair_(&finder->clock);
        pair = &now;
    }
    if (is_live && !cursor && !search->tai)
        convert_along_lines(&finder->clock, batch, pair);
    else
        convert_each(finder, batch, cursor, search, pair);
}

static int holds(const Py_buffer *buffer, size_t bytes)
{
    return (size_t)buffer->len == bytes && (!bytes || (uintptr_t)buffer->buf % 8 == 0);
}

static PyObject *finder_convert_into(Finder *self, PyObject *args)
{
    Py_buffer stamps, times, pieces;
    PyObject *start;
    Cursor cursor = {0, 0, 0};
    Search search;

    if (!PyArg_ParseTuple(args, "y*w*w*O(ppplly*)", &stamps, &times, &pieces, &start, &search.follow,
                          &search.tai, &search.checked, &search.earliest_ns, &search.latest_ns,
                          &search.tai_settings))
        return NULL;
    Batch batch = {stamps.buf, times.buf, pieces.buf, stamps.len / 8};
    int is_near = start != Py_None;
    int fit = holds(&stamps, batch.count * 8) && holds(&times, batch.count * 8) &&
              holds(&pieces, batch.count * sizeof(Piece)) &&
              (!is_near || PyArg_ParseTuple(start, "lkk", &cursor.near_ns, &cursor.stamp, &cursor.rate));
    if (fit) {
        /* Taking the GIL back can cost more than a small batch does. */
        PyThreadState *thread = batch.count > 256 ? PyEval_SaveThread() : NULL;
        convert(self, &batch, is_near ? &cursor : NULL, &search);
        if (thread)
            PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&stamps);
    PyBuffer_Release(&times);
    PyBuffer_Release(&pieces);
    PyBuffer_Release(&search.tai_settings);
    if (!fit)
        return PyErr_Format(PyExc_ValueError, "unfit buffers or cursor");
    return Py_BuildValue("kk(lkk)", batch.refused, batch.piece_count, cursor.near_ns, cursor.stamp,
                         cursor.rate);
}

#define SPELL_OUT(type, field)                                                       \
    for (size_t left = pieces.len / sizeof(Piece), i = 0; left; left--, piece++) {   \
        const size_t end = phcsync_min_(piece->end, column.len / sizeof(type));      \
        for (const type value = (type)piece->field; i < end; i++)                    \
            ((type *)column.buf)[i] = value;                                         \
    }

/* Fills a column with one field of the pieces, once for each stamp. */
static PyObject *spell_out(PyObject *module, PyObject *args)
{
    Py_buffer pieces, column;
    const char *field;

    if (!PyArg_ParseTuple(args, "y*sw*", &pieces, &field, &column))
        return NULL;
    const Piece *piece = pieces.buf;
    if (!strcmp(field, "bound_ns"))
        SPELL_OUT(int64_t, bound_ns)
    else if (!strcmp(field, "status"))
        SPELL_OUT(uint8_t, status)
    else if (!strcmp(field, "epoch"))
        SPELL_OUT(uint32_t, epoch)
    else
        PyErr_Format(PyExc_ValueError, "a piece has no %s", field);
    PyBuffer_Release(&pieces);
    PyBuffer_Release(&column);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef finder_functions[] = {{"spell_out", spell_out, METH_VARARGS, NULL}, {NULL}};

static PyMethodDef finder_methods[] = {
    {"convert_into", (PyCFunction)finder_convert_into, METH_VARARGS, NULL}, {NULL}};

PyType_Spec finder_spec = {
    "phcsyncd.native._core.Finder", sizeof(Finder), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){{Py_tp_methods, finder_methods}, {0}}};
