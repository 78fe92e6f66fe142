/* The runs of a history or an alignment, in which archive.c finds stamps and archive_times.c finds
 * times. ArchiveRun, in __init__.py, describes a run's fields. */
#include "stored_run.h"

typedef struct {
    uint64_t first, span, stamp_mask, wrap_mask;
    Py_ssize_t epoch_id;
    int is_width_known;
    uint16_t boot;
    StoredRun *stored; /* with no records, if they were lost */
} Run;

typedef struct {
    Finder finder;
    PyObject *arguments; /* they own the paths, the descriptors and any records that are held */
    Run *runs;
    StoredRun *stored;
    struct phcsync_gap_ *gaps;
    Py_ssize_t run_count, gap_count;
    int has_window; /* if so, every question is limited to these times */
    int64_t since_ns, until_ns;
    int uncovered;       /* the status of a time that no segment covers, and of such a stamp */
    uint64_t stamp_mask; /* unless that is zero, or wider than this */
    Block *cache;        /* NULL if the records are held in memory */
    int is_surveyed; /* it is left until a time is first sought */
    phcsync_stretch_ *stretches;
    size_t stretch_count;
} Archive;

phcsync_locator_ locate_in_archive;
int archive_hunt(Finder *, const phcsync_pair_ *, phcsync_hunt_ *);
