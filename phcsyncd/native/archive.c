/* Archive: finds stamps in the runs of a history. The arithmetic and the choice of wrap are
 * phcsync.h's. What differs is that every wrap counts, and that a record may be damaged. */
#include "native.h"

typedef struct {
    struct phcsync_segment_ segment;
    uint32_t run_start, checksum;
} Record;
_Static_assert(sizeof(Record) == 56, "RECORD_BYTES in history/records.py");

typedef struct {
    Py_buffer memory; /* records; the first and the last are sound segments */
    uint64_t count, first, span, stamp_mask, wrap_mask;
    uint64_t recent;  /* the sound record found last; any thread's will do */
    uint64_t damaged; /* one more than the number of the last damaged record that a stamp needed */
} Run;

typedef struct {
    Finder finder;
    Run *runs;
    Py_ssize_t run_count;
} Archive;

static uint32_t crc_table[4][256];

static void make_crc_table(void)
{
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 1; bit <= 32; bit++) {
            crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
            if (bit % 8 == 0)
                crc_table[bit / 8 - 1][byte] = crc;
        }
    }
}

/* zlib's CRC-32, a word at a time. */
static int is_sound(const Record *record)
{
    uint32_t crc = ~0u, word;

    for (size_t at = 0; at < offsetof(Record, checksum); at += 4) {
        memcpy(&word, (const char *)record + at, 4);
        crc ^= word;
        crc = crc_table[3][crc & 255] ^ crc_table[2][crc >> 8 & 255] ^
              crc_table[1][crc >> 16 & 255] ^ crc_table[0][crc >> 24];
    }
    return ~crc == record->checksum;
}

/* The last record that starts at or before the position. A careful search steps over damage. */
static uint64_t bisect(const Run *run, uint64_t position, int careful)
{
    const Record *records = run->memory.buf;
    uint64_t low = 0, high = run->count;

    while (high - low > 1) {
        uint64_t middle = low + (high - low) / 2, probe = middle;
        while (careful && probe < high && !is_sound(&records[probe]))
            probe++;
        if (probe < high && (int64_t)(position - records[probe].segment.first) >= 0)
            low = probe;
        else
            high = middle;
    }
    return low;
}

static int locate(const void *finder, uint64_t number, uint64_t position, phcsync_place_ *place)
{
    Run *run = &((const Archive *)finder)->runs[number];
    const Record *records = run->memory.buf;
    uint64_t i = PHCSYNC_LOAD_(run->recent);

    if (!phcsync_enter_(&records[i].segment, position, 1, place))
        return 0;
    i = bisect(run, position, 0);
    if (phcsync_enter_(&records[i].segment, position, 1, place) || !is_sound(&records[i]))
        i = bisect(run, position, 1);
    __atomic_store_n(&run->recent, i, __ATOMIC_RELAXED);
    int refusal = phcsync_enter_(&records[i].segment, position, 1, place);
    if (refusal && i + 1 < run->count && !is_sound(&records[i + 1]))
        __atomic_store_n(&run->damaged, i + 2, __ATOMIC_RELAXED);
    return refusal;
}

static int archive_find(Finder *finder, uint64_t stamp, const int64_t *near_ns, phcsync_place_ *place)
{
    const Archive *self = (const Archive *)finder;
    phcsync_choice_ best = {UINT64_MAX, PHCSYNC_OUT_OF_RANGE, place};
    Py_ssize_t holder = -1;

    for (Py_ssize_t i = 0; i < self->run_count; i++) {
        const Run *run = &self->runs[i];
        uint64_t offset = (stamp - run->first) & run->wrap_mask;

        if (stamp - 1 >= run->stamp_mask || offset >= run->span)
            continue;
        if (near_ns)
            phcsync_offer_(locate, self, i, run->first, run->span, run->wrap_mask, stamp,
                           (uint64_t)*near_ns, &best);
        else if (holder >= 0 || run->span - offset - 1 > run->wrap_mask)
            return PHCSYNC_AMBIGUOUS;
        else
            holder = i;
    }
    if (holder < 0)
        return best.refusal;
    const Run *run = &self->runs[holder];
    return locate(self, holder, run->first + ((stamp - run->first) & run->wrap_mask), place);
}

static int read_run(PyObject *description, Run *run)
{
    if (!PyArg_ParseTuple(description, "y*KK", &run->memory, &run->stamp_mask, &run->wrap_mask))
        return -1;
    const Record *records = run->memory.buf;
    run->count = run->memory.len / sizeof(Record);
    if (!run->count || (uintptr_t)records % 8) {
        PyErr_SetString(PyExc_ValueError, "a run needs an aligned record");
        return -1;
    }
    const struct phcsync_segment_ *last = &records[run->count - 1].segment;
    run->first = records->segment.first;
    run->span = last->first + (uint32_t)last->span_epoch - run->first;
    return 0;
}

static PyObject *archive_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    PyObject *runs;

    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &runs))
        return NULL;
    if (!crc_table[0][1])
        make_crc_table();
    Archive *self = (Archive *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->finder.find = archive_find;
    if (!(self->runs = PyMem_Calloc(PyList_Size(runs), sizeof(Run))))
        PyErr_NoMemory();
    while (!PyErr_Occurred() && self->run_count < PyList_Size(runs)) {
        Run *run = &self->runs[self->run_count];
        if (read_run(PyList_GetItem(runs, self->run_count++), run) == 0)
            self->finder.wrap_mask = run->wrap_mask;
    }
    if (PyErr_Occurred())
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void archive_dealloc(Archive *self)
{
    for (Py_ssize_t i = 0; i < self->run_count; i++)
        PyBuffer_Release(&self->runs[i].memory);
    PyMem_Free(self->runs);
    free_object((PyObject *)self);
}

static PyObject *archive_damaged(Archive *self, PyObject *number)
{
    Py_ssize_t i = PyLong_AsSsize_t(number);

    if (i < 0 || i >= self->run_count)
        return PyErr_Format(PyExc_IndexError, "no such run");
    uint64_t damaged = PHCSYNC_LOAD_(self->runs[i].damaged);
    return damaged ? PyLong_FromUnsignedLong(damaged - 1) : Py_NewRef(Py_None);
}

static PyMethodDef archive_methods[] = {{"damaged", (PyCFunction)archive_damaged, METH_O}, {NULL}};

PyType_Spec archive_spec = {
    "phcsyncd.native._core.Archive", sizeof(Archive), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, archive_new},
                    {Py_tp_dealloc, archive_dealloc},
                    {Py_tp_methods, archive_methods},
                    {0}}};
