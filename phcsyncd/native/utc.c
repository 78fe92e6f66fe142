/* Widens a batch's bounds to UTC, by shared memory or by a history's rows. The rule is phcsync.h's. */
#include "native.h"

#define NS_PER_DAY (86400 * 1000000000LL)

/* The columns of a Times. */
typedef struct {
    Py_buffer time_ns, bound_ns, status, epoch;
} Columns;

#define COLUMNS_FORMAT "(w*w*w*w*)"
#define COLUMNS_FIELDS(c) &(c).time_ns, &(c).bound_ns, &(c).status, &(c).epoch

static int is_column(const Py_buffer *buffer, Py_ssize_t count, size_t width)
{
    return buffer->len == count * (Py_ssize_t)width && (!count || (uintptr_t)buffer->buf % width == 0);
}

static int are_columns(const Columns *c)
{
    return is_column(&c->time_ns, c->status.len, 8) && is_column(&c->bound_ns, c->status.len, 8) &&
           is_column(&c->epoch, c->status.len, 4);
}

static void release(Columns *c)
{
    PyBuffer_Release(&c->time_ns);
    PyBuffer_Release(&c->bound_ns);
    PyBuffer_Release(&c->status);
    PyBuffer_Release(&c->epoch);
}

static inline int has_time(const Columns *c, size_t i)
{
    return ((const uint8_t *)c->status.buf)[i] <= PHCSYNC_STEPPED;
}

/* With no bound, the answer becomes a refusal. */
static inline void put(const Columns *c, size_t i, int64_t bound_ns, int refusal)
{
    ((int64_t *)c->bound_ns.buf)[i] = bound_ns;
    if (bound_ns == PHCSYNC_NO_BOUND) {
        ((int64_t *)c->time_ns.buf)[i] = PHCSYNC_NO_TIME;
        ((uint8_t *)c->status.buf)[i] = refusal;
        ((uint32_t *)c->epoch.buf)[i] = 0;
    }
}

/* A short cut: if so, phcsync_utc_bound_ would give the link plus the row's bound. With both below
 * 2^62, their sum can't saturate. */
static inline int is_within(const phcsync_row_ *row, int64_t time_ns, int64_t link_ns)
{
    return row->since_ns <= time_ns && time_ns <= row->until_ns && !((row->bound_ns | link_ns) >> 62) &&
           (uint64_t)link_ns <= phcsync_min_((uint64_t)time_ns - row->since_ns, (uint64_t)row->until_ns - time_ns);
}

/* ---- From shared memory ---- */

/* Returns whether each has a bound. */
static int bound_all(const phcsync_host_ *host, const int64_t *time_ns, const int64_t *link_ns, size_t count,
                     int64_t *__restrict bounds_ns)
{
    phcsync_row_ met = PHCSYNC_NO_ROW_;
    int are_bounded = 1;

    for (size_t i = 0; i < count;) {
        bounds_ns[i] = phcsync_utc_bound_(host, time_ns[i], link_ns[i], &met);
        are_bounded &= bounds_ns[i++] != PHCSYNC_NO_BOUND;
        for (const phcsync_row_ row = met; i < count && is_within(&row, time_ns[i], link_ns[i]); i++)
            bounds_ns[i] = link_ns[i] + row.bound_ns;
    }
    return are_bounded;
}

/* Bounds up to PHCSYNC_GATHERED_ answers by one state of the UTC file, and by each line in turn. */
static void widen_some(const phcsync_clock *clock, const phcsync_system_line_ *lines, int line_count,
                       const Columns *c, size_t at, size_t count)
{
    int64_t *time_ns = (int64_t *)c->time_ns.buf + at, *link_ns = (int64_t *)c->bound_ns.buf + at;
    int64_t bounds_ns[2][PHCSYNC_GATHERED_];
    uint64_t sequence;
    int are_bounded = 1;

    do {
        sequence = phcsync_utc_begin_(clock);
        for (int line = 0; line < line_count; line++) {
            const phcsync_host_ host = phcsync_host_of_(clock, sequence, &lines[line]);

            are_bounded &= bound_all(&host, time_ns, link_ns, count, bounds_ns[line]);
        }
    } while (!phcsync_utc_whole_(clock, sequence));
    for (size_t i = 0; line_count > 1 && i < count; i++)
        bounds_ns[0][i] = phcsync_max_(bounds_ns[0][i], bounds_ns[1][i]);
    memcpy(link_ns, bounds_ns[0], count * sizeof *link_ns);
    for (size_t i = 0; !are_bounded && i < count; i++)
        if (has_time(c, at + i))
            put(c, at + i, bounds_ns[0][i], PHCSYNC_UNSYNCHRONISED);
}

static phcsync_system_line_ system_line(const phcsync_clock *clock)
{
    phcsync_system_line_ line;
    uint64_t sequence;

    do {
        sequence = phcsync_read_begin_(clock);
        line = phcsync_system_line_of_(clock->states_[sequence & 1]);
    } while (!phcsync_read_whole_(clock, sequence));
    return line;
}

PyObject *timeline_system_line(Finder *self, PyObject *unused)
{
    phcsync_system_line_ line = system_line(&self->clock);

    return Py_BuildValue("kkk", line.time_ns, line.raw_ns, line.rate);
}

