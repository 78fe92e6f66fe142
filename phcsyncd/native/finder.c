/* Finder's Python methods, which Timeline and Archive inherit: batches, candidates and the
 * inverse lookup.
 *
 * These functions parse and validate the arguments, release the GIL for long work, and call the
 * lookups that the subtype provides. batch.c does the conversion of a batch. */
#include "batch.h"

/* A batch of up to this many stamps keeps the GIL, because taking it back can cost more than the
 * batch. */
enum { SMALL_BATCH = 256 };

/* Converts a batch while other threads run, with any Archive that it uses marked as busy. */
static void convert_without_gil(Batch *batch)
{
    set_busy(batch->finder, 1);
    set_busy(batch->options->phc, 1);
    Py_BEGIN_ALLOW_THREADS
    convert_batch(batch);
    Py_END_ALLOW_THREADS
    set_busy(batch->options->phc, 0);
    set_busy(batch->finder, 0);
}

/* Returns whether a buffer has exactly this size, and is aligned for 64-bit words. */
static int is_aligned_size(const Py_buffer *buffer, size_t bytes)
{
    return (size_t)buffer->len == bytes && (!bytes || (uintptr_t)buffer->buf % 8 == 0);
}

/* Parses a TimeWindow. Returns 0 with an exception set if it is malformed. */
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

/* Finder.convert_into: converts a batch into the caller's buffers, and returns how many stamps
 * were refused, as batch.c counts them, and how many pieces' room was used. */
static PyObject *finder_convert_into(Finder *self, PyObject *args)
{
    Py_buffer stamps, times, pieces;
    PyObject *window_arg, *phc;
    phcsync_window_ window;
    BatchOptions options;

    if (!PyArg_ParseTuple(args, "y*w*w*O(ppy*O)", &stamps, &times, &pieces, &window_arg,
                          &options.tai, &options.checked, &options.tai_settings, &phc))
        return NULL;
    Batch batch = {stamps.buf, times.buf, pieces.buf, .count = stamps.len / 8, .finder = self,
                   .options = &options};
    int is_valid = is_aligned_size(&stamps, batch.count * 8) &&
                   is_aligned_size(&times, batch.count * 8) &&
                   is_aligned_size(&pieces, batch.count * sizeof(Piece)) &&
                   (phc == Py_None || PyObject_TypeCheck(phc, finder_type)) &&
                   (window_arg == Py_None || read_window(window_arg, &window));
    if (is_valid) {
        phcsync_pair_ pair;

        options.phc = phc == Py_None ? NULL : (Finder *)phc;
        batch.window = window_arg == Py_None ? NULL : &window;
        batch.pair = pair_for(self, &options, &pair);
        if (batch.count > SMALL_BATCH)
            convert_without_gil(&batch);
        else
            convert_batch(&batch);
    }
    PyBuffer_Release(&stamps);
    PyBuffer_Release(&times);
    PyBuffer_Release(&pieces);
    PyBuffer_Release(&options.tai_settings);
    if (!is_valid)
        return PyErr_Format(PyExc_ValueError, "the buffers, the window or the PHC are not valid");
    return Py_BuildValue("kk", batch.refused, batch.piece_count);
}

/* Finder.find_candidate: returns the time of the stamp's occurrence that is nearest to the
 * window's near_ns, or else its earliest, and whether that occurrence is recorded. Returns None
 * if there is none. */
static PyObject *finder_find_candidate(Finder *self, PyObject *args)
{
    phcsync_window_ window;
    phcsync_location_ location;
    phcsync_selection_ best = phcsync_empty_selection_(&location);
    uint64_t stamp;
    int recorded_only;

    if (!PyArg_ParseTuple(args, "KO&p", &stamp, read_window, &window, &recorded_only))
        return NULL;
    window.near_ns = window.rule == PHCSYNC_NEAREST_ ? window.near_ns : window.since_ns;
    window.rule = recorded_only ? PHCSYNC_RECORDED_ : PHCSYNC_UNIQUE_;
    self->search(self, stamp, &window, &best); /* timeline_search or archive_search */
    if (best.gap_distance_ns < best.distance_ns)
        return Py_BuildValue("lO", best.gap_ns, Py_False);
    if (best.distance_ns == UINT64_MAX)
        Py_RETURN_NONE;
    return Py_BuildValue("lO", (int64_t)phcsync_time_at_(&location),
                         best.refusal ? Py_False : Py_True);
}

