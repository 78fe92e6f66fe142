/* The writer's side of shared memory: the seqlock's stores, and the renewal of a live line.
 *
 * Python has no atomics or fences, so every store that a reader may see is made here. Each
 * function writes to a list of files, because the clocks that share a counter have one file each,
 * with the same contents. shm/seqlock.py describes the protocol.
 *
 * LineMonitor takes the bursts that only confirm the published line. model/corridor.py explains
 * its terms, and supplies its constants. */
#include "native.h"

#include <math.h>

/* ---- Lists of mapped files ---- */

typedef struct {
    Py_ssize_t count;
    Py_ssize_t least_bytes; /* the size of the shortest file */
    Py_buffer *each;
} Files;

static void release_files(Files *files)
{
    while (files->count)
        PyBuffer_Release(&files->each[--files->count]);
    PyMem_Free(files->each);
    files->each = NULL;
}

/* Gets the writable buffer of each item of a sequence. Returns 0, or -1 with an exception set. */
static int get_files(PyObject *sequence, Files *files)
{
    Py_ssize_t count = PySequence_Size(sequence);

    *files = (Files){0, PY_SSIZE_T_MAX, NULL};
    if (count < 0)
        return -1;
    if (!(files->each = PyMem_New(Py_buffer, count))) {
        PyErr_NoMemory();
        return -1;
    }
    while (files->count < count) {
        Py_buffer *file = &files->each[files->count];
        PyObject *item = PySequence_GetItem(sequence, files->count);
        int error = !item || PyObject_GetBuffer(item, file, PyBUF_WRITABLE);

        Py_XDECREF(item);
        if (error) {
            release_files(files);
            return -1;
        }
        files->least_bytes = Py_MIN(files->least_bytes, file->len);
        files->count++;
    }
    return 0;
}

/* Returns whether `size` bytes at `offset` are whole words, and lie within `limit` bytes. */
static int are_words_within(Py_ssize_t offset, Py_ssize_t size, Py_ssize_t limit)
{
    return (offset | size) >= 0 && (offset | size) % 8 == 0 && size <= limit - offset;
}

/* ---- The seqlock ---- */

/* Issues a release fence, and then stores whole words atomically.
 *
 * The fence orders all earlier stores before these. So an update's data is visible before the
 * sequence that announces it, and that sequence before the data that later overwrites the other
 * copy. */
static void store_fenced(void *to, const void *from, size_t bytes)
{
    __atomic_thread_fence(__ATOMIC_RELEASE);
    for (size_t at = 0; at < bytes; at += 8) {
        uint64_t word;
        memcpy(&word, (const char *)from + at, 8);
        __atomic_store_n((uint64_t *)((char *)to + at), word, __ATOMIC_RELAXED);
    }
}

/* Part of a new state: its offset within the state, and its data. */
typedef struct {
    size_t offset, bytes;
    const void *data;
} StatePart;

enum { MAX_PARTS = 4 };

/* In each file, stores the parts in the copy of the state that readers are not using, and then
 * makes that copy current. */
static void publish(const Files *files, size_t state_offset, size_t state_bytes,
                    const StatePart *parts, Py_ssize_t part_count)
{
    for (Py_ssize_t i = 0; i < files->count; i++) {
        struct phcsync_header_ *header = files->each[i].buf;
        uint64_t sequence = header->sequence + 1;
        char *state = (char *)header + state_offset + sequence % 2 * state_bytes;

        for (const StatePart *part = parts; part < parts + part_count; part++)
            store_fenced(state + part->offset, part->data, part->bytes);
        store_fenced(&header->sequence, &sequence, sizeof sequence);
    }
}

/* Returns whether every file has room for a sequence, and for two copies of a state after it. */
static int have_room(const Files *files, Py_ssize_t state_offset, Py_ssize_t state_bytes)
{
    return state_offset > (Py_ssize_t)offsetof(struct phcsync_header_, sequence) &&
           are_words_within(state_offset, state_bytes, files->least_bytes) &&
           are_words_within(state_offset + state_bytes, state_bytes, files->least_bytes);
}

