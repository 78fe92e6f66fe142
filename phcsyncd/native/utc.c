/* Widens the bounds of a converted batch so that they are bounds to UTC.
 *
 * The rule is that of include/phcsync/utc.h: the answer's own bound, its "link", plus the host's
 * bound to UTC. The host's bound comes from the UTC file in shared memory or, for a history,
 * from tables that Python supplies. Consecutive answers mostly fall in one row of the table, so
 * both paths cache that row. */
#include "native.h"

#define NS_PER_DAY (86400 * 1000000000LL)

/* The columns of a phcsyncd.Times, which are changed in place. */
typedef struct {
    Py_buffer time_ns, bound_ns, status, epoch;
} Columns;

#define COLUMNS_FORMAT "(w*w*w*w*)"
#define COLUMNS_FIELDS(c) &(c).time_ns, &(c).bound_ns, &(c).status, &(c).epoch

/* Returns whether a buffer holds exactly `count` aligned items of this width. */
static int is_column(const Py_buffer *buffer, Py_ssize_t count, size_t width)
{
    return buffer->len == count * (Py_ssize_t)width &&
           (!count || (uintptr_t)buffer->buf % width == 0);
}

/* Returns whether all the columns have the same number of rows, and are aligned. */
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

/* Returns whether the status of answer `i` is one that comes with a time. */
static inline int has_time(const Columns *c, size_t i)
{
    return ((const uint8_t *)c->status.buf)[i] <= PHCSYNC_STEPPED;
}

/* Sets an answer's bound. If that is NO_BOUND, the answer loses its time and gets the status
 * `refusal`. */
static inline void set_bound(const Columns *c, size_t i, int64_t bound_ns, int refusal)
{
    ((int64_t *)c->bound_ns.buf)[i] = bound_ns;
    if (bound_ns == PHCSYNC_NO_BOUND) {
        ((int64_t *)c->time_ns.buf)[i] = PHCSYNC_NO_TIME;
        ((uint8_t *)c->status.buf)[i] = refusal;
        ((uint32_t *)c->epoch.buf)[i] = 0;
    }
}

/* Returns whether an answer and its link lie wholly within a cached row. If so,
 * phcsync_utc_bound_ would return the link plus the row's bound. Both must be below 2^62, so
 * that their sum can't saturate. */
static inline int is_within_row(const phcsync_utc_row_ *row, int64_t time_ns, int64_t link_ns)
{
    return row->since_ns <= time_ns && time_ns <= row->until_ns &&
           !((row->bound_ns | link_ns) >> 62) &&
           (uint64_t)link_ns <=
               phcsync_min_((uint64_t)time_ns - row->since_ns, (uint64_t)row->until_ns - time_ns);
}

/* ---- From shared memory ---- */

/* Computes the bounds to UTC of `count` answers, and returns whether all of them have one. */
static int bound_all(const phcsync_host_bound_ *host, const int64_t *time_ns,
                     const int64_t *link_ns, size_t count, int64_t *__restrict bounds_ns)
{
    phcsync_utc_row_ cached = PHCSYNC_NO_ROW_;
    int are_bounded = 1;

    for (size_t i = 0; i < count;) {
        bounds_ns[i] = phcsync_utc_bound_(host, time_ns[i], link_ns[i], &cached);
        are_bounded &= bounds_ns[i++] != PHCSYNC_NO_BOUND;
        for (const phcsync_utc_row_ row = cached;
             i < count && is_within_row(&row, time_ns[i], link_ns[i]); i++)
            bounds_ns[i] = link_ns[i] + row.bound_ns;
    }
    return are_bounded;
}

/* Widens up to PHCSYNC_GATHERED_ answers from the index `at`, by one state of the UTC file. With
 * two system lines, each answer gets the larger of its two bounds. */
