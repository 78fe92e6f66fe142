/* Widens the bounds of a converted batch so that they are bounds to UTC.
 *
 * The rule is that of include/phcsync/utc.h: the answer's own bound, its "link", plus the host's
 * bound to UTC. The host's bound comes from the UTC file in shared memory or, for a history,
 * from tables that Python supplies. Nearly every answer lies within one row of the table, and
 * both paths find that row with no search, whatever the order of the answers. */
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

/* ---- Finding an answer's row ---- */

/* Answers are widened this many at a time. A hint covers 2^33 ns, which is a little less than the
 * usual row, and there are enough hints for a day and a half. */
enum { BLOCK_ANSWERS = PHCSYNC_GATHERED_, HINT_SHIFT = 33, MOST_HINTS = 1 << 14 };

/* The rows that were found for earlier times, indexed by the middle bits of the time. A hint may
 * be of another time or of an earlier table, so it must be verified. */
typedef struct {
    uint64_t mask;
    uint16_t rows[MOST_HINTS];
} Hints;

/* Clears as many hints as a batch of `count` answers can use. */
static void clear_hints(Hints *hints, size_t count)
{
    hints->mask = UINT64_MAX >> __builtin_clzll(count | 1) & (MOST_HINTS - 1);
    memset(hints->rows, 0, (hints->mask + 1) * sizeof *hints->rows);
}

/* A row of the table, cut off where the extrapolation begins. until_ns is excluded. */
typedef struct {
    int64_t since_ns, until_ns;
    uint64_t bound_ns;
} Row;

/* Returns a row by its number. The last row has no end, and is returned as an empty one. */
static inline Row row_at(const phcsync_host_bound_ *host, uint64_t number)
{
    if (number + 1 >= host->row_count)
        return (Row){0};
    int64_t next_ns = PHCSYNC_LOAD_(host->rows_since_ns[number + 1]);

    return (Row){PHCSYNC_LOAD_(host->rows_since_ns[number]),
                 next_ns < host->since_ns ? next_ns : host->since_ns,
                 PHCSYNC_LOAD_(host->rows_bound_ns[number])};
}

/* Returns whether an answer and its link lie wholly within a row. If so, phcsync_utc_bound_ would
 * return the link plus the row's bound. Both must be below 2^62, so that their sum can't
 * saturate. */
static inline int is_within_row(const Row *row, int64_t time_ns, int64_t link_ns)
{
    int64_t low_ns, high_ns;

    return !((row->bound_ns | link_ns) >> 62) &&
           phcsync_time_interval_(time_ns, link_ns, &low_ns, &high_ns) && row->since_ns <= low_ns &&
           high_ns < row->until_ns;
}

/* Returns the row that a time's hint leads to: the hinted row, or the next if that has ended. The
 * choice is made by arithmetic, because a branch would often be mispredicted. */
static inline Row hinted_row(const phcsync_host_bound_ *host, const Hints *hints, int64_t time_ns)
{
    uint64_t number = hints->rows[time_ns >> HINT_SHIFT & hints->mask];

    if (number + 1 < host->row_count)
        number += PHCSYNC_LOAD_(host->rows_since_ns[number + 1]) <= time_ns;
    return row_at(host, number);
}

/* Returns the bound to UTC of an answer whose hint has failed, and corrects the hint. */
static __attribute__((noinline)) int64_t bound_by_search(const phcsync_host_bound_ *host,
                                                         Hints *hints, int64_t time_ns,
                                                         int64_t link_ns)
{
    if (time_ns < host->since_ns) {
        uint64_t number = phcsync_find_row_(host->rows_since_ns, host->row_count, time_ns);
        Row row = row_at(host, number);

        /* If the row begins among the hint's times, the hint is the row before it. */
        hints->rows[time_ns >> HINT_SHIFT & hints->mask] =
            (uint16_t)(number - (number && row.since_ns >> HINT_SHIFT == time_ns >> HINT_SHIFT));
        if (is_within_row(&row, time_ns, link_ns))
            return link_ns + (int64_t)row.bound_ns;
    }
    return phcsync_utc_bound_(host, time_ns, link_ns);
}

