/* Archive: the Finder for a history or an alignment, whose runs are stored in files or in
 * memory.
 *
 * archive.c finds stamps in the runs and archive_times.c finds times. Both read segments through
 * stored_run.c. */
#include "stored_run.h"

/* One run of an Archive. ArchiveRun, in __init__.py, documents the fields. */
typedef struct {
    uint64_t first, span, stamp_mask, wrap_mask;
    Py_ssize_t epoch_id;
    int is_width_known, may_lack_carry;
    uint16_t boot;
    StoredRun *stored; /* its count is 0 if the records were lost */
} Run;

/* The runs and gaps of one clock, and a cache of their records. */
typedef struct {
    Finder finder;
    PyObject *arguments; /* keeps alive the paths, the descriptors and any records in memory */
    Run *runs;
    StoredRun *stored;
    struct phcsync_gap_ *gaps;
    Py_ssize_t run_count, gap_count;
    const Run *found_run; /* the run in which the last stamp was found */
    uint64_t carry_mask;  /* the wrap mask of the runs whose stamps may lack their carry */
    int has_window; /* if set, every lookup of a stamp is limited to these times */
    int64_t since_ns, until_ns;
    int uncovered;       /* the status of a time or a stamp that no segment covers */
    uint64_t stamp_mask; /* but a stamp that is zero or wider than this is OUT_OF_RANGE */
    Block *cache;        /* NULL if the records are in memory */
    int has_sections;    /* the sections are listed at the first inverse lookup */
    phcsync_section_ *sections;
    size_t section_count;
} Archive;

phcsync_locator_ locate_in_archive;
int archive_invert(Finder *, const phcsync_pair_ *, phcsync_inverse_ *);
