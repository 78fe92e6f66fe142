/* What the extension's files share. */
#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include "phcsync.h"

/* Something that finds stamps: a timeline in shared memory, or the runs of a history. */
typedef struct Finder {
    PyObject_HEAD
    /* As phcsync_find_, and checked if there is a pair. */
    int (*find)(struct Finder *, uint64_t stamp, const phcsync_window_ *, const phcsync_pair_ *,
                phcsync_place_ *, phcsync_leeway_ *);
    /* As phcsync_search_. */
    void (*search)(struct Finder *, uint64_t stamp, const phcsync_window_ *, phcsync_choice_ *);
    /* As phcsync_hunt_in_, or NO_MEMORY. */
    int (*hunt)(struct Finder *, const phcsync_pair_ *, phcsync_hunt_ *);
    uint64_t wrap_mask;
    int is_lent;         /* a history's, to a thread that has let go of the GIL */
    uint16_t boot;       /* in a history, that of the run in which the last stamp was found */
    phcsync_clock clock; /* all zero in a history */
    phcsync_last_check_ last_check; /* for single stamps; the GIL lets every thread share it */
} Finder;

/* No boot has this number. It marks an answer whose bound is to UTC already. */
enum { WIDENED = UINT16_MAX };

enum { NO_MEMORY = -1 };

/* A history caches with no lock. So only the thread that it was made for may use it without the GIL,
 * and says so first. Any thread that holds the GIL may use it at other times. */
static inline void lend(Finder *finder, int is_lent)
{
    if (finder && !finder->clock.header_)
        finder->is_lent = is_lent;
}

extern PyTypeObject *finder_type;
extern PyType_Spec finder_spec, timeline_spec, archive_spec, reader_spec, time_spec;
extern PyMethodDef clock_functions[], finder_functions[], writer_functions[], reader_functions[];
extern PyMethodDef scan_functions[], utc_functions[];

/* Timeline's methods in utc.c. */
PyObject *timeline_system_line(Finder *, PyObject *), *timeline_widen_to_utc(Finder *, PyObject *);
PyObject *timeline_is_utc_kept_up(Finder *, PyObject *);

/* Whether a daemon still writes the UTC file that is mapped. If not, another may have its name. */
static inline int is_utc_kept_up(const phcsync_clock *clock)
{
    if (phcsync_utc_doubt_(clock))
        return 0;
    uint64_t poll_ns = PHCSYNC_LOAD_(clock->utc_states_[phcsync_utc_begin_(clock) & 1]->realtime_ns);

    return phcsync_apart_(poll_ns, (uint64_t)time(NULL) * 1000000000u) <= PHCSYNC_OVERDUE_NS_;
}

extern PyTypeObject *time_type;
PyObject *new_time(const phcsync_time *answer);

/* Ends every tp_dealloc. */
static inline void free_object(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);

    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}