/* Returns what phcsync_utc_bound_ would, usually with no search. */
static inline int64_t bound_by_hint(const phcsync_host_bound_ *host, Hints *hints, int64_t time_ns,
                                    int64_t link_ns)
{
    const Row row = hinted_row(host, hints, time_ns);

    return __builtin_expect(is_within_row(&row, time_ns, link_ns), 1)
               ? link_ns + (int64_t)row.bound_ns
               : bound_by_search(host, hints, time_ns, link_ns);
}

/* ---- From shared memory ---- */

/* Computes the bounds to UTC of a block's answers. The first ones are usually in order, and share
 * a row. Of the rest, those that have a time are listed first, with no branch, because zeros among
 * the stamps can't be predicted. Returns whether each of them has a bound. */
static int bound_all(const phcsync_host_bound_ *host, Hints *hints, const Columns *c, size_t at,
                     size_t count, int64_t *__restrict bounds_ns)
{
    const int64_t *time_ns = (int64_t *)c->time_ns.buf + at;
    const int64_t *link_ns = (int64_t *)c->bound_ns.buf + at;
    const Row row = hinted_row(host, hints, time_ns[0]);
    uint16_t places[BLOCK_ANSWERS];
    size_t i = 0, listed = 0;
    int are_bounded = 1;

    for (; i < count && is_within_row(&row, time_ns[i], link_ns[i]); i++)
        bounds_ns[i] = link_ns[i] + (int64_t)row.bound_ns;
    for (; i < count; i++) {
        bounds_ns[i] = PHCSYNC_NO_BOUND;
        places[listed] = (uint16_t)i;
        listed += has_time(c, at + i);
    }
    for (const uint16_t *place = places; place < places + listed; place++) {
        bounds_ns[*place] = bound_by_hint(host, hints, time_ns[*place], link_ns[*place]);
        are_bounded &= bounds_ns[*place] != PHCSYNC_NO_BOUND;
    }
    return are_bounded;
}

/* Returns whether the link of any of a block's answers reaches as late as since_ns. A link that
 * overflows need not count, because no system line gives it a bound. */
static int any_reaches(const Columns *c, size_t at, size_t count, int64_t since_ns)
{
    const uint64_t *time_ns = c->time_ns.buf, *link_ns = c->bound_ns.buf;
    int reaches = 0;

    for (size_t i = at; i < at + count; i++)
        reaches |= (int64_t)(time_ns[i] + link_ns[i]) >= since_ns;
    return reaches;
}

/* Widens up to BLOCK_ANSWERS answers from the index `at`, by one state of the UTC file. With two
 * system lines, each answer gets the larger of its two bounds. */
