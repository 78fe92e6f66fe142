/* Store, the base of all that converts; Timeline, which wraps phcsync.h; and the writer's stores. */
#include "native.h"

#define NS_PER_S 1000000000LL
#define NS_PER_DAY (86400 * NS_PER_S)

/* ---- Store ---- */

static int64_t tai_offset_ns(uint64_t tags) { return (int16_t)(tags >> 16) * NS_PER_S; }

/* Moves a place onto TAI. A segment from before the kernel was told the offset borrows the
 * present one, but only within the UTC day, as no leap second can lie between. */
static int shift_to_tai(const Store *store, phcsync_place_ *place)
{
    int64_t offset_ns = tai_offset_ns(place->segment.tags);

    while (!offset_ns && store->clock.header_) {
        uint64_t sequence = phcsync_read_begin_(&store->clock);
        struct phcsync_segment_ live;

        phcsync_copy_(&live, &store->clock.states_[sequence & 1]->live);
        if (!phcsync_read_whole_(&store->clock, sequence))
            continue;
        if (live.time_ns / NS_PER_DAY == phcsync_time_at_(place) / NS_PER_DAY)
            offset_ns = tai_offset_ns(live.tags);
        break;
    }
    place->segment.time_ns += (uint64_t)offset_ns;
    return offset_ns ? 0 : PHCSYNC_OUT_OF_RANGE;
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

static size_t convert_each(Store *store, Py_buffer *columns, Cursor *cursor, int follow, int tai)
{
    const uint64_t *stamps = columns[0].buf;
    size_t refused = 0;

    for (Py_ssize_t i = 0; i < columns[0].len / 8; i++) {
        phcsync_place_ place;
        phcsync_time answer;
        int refusal = store->find(store, stamps[i], cursor ? &cursor->near_ns : NULL, &place);

        if (cursor && follow)
            advance(cursor, store->wrap_mask, stamps[i], refusal ? NULL : &place);
        if (!refusal && tai)
            refusal = shift_to_tai(store, &place);
        refused += phcsync_answer_(refusal, &place, &answer) != 0;
        ((int64_t *)columns[1].buf)[i] = answer.time_ns;
        ((int64_t *)columns[2].buf)[i] = answer.bound_ns;
        ((uint8_t *)columns[3].buf)[i] = (uint8_t)answer.status;
        ((uint32_t *)columns[4].buf)[i] = answer.epoch;
    }
    return refused;
}

static PyObject *store_convert_into(Store *self, PyObject *args)
{
    static const Py_ssize_t widths[] = {8, 8, 8, 1, 4, 8};
    Py_buffer columns[6];
    int follow, tai, fit = 1;
    size_t refused = 0;

    if (!PyArg_ParseTuple(args, "y*w*w*w*w*w*pp", &columns[0], &columns[1], &columns[2], &columns[3],
                          &columns[4], &columns[5], &follow, &tai))
        return NULL;
    Py_ssize_t n = columns[0].len / 8;
    Cursor *cursor = columns[5].len ? columns[5].buf : NULL;
    for (int i = 0; i < 6; i++)
        fit &= (!columns[i].len || (uintptr_t)columns[i].buf % widths[i] == 0) &&
               columns[i].len == (i < 5 ? n * widths[i] : cursor ? (Py_ssize_t)sizeof(Cursor) : 0);
    if (fit) {
        /* Taking the GIL back can cost more than a small batch does. */
        PyThreadState *thread = n > 256 ? PyEval_SaveThread() : NULL;
        if (self->clock.header_ && !cursor && !tai)
            refused = phcsync_many_(&self->clock, columns[0].buf, n, columns[1].buf, columns[2].buf,
                                    columns[3].buf, columns[4].buf);
        else
            refused = convert_each(self, columns, cursor, follow, tai);
        if (thread)
            PyEval_RestoreThread(thread);
    }
    for (int i = 0; i < 6; i++)
        PyBuffer_Release(&columns[i]);
    return fit ? PyLong_FromSize_t(refused) : PyErr_Format(PyExc_ValueError, "unfit buffers");
}

static PyMethodDef store_methods[] = {
    {"convert_into", (PyCFunction)store_convert_into, METH_VARARGS, NULL}, {NULL}};

PyType_Spec store_spec = {
    "phcsyncd._native.Store", sizeof(Store), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){{Py_tp_methods, store_methods}, {0}}};

/* ---- Timeline. The mapping lasts as long as the object, so closing can't race a batch. ---- */

typedef struct {
    Store store;
    Py_buffer memory; /* if it lies over a buffer and not a file */
} Timeline;

static int timeline_find(Store *self, uint64_t stamp, const int64_t *near_ns, phcsync_place_ *place)
{
    uint64_t now_ns = phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_);

    return phcsync_find_(&self->clock, stamp, near_ns, now_ns, place);
}