static void widen_block(const phcsync_clock *clock, const phcsync_system_line_ *lines,
                        int line_count, const Columns *c, size_t at, size_t count)
{
    int64_t *time_ns = (int64_t *)c->time_ns.buf + at, *link_ns = (int64_t *)c->bound_ns.buf + at;
    int64_t bounds_ns[2][PHCSYNC_GATHERED_];
    uint64_t sequence;
    int are_bounded = 1;

    do {
        sequence = phcsync_utc_read_begin_(clock);
        for (int line = 0; line < line_count; line++) {
            const phcsync_host_bound_ host =
                phcsync_load_host_bound_(clock, sequence, &lines[line]);

            are_bounded &= bound_all(&host, time_ns, link_ns, count, bounds_ns[line]);
        }
    } while (!phcsync_utc_read_valid_(clock, sequence));
    for (size_t i = 0; line_count > 1 && i < count; i++)
        bounds_ns[0][i] = phcsync_max_(bounds_ns[0][i], bounds_ns[1][i]);
    memcpy(link_ns, bounds_ns[0], count * sizeof *link_ns);
    for (size_t i = 0; !are_bounded && i < count; i++)
        if (has_time(c, at + i))
            set_bound(c, at + i, bounds_ns[0][i], PHCSYNC_UNSYNCHRONISED);
}

/* Reads the timeline's current system line under the seqlock. */
static phcsync_system_line_ system_line(const phcsync_clock *clock)
{
    phcsync_system_line_ line;
    uint64_t sequence;

    do {
        sequence = phcsync_read_begin_(clock);
        line = phcsync_system_line_of_(clock->states_[sequence & 1]);
    } while (!phcsync_read_valid_(clock, sequence));
    return line;
}

/* Timeline.system_line: returns the fields of the current system line. */
PyObject *timeline_system_line(Finder *self, PyObject *unused)
{
    phcsync_system_line_ line = system_line(&self->clock);

    return Py_BuildValue("kkk", line.time_ns, line.raw_ns, line.rate);
}

/* Timeline.widen_to_utc: widens a batch's columns in place. The timeline's state may have
 * changed during the batch, so both the system line from before it, which the caller passes, and
 * the current one are used. */
PyObject *timeline_widen_to_utc(Finder *self, PyObject *args)
{
    const phcsync_clock *clock = &self->clock;
    phcsync_system_line_ lines[2] = {{0}, system_line(clock)};
    Columns c;

    if (!PyArg_ParseTuple(args, COLUMNS_FORMAT "(kkk)", COLUMNS_FIELDS(c), &lines[0].time_ns,
                          &lines[0].raw_ns, &lines[0].rate))
        return NULL;
    int is_valid = are_columns(&c), refusal = phcsync_utc_refusal_(clock);
    int line_count = memcmp(&lines[0], &lines[1], sizeof *lines) ? 2 : 1;
    size_t count = is_valid ? c.status.len : 0;
    PyThreadState *thread = count > PHCSYNC_GATHERED_ ? PyEval_SaveThread() : NULL;

    for (size_t i = 0; refusal && i < count; i++)
        if (has_time(&c, i))
            set_bound(&c, i, PHCSYNC_NO_BOUND, refusal);
    for (size_t i = 0; !refusal && i < count; i += PHCSYNC_GATHERED_)
        widen_block(clock, lines, line_count, &c, i, phcsync_min_(count - i, PHCSYNC_GATHERED_));
    if (thread)
        PyEval_RestoreThread(thread);
    release(&c);
    return is_valid
               ? Py_NewRef(Py_None)
               : PyErr_Format(PyExc_ValueError, "the columns differ in length or are not aligned");
}

PyObject *timeline_is_utc_current(Finder *self, PyObject *unused)
{
    return PyBool_FromLong(is_utc_current(&self->clock));
}

/* ---- From a history ----
 *
 * The UTC history is too large to load whole. So Python supplies the table for one boot and
 * range of days at a time, and each call says which table it needs next. */

/* A boot and a range of days since 1970. It mirrors BootDays in __init__.py. */
typedef struct {
    long boot, first_day, last_day;
} BootDays;

/* Returns the number of a time's day since 1970, rounding down. */
static long day_of(int64_t time_ns) { return time_ns / NS_PER_DAY - (time_ns % NS_PER_DAY < 0); }

