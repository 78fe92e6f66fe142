/* Timeline, the Finder for a clock's shared memory.
 *
 * A Timeline is a thin wrapper round a phcsync_clock. It has no close method: the mapping lasts
 * as long as the object, so it can't disappear while another thread is converting a batch. */
#include "native.h"

typedef struct {
    Finder finder;
    Py_buffer memory; /* set if the timeline is in a Python buffer, and not a mapped file */
} Timeline;

/* Implements Finder.find. */
static int timeline_find(Finder *self, uint64_t stamp, const phcsync_window_ *window,
                         const phcsync_pair_ *pair, phcsync_location_ *location,
                         phcsync_valid_range_ *range)
{
    if (pair)
        return phcsync_find_checked_(&self->clock, stamp, window, pair, location, range);

    uint64_t now_ns = phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_);
    return phcsync_find_(&self->clock, stamp, window, now_ns, location, range);
}

/* Implements Finder.search. */
static void timeline_search(Finder *self, uint64_t stamp, const phcsync_window_ *window,
                            phcsync_selection_ *best)
{
    const phcsync_clock *clock = &self->clock;
    uint64_t sequence, now_ns = phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_);

    if (stamp - 1 >= clock->stamp_mask_)
        return;
    do {
        sequence = phcsync_read_begin_(clock);
        phcsync_view_ view = {clock, clock->states_[sequence & 1], now_ns};

        *best = phcsync_empty_selection_(best->location);
        phcsync_search_timeline_(&view, window, stamp, phcsync_live_refusal_(view.state, now_ns),
                                 best, NULL);
    } while (!phcsync_read_valid_(clock, sequence));
}

/* Implements Finder.invert. */
static int timeline_invert(Finder *self, const phcsync_pair_ *pair, phcsync_inverse_ *inverse)
{
    return phcsync_inverse_lookup_(&self->clock, pair, inverse);
}

/* Opens a clock by its runtime directory and name, or attaches to a timeline in a buffer. Raises
 * OSError with the errno of phcsync_open_file_, which never waits for a rename. */
static PyObject *timeline_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    Timeline *self = (Timeline *)PyType_GenericAlloc(type, 0);
    const char *runtime_dir, *name;
    int error = 0;

    if (!self)
        return NULL;
    if (PyTuple_Size(args) == 1) {
        if (PyArg_ParseTuple(args, "y*", &self->memory))
            error = phcsync_attach_(&self->finder.clock, self->memory.buf, self->memory.len);
    } else if (PyArg_ParseTuple(args, "ys", &runtime_dir, &name)) {
        error = phcsync_open_file_(&self->finder.clock, runtime_dir, name);
    }
    if (error) {
        errno = -error;
        PyErr_SetFromErrno(PyExc_OSError);
    }
    if (PyErr_Occurred()) {
        Py_DECREF(self);
        return NULL;
    }
    self->finder.find = timeline_find;
    self->finder.search = timeline_search;
    self->finder.invert = timeline_invert;
    self->finder.wrap_mask = self->finder.clock.wrap_mask_;
    return (PyObject *)self;
}

static void timeline_dealloc(Timeline *self)
{
    if (self->memory.obj)
        PyBuffer_Release(&self->memory);
    else
        phcsync_close(&self->finder.clock);
    free_object((PyObject *)self);
}

/* Timeline.convert_at: converts a stamp with no check, as if the present were now_ns. Replays
 * and simulations use it. */
static PyObject *timeline_convert_at(Finder *self, PyObject *args)
{
    unsigned long long stamp;
    long long now_ns;
    phcsync_location_ location;
    phcsync_time answer;

    if (!PyArg_ParseTuple(args, "KL", &stamp, &now_ns))
        return NULL;
    int known = phcsync_try_live_line_(&self->clock, stamp, now_ns / 1000000000, &location) ||
                phcsync_try_newest_run_(&self->clock, stamp, now_ns / 1000000000, &location);
    phcsync_fill_answer_(known ? 0
                               : phcsync_find_(&self->clock, stamp, NULL, now_ns, &location, NULL),
                         &location, &answer);
    return new_time(&answer);
}

