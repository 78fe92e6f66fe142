/* Declarations that the files of the extension phcsyncd.native._core share.
 *
 * The extension wraps phcsync.h for Python. Its central type is Finder, a source of segments
 * with three lookups. Timeline (timeline.c) implements them over shared memory, and Archive
 * (archive.c) over history and alignment files. Single conversions (reader.c) and batches
 * (finder.c, batch.c, lines.c) then work on either. include/phcsync/layout.h defines the terms,
 * such as position, segment, run, pair and checked. */
#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include "phcsync.h"

/* The base of Timeline and Archive: a source of segments in which stamps and times are looked
 * up. The constructors set the three pointers: to timeline_find, timeline_search and
 * timeline_invert in timeline.c, or to archive_find and archive_search in archive.c and
 * archive_invert in archive_times.c. */
typedef struct Finder {
    PyObject_HEAD
    /* Locates a stamp, as phcsync_find_ does. The answer is checked if there is a pair. */
    int (*find)(struct Finder *, uint64_t stamp, const phcsync_window_ *, const phcsync_pair_ *,
                phcsync_location_ *, phcsync_valid_range_ *);
    /* Collects a stamp's candidates in a window, as phcsync_search_timeline_ does. */
    void (*search)(struct Finder *, uint64_t stamp, const phcsync_window_ *, phcsync_selection_ *);
    /* Finds a time's candidates, as phcsync_inverse_lookup_ does. It may also return NO_MEMORY. */
    int (*invert)(struct Finder *, const phcsync_pair_ *, phcsync_inverse_ *);
    uint64_t wrap_mask;
    int may_lack_carry;  /* in an Archive, set if any run is of an mlx4's counter */
    int is_busy;         /* in an Archive, set while a thread uses it without the GIL */
    uint16_t boot;       /* in an Archive, the boot of the run in which the last stamp was found */
    phcsync_clock clock; /* all zeros in an Archive, so clock.header_ is set only in a Timeline */
    phcsync_last_check_ last_check; /* for single stamps; the GIL lets all threads share it */
} Finder;

/* Returns whether a finder's stamps may lack their carry, as include/phcsync/carry.h explains. */
static inline int may_lack_carry(const Finder *finder)
{
    return finder->clock.header_ ? PHCSYNC_LOAD_(finder->clock.header_->may_lack_carry) != 0
                                 : finder->may_lack_carry;
}

/* Replaces an answer's boot number once its bound has been widened to UTC. No boot has this
 * number. */
enum { WIDENED = UINT16_MAX };

/* What Finder.invert returns if an allocation fails. It is not a status. */
enum { NO_MEMORY = -1 };

/* Marks an Archive as in use without the GIL, or clears the mark. It ignores NULL and a
 * Timeline.
 *
 * An Archive's caches have no lock. So only the thread that it was made for may use it without
 * the GIL, and must mark it first. Any thread that holds the GIL may use it while it is not
 * marked. */
static inline void set_busy(Finder *finder, int is_busy)
{
    if (finder && !finder->clock.header_)
        finder->is_busy = is_busy;
}

extern PyTypeObject *finder_type;
extern PyType_Spec finder_spec, timeline_spec, archive_spec, reader_spec, time_spec;
extern PyType_Spec line_monitor_spec;
extern PyMethodDef clock_functions[], finder_functions[], writer_functions[], reader_functions[];
extern PyMethodDef scan_functions[], utc_functions[];

/* Timeline's methods in utc.c. */
PyObject *timeline_system_line(Finder *, PyObject *), *timeline_widen_to_utc(Finder *, PyObject *);
PyObject *timeline_is_utc_current(Finder *, PyObject *);

/* Returns whether a UTC file is mapped and the daemon has written it within about two seconds.
 * If not, a newer file may have taken its name. */
static inline int is_utc_current(const phcsync_clock *clock)
{
    if (phcsync_utc_refusal_(clock))
        return 0;
    uint64_t poll_ns =
        PHCSYNC_LOAD_(clock->utc_states_[phcsync_utc_read_begin_(clock) & 1]->realtime_ns);

    return phcsync_distance_(poll_ns, (uint64_t)time(NULL) * 1000000000u) <= PHCSYNC_OVERDUE_NS_;
}

/* Copies whole 64-bit words out of shared memory, with an atomic load for each. */
static inline void load_words(void *to, const void *from, size_t bytes)
{
    for (size_t i = 0; i < bytes / 8; i++)
        ((uint64_t *)to)[i] = PHCSYNC_LOAD_(((const uint64_t *)from)[i]);
}

extern PyTypeObject *time_type;

/* Returns a new Time object for an answer, or NULL with an exception set. */
PyObject *new_time(const phcsync_time *answer);

/* Frees an instance of a heap type and releases the type. It is the last step of a tp_dealloc. */
static inline void free_object(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);

    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}
