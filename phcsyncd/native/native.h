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
    int (*find)(struct Finder *, uint64_t stamp, const int64_t *near_ns, const phcsync_pair_ *,
                phcsync_place_ *, phcsync_leeway_ *);
    /* As phcsync_hunt_in_, or NO_MEMORY. */
    int (*hunt)(struct Finder *, const phcsync_pair_ *, phcsync_hunt_ *);
    uint64_t wrap_mask;
    int is_lent;         /* a history's, to a thread that has let go of the GIL */
    phcsync_clock clock; /* all zero in a history */
} Finder;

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
extern PyMethodDef scan_functions[];

extern PyTypeObject *time_type;
PyObject *new_time(const phcsync_time *answer);

/* Ends every tp_dealloc. */
static inline void free_object(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);

    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}