static int is_same(BootDays a, BootDays b)
{
    return a.boot == b.boot && a.first_day == b.first_day && a.last_day == b.last_day;
}

/* Returns the boot and the days that an answer's link spans. */
static BootDays days_of(long boot, int64_t time_ns, int64_t link_ns)
{
    int64_t low_ns, high_ns;

    if (!phcsync_time_interval_(time_ns, link_ns, &low_ns, &high_ns))
        return (BootDays){0, 0, 0}; /* boot 0 means unknown, and has no table */
    return (BootDays){boot, day_of(low_ns), day_of(high_ns)};
}

/* Widens the answers from `i` on that belong to `days`, and marks their boots as WIDENED.
 * Returns the index of the first answer that still needs widening, or the count if there is
 * none. */
static size_t widen_days(const Columns *c, uint16_t *boots, size_t i, BootDays days,
                         const phcsync_host_bound_ *host)
{
    const int64_t *time_ns = c->time_ns.buf, *link_ns = c->bound_ns.buf;
    size_t count = c->status.len, left = count;
    phcsync_utc_row_ row = PHCSYNC_NO_ROW_;

    while (i < count) {
        if (boots[i] == WIDENED || !has_time(c, i)) {
            i++;
        } else if (!is_same(days_of(boots[i], time_ns[i], link_ns[i]), days)) {
            left = phcsync_min_(left, i++);
        } else {
            set_bound(c, i, phcsync_utc_bound_(host, time_ns[i], link_ns[i], &row),
                      PHCSYNC_UNSYNCHRONISED);
            boots[i++] = WIDENED;
            /* A row that extends outside these days may lack a period from another day, so it is
             * not reused. */
            if (day_of(row.since_ns) < days.first_day || day_of(row.until_ns) > days.last_day)
                continue;
            for (;
                 i < count && boots[i] == days.boot && is_within_row(&row, time_ns[i], link_ns[i]);
                 i++) {
                ((int64_t *)c->bound_ns.buf)[i] += row.bound_ns;
                boots[i] = WIDENED;
            }
        }
    }
    return left;
}

/* Widens the answers that belong to one BootDays, given its table. Returns the next BootDays
 * that is needed, or None. The first call passes a negative boot, and only asks what is needed. */
static PyObject *widen_by_rows(PyObject *module, PyObject *args)
{
    Py_buffer boots, since, bounds;
    PyObject *result = NULL;
    BootDays days;
    Columns c;

    if (!PyArg_ParseTuple(args, COLUMNS_FORMAT "w*(lll)y*y*", COLUMNS_FIELDS(c), &boots, &days.boot,
                          &days.first_day, &days.last_day, &since, &bounds))
        return NULL;
    if (are_columns(&c) && is_column(&boots, c.status.len, 2) &&
        is_column(&since, since.len / 8, 8) && is_column(&bounds, since.len / 8, 8)) {
        const phcsync_host_bound_ host = {since.buf, bounds.buf, since.len / 8, INT64_MAX,
                                          PHCSYNC_NO_BOUND};
        const int64_t *time_ns = c.time_ns.buf, *link_ns = c.bound_ns.buf;
        size_t i = 0, count = c.status.len;
        uint16_t *boot = boots.buf;

        while (i < count && !has_time(&c, i))
            i++;
        if (days.boot >= 0)
            i = widen_days(&c, boot, i, days, &host);
        if (i < count)
            days = days_of(boot[i], time_ns[i], link_ns[i]);
        result = i < count ? Py_BuildValue("lll", days.boot, days.first_day, days.last_day)
                           : Py_NewRef(Py_None);
    } else {
        PyErr_Format(PyExc_ValueError, "the columns differ in length or are not aligned");
    }
    release(&c);
    PyBuffer_Release(&boots);
    PyBuffer_Release(&since);
    PyBuffer_Release(&bounds);
    return result;
}

PyMethodDef utc_functions[] = {{"widen_by_rows", widen_by_rows, METH_VARARGS, NULL}, {NULL}};