/* Timeline.convert_checked_at: converts a stamp, and checks it with a pair that the caller
 * supplies. */
static PyObject *timeline_convert_checked_at(Finder *self, PyObject *args)
{
    uint64_t stamp;
    phcsync_pair_ pair;
    phcsync_location_ location;
    phcsync_time answer;

    if (!PyArg_ParseTuple(args, "kkkk", &stamp, &pair.realtime_ns, &pair.raw_ns, &pair.error_ns))
        return NULL;
    phcsync_fill_answer_(phcsync_find_checked_(&self->clock, stamp, NULL, &pair, &location, NULL),
                         &location, &answer);
    return new_time(&answer);
}

static PyObject *timeline_header(Finder *self, PyObject *unused)
{
    return PyBytes_FromStringAndSize((const char *)self->clock.header_,
                                     sizeof *self->clock.header_);
}

/* Timeline.snapshot: returns a consistent copy of the state, up to its last run or gap, and of
 * up to `most` ring slots from number `begin` on. */
static PyObject *timeline_snapshot(Finder *self, PyObject *args)
{
    const phcsync_clock *clock = &self->clock;
    unsigned long long begin = 0, most = 0;
    uint64_t head[offsetof(struct phcsync_state_, provisional) / 8], sequence, rows;

    if (!PyArg_ParseTuple(args, "|KK", &begin, &most))
        return NULL;
    most = phcsync_min_(most, clock->slot_mask_);
    struct phcsync_segment_ *slots = PyMem_Malloc(most * sizeof *slots);
    if (!slots)
        return PyErr_NoMemory();
    size_t bytes;
    do {
        sequence = phcsync_read_begin_(clock);
        /* The runs and then their gaps share one table, so copy up to the oldest run's last gap. */
        rows = phcsync_run_count_(clock->states_[sequence & 1]);
        rows = rows ? phcsync_max_(rows, phcsync_gaps_end_(clock->states_[sequence & 1], rows - 1))
                    : 0;
        bytes = offsetof(struct phcsync_state_, runs) + rows * sizeof(struct phcsync_run_);
        load_words(head, clock->states_[sequence & 1], bytes);
        for (uint64_t i = 0; i < most; i++)
            phcsync_load_segment_(&slots[i], &clock->ring_[(begin + i) & clock->slot_mask_]);
    } while (!phcsync_read_valid_(clock, sequence));
    PyObject *both = Py_BuildValue("NN", PyBytes_FromStringAndSize((char *)head, bytes),
                                   PyBytes_FromStringAndSize((char *)slots, most * sizeof *slots));
    PyMem_Free(slots);
    return both;
}

static PyMethodDef timeline_methods[] = {
    {"convert_at", (PyCFunction)timeline_convert_at, METH_VARARGS, NULL},
    {"convert_checked_at", (PyCFunction)timeline_convert_checked_at, METH_VARARGS, NULL},
    {"header", (PyCFunction)timeline_header, METH_NOARGS, NULL},
    {"is_utc_current", (PyCFunction)timeline_is_utc_current, METH_NOARGS, NULL},
    {"system_line", (PyCFunction)timeline_system_line, METH_NOARGS, NULL},
    {"widen_to_utc", (PyCFunction)timeline_widen_to_utc, METH_VARARGS, NULL},
    {"snapshot", (PyCFunction)timeline_snapshot, METH_VARARGS, NULL},
    {NULL}};

PyType_Spec timeline_spec = {"phcsyncd.native._core.Timeline", sizeof(Timeline), 0,
                             Py_TPFLAGS_DEFAULT,
                             (PyType_Slot[]){{Py_tp_new, timeline_new},
                                             {Py_tp_dealloc, timeline_dealloc},
                                             {Py_tp_methods, timeline_methods},
                                             {0}}};
