/* Archive: finds stamps in the runs of a history. The arithmetic and the choice of wrap are
 * phcsync.h's. What differs is that every wrap counts, that a segment may be there twice, and that
 * what was lost still competes for a stamp. */
#include "archive.h"

/* One moment at which the counter showed a stamp. Copies of a run give the same. */
typedef struct {
    Py_ssize_t epoch_id;
    uint64_t position;
} Moment;

static int is_same(Moment a, Moment b) { return a.epoch_id == b.epoch_id && a.position == b.position; }

/* A counter of unknown width is at least as wide as the stamp, and is taken to be no wider. That
 * finds every wrap that it could have had. */
static uint64_t mask_for(const Run *run, uint64_t stamp)
{
    return run->is_width_known ? run->wrap_mask : run->wrap_mask & UINT64_MAX >> __builtin_clzll(stamp);
}

static int holds(const Run *run, uint64_t stamp)
{
    return stamp - 1 < run->stamp_mask && ((stamp - run->first) & mask_for(run, stamp)) < run->span;
}

/* Keeps the leeway to the stamps of which `holds` and `mask_for` say the same. */
static void stop_at_edges(const Run *run, uint64_t stamp, phcsync_leeway_ *leeway)
{
    uint64_t mask = mask_for(run, stamp), top_bit = 1ULL << (63 - __builtin_clzll(stamp));

    phcsync_stop_at_(leeway, stamp, run->first, mask);
    phcsync_stop_at_(leeway, stamp, run->first + run->span, mask);
    phcsync_stop_at_(leeway, stamp, run->stamp_mask + 1, UINT64_MAX);
    if (!run->is_width_known)
        phcsync_stop_at_(leeway, stamp, top_bit, top_bit - 1);
}

/* Only a position that equals the stamp is the stamp's at every width. */
static int is_certain(const Run *run, uint64_t stamp, uint64_t position)
{
    return run->is_width_known || position == stamp;
}

int locate_in_archive(const void *finder, uint64_t number, uint64_t position, phcsync_place_ *place)
{
    StoredRun *stored = ((const Archive *)finder)->runs[number].stored;

    if (stored->count)
        return locate_in_file(stored, position, place);
    phcsync_enter_(&stored->first, position, 1, place);
    place->before = place->offset;
    place->after = stored->span - place->offset - 1;
    return PHCSYNC_OUT_OF_RANGE;
}

/* The window rule for a question with no window, which is about all that the host has recorded. */
static int find_unique(Archive *self, uint64_t stamp, phcsync_place_ *place, phcsync_leeway_ *leeway)
{
    Moment moment = {-1, 0};
    int refusal = PHCSYNC_OUT_OF_RANGE, is_kept = 0, is_repeated = 0;

    for (const struct phcsync_gap_ *gap = self->gaps; gap < self->gaps + self->gap_count; gap++)
        if (!phcsync_is_outside_(gap))
            is_repeated |= phcsync_back_(gap->first, gap->span, self->finder.wrap_mask, stamp, leeway) < gap->span;
    for (Py_ssize_t i = 0; i < self->run_count; i++) {
        const Run *run = &self->runs[i];
        if (!holds(run, stamp))
            continue;
        uint64_t mask = mask_for(run, stamp), offset = (stamp - run->first) & mask;
        Moment here = {run->epoch_id, run->first + offset};

        is_repeated |= run->span - offset - 1 > mask || (moment.epoch_id >= 0 && !is_same(here, moment));
        is_kept |= run->stored->count > 0;
        if (is_repeated && is_kept)
            return PHCSYNC_AMBIGUOUS;
        moment = here;
        if (refusal && is_certain(run, stamp, here.position)) {
            refusal = locate_in_archive(self, i, here.position, place);
            self->finder.boot = run->boot;
            phcsync_narrow_(leeway, place->before, place->after);
        }
    }
    return refusal;
}

static uint64_t apart_from(int64_t since_ns, int64_t until_ns, int64_t near_ns)
{
    return phcsync_apart_(phcsync_clamp_(near_ns, since_ns, until_ns), near_ns);
}

/* A counter wider than we took it to be may have shown the stamp farther off than half our wrap. */
static uint64_t least_apart_if_wider(const Run *run, uint64_t stamp, int64_t near_ns)
{
    const struct phcsync_segment_ *line = &run->stored->first;
    uint64_t end_ns = line->time_ns + phcsync_scale_(run->span, line->rate);
    uint64_t apart_ns = apart_from((int64_t)line->time_ns, (int64_t)end_ns, near_ns);
    uint64_t half_wrap_ns = phcsync_scale_(mask_for(run, stamp) / 2, line->rate);

    return apart_ns > half_wrap_ns ? apart_ns : half_wrap_ns;
}

