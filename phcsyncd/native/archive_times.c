/* The inverse lookup in an Archive: finds the stamp of a time in a history or an alignment.
 *
 * The method is that of include/phcsync/inverse.h. The first lookup reads every record and lists
 * the sections, in which time never decreases, and each lookup then searches that list. An
 * archive differs from shared memory in that a run may be stored twice, and that a step of the
 * system clock may have been lost in a hole, where records are missing or corrupt. */
#include "archive.h"

/* Returns the section of `span` positions at `offset` in a run, without its times. */
static phcsync_section_ section_of(const Archive *self, uint64_t number, uint64_t offset,
                                   uint64_t span)
{
    const Run *run = &self->runs[number];

    return (phcsync_section_){number, run->first + offset, span, run->epoch_id,
                              run->is_width_known ? run->wrap_mask : 0};
}

/* Marks the times that a backward step may have repeated in the hole between two sections. A
 * step is assumed if less time passed across the hole than its counts imply. It may have been
 * anywhere in the hole. */
static void mark_step_in_hole(const Archive *self, const phcsync_section_ *before,
                              phcsync_section_ *section)
{
    uint64_t hole = section->first - (before->first + before->span);

    if (!before->span || before->epoch != section->epoch || (int64_t)hole <= 0)
        return;
    uint64_t hole_ns = phcsync_scale_(hole, self->runs[section->run].stored->first.rate);
    uint64_t expected_ns = (uint64_t)before->until_ns + hole_ns;

    if ((int64_t)(expected_ns - PHCSYNC_GAP_MARGIN_NS_ - hole_ns / PHCSYNC_GAP_MARGIN_DIVISOR_) >
        section->since_ns) {
        section->repeat_since_ns = (int64_t)((uint64_t)section->since_ns - hole_ns);
        section->repeat_until_ns = (int64_t)expected_ns;
    }
}

/* Fills in a section's times and appends it to the archive's list. `furthest` is the section
 * that reaches furthest in the epoch so far, and is updated. Returns 0 if memory runs out. */
static int add_section(Archive *self, phcsync_section_ section, phcsync_section_ *furthest)
{
    size_t count = self->section_count;

    if (!(count & (count - 1))) { /* the list is full at each power of two */
        phcsync_section_ *more = realloc(self->sections, (2 * count + 1) * sizeof section);
        if (!more)
            return 0;
        self->sections = more;
    }
    phcsync_measure_section_(locate_in_archive, self, furthest, &section);
    mark_step_in_hole(self, furthest, &section);
    self->sections[self->section_count++] = section;
    if (!furthest->span || furthest->epoch != section.epoch ||
        (int64_t)(section.first + section.span - furthest->first - furthest->span) > 0)
        *furthest = section;
    return 1;
}

/* Cuts a run into sections, at each backward step and around each hole. It stops early if the
 * file can't be read. Returns 0 if memory runs out. */
static int list_run_sections(Archive *self, uint64_t number, phcsync_section_ *furthest)
{
    const Run *run = &self->runs[number];
    uint64_t begin = 0, offset = 0;
    int64_t last_ns = INT64_MIN;

    while (offset < run->span) {
        phcsync_location_ location;
        int refusal = locate_in_archive(self, number, run->first + offset, &location);
        uint64_t after = refusal ? location.after : left_on_line(run->stored, run->first + offset);
        uint64_t next = offset + 1 + phcsync_min_(after, run->span - offset - 1);

        if (refusal || (int64_t)phcsync_time_at_(&location) < last_ns) {
            int is_unreadable = run->stored->is_unreadable;
            phcsync_section_ ended = section_of(self, number, begin, offset - begin);

            if (ended.span && !add_section(self, ended, furthest))
                return 0;
            if (refusal && is_unreadable)
                return 1;
            begin = refusal ? next : offset;
        }
        last_ns = refusal ? INT64_MIN
                          : (int64_t)phcsync_time_on_(&location.segment, location.offset + after);
        offset = next;
    }
    return begin == offset ||
           add_section(self, section_of(self, number, begin, offset - begin), furthest);
}

/* Lists the sections of all runs. No record marks a backward step, so this reads every record.
 * Returns 0 if memory runs out. */
static int list_sections(Archive *self)
{
    phcsync_section_ furthest = {0};

    self->section_count = 0;
    for (Py_ssize_t i = 0; i < self->run_count; i++)
        if (self->runs[i].stored->count && !list_run_sections(self, i, &furthest))
            return 0;
    return 1;
}

/* Implements Finder.invert. It ignores the pair, because all stored answers are final. */
int archive_invert(Finder *finder, const phcsync_pair_ *pair, phcsync_inverse_ *inverse)
{
    Archive *self = (Archive *)finder;

    inverse->count = inverse->may_be_repeated = 0;
    if (!self->has_sections && !(self->has_sections = list_sections(self)))
        return NO_MEMORY;
    for (size_t i = 0; i < self->section_count; i++)
        phcsync_search_section_(locate_in_archive, self, &self->sections[i], inverse);
    if (inverse->tolerance_ns) /* move_to_phc accepts a time that is just inside a gap */
        return inverse->count ? 0 : PHCSYNC_OUT_OF_RANGE;
    /* The system clock may also have shown this time in an epoch that was lost entirely. */
    for (const struct phcsync_gap_ *gap = self->gaps; gap < self->gaps + self->gap_count; gap++)
        inverse->may_be_repeated |= !gap->rate && gap->span == UINT64_MAX &&
                                    (int64_t)gap->since_ns < inverse->time_ns &&
                                    inverse->time_ns < (int64_t)gap->until_ns;
    return inverse->count ? 0 : self->uncovered;
}