static void widen_block(const phcsync_clock *clock, const phcsync_system_line_ *lines,
                        int line_count, Hints *hints, const Columns *c, size_t at, size_t count)
{
    int64_t *link_ns = (int64_t *)c->bound_ns.buf + at;
    int64_t bounds_ns[2][BLOCK_ANSWERS];
    uint64_t sequence;
    int are_bounded, needs_both;

    do {
        sequence = phcsync_utc_read_begin_(clock);
        const phcsync_host_bound_ first = phcsync_load_host_bound_(clock, sequence, &lines[0]),
                                  second = phcsync_load_host_bound_(clock, sequence, &lines[1]);
        int64_t since_ns = first.since_ns < second.since_ns ? first.since_ns : second.since_ns;

        /* A system line affects only the extrapolation, and most blocks end before that. */
        needs_both = line_count > 1 && any_reaches(c, at, count, since_ns);
        are_bounded = bound_all(&first, hints, c, at, count, bounds_ns[0]);
        if (needs_both)
            are_bounded &= bound_all(&second, hints, c, at, count, bounds_ns[1]);
    } while (!phcsync_utc_read_valid_(clock, sequence));
    for (size_t i = 0; needs_both && i < count; i++)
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
    PyThreadState *thread = count > BLOCK_ANSWERS ? PyEval_SaveThread() : NULL;
    Hints hints;

    clear_hints(&hints, count);
    for (size_t i = 0; refusal && i < count; i++)
        if (has_time(&c, i))
            set_bound(&c, i, PHCSYNC_NO_BOUND, refusal);
    for (size_t i = 0; !refusal && i < count; i += BLOCK_ANSWERS)
        widen_block(clock, lines, line_count, &hints, &c, i,
                    phcsync_min_(count - i, BLOCK_ANSWERS));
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

/* Returns the first nanosecond of a day, clamped to 64 bits. */
static int64_t start_of(long day)
{
    int64_t time_ns;

    return !__builtin_mul_overflow(day, NS_PER_DAY, &time_ns) ? time_ns
           : day < 0                                          ? INT64_MIN
                                                              : INT64_MAX;
}

/* Returns whether answer `i` has a time, and has yet to be widened. */
static inline int is_waiting(const Columns *c, const uint16_t *boots, size_t i)
{
    return (boots[i] != WIDENED) & has_time(c, i);
}

/* Finds the first answer from `*i` on that waits for a table, and sets `days` to its boot and the
 * days that its link spans. Returns 0 if there is none. An answer whose link reaches an end of
 * time is refused on the way, because no table has a bound for it. */
static int find_waiting(const Columns *c, const uint16_t *boots, size_t *i, BootDays *days)
{
    const int64_t *time_ns = c->time_ns.buf, *link_ns = c->bound_ns.buf;
    int64_t low_ns, high_ns;

    for (size_t at = *i; at < (size_t)c->status.len; at++) {
        if (!is_waiting(c, boots, at))
            continue;
        if (phcsync_time_interval_(time_ns[at], link_ns[at], &low_ns, &high_ns) &&
            high_ns < INT64_MAX) {
            *days = (BootDays){boots[at], day_of(low_ns), day_of(high_ns)};
            *i = at;
            return 1;
        }
        set_bound(c, at, PHCSYNC_NO_BOUND, PHCSYNC_UNSYNCHRONISED);
    }
    return 0;
}

/* Widens the answers from the index `i` on that belong to `days`, and marks their boots as WIDENED.
 *
 * The first answers of a block are usually in order, and share a row. Of the rest, those of this
 * boot and these days are listed first, with no branch, because the days of unordered answers
 * can't be predicted, and nor can zeros among the stamps. */
static void widen_days(const Columns *c, uint16_t *boots, size_t i, BootDays days,
                       const phcsync_host_bound_ *host)
{
    const int64_t *time_ns = c->time_ns.buf;
    const int64_t since_ns = start_of(days.first_day), until_ns = start_of(days.last_day + 1);
    /* An answer belongs if its link begins in the first day, and ends in the last. */
    const int64_t second_ns = start_of(days.first_day + 1), last_ns = start_of(days.last_day);
    int64_t *link_ns = c->bound_ns.buf;
    Hints hints;

    clear_hints(&hints, c->status.len);
    while (i < (size_t)c->status.len) {
        const size_t end = phcsync_min_(i + BLOCK_ANSWERS, c->status.len);
        Row row = hinted_row(host, &hints, time_ns[i]);
        size_t places[BLOCK_ANSWERS], listed = 0;

        /* Only answers that belong may use the row, so it is empty if there are several days. */
        row.since_ns = phcsync_clamp_(row.since_ns, last_ns, until_ns);
        row.until_ns = phcsync_clamp_(row.until_ns, since_ns, second_ns);
        for (; i < end && boots[i] == days.boot && is_within_row(&row, time_ns[i], link_ns[i]);
             i++) {
            link_ns[i] += (int64_t)row.bound_ns;
            boots[i] = WIDENED;
        }
        for (; i < end; i++) {
            places[listed] = i;
            listed += (boots[i] == days.boot) &
                      ((uint64_t)time_ns[i] - since_ns < (uint64_t)until_ns - since_ns);
        }
        for (const size_t *place = places; place < places + listed; place++) {
            const int64_t at_ns = time_ns[*place], own_ns = link_ns[*place];
            int64_t low_ns, high_ns;

            if (phcsync_time_interval_(at_ns, own_ns, &low_ns, &high_ns) && since_ns <= low_ns &&
                low_ns < second_ns && last_ns <= high_ns && high_ns < until_ns) {
                set_bound(c, *place, bound_by_hint(host, &hints, at_ns, own_ns),
                          PHCSYNC_UNSYNCHRONISED);
                boots[*place] = WIDENED;
            }
        }
    }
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
        BootDays needed;
        size_t i = 0;

        if (days.boot >= 0 && find_waiting(&c, boots.buf, &i, &needed))
            widen_days(&c, boots.buf, i, days, &host);
        result = find_waiting(&c, boots.buf, &i, &needed)
                     ? Py_BuildValue("lll", needed.boot, needed.first_day, needed.last_day)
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