static void search(Archive *self, uint64_t stamp, const phcsync_window_ *window, phcsync_choice_ *best,
                   phcsync_leeway_ *leeway)
{
    uint64_t wider_apart_ns = UINT64_MAX;

    for (Py_ssize_t i = 0; i < self->run_count; i++) {
        const Run *run = &self->runs[i];
        phcsync_place_ found;
        phcsync_choice_ offer = phcsync_no_choice_(&found);

        if (!holds(run, stamp))
            continue;
        phcsync_offer_(&(phcsync_wraps_){locate_in_archive, self, i, run->first, run->span, mask_for(run, stamp)},
                       window, stamp, &offer, leeway);
        if (offer.apart_ns == UINT64_MAX) {
            if (!run->is_width_known && window->rule == PHCSYNC_NEAREST_)
                wider_apart_ns = phcsync_min_(wider_apart_ns, least_apart_if_wider(run, stamp, window->near_ns));
            continue;
        }
        int refusal = is_certain(run, stamp, phcsync_position_(&found)) ? offer.refusal : PHCSYNC_OUT_OF_RANGE;

        best->has_rival |= offer.has_rival;
        best->has_time |= offer.has_time && offer.has_rival;
        if (phcsync_weigh_(best, run->epoch_id, &found, refusal, offer.apart_ns, leeway))
            self->finder.boot = run->boot;
    }
    for (const struct phcsync_gap_ *gap = self->gaps; gap < self->gaps + self->gap_count; gap++)
        phcsync_offer_gap_(gap, self->finder.wrap_mask, window, stamp, best, leeway);
    best->gap_apart_ns = phcsync_min_(best->gap_apart_ns, wider_apart_ns);
}

/* Limits a question's window to the archive's own. With neither, returns NULL. */
static const phcsync_window_ *limited(const Archive *self, const phcsync_window_ *asked, phcsync_window_ *both)
{
    if (!self->has_window)
        return asked;
    *both = asked ? *asked : (phcsync_window_){INT64_MIN, INT64_MAX, self->since_ns, PHCSYNC_ONLY_};
    both->since_ns = both->since_ns < self->since_ns ? self->since_ns : both->since_ns;
    both->until_ns = both->until_ns > self->until_ns ? self->until_ns : both->until_ns;
    both->near_ns = phcsync_clamp_(both->near_ns, both->since_ns, both->until_ns);
    return both;
}

static void archive_search(Finder *finder, uint64_t stamp, const phcsync_window_ *window, phcsync_choice_ *best)
{
    phcsync_window_ both;

    if (stamp)
        search((Archive *)finder, stamp, limited((Archive *)finder, window, &both), best, NULL);
}

/* All that a history holds is final, so there is nothing to check. */
static int archive_find(Finder *finder, uint64_t stamp, const phcsync_window_ *window, const phcsync_pair_ *pair,
                        phcsync_place_ *place, phcsync_leeway_ *leeway)
{
    Archive *self = (Archive *)finder;
    phcsync_choice_ best = phcsync_no_choice_(place);
    phcsync_window_ both;
    int refusal;

    phcsync_begin_leeway_(leeway, stamp, UINT64_MAX);
    if ((window = limited(self, window, &both))) {
        search(self, stamp, window, &best, leeway);
        refusal = phcsync_choose_(window, &best, leeway);
    } else {
        refusal = find_unique(self, stamp, place, leeway);
    }
    for (Py_ssize_t i = 0; leeway && !refusal && i < self->run_count; i++)
        stop_at_edges(&self->runs[i], stamp, leeway);
    if (refusal != PHCSYNC_OUT_OF_RANGE || stamp - 1 >= self->stamp_mask)
        return refusal;
    if (window && window->rule == PHCSYNC_ONLY_) { /* A stamp that only misses its window is still covered. */
        best = phcsync_no_choice_(place);
        search(self, stamp, &(phcsync_window_){INT64_MIN, INT64_MAX, window->near_ns, PHCSYNC_NEAREST_}, &best, NULL);
    }
    return best.refusal ? self->uncovered : refusal;
}