/* A batch may outlast the timeline's state, so the lines from before it and after it both count. */
PyObject *timeline_widen_to_utc(Finder *self, PyObject *args)
{
    const phcsync_clock *clock = &self->clock;
    phcsync_system_line_ lines[2] = {{0}, system_line(clock)};
    Columns c;

    if (!PyArg_ParseTuple(args, COLUMNS_FORMAT "(kkk)", COLUMNS_FIELDS(c), &lines[0].time_ns,
                          &lines[0].raw_ns, &lines[0].rate))
        return NULL;
    int fit = are_columns(&c), refusal = phcsync_utc_doubt_(clock);
    int line_count = memcmp(&lines[0], &lines[1], sizeof *lines) ? 2 : 1;
    size_t count = fit ? c.status.len : 0;
    PyThreadState *thread = count > PHCSYNC_GATHERED_ ? PyEval_SaveThread() : NULL;

    for (size_t i = 0; refusal && i < count; i++)
        if (has_time(&c, i))
            put(&c, i, PHCSYNC_NO_BOUND, refusal);
    for (size_t i = 0; !refusal && i < count; i += PHCSYNC_GATHERED_)
        widen_some(clock, lines, line_count, &c, i, phcsync_min_(count - i, PHCSYNC_GATHERED_));
    if (thread)
        PyEval_RestoreThread(thread);
    release(&c);
    return fit ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "unfit columns");
}

PyObject *timeline_is_utc_kept_up(Finder *self, PyObject *unused)
{
    return PyBool_FromLong(is_utc_kept_up(&self->clock));
}

/* ---- From a history, one window at a time ---- */

/* Window, in __init__.py. */
typedef struct {
    long boot, first_day, last_day;
} Window;

static long day_of(int64_t time_ns) { return time_ns / NS_PER_DAY - (time_ns % NS_PER_DAY < 0); }

static int is_same(Window a, Window b)
{
    return a.boot == b.boot && a.first_day == b.first_day && a.last_day == b.last_day;
}

static Window window_of(long boot, int64_t time_ns, int64_t link_ns)
{
    int64_t low_ns, high_ns;

    if (!phcsync_reach_(time_ns, link_ns, &low_ns, &high_ns))
        return (Window){0, 0, 0}; /* no boot has this number */
    return (Window){boot, day_of(low_ns), day_of(high_ns)};
}

/* Bounds the answers from `i` on that lie in the window, and strikes out their boots. Returns the
 * first that is left, or the count. */
static size_t widen_window(const Columns *c, uint16_t *boots, size_t i, Window window,
                           const phcsync_host_ *host)
{
    const int64_t *time_ns = c->time_ns.buf, *link_ns = c->bound_ns.buf;
    size_t count = c->status.len, left = count;
    phcsync_row_ row = PHCSYNC_NO_ROW_;

    while (i < count) {
        if (boots[i] == WIDENED || !has_time(c, i)) {
            i++;
        } else if (!is_same(window_of(boots[i], time_ns[i], link_ns[i]), window)) {
            left = phcsync_min_(left, i++);
        } else {
            put(c, i, phcsync_utc_bound_(host, time_ns[i], link_ns[i], &row), PHCSYNC_UNSYNCHRONISED);
            boots[i++] = WIDENED;
            /* A row at the window's edge may lack a period from beyond it. */
            if (day_of(row.since_ns) < window.first_day || day_of(row.until_ns) > window.last_day)
                continue;
            for (; i < count && boots[i] == window.boot && is_within(&row, time_ns[i], link_ns[i]); i++) {
                ((int64_t *)c->bound_ns.buf)[i] += row.bound_ns;
                boots[i] = WIDENED;
            }
        }
    }
    return left;
}

/* Takes a window and its rows, or at first a window of no boot. Returns the next, or None. */
static PyObject *widen_by_rows(PyObject *module, PyObject *args)
{
    Py_buffer boots, since, bounds;
    PyObject *result = NULL;
    Window window;
    Columns c;

    if (!PyArg_ParseTuple(args, COLUMNS_FORMAT "w*(lll)y*y*", COLUMNS_FIELDS(c), &boots, &window.boot,
                          &window.first_day, &window.last_day, &since, &bounds))
        return NULL;
    if (are_columns(&c) && is_column(&boots, c.status.len, 2) && is_column(&since, since.len / 8, 8) &&
        is_column(&bounds, since.len / 8, 8)) {
        const phcsync_host_ host = {since.buf, bounds.buf, since.len / 8, INT64_MAX, PHCSYNC_NO_BOUND};
        const int64_t *time_ns = c.time_ns.buf, *link_ns = c.bound_ns.buf;
        size_t i = 0, count = c.status.len;
        uint16_t *boot = boots.buf;

        while (i < count && !has_time(&c, i))
            i++;
        if (window.boot >= 0)
            i = widen_window(&c, boot, i, window, &host);
        if (i < count)
            window = window_of(boot[i], time_ns[i], link_ns[i]);
        result = i < count ? Py_BuildValue("lll", window.boot, window.first_day, window.last_day)
                           : Py_NewRef(Py_None);
    } else {
        PyErr_Format(PyExc_ValueError, "unfit columns");
    }
    release(&c);
    PyBuffer_Release(&boots);
    PyBuffer_Release(&since);
    PyBuffer_Release(&bounds);
    return result;
}

PyMethodDef utc_functions[] = {{"widen_by_rows", widen_by_rows, METH_VARARGS, NULL}, {NULL}};
