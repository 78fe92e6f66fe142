/* Archive: finds stamps in the runs of a history or an alignment.
 *
 * The arithmetic and the choice of wrap are those of include/phcsync/lookup.h. An archive
 * differs from shared memory in four ways:
 *
 * - No stamp is favoured for being recent. With no window, a value must be unique in the whole
 *   archive.
 * - The same segment may be stored twice, as when an export overlaps a day's file.
 * - A run whose records were lost gives no answer, but still competes for a stamp.
 * - The counter's width may not be known. */
#include "archive.h"

/* One occurrence of a stamp. Copies of a run give equal occurrences. */
typedef struct {
    Py_ssize_t epoch_id;
    uint64_t position;
} Occurrence;

static int is_same(Occurrence a, Occurrence b)
{
    return a.epoch_id == b.epoch_id && a.position == b.position;
}

/* Returns the wrap mask to use for a stamp in a run. A counter of unknown width is at least as
 * wide as the stamp. It is assumed to be no wider, which finds every wrap that it could have
 * had. */
static uint64_t mask_for(const Run *run, uint64_t stamp)
{
    return run->is_width_known ? run->wrap_mask
                               : run->wrap_mask & UINT64_MAX >> __builtin_clzll(stamp);
}

/* Returns whether the counter may have shown the stamp in this run, in any wrap. */
static int run_contains(const Run *run, uint64_t stamp)
{
    return stamp - 1 < run->stamp_mask && ((stamp - run->first) & mask_for(run, stamp)) < run->span;
}

/* Limits a valid range to the stamps for which run_contains and mask_for give the same results. */
static void clip_range_to_run(const Run *run, uint64_t stamp, phcsync_valid_range_ *range)
{
    uint64_t mask = mask_for(run, stamp), top_bit = 1ULL << (63 - __builtin_clzll(stamp));

    phcsync_clip_range_(range, stamp, run->first, mask);
    phcsync_clip_range_(range, stamp, run->first + run->span, mask);
    phcsync_clip_range_(range, stamp, run->stamp_mask + 1, UINT64_MAX);
    if (!run->is_width_known)
        phcsync_clip_range_(range, stamp, top_bit, top_bit - 1);
}

/* Returns whether a position certainly has this stamp. If the counter's width is not known, that
 * is true only of the position that equals the stamp. */
static int is_certain(const Run *run, uint64_t stamp, uint64_t position)
{
    return run->is_width_known || position == stamp;
}

/* The phcsync_locator_ of an Archive. A run whose records were lost gives OUT_OF_RANGE, with a
 * rough time. */
int locate_in_archive(const void *finder, uint64_t number, uint64_t position,
                      phcsync_location_ *location)
{
    StoredRun *stored = ((const Archive *)finder)->runs[number].stored;

    if (stored->count)
        return locate_in_file(stored, position, location);
    phcsync_locate_in_segment_(&stored->first, position, 1, location);
    location->before = location->offset;
    location->after = stored->span - location->offset - 1;
    return PHCSYNC_OUT_OF_RANGE;
}

/* Looks up a stamp with no window, and returns a refusal. The stamp is AMBIGUOUS if a run with
 * records contains it and the counter can have shown it more than once in all the runs and gaps. */
static int find_unique(Archive *self, uint64_t stamp, phcsync_location_ *location,
                       phcsync_valid_range_ *range)
{
    Occurrence previous = {-1, 0};
    int refusal = PHCSYNC_OUT_OF_RANGE, has_records = 0, is_repeated = 0;

    for (const struct phcsync_gap_ *gap = self->gaps; gap < self->gaps + self->gap_count; gap++)
        if (!phcsync_needs_window_(gap))
            is_repeated |= phcsync_counts_back_(gap->first, gap->span, self->finder.wrap_mask,
                                                stamp, range) < gap->span;
    for (Py_ssize_t i = 0; i < self->run_count; i++) {
        const Run *run = &self->runs[i];
        if (!run_contains(run, stamp))
            continue;
        uint64_t mask = mask_for(run, stamp), offset = (stamp - run->first) & mask;
        Occurrence here = {run->epoch_id, run->first + offset};

        is_repeated |=
            run->span - offset - 1 > mask || (previous.epoch_id >= 0 && !is_same(here, previous));
        has_records |= run->stored->count > 0;
        if (is_repeated && has_records)
            return PHCSYNC_AMBIGUOUS;
        previous = here;
        if (refusal && is_certain(run, stamp, here.position)) {
            refusal = locate_in_archive(self, i, here.position, location);
            self->found_run = run;
            phcsync_narrow_range_(range, location->before, location->after);
        }
    }
    return refusal;
}