static PyObject *timeline_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    Timeline *self = (Timeline *)PyType_GenericAlloc(type, 0);
    const char *runtime_dir, *name;
    int error = 0;

    if (!self)
        return NULL;
    if (PyTuple_Size(args) == 1) {
        if (PyArg_ParseTuple(args, "y*", &self->memory))
            error = phcsync_attach_(&self->store.clock, self->memory.buf, self->memory.len);
    } else if (PyArg_ParseTuple(args, "ys", &runtime_dir, &name)) {
        error = phcsync_open(&self->store.clock, runtime_dir, name);
    }
    if (error) {
        errno = -error;
        PyErr_SetFromErrno(PyExc_OSError);
    }
    if (PyErr_Occurred()) {
        Py_DECREF(self);
        return NULL;
    }
    self->store.find = timeline_find;
    self->store.wrap_mask = self->store.clock.wrap_mask_;
    return (PyObject *)self;
}

static void timeline_dealloc(Timeline *self)
{
    if (self->memory.obj)
        PyBuffer_Release(&self->memory);
    else
        phcsync_close(&self->store.clock);
    free_object((PyObject *)self);
}

static PyObject *timeline_convert_at(Store *self, PyObject *args)
{
    unsigned long long stamp;
    long long now_ns;
    phcsync_place_ place;
    phcsync_time answer;

    if (!PyArg_ParseTuple(args, "KL", &stamp, &now_ns))
        return NULL;
    int fresh = phcsync_is_fresh_(&self->clock, stamp, now_ns, &place);
    phcsync_answer_(fresh ? 0 : phcsync_find_(&self->clock, stamp, NULL, now_ns, &place), &place,
                    &answer);
    return new_time(&answer);
}

static void load_words(void *to, const void *from, size_t bytes)
{
    for (size_t i = 0; i < bytes / 8; i++)
        ((uint64_t *)to)[i] = PHCSYNC_LOAD_(((const uint64_t *)from)[i]);
}

static PyObject *timeline_header(Store *self, PyObject *unused)
{
    return PyBytes_FromStringAndSize((const char *)self->clock.header_, sizeof *self->clock.header_);
}

/* Returns the state up to its last run, and up to `most` ring slots from number `begin` on. */
static PyObject *timeline_snapshot(Store *self, PyObject *args)
{
    const phcsync_clock *clock = &self->clock;
    unsigned long long begin = 0, most = 0;
    uint64_t head[offsetof(struct phcsync_state_, provisional) / 8], sequence, runs;

    if (!PyArg_ParseTuple(args, "|KK", &begin, &most))
        return NULL;
    most = phcsync_min_(most, clock->slot_mask_);
    struct phcsync_segment_ *slots = PyMem_Malloc(most * sizeof *slots);
    if (!slots)
        return PyErr_NoMemory();
    size_t bytes;
    do {
        sequence = phcsync_read_begin_(clock);
        runs = phcsync_run_count_(clock->states_[sequence & 1]);
        bytes = offsetof(struct phcsync_state_, runs) + runs * sizeof(struct phcsync_run_);
        load_words(head, clock->states_[sequence & 1], bytes);
        for (uint64_t i = 0; i < most; i++)
            phcsync_copy_(&slots[i], &clock->ring_[(begin + i) & clock->slot_mask_]);
    } while (!phcsync_read_whole_(clock, sequence));
    PyObject *both = Py_BuildValue("NN", PyBytes_FromStringAndSize((char *)head, bytes),
                                   PyBytes_FromStringAndSize((char *)slots, most * sizeof *slots));
    PyMem_Free(slots);
    return both;
}

static PyMethodDef timeline_methods[] = {
    {"convert_at", (PyCFunction)timeline_convert_at, METH_VARARGS, NULL},
    {"header", (PyCFunction)timeline_header, METH_NOARGS, NULL},
    {"snapshot", (PyCFunction)timeline_snapshot, METH_VARARGS, NULL},
    {NULL}};

PyType_Spec timeline_spec = {
    "phcsyncd._native.Timeline", sizeof(Timeline), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, timeline_new},
                    {Py_tp_dealloc, timeline_dealloc},
                    {Py_tp_methods, timeline_methods},
                    {0}}};

/* ---- The writer's half of the seqlock ---- */

/* The fence puts all earlier stores before these. That orders the data before the sequence that
 * announces it, and the sequence before the data that later overwrites the other copy. */
static PyObject *store_words(PyObject *module, PyObject *args)
{
    Py_buffer file, data;
    Py_ssize_t offset;

    if (!PyArg_ParseTuple(args, "w*ny*", &file, &offset, &data))
        return NULL;
    int fit = offset >= 0 && (offset | data.len) % 8 == 0 && data.len <= file.len - offset;
    __atomic_thread_fence(__ATOMIC_RELEASE);
    for (Py_ssize_t at = 0; fit && at < data.len; at += 8) {
        uint64_t word;
        memcpy(&word, (const char *)data.buf + at, 8);
        __atomic_store_n((uint64_t *)((char *)file.buf + offset + at), word, __ATOMIC_RELAXED);
    }
    PyBuffer_Release(&file);
    PyBuffer_Release(&data);
    return fit ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "store outside the file");
}

PyMethodDef writer_functions[] = {{"store_words", store_words, METH_VARARGS, NULL}, {NULL}};