/* Finder.to_stamp: returns the fields of a time's Stamp. An Archive is searched without the GIL,
 * because its first inverse lookup reads every record. */
static PyObject *finder_to_stamp(Finder *self, PyObject *args)
{
    BatchOptions options;
    phcsync_inverse_ inverse;
    phcsync_pair_ pair;
    phcsync_stamp answer;

    if (!PyArg_ParseTuple(args, "lp", &inverse.time_ns, &options.checked))
        return NULL;
    inverse.tolerance_ns = 0;
    inverse.range = NULL;
    set_busy(self, 1);
    PyThreadState *thread = self->is_busy ? PyEval_SaveThread() : NULL;
    /* This calls timeline_invert or archive_invert. */
    int refusal = self->invert(self, pair_for(self, &options, &pair), &inverse);
    if (thread)
        PyEval_RestoreThread(thread);
    set_busy(self, 0);
    if (refusal == NO_MEMORY)
        return PyErr_NoMemory();
    phcsync_inverse_answer_(refusal, &inverse, &answer);
    return Py_BuildValue("klII", answer.stamp, answer.bound_ns, answer.status, answer.epoch);
}

static PyObject *finder_may_lack_carry(Finder *self, PyObject *unused)
{
    return PyBool_FromLong(may_lack_carry(self));
}

#define EXPAND(type, field)                                                             \
    for (size_t i = 0, room; left; left -= room, piece += room) {                       \
        const size_t end = piece->end, count = end - i;                                 \
        type *values = (type *)column.buf + i;                                          \
                                                                                        \
        room = piece->status == IN_COLUMNS ? room_of_block(count) : 1;                  \
        if (end < i || end > column.len / sizeof(type) || room > left)                  \
            break;                                                                      \
        if (piece->status == IN_COLUMNS)                                                \
            memcpy(values, columns_after(piece, count).field, count * sizeof(type));    \
        else                                                                            \
            for (const type value = (type)piece->field, *last = values + count;         \
                 values < last; values++)                                               \
                *values = value;                                                        \
        i = end;                                                                        \
    }

/* Decodes one field of a batch's run-length encoded pieces into a column with a value for each
 * stamp. */
static PyObject *expand_pieces(PyObject *module, PyObject *args)
{
    Py_buffer pieces, column;
    const char *field;

    if (!PyArg_ParseTuple(args, "y*sw*", &pieces, &field, &column))
        return NULL;
    Piece *piece = pieces.buf;
    size_t left = pieces.len / sizeof(Piece);

    if (!strcmp(field, "bound_ns"))
        EXPAND(int64_t, bound_ns)
    else if (!strcmp(field, "status"))
        EXPAND(uint8_t, status)
    else if (!strcmp(field, "epoch"))
        EXPAND(uint32_t, epoch)
    else if (!strcmp(field, "boot"))
        EXPAND(uint16_t, boot)
    else
        PyErr_Format(PyExc_ValueError, "a piece has no %s", field);
    PyBuffer_Release(&pieces);
    PyBuffer_Release(&column);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef finder_functions[] = {{"expand_pieces", expand_pieces, METH_VARARGS, NULL}, {NULL}};

static PyMethodDef finder_methods[] = {
    {"convert_into", (PyCFunction)finder_convert_into, METH_VARARGS, NULL},
    {"find_candidate", (PyCFunction)finder_find_candidate, METH_VARARGS, NULL},
    {"may_lack_carry", (PyCFunction)finder_may_lack_carry, METH_NOARGS, NULL},
    {"to_stamp", (PyCFunction)finder_to_stamp, METH_VARARGS, NULL},
    {NULL}};

PyType_Spec finder_spec = {"phcsyncd.native._core.Finder", sizeof(Finder), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE |
                               Py_TPFLAGS_DISALLOW_INSTANTIATION,
                           (PyType_Slot[]){{Py_tp_methods, finder_methods}, {0}}};