/* Returns how far near_ns is from a range of times, or 0 if it is inside. */
static uint64_t distance_from(int64_t since_ns, int64_t until_ns, int64_t near_ns)
{
    return phcsync_distance_(phcsync_clamp_(near_ns, since_ns, until_ns), near_ns);
}

/* Returns the least distance from near_ns at which a run of unknown width could have shown the
 * stamp, given that the search found no candidate in it. A counter that is wider than mask_for
 * assumes may have shown the stamp more than half of the assumed wrap away. */
static uint64_t least_distance_if_wider(const Run *run, uint64_t stamp, int64_t near_ns)
{
    const struct phcsync_segment_ *line = &run->stored->first;
    uint64_t end_ns = line->time_ns + phcsync_scale_(run->span, line->rate);
    uint64_t distance_ns = distance_from((int64_t)line->time_ns, (int64_t)end_ns, near_ns);
    uint64_t half_wrap_ns = phcsync_scale_(mask_for(run, stamp) / 2, line->rate);

    return distance_ns > half_wrap_ns ? distance_ns : half_wrap_ns;
}

/* Adds the candidates of all the runs and gaps to the selection. Each run is first searched by
 * itself, so that its best candidate can be added under the run's epoch, by which copies are
 * recognised. */
static void search(Archive *self, uint64_t stamp, const phcsync_window_ *window,
                   phcsync_selection_ *best, phcsync_valid_range_ *range)
{
    uint64_t wider_distance_ns = UINT64_MAX;

    for (Py_ssize_t i = 0; i < self->run_count; i++) {
        const Run *run = &self->runs[i];
        phcsync_location_ found;
        phcsync_selection_ in_run = phcsync_empty_selection_(&found);

        if (!run_contains(run, stamp))
            continue;
        phcsync_search_run_(&(phcsync_run_source_){locate_in_archive, self, i, run->first,
                                                   run->span, mask_for(run, stamp)},
                            window, stamp, &in_run, range);
        if (in_run.distance_ns == UINT64_MAX) {
            if (!run->is_width_known && window->rule == PHCSYNC_NEAREST_)
                wider_distance_ns = phcsync_min_(
                    wider_distance_ns, least_distance_if_wider(run, stamp, window->near_ns));
            continue;
        }
        int refusal = is_certain(run, stamp, phcsync_position_(&found)) ? in_run.refusal
                                                                        : PHCSYNC_OUT_OF_RANGE;

        best->has_conflict |= in_run.has_conflict;
        best->has_time |= in_run.has_time && in_run.has_conflict;
        if (phcsync_add_candidate_(best, run->epoch_id, &found, refusal, in_run.distance_ns, range))
            self->found_run = run;
    }
    for (const struct phcsync_gap_ *gap = self->gaps; gap < self->gaps + self->gap_count; gap++)
        phcsync_search_gap_(gap, self->finder.wrap_mask, window, stamp, best, range);
    best->gap_distance_ns = phcsync_min_(best->gap_distance_ns, wider_distance_ns);
}

/* Returns the intersection of a lookup's window and the archive's own, for which it may use
 * `both`. Returns NULL if there is neither. */
static const phcsync_window_ *intersect_window(const Archive *self, const phcsync_window_ *asked,
                                               phcsync_window_ *both)
{
    if (!self->has_window)
        return asked;
    *both =
        asked ? *asked : (phcsync_window_){INT64_MIN, INT64_MAX, self->since_ns, PHCSYNC_UNIQUE_};
    both->since_ns = both->since_ns < self->since_ns ? self->since_ns : both->since_ns;
    both->until_ns = both->until_ns > self->until_ns ? self->until_ns : both->until_ns;
    both->near_ns = phcsync_clamp_(both->near_ns, both->since_ns, both->until_ns);
    return both;
}

/* Implements Finder.search. */
static void archive_search(Finder *finder, uint64_t stamp, const phcsync_window_ *window,
                           phcsync_selection_ *best)
{
    phcsync_window_ both;

    if (stamp)
        search((Archive *)finder, stamp, intersect_window((Archive *)finder, window, &both), best,
               NULL);
}