static PyObject *store_words(PyObject *module, PyObject *args)
{
    PyObject *sequence;
    Py_buffer data;
    Py_ssize_t offset;
    Files files;

    if (!PyArg_ParseTuple(args, "Ony*", &sequence, &offset, &data))
        return NULL;
    if (!get_files(sequence, &files) && !are_words_within(offset, data.len, files.least_bytes))
        PyErr_SetString(PyExc_ValueError, "store outside the file");
    for (Py_ssize_t i = 0, count = PyErr_Occurred() ? 0 : files.count; i < count; i++)
        store_fenced((char *)files.each[i].buf + offset, data.buf, data.len);
    release_files(&files);
    PyBuffer_Release(&data);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *publish_state(PyObject *module, PyObject *args)
{
    PyObject *sequence, *items;
    Py_ssize_t state_offset, state_bytes, count = 0, offset;
    Py_buffer buffers[MAX_PARTS];
    StatePart parts[MAX_PARTS];
    Files files;

    if (!PyArg_ParseTuple(args, "OnnO", &sequence, &state_offset, &state_bytes, &items) ||
        get_files(sequence, &files))
        return NULL;
    Py_ssize_t wanted = PySequence_Size(items);
    int is_valid = wanted <= MAX_PARTS && have_room(&files, state_offset, state_bytes);
    while (is_valid && count < wanted) {
        PyObject *item = PySequence_GetItem(items, count);
        is_valid = item && PyArg_Parse(item, "(ny*)", &offset, &buffers[count]);
        Py_XDECREF(item);
        if (is_valid) {
            parts[count] = (StatePart){offset, buffers[count].len, buffers[count].buf};
            is_valid = are_words_within(offset, buffers[count++].len, state_bytes);
        }
    }
    if (!PyErr_Occurred() && is_valid)
        publish(&files, state_offset, state_bytes, parts, count);
    else if (!PyErr_Occurred())
        PyErr_SetString(PyExc_ValueError, "store outside the state");
    while (count)
        PyBuffer_Release(&buffers[--count]);
    release_files(&files);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* Python's load_words: loads whole words from a mapped file atomically, and then issues an
 * acquire fence, which orders these loads before all later ones. */
static PyObject *load_fenced(PyObject *module, PyObject *args)
{
    Py_buffer file;
    Py_ssize_t offset, size;

    if (!PyArg_ParseTuple(args, "y*nn", &file, &offset, &size))
        return NULL;
    PyObject *data = are_words_within(offset, size, file.len)
                         ? PyBytes_FromStringAndSize(NULL, size)
                         : PyErr_Format(PyExc_ValueError, "load outside the file");
    if (data)
        load_words(PyBytes_AsString(data), (const char *)file.buf + offset, size);
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    PyBuffer_Release(&file);
    return data;
}

PyMethodDef writer_functions[] = {{"store_words", store_words, METH_VARARGS, NULL},
                                  {"publish_state", publish_state, METH_VARARGS, NULL},
                                  {"load_words", load_fenced, METH_VARARGS, NULL},
                                  {NULL}};

/* ---- Quiet bursts ---- */

#define RATE_ONE ((double)(1ULL << PHCSYNC_RATE_BITS_))

/* A StageCorridor. The fields from deviation_ns on describe the newest quiet burst. */
typedef struct {
    double sigma_ns, tolerance_ns, shift_weight, usual_half_width_ns, usual_jitter_ns;
    double deviation_ns, error_ns, jitter_ns, chord_jitter_ppb, chord_ppb, chord_change_ppb;
    double shift_ns; /* the moving average of the deviations, by which the line is moved */
} Stage;

/* What one burst measured of a stage: its deviation from the line is in [low_ns, high_ns]. */
typedef struct {
    double low_ns, high_ns;
    double middle_ns;     /* the best estimate of the deviation, */
    double half_width_ns; /* its error bound, */
    double spread_ns;     /* and the width by which its delay is judged, halved */
} Measured;

typedef struct {
    PyObject_HEAD
    Files files;
    size_t state_offset, state_bytes;
    uint64_t wrap_mask;
    /* The Corridor. */
    Stage counter, system;
    long long until_raw_ns, least_interval_ns, most_interval_ns;
    double half_tick_ns, fixed_ns, margin_ppb;
    unsigned long long unique_counts;
    /* What the model published. Renewals are computed from these, so rounding never adds up. */
    struct phcsync_segment_ line;
    uint64_t growth, system_ns, system_growth;
    int64_t raw_ns;
    /* The state as last published, how many bytes of it precede the provisional segments, and how
     * many of those segments the copy that is not in use already has. */
    size_t head_bytes;
    uint64_t stored_segments, next_stored_segments;
    struct phcsync_state_ state;
} LineMonitor;

/* Parses a tuple of `count` integers, modulo 2^64. Returns 0, or -1 with an exception set. */
static int parse_integers(PyObject *sequence, Py_ssize_t index, uint64_t *values, int count)
{
    PyObject *tuple = PySequence_GetItem(sequence, index), *item;

    for (int i = 0; tuple && i < count && (item = PyTuple_GetItem(tuple, i)); i++)
        values[i] = PyLong_AsUnsignedLongLongMask(item);
    Py_XDECREF(tuple);
    return PyErr_Occurred() ? -1 : 0;
}

/* Returns the system line's time at an instant of RAW, less its time at the model's sample. */
static double system_line_ns(const LineMonitor *self, uint64_t raw_ns)
{
    return (double)(int64_t)(raw_ns - self->raw_ns) * ((double)self->state.system_rate / RATE_ONE);
}

/* Measures CLOCK_REALTIME against the system line, as SystemStage does, and sets *raw_ns to the
 * instant of the middle pair. Returns whether the pairs agree. */
static int measure_system(const LineMonitor *self, PyObject *pairs, double pair_ns,
                          Measured *found, int64_t *raw_ns)
{
    Py_ssize_t count = PySequence_Size(pairs);
    uint64_t pair[2];

    *found = (Measured){-INFINITY, INFINITY};
    for (Py_ssize_t i = 0; i < count; i++) {
        if (parse_integers(pairs, i, pair, 2))
            return 0;
        double deviation_ns =
            (double)(int64_t)(pair[1] - self->system_ns) - system_line_ns(self, pair[0]);
        found->low_ns = fmax(found->low_ns, deviation_ns - pair_ns);
        found->high_ns = fmin(found->high_ns, deviation_ns + pair_ns);
        found->middle_ns += deviation_ns / count;
        if (i == count / 2)
            *raw_ns = (int64_t)pair[0];
    }
    found->half_width_ns = found->spread_ns =
        fmax(found->middle_ns - found->low_ns, found->high_ns - found->middle_ns) + 1;
    return count > 0 && found->low_ns <= found->high_ns;
}

/* Measures the counter against the live line, as EpochOrigin.measure does, and sets *stamp to
 * the middle reading's value. Returns whether every reading is valid and they all agree. */
static int measure_counter(const LineMonitor *self, PyObject *readings, int64_t raw_ns,
                           Measured *found, uint64_t *stamp)
{
    Py_ssize_t count = PySequence_Size(readings);
    const double start_ns = (double)(int64_t)(self->line.time_ns - self->system_ns);
    uint64_t reading[3];
    int64_t projected_ns = 0;

    *found = (Measured){-INFINITY, INFINITY, 0, INFINITY};
    for (Py_ssize_t i = 0; i < count; i++) {
        if (parse_integers(readings, i, reading, 3))
            return 0;
        uint64_t before_ns = reading[0], value = reading[1] & self->wrap_mask,
                 after_ns = reading[2], counts = (value - self->line.first) & self->wrap_mask;
        if (!value || value == self->wrap_mask || (int64_t)(after_ns - before_ns) < 0)
            return 0;
        double line_ns = start_ns + (double)counts * ((double)self->line.rate / RATE_ONE);
        /* RAW rounds down, so the bracket may end a nanosecond later than it says. */
        double low_ns = line_ns - self->half_tick_ns - system_line_ns(self, after_ns + 1),
               high_ns = line_ns + self->half_tick_ns - system_line_ns(self, before_ns);
        found->low_ns = fmax(found->low_ns, low_ns);
        found->high_ns = fmin(found->high_ns, high_ns);
        found->half_width_ns = fmin(found->half_width_ns, (high_ns - low_ns) / 2);
        projected_ns = Py_MAX(projected_ns, Py_MAX(raw_ns - (int64_t)before_ns,
                                                   (int64_t)after_ns - raw_ns));
        if (i == count / 2)
            *stamp = reading[1];
    }
    found->middle_ns = (found->low_ns + found->high_ns) / 2;
    found->spread_ns = (found->high_ns - found->low_ns) / 2;
    /* The readings stand for the sample's instant only as well as the line's rate is known. */
    found->half_width_ns += projected_ns * ((double)self->state.growth / self->line.rate);
    return count > 0 && found->low_ns <= found->high_ns &&
           projected_ns < self->least_interval_ns / 8 && *stamp != self->state.newest_stamp;
}

/* Returns a stage as it is after a measurement that ends an interval of length_s. */
static Stage next_stage(const Stage *last, const Measured *found, double length_s)
{
    Stage next = *last;

    next.deviation_ns = found->middle_ns;
    next.jitter_ns = fmax(found->spread_ns - last->usual_half_width_ns, 0);
    next.chord_jitter_ppb = (last->jitter_ns + next.jitter_ns) / length_s;
    next.chord_ppb = (next.deviation_ns - last->deviation_ns) / length_s;
    next.chord_change_ppb = fabs(next.chord_ppb - last->chord_ppb);
    /* A delayed measurement has less weight, as in the model's filter. */
    double sigmas = fmax(next.jitter_ns - next.usual_jitter_ns, 0) / next.sigma_ns;
    double weight = next.shift_weight / (1 + sigmas * sigmas);
    next.shift_ns += weight * (next.deviation_ns - last->shift_ns);
    next.error_ns = fabs(next.deviation_ns - next.shift_ns) + found->half_width_ns;
    return next;
}

/* Returns whether a stage's newest measurement is where the line and its last shift put it. */
static int is_in_corridor(const Stage *last, const Stage *next)
{
    return fabs(next->deviation_ns - last->shift_ns) <= hypot(next->tolerance_ns, next->jitter_ns);
}

/* Returns a stage's rate-change term for the interval from `last` to `next`, over its length. */
static double rate_change_ppb(const Stage *last, const Stage *next)
{
    return fmax(next->chord_change_ppb + last->chord_jitter_ppb, last->chord_change_ppb);
}

/* Returns how far the newest chord allows a stage's rate to be from the line's, beyond the skew
 * that the model published. */
static double extra_skew_ppb(const Stage *stage)
{
    return fabs(stage->chord_ppb) + stage->chord_jitter_ppb;
}

/* Returns a bound for the errors of both stages, with 3 ns for rounding the line's new start,
 * its shift and the slope up to there. */
static double bound_ns(const LineMonitor *self, const Stage *counter, const Stage *system)
{
    return counter->error_ns + system->error_ns + self->fixed_ns + 3;
}

/* Moves the live line's start to a quiet burst, and adds the provisional segment up to there.
 * Returns 0, with the state unchanged, if that segment can't be stored. */
static int move_line(LineMonitor *self, int64_t raw_ns, uint64_t stamp, const Stage *counter,
                     const Stage *system)
{
    struct phcsync_state_ *state = &self->state;
    const struct phcsync_segment_ *line = &self->line;
    const double since_ns = system_line_ns(self, raw_ns), rate = (double)line->rate;
    const double length_s = (raw_ns - (int64_t)state->newest_raw_ns) * 1e-9;
    const double along_ns = since_ns - (int64_t)(line->time_ns - self->system_ns);
    const uint64_t counts = (uint64_t)fmax(along_ns * RATE_ONE / rate, 0);
    const uint64_t span = line->first + counts - state->live.first;
    const int64_t shift_ns = llround(system->shift_ns - counter->shift_ns);
    const int64_t time_ns = line->time_ns + phcsync_scale_(counts, line->rate) + shift_ns;

    if (span - 1 >= UINT32_MAX || time_ns <= (int64_t)state->live.time_ns ||
        state->provisional_count >= PHCSYNC_MAX_PROVISIONAL_)
        return 0;

    struct phcsync_segment_ *segment = &state->provisional[state->provisional_count++];
    double change_ppb =
        rate_change_ppb(&self->counter, counter) + rate_change_ppb(&self->system, system);
    *segment = state->live;
    segment->span_epoch |= span;
    segment->rate =
        (uint64_t)(((phcsync_u128_)(time_ns - segment->time_ns) << PHCSYNC_RATE_BITS_) / span);
    segment->bound_ns = (uint64_t)ceil(
        fmax(bound_ns(self, &self->counter, &self->system), bound_ns(self, counter, system)) +
        (change_ppb + self->margin_ppb) * length_s);

    double drift_ppb = state->drift_limit * (raw_ns - self->raw_ns) * 1e-9;
    double skew_ppb = extra_skew_ppb(counter) + extra_skew_ppb(system) + drift_ppb;
    state->live.first += span;
    state->live.time_ns = time_ns;
    state->live.bound_ns = (uint64_t)ceil(bound_ns(self, counter, system));
    state->growth = self->growth + (uint64_t)ceil(skew_ppb * 1e-9 * rate);
    state->system_growth =
        self->system_growth + (uint64_t)ceil(extra_skew_ppb(system) * 1e-9 * RATE_ONE);
    state->runs[0].span += span;
    uint64_t unique_counts = self->unique_counts - phcsync_min_(self->unique_counts, counts);
    state->unique_span = phcsync_min_(state->live_span, unique_counts);
    state->system_ns = self->system_ns + (uint64_t)llround(since_ns + system->shift_ns);
    state->newest_ns = state->system_ns;
    state->newest_raw_ns = (uint64_t)raw_ns;
    state->newest_stamp = stamp;
    return 1;
}

/* Publishes the monitor's state, storing only the provisional segments that are new to a copy. */
static void publish_renewal(LineMonitor *self)
{
    const struct phcsync_state_ *state = &self->state;
    const struct phcsync_segment_ *first = &state->provisional[self->stored_segments];
    const StatePart parts[] = {
        {0, self->head_bytes, state},
        {(const char *)first - (const char *)state,
         (state->provisional_count - self->stored_segments) * sizeof *first, first}};

    publish(&self->files, self->state_offset, self->state_bytes, parts, 2);
    self->stored_segments = self->next_stored_segments;
    self->next_stored_segments = state->provisional_count;
}

static PyObject *monitor_renew(LineMonitor *self, PyObject *const *args, Py_ssize_t count)
{
    Measured of_counter, of_system;
    int64_t raw_ns = 0;
    uint64_t stamp = 0;

    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "renew takes readings, pairs and pair_ns");
    double pair_ns = PyFloat_AsDouble(args[2]);
    int is_quiet = !PyErr_Occurred() &&
                   measure_system(self, args[1], pair_ns, &of_system, &raw_ns) &&
                   measure_counter(self, args[0], raw_ns, &of_counter, &stamp);
    int64_t length_ns = raw_ns - (int64_t)self->state.newest_raw_ns;

    if (PyErr_Occurred())
        return NULL;
    if (!is_quiet || raw_ns >= self->until_raw_ns || length_ns <= self->least_interval_ns ||
        length_ns >= self->most_interval_ns)
        Py_RETURN_FALSE;

    Stage counter = next_stage(&self->counter, &of_counter, length_ns * 1e-9),
          system = next_stage(&self->system, &of_system, length_ns * 1e-9);
    if (!is_in_corridor(&self->counter, &counter) || !is_in_corridor(&self->system, &system) ||
        !move_line(self, raw_ns, stamp, &counter, &system))
        Py_RETURN_FALSE;
    self->counter = counter;
    self->system = system;
    publish_renewal(self);
    Py_RETURN_TRUE;
}

/* Copies the current state of the first file. Returns whether it has a live line. */
static int load_state(LineMonitor *self)
{
    struct phcsync_state_ *state = &self->state;
    phcsync_clock clock;

    if (!self->files.count ||
        phcsync_attach_(&clock, self->files.each[0].buf, self->files.least_bytes))
        return 0;
    const struct phcsync_state_ *current = clock.states_[clock.header_->sequence & 1];
    uint64_t runs = phcsync_run_count_(current);
    if (!runs)
        return 0;
    self->state_offset = clock.header_->state_offset;
    self->state_bytes = clock.header_->state_bytes;
    self->wrap_mask = clock.wrap_mask_;
    uint64_t rows = phcsync_max_(runs, phcsync_gaps_end_(current, runs - 1));
    self->head_bytes = offsetof(struct phcsync_state_, runs) + rows * sizeof *state->runs;
    load_words(state, current, self->head_bytes);
    state->provisional_count = phcsync_min_(state->provisional_count, PHCSYNC_MAX_PROVISIONAL_);
    load_words(state->provisional, current->provisional,
               state->provisional_count * sizeof *state->provisional);
    self->next_stored_segments = state->provisional_count;
    self->line = state->live;
    self->growth = state->growth;
    self->system_ns = state->system_ns;
    self->system_growth = state->system_growth;
    self->raw_ns = (int64_t)state->newest_raw_ns;
    return state->ready && state->live.rate;
}

/* A converter for PyArg_ParseTuple, from a StageCorridor. */
static int parse_stage(PyObject *tuple, void *to)
{
    Stage *stage = to;

    return PyArg_Parse(tuple, "(ddddddddddd)", &stage->sigma_ns, &stage->tolerance_ns,
                       &stage->shift_weight, &stage->usual_half_width_ns, &stage->usual_jitter_ns,
                       &stage->deviation_ns, &stage->error_ns, &stage->jitter_ns,
                       &stage->chord_jitter_ppb, &stage->chord_ppb, &stage->chord_change_ppb);
}

static PyObject *monitor_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    LineMonitor *self = (LineMonitor *)PyType_GenericAlloc(type, 0);
    PyObject *files;

    if (self &&
        PyArg_ParseTuple(args, "O(O&O&LLLddd)K", &files, parse_stage, &self->counter, parse_stage,
                         &self->system, &self->until_raw_ns, &self->least_interval_ns,
                         &self->most_interval_ns, &self->half_tick_ns, &self->fixed_ns,
                         &self->margin_ppb, &self->unique_counts) &&
        !get_files(files, &self->files) && !load_state(self))
        PyErr_SetString(PyExc_ValueError, "the timeline has no live line");
    if (PyErr_Occurred())
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void monitor_dealloc(LineMonitor *self)
{
    release_files(&self->files);
    free_object((PyObject *)self);
}

static PyMethodDef monitor_methods[] = {
    {"renew", (PyCFunction)(void (*)(void))monitor_renew, METH_FASTCALL, NULL}, {NULL}};

PyType_Spec line_monitor_spec = {"phcsyncd.native._core.LineMonitor", sizeof(LineMonitor), 0,
                                 Py_TPFLAGS_DEFAULT,
                                 (PyType_Slot[]){{Py_tp_new, monitor_new},
                                                 {Py_tp_dealloc, monitor_dealloc},
                                                 {Py_tp_methods, monitor_methods},
                                                 {0}}};