static int read_run(PyObject *fields, Run *run, StoredRun *stored)
{
    const char *first, *last;
    Py_ssize_t first_bytes, last_bytes;

    if (!PyArg_ParseTuple(fields, "y#y#KKKpnyiKKH", &first, &first_bytes, &last, &last_bytes, &run->span,
                          &run->stamp_mask, &run->wrap_mask, &run->is_width_known, &run->epoch_id,
                          &stored->path, &stored->fd, &stored->offset, &stored->count, &run->boot))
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

static int hold(StoredRun *stored, const char *held, uint64_t held_bytes)
{
    if (stored->offset > held_bytes || stored->count > (held_bytes - stored->offset) / sizeof(Record) ||
        (uintptr_t)(held + stored->offset) % _Alignof(Record)) {
        PyErr_SetString(PyExc_ValueError, "a run's records must lie within those that are held, aligned");
        return 0;
    }
    stored->held = (const Record *)(held + stored->offset);
    for (uint64_t i = 0; i < stored->count; i += BLOCK_RECORDS)
        stored->block_starts[i / BLOCK_RECORDS] = stored->held[i].segment.first - stored->first.first;
    return 1;
}

static int read_arguments(Archive *self, PyObject *runs, PyObject *gaps, const char *held, size_t held_bytes)
{
    self->run_count = PyTuple_Size(runs);
    self->gap_count = PyBytes_Size(gaps) / sizeof *self->gaps;
    self->runs = PyMem_Calloc(self->run_count, sizeof(Run));
    self->stored = PyMem_Calloc(self->run_count, sizeof(StoredRun));
    self->gaps = PyMem_Calloc(self->gap_count, sizeof *self->gaps);
    self->cache = held ? NULL : PyMem_Calloc(CACHED_BLOCKS, sizeof(Block));
    if (!self->runs || !self->stored || !self->gaps || !(held || self->cache)) {
        PyErr_NoMemory();
        return 0;
    }
    for (Py_ssize_t i = 0, key = 0; i < self->run_count; i++) {
        StoredRun *stored = &self->stored[i];
        if (!read_run(PyTuple_GetItem(runs, i), &self->runs[i], stored))
            return 0;
        size_t blocks = (stored->count + BLOCK_RECORDS - 1) / BLOCK_RECORDS;
        stored->cache = self->cache;
        stored->first_key = key;
        key += blocks;
        if (!(stored->block_starts = PyMem_Calloc(blocks, sizeof(uint64_t)))) {
            PyErr_NoMemory();
            return 0;
        }
        if (held && !hold(stored, held, held_bytes))
            return 0;
    }
    memcpy(self->gaps, PyBytes_AsString(gaps), self->gap_count * sizeof *self->gaps);
    return 1;
}

static PyObject *archive_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    PyObject *runs, *gaps, *keeper;
    unsigned long long wrap_mask, stamp_mask = 0;
    const char *held = NULL;
    Py_ssize_t held_bytes = 0;
    int uncovered = PHCSYNC_OUT_OF_RANGE;

    if (!PyArg_ParseTuple(args, "O!O!KO|y#iK", &PyTuple_Type, &runs, &PyBytes_Type, &gaps, &wrap_mask,
                          &keeper, &held, &held_bytes, &uncovered, &stamp_mask))
        return NULL;
    Archive *self = (Archive *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->finder.find = archive_find;
    self->finder.search = archive_search;
    self->finder.hunt = archive_hunt;
    self->finder.wrap_mask = wrap_mask;
    self->uncovered = uncovered;
    self->stamp_mask = stamp_mask;
    self->arguments = Py_NewRef(args);
    if (!read_arguments(self, runs, gaps, held, held_bytes))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void archive_dealloc(Archive *self)
{
    for (size_t i = 0; self->cache && i < CACHED_BLOCKS; i++)
        free(self->cache[i].records);
    for (Py_ssize_t i = 0; self->stored && i < self->run_count; i++)
        PyMem_Free(self->stored[i].block_starts);
    free(self->stretches);
    PyMem_Free(self->cache);
    PyMem_Free(self->gaps);
    PyMem_Free(self->stored);
    PyMem_Free(self->runs);
    Py_XDECREF(self->arguments);
    free_object((PyObject *)self);
}

static PyObject *archive_take_damage(Archive *self, PyObject *unused)
{
    for (Py_ssize_t i = 0; i < self->run_count; i++) {
        StoredRun *stored = &self->stored[i];
        uint64_t damaged = stored->damaged;

        if (stored->has_changed) {
            stored->has_changed = 0;
            return Py_BuildValue("nO", i, Py_None);
        }
        if (damaged) {
            stored->damaged = 0;
            return Py_BuildValue("nK", i, (unsigned long long)damaged - 1);
        }
    }
    Py_RETURN_NONE;
}

static PyObject *archive_limit(Archive *self, PyObject *args)
{
    self->has_window = PyArg_ParseTuple(args, "ll", &self->since_ns, &self->until_ns);
    return self->has_window ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef archive_methods[] = {
    {"limit", (PyCFunction)archive_limit, METH_VARARGS},
    {"take_damage", (PyCFunction)archive_take_damage, METH_NOARGS}, {NULL}};

PyType_Spec archive_spec = {
    "phcsyncd.native._core.Archive", sizeof(Archive), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, archive_new},
                    {Py_tp_dealloc, archive_dealloc},
                    {Py_tp_methods, archive_methods},
                    {0}}};
