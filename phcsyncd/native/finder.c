/* Finder, the base of Timeline and Archive: converts batches. */
#include "search.h"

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
    size_t count, done, piece_count, refused;
    Finder *finder;
    const Search *search;
    Cursor *cursor;            /* NULL with no near_ns */
    const phcsync_pair_ *pair; /* NULL unless answers are checked */
} Batch;

/* The next `count` stamps have their times, and share the rest of the answer. */
static inline void add_piece(Batch *batch, size_t count, const phcsync_time *answer)
{
    Piece *next = &batch->pieces[batch->piece_count];
    size_t end = batch->done += count;

    if (batch->piece_count && next[-1].bound_ns == answer->bound_ns &&
        next[-1].status == answer->status && next[-1].epoch == answer->epoch)
        next[-1].end = end;
    else
        batch->pieces[batch->piece_count++] = (Piece){end, answer->bound_ns, answer->status, answer->epoch};
}

static inline void add_answer(Batch *batch, const phcsync_time *answer)
{
    batch->time_ns[batch->done] = answer->time_ns;
    batch->refused += answer->status > PHCSYNC_STEPPED;
    add_piece(batch, 1, answer);
}

static void add_refusal(Batch *batch, int refusal)
{
    add_answer(batch, &(phcsync_time){PHCSYNC_NO_TIME, PHCSYNC_NO_BOUND, refusal});
}

/* ---- Lines. One search answers every stamp that it would have answered from the same segment. ---- */

typedef struct {
    phcsync_line_ stamps;
    uint64_t shift_ns;          /* from CLOCK_REALTIME to the line's timescale */
    uint64_t near_ns, drift_ns; /* it holds while the cursor is within the second of the first */
} Line;

static int is_on(const Line *line, uint64_t stamp, const Cursor *cursor)
{
    return stamp - line->stamps.first < line->stamps.span &&
           (!cursor || phcsync_apart_(cursor->near_ns, line->near_ns) <= line->drift_ns);
}

static phcsync_place_ place_on(const Line *line, uint64_t stamp)
{
    phcsync_place_ place = line->stamps.place;

    place.offset += stamp - line->stamps.first;
    return place;
}

/* Shares a search's slack between the stamps and the cursor. */
static void spend_slack(Line *line, const Search *search, phcsync_leeway_ *leeway)
{
    uint64_t half_ns = leeway->slack_ns / 2, rounding_ns = 2;
    const phcsync_place_ *place = &line->stamps.place;

    line->drift_ns = half_ns > rounding_ns ? half_ns - rounding_ns : 0;
    keep_within_ns(leeway, leeway->rate, line->drift_ns, line->drift_ns);
    if (search->follow) { /* the cursor will move to each stamp's time */
        uint64_t moved_ns = phcsync_apart_(phcsync_time_at_(place), line->near_ns);
        uint64_t left_ns = line->drift_ns > moved_ns ? line->drift_ns - moved_ns : 0;

        keep_within_ns(leeway, place->segment.rate, left_ns, left_ns);
    }
}

/* Returns 0 and the stamp's line; or the status that refuses it, and then the cursor has moved on. */
static int find_line(Batch *batch, uint64_t stamp, Line *line)
{
    const Search *search = batch->search;
    Cursor *cursor = batch->cursor;
    phcsync_place_ *place = &line->stamps.place;
    phcsync_leeway_ leeway;
    int refusal = batch->finder->find(batch->finder, stamp, cursor ? &cursor->near_ns : NULL, batch->pair,
                                      place, &leeway);
    int is_placed = !refusal;

    line->stamps.span = 0;
    if (is_placed)
        refusal = admit(search, place, &line->shift_ns, &leeway);
    if (refusal) {
        if (cursor && search->follow)
            advance(cursor, batch->finder->wrap_mask, stamp, is_placed ? place : NULL);
        return refusal;
    }
    if (cursor) {
        line->near_ns = cursor->near_ns;
        spend_slack(line, search, &leeway);
    }
    if (place->growth) /* each has a bound of its own */
        phcsync_narrow_(&leeway, 0, 0);
    phcsync_draw_(&line->stamps, stamp, &leeway);
    place->segment.time_ns += line->shift_ns;
    return 0;
}

/* Answers the next stamp, which is on the line, and as many after it as are. */
static void follow(Batch *batch, const Line *line)
{
    size_t at = batch->done;
    size_t count = phcsync_follow_(&line->stamps, batch->stamps + at, batch->count - at,
                                   batch->time_ns + at, NULL);

    if (!count) /* another thread has changed the stamp since it was read */
        return;
    uint64_t last = batch->stamps[at + count - 1];
    phcsync_place_ place = place_on(line, last);
    phcsync_time answer;

    phcsync_answer_(0, &place, &answer);
    add_piece(batch, count, &answer);
    place.segment.time_ns -= line->shift_ns;
    if (batch->cursor && batch->search->follow)
        advance(batch->cursor, batch->finder->wrap_mask, last, &place);
}

static void gather(Batch *batch)
{
    phcsync_time answers[PHCSYNC_GATHERED_];
    size_t count = phcsync_min_(batch->count - batch->done, PHCSYNC_GATHERED_);

    phcsync_gather_(&batch->finder->clock, batch->stamps + batch->done, count, batch->pair, answers);
    for (size_t i = 0; i < count; i++)
        add_answer(batch, &answers[i]);
}

static void convert(Batch *batch)
{
    int can_gather = batch->finder->clock.header_ && !batch->cursor && !batch->search->tai;
    int zero_refusal = 0; /* every zero has the same, and leaves the cursor where it is */
    size_t searched_at = 0, short_lines = 0;
    Line lines[2] = {0}; /* where segments meet, stamps that are nearly ordered go to and fro */
    Line *line = &lines[0], *other = &lines[1];

    while (batch->done < batch->count) {
        uint64_t stamp = batch->stamps[batch->done];
        int refusal = stamp ? 0 : zero_refusal;

        if (!refusal && !is_on(line, stamp, batch->cursor)) {
            Line *older = other;

            other = line;
            line = older;
            if (!is_on(line, stamp, batch->cursor)) {
                short_lines = batch->done - searched_at < PHCSYNC_SHORT_LINE_ ? short_lines + 1 : 0;
                if (can_gather && short_lines > 2) {
                    gather(batch);
                    searched_at = batch->done;
                    short_lines = 1;
                    continue;
                }
                searched_at = batch->done;
                refusal = find_line(batch, stamp, line);
                zero_refusal = stamp ? zero_refusal : refusal;
            }
        }
        if (refusal)
            add_refusal(batch, refusal);
        else
            follow(batch, line);
    }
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
    Batch batch = {stamps.buf, times.buf, pieces.buf, stamps.len / 8, .finder = self, .search = &search};
    int is_near = start != Py_None;
    int fit = holds(&stamps, batch.count * 8) && holds(&times, batch.count * 8) &&
              holds(&pieces, batch.count * sizeof(Piece)) &&
              (!is_near || PyArg_ParseTuple(start, "lkk", &cursor.near_ns, &cursor.stamp, &cursor.rate));
    if (fit) {
        /* Taking the GIL back can cost more than a small batch does. */
        PyThreadState *thread = batch.count > 256 ? PyEval_SaveThread() : NULL;
        phcsync_pair_ pair;

        batch.cursor = is_near ? &cursor : NULL;
        batch.pair = pair_for(self, &search, &pair);
        convert(&batch);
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