/* Looks up a stamp as if it had only one reading, and returns a refusal. */
static int find_plain(Archive *self, uint64_t stamp, const phcsync_window_ *window,
                      phcsync_location_ *location, phcsync_valid_range_ *range)
{
    phcsync_selection_ best = phcsync_empty_selection_(location);
    phcsync_window_ both;
    int refusal;

    phcsync_init_range_(range, stamp, UINT64_MAX);
    if ((window = intersect_window(self, window, &both))) {
        search(self, stamp, window, &best, range);
        refusal = phcsync_selection_status_(window, &best, range);
    } else {
        refusal = find_unique(self, stamp, location, range);
    }
    for (Py_ssize_t i = 0; range && !refusal && i < self->run_count; i++)
        clip_range_to_run(&self->runs[i], stamp, range);
    if (refusal != PHCSYNC_OUT_OF_RANGE || stamp - 1 >= self->stamp_mask)
        return refusal;
    /* A stamp that a segment covers, but outside the window, is OUT_OF_RANGE and not
     * `uncovered`. */
    if (window && window->rule == PHCSYNC_UNIQUE_) {
        best = phcsync_empty_selection_(location);
        search(self, stamp,
               &(phcsync_window_){INT64_MIN, INT64_MAX, window->near_ns, PHCSYNC_NEAREST_}, &best,
               NULL);
    }
    return best.refusal ? self->uncovered : refusal;
}

/* The arguments of a lookup, for find_reading. */
typedef struct {
    Archive *archive;
    const phcsync_window_ *window;
} ReadingSearch;

/* The phcsync_reading_finder_ of an Archive. */
static int find_reading(void *arguments, uint64_t reading, const phcsync_location_ *beside,
                        phcsync_location_ *location)
{
    const ReadingSearch *asked = arguments;

    if (!beside)
        return find_plain(asked->archive, reading, asked->window, location, NULL);

    phcsync_window_ window = phcsync_window_beside_(beside);
    phcsync_selection_ best = phcsync_empty_selection_(location);

    search(asked->archive, reading, &window, &best, NULL);
    return phcsync_selection_status_(&window, &best, NULL);
}

/* Implements Finder.find. It ignores the pair, because all stored answers are final.
 *
 * A card may have been replaced by another kind in the same slot, so a stamp has only one reading
 * if that lies in a run of the other kind. */
static int archive_find(Finder *finder, uint64_t stamp, const phcsync_window_ *window,
                        const phcsync_pair_ *pair, phcsync_location_ *location,
                        phcsync_valid_range_ *range)
{
    Archive *self = (Archive *)finder;
    int refusal = find_plain(self, stamp, window, location, range);

    if (finder->may_lack_carry && phcsync_is_at_carry_(stamp) && stamp <= self->carry_mask &&
        (refusal || self->found_run->may_lack_carry)) {
        phcsync_narrow_range_(range, 0, 0);
        refusal = phcsync_span_readings_(find_reading, &(ReadingSearch){self, window}, stamp,
                                         self->carry_mask, location);
    }
    if (!refusal)
        finder->boot = self->found_run->boot;
    return refusal;
}

/* Parses an ArchiveRun. Returns 0 with an exception set if it is malformed. */
static int read_run(PyObject *fields, Run *run, StoredRun *stored)
{
    const char *first, *last;
    Py_ssize_t first_bytes, last_bytes;

    if (!PyArg_ParseTuple(fields, "y#y#KKKpnyiKKHp", &first, &first_bytes, &last, &last_bytes,
                          &run->span, &run->stamp_mask, &run->wrap_mask, &run->is_width_known,
                          &run->epoch_id, &stored->path, &stored->fd, &stored->offset,
                          &stored->count, &run->boot, &run->may_lack_carry))
        return 0;
    if (first_bytes != sizeof stored->first || last_bytes != sizeof stored->last) {
        PyErr_SetString(PyExc_ValueError, "a run's ends must be packed segments");
        return 0;
    }
    memcpy(&stored->first, first, sizeof stored->first);
    memcpy(&stored->last, last, sizeof stored->last);
    stored->recent.segment = stored->first;
    stored->span = run->span;
    run->first = stored->first.first;
    run->stored = stored;
    return 1;
}

/* Points a run at its records in a buffer, and indexes their blocks. Returns 0 with an exception
 * set if they do not lie within the buffer. */
static int attach_records(StoredRun *stored, const char *in_memory, uint64_t in_memory_bytes)
{
    if (stored->offset > in_memory_bytes ||
        stored->count > (in_memory_bytes - stored->offset) / sizeof(Record) ||
        (uintptr_t)(in_memory + stored->offset) % _Alignof(Record)) {
        PyErr_SetString(PyExc_ValueError, "a run's records must lie within the buffer, aligned");
        return 0;
    }
    stored->in_memory = (const Record *)(in_memory + stored->offset);
    for (uint64_t i = 0; i < stored->count; i += BLOCK_RECORDS)
        stored->block_starts[i / BLOCK_RECORDS] =
            stored->in_memory[i].segment.first - stored->first.first;
    return 1;
}

/* Allocates the archive's tables, and fills them from the constructor's arguments. Returns 0
 * with an exception set on failure. */
