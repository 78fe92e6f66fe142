/* Finder, the base of Timeline and Archive: takes batches and times from Python. */
#include "batch.h"

/* Taking the GIL back can cost more than a batch of this many does. */
enum { SMALL_BATCH = 256 };

static void convert_without_gil(Batch *batch)
{
    lend(batch->finder, 1);
    lend(batch->search->phc, 1);
    Py_BEGIN_ALLOW_THREADS
    convert_batch(batch);
    Py_END_ALLOW_THREADS
    lend(batch->search->phc, 0);
    lend(batch->finder, 0);
}

static int holds(const Py_buffer *buffer, size_t bytes)
{
    return (size_t)buffer->len == bytes && (!bytes || (uintptr_t)buffer->buf % 8 == 0);
}

/* Reads a TimeWindow. Returns 0 with an exception set if it is not one. */
static int read_window(PyObject *fields, phcsync_window_ *window)
{
    int64_t since_ns, until_ns;
    PyObject *near_ns;

    if (!PyArg_Parse(fields, "(llO)", &since_ns, &until_ns, &near_ns))
        return 0;
    *window = window_between(since_ns, until_ns);
    if (near_ns != Py_None) {
        window->near_ns = phcsync_clamp_(PyLong_AsLong(near_ns), since_ns, until_ns);
        window->rule = PHCSYNC_NEAREST_;
    }
    return !PyErr_Occurred();
}

static PyObject *finder_convert_into(Finder *self, PyObject *args)
{
    Py_buffer stamps, times, pieces;
    PyObject *asked, *phc;
    phcsync_window_ window;
    Search search;

    if (!PyArg_ParseTuple(args, "y*w*w*O(ppy*O)", &stamps, &times, &pieces, &asked, &search.tai,
                          &search.checked, &search.tai_settings, &phc))
        return NULL;
    Batch batch = {stamps.buf, times.buf, pieces.buf, stamps.len / 8, .finder = self, .search = &search};
    int fit = holds(&stamps, batch.count * 8) && holds(&times, batch.count * 8) &&
              holds(&pieces, batch.count * sizeof(Piece)) &&
              (phc == Py_None || PyObject_TypeCheck(phc, finder_type)) &&
              (asked == Py_None || read_window(asked, &window));
    if (fit) {
        phcsync_pair_ pair;

        search.phc = phc == Py_None ? NULL : (Finder *)phc;
        batch.window = asked == Py_None ? NULL : &window;
        batch.pair = pair_for(self, &search, &pair);
        if (batch.count > SMALL_BATCH)
            convert_without_gil(&batch);
        else
            convert_batch(&batch);
    }
    PyBuffer_Release(&stamps);
    PyBuffer_Release(&times);
    PyBuffer_Release(&pieces);
    PyBuffer_Release(&search.tai_settings);
    if (!fit)
        return PyErr_Format(PyExc_ValueError, "unfit buffers, window or PHC");
    return Py_BuildValue("kk", batch.refused, batch.piece_count);
}

static PyObject *finder_find_moment(Finder *self, PyObject *args)
{
    phcsync_window_ window;
    phcsync_place_ place;
    phcsync_choice_ best = phcsync_no_choice_(&place);
    uint64_t stamp;
    int recorded_only;

    if (!PyArg_ParseTuple(args, "KO&p", &stamp, read_window, &window, &recorded_only))
        return NULL;
    window.near_ns = window.rule == PHCSYNC_NEAREST_ ? window.near_ns : window.since_ns;
    window.rule = recorded_only ? PHCSYNC_RECORDED_ : PHCSYNC_ONLY_;
    self->search(self, stamp, &window, &best);
    if (best.gap_apart_ns < best.apart_ns)
        return Py_BuildValue("lO", best.gap_ns, Py_False);
    if (best.apart_ns == UINT64_MAX)
        Py_RETURN_NONE;
    return Py_BuildValue("lO", (int64_t)phcsync_time_at_(&place), best.refusal ? Py_False : Py_True);
}

static PyObject *finder_to_stamp(Finder *self, PyObject *args)
{
    Search search;
    phcsync_hunt_ hunt;
    phcsync_pair_ pair;
    phcsync_stamp answer;

    if (!PyArg_ParseTuple(args, "lp", &hunt.time_ns, &search.checked))
        return NULL;
    hunt.edge_ns = 0;
    lend(self, 1);
    PyThreadState *thread = self->is_lent ? PyEval_SaveThread() : NULL; /* it may read a whole history */
    int refusal = self->hunt(self, pair_for(self, &search, &pair), &hunt);
    if (thread)
        PyEval_RestoreThread(thread);
    lend(self, 0);
    if (refusal == NO_MEMORY)
        return PyErr_NoMemory();
    phcsync_conclude_(refusal, &hunt, &answer);
    return Py_BuildValue("klII", answer.stamp, answer.bound_ns, answer.status, answer.epoch);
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
    else if (!strcmp(field, "boot"))
        SPELL_OUT(uint16_t, boot)
    else
        PyErr_Format(PyExc_ValueError, "a piece has no %s", field);
    PyBuffer_Release(&pieces);
    PyBuffer_Release(&column);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef finder_functions[] = {{"spell_out", spell_out, METH_VARARGS, NULL}, {NULL}};

static PyMethodDef finder_methods[] = {
    {"convert_into", (PyCFunction)finder_convert_into, METH_VARARGS, NULL},
    {"find_moment", (PyCFunction)finder_find_moment, METH_VARARGS, NULL},
    {"to_stamp", (PyCFunction)finder_to_stamp, METH_VARARGS, NULL},
    {NULL}};

PyType_Spec finder_spec = {
    "phcsyncd.native._core.Finder", sizeof(Finder), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){{Py_tp_methods, finder_methods}, {0}}};
