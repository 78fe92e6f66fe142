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

static PyObject *finder_convert_into(Finder *self, PyObject *args)
{
    Py_buffer stamps, times, pieces;
    PyObject *start, *phc;
    Cursor cursor = {0, 0, 0};
    Search search;

    if (!PyArg_ParseTuple(args, "y*w*w*O(ppplly*O)", &stamps, &times, &pieces, &start, &search.follow,
                          &search.tai, &search.checked, &search.earliest_ns, &search.latest_ns,
                          &search.tai_settings, &phc))
        return NULL;
    Batch batch = {stamps.buf, times.buf, pieces.buf, stamps.len / 8, .finder = self, .search = &search};
    int is_near = start != Py_None;
    int fit = holds(&stamps, batch.count * 8) && holds(&times, batch.count * 8) &&
              holds(&pieces, batch.count * sizeof(Piece)) &&
              (phc == Py_None || PyObject_TypeCheck(phc, finder_type)) &&
              (!is_near || PyArg_ParseTuple(start, "lkk", &cursor.near_ns, &cursor.stamp, &cursor.rate));
    if (fit) {
        phcsync_pair_ pair;

        search.phc = phc == Py_None ? NULL : (Finder *)phc;
        batch.cursor = is_near ? &cursor : NULL;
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
        return PyErr_Format(PyExc_ValueError, "unfit buffers, cursor or PHC");
    return Py_BuildValue("kk(lkk)", batch.refused, batch.piece_count, cursor.near_ns, cursor.stamp,
                         cursor.rate);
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
    {"to_stamp", (PyCFunction)finder_to_stamp, METH_VARARGS, NULL},
    {NULL}};

PyType_Spec finder_spec = {
    "phcsyncd.native._core.Finder", sizeof(Finder), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){{Py_tp_methods, finder_methods}, {0}}};