static int read_arguments(Archive *self, PyObject *runs, PyObject *gaps, const char *in_memory,
                          size_t in_memory_bytes)
{
    self->run_count = PyTuple_Size(runs);
    self->gap_count = PyBytes_Size(gaps) / sizeof *self->gaps;
    self->runs = PyMem_Calloc(self->run_count, sizeof(Run));
    self->stored = PyMem_Calloc(self->run_count, sizeof(StoredRun));
    self->gaps = PyMem_Calloc(self->gap_count, sizeof *self->gaps);
    self->cache = in_memory ? NULL : PyMem_Calloc(CACHED_BLOCKS, sizeof(Block));
    if (!self->runs || !self->stored || !self->gaps || !(in_memory || self->cache)) {
        PyErr_NoMemory();
        return 0;
    }
    for (Py_ssize_t i = 0, key = 0; i < self->run_count; i++) {
        StoredRun *stored = &self->stored[i];
        if (!read_run(PyTuple_GetItem(runs, i), &self->runs[i], stored))
            return 0;
        if (self->runs[i].may_lack_carry && self->runs[i].is_width_known) {
            self->finder.may_lack_carry = 1;
            self->carry_mask |= self->runs[i].wrap_mask;
        }
        size_t blocks = (stored->count + BLOCK_RECORDS - 1) / BLOCK_RECORDS;
        stored->cache = self->cache;
        stored->first_key = key;
        key += blocks;
        if (!(stored->block_starts = PyMem_Calloc(blocks, sizeof(uint64_t)))) {
            PyErr_NoMemory();
            return 0;
        }
        if (in_memory && !attach_records(stored, in_memory, in_memory_bytes))
            return 0;
    }
    memcpy(self->gaps, PyBytes_AsString(gaps), self->gap_count * sizeof *self->gaps);
    return 1;
}

/* Creates an Archive. _core.pyi documents the arguments. */
static PyObject *archive_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    PyObject *runs, *gaps, *owner;
    unsigned long long wrap_mask, stamp_mask = 0;
    const char *in_memory = NULL;
    Py_ssize_t in_memory_bytes = 0;
    int uncovered = PHCSYNC_OUT_OF_RANGE;

    if (!PyArg_ParseTuple(args, "O!O!KO|y#iK", &PyTuple_Type, &runs, &PyBytes_Type, &gaps,
                          &wrap_mask, &owner, &in_memory, &in_memory_bytes, &uncovered,
                          &stamp_mask))
        return NULL;
    Archive *self = (Archive *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->finder.find = archive_find;
    self->finder.search = archive_search;
    self->finder.invert = archive_invert;
    self->finder.wrap_mask = wrap_mask;
    self->uncovered = uncovered;
    self->stamp_mask = stamp_mask;
    self->arguments = Py_NewRef(args);
    if (!read_arguments(self, runs, gaps, in_memory, in_memory_bytes))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void archive_dealloc(Archive *self)
{
    for (size_t i = 0; self->cache && i < CACHED_BLOCKS; i++)
        free(self->cache[i].records);
    for (Py_ssize_t i = 0; self->stored && i < self->run_count; i++)
        PyMem_Free(self->stored[i].block_starts);
    free(self->sections);
    PyMem_Free(self->cache);
    PyMem_Free(self->gaps);
    PyMem_Free(self->stored);
    PyMem_Free(self->runs);
    Py_XDECREF(self->arguments);
    free_object((PyObject *)self);
}

/* Archive.take_corruption: returns and clears one fault that a lookup has met, or returns None. */
static PyObject *archive_take_corruption(Archive *self, PyObject *unused)
{
    for (Py_ssize_t i = 0; i < self->run_count; i++) {
        StoredRun *stored = &self->stored[i];
        uint64_t corrupt = stored->corrupt;

        if (stored->has_changed) {
            stored->has_changed = 0;
            return Py_BuildValue("nO", i, Py_None);
        }
        if (corrupt) {
            stored->corrupt = 0;
            return Py_BuildValue("nK", i, (unsigned long long)corrupt - 1);
        }
    }
    Py_RETURN_NONE;
}

/* Archive.limit: sets the window that applies to all later lookups of stamps. */
static PyObject *archive_limit(Archive *self, PyObject *args)
{
    self->has_window = PyArg_ParseTuple(args, "ll", &self->since_ns, &self->until_ns);
    return self->has_window ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef archive_methods[] = {
    {"limit", (PyCFunction)archive_limit, METH_VARARGS},
    {"take_corruption", (PyCFunction)archive_take_corruption, METH_NOARGS},
    {NULL}};

PyType_Spec archive_spec = {"phcsyncd.native._core.Archive", sizeof(Archive), 0, Py_TPFLAGS_DEFAULT,
                            (PyType_Slot[]){{Py_tp_new, archive_new},
                                            {Py_tp_dealloc, archive_dealloc},
                                            {Py_tp_methods, archive_methods},
                                            {0}}};
