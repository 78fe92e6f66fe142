/* Finds a time in the runs of a history. The inversion is phcsync.h's. What differs is that a run may
 * be there twice, and that a step of the system clock may have been lost with its records. */
#include "archive.h"

static phcsync_stretch_ stretch_of(const Archive *self, uint64_t number, uint64_t offset, uint64_t span)
{
    const Run *run = &self->runs[number];

    return (phcsync_stretch_){number, run->first + offset, span, run->epoch_id,
                              run->is_width_known ? run->wrap_mask : 0};
}

/* If time has fallen behind across a hole, the step may have been anywhere in it. */
static void doubt_hole(const Archive *self, const phcsync_stretch_ *before, phcsync_stretch_ *stretch)
{
    uint64_t hole = stretch->first - (before->first + before->span);

    if (!before->span || before->epoch != stretch->epoch || (int64_t)hole <= 0)
        return;
    uint64_t hole_ns = phcsync_scale_(hole, self->runs[stretch->run].stored->first.rate);
    uint64_t expected_ns = (uint64_t)before->until_ns + hole_ns;

    if ((int64_t)(expected_ns - PHCSYNC_LINE_MISS_NS_ - hole_ns / PHCSYNC_LINE_MISS_PARTS_) > stretch->since_ns) {
        stretch->doubt_since_ns = (int64_t)((uint64_t)stretch->since_ns - hole_ns);
        stretch->doubt_until_ns = (int64_t)expected_ns;
    }
}

/* `furthest` is the stretch that reaches furthest in the epoch so far. Returns 0 with no memory. */
static int add_stretch(Archive *self, phcsync_stretch_ stretch, phcsync_stretch_ *furthest)
{
    size_t count = self->stretch_count;

    if (!(count & (count - 1))) { /* a power of two, and so full */
        phcsync_stretch_ *more = realloc(self->stretches, (2 * count + 1) * sizeof stretch);
        if (!more)
            return 0;
        self->stretches = more;
    }
    phcsync_measure_(locate_in_archive, self, furthest, &stretch);
    doubt_hole(self, furthest, &stretch);
    self->stretches[self->stretch_count++] = stretch;
    if (!furthest->span || furthest->epoch != stretch.epoch ||
        (int64_t)(stretch.first + stretch.span - furthest->first - furthest->span) > 0)
        *furthest = stretch;
    return 1;
}

/* Cuts a run at each fall and around each hole. */
static int survey_run(Archive *self, uint64_t number, phcsync_stretch_ *furthest)
{
    const Run *run = &self->runs[number];
    uint64_t begin = 0, offset = 0;
    int64_t last_ns = INT64_MIN;

    while (offset < run->span) {
        phcsync_place_ place;
        int refusal = locate_in_archive(self, number, run->first + offset, &place);
        uint64_t after = refusal ? place.after : left_on_line(run->stored, run->first + offset);
        uint64_t next = offset + 1 + phcsync_min_(after, run->span - offset - 1);

        if (refusal || (int64_t)phcsync_time_at_(&place) < last_ns) {
            int is_unreadable = run->stored->is_unreadable;
            phcsync_stretch_ ended = stretch_of(self, number, begin, offset - begin);

            if (ended.span && !add_stretch(self, ended, furthest))
                return 0;
            if (refusal && is_unreadable)
                return 1;
            begin = refusal ? next : offset;
        }
        last_ns = refusal ? INT64_MIN : (int64_t)phcsync_time_on_(&place.segment, place.offset + after);
        offset = next;
    }
    return begin == offset || add_stretch(self, stretch_of(self, number, begin, offset - begin), furthest);
}

/* No record says where time falls, so this reads them all, once. */
static int survey(Archive *self)
{
    phcsync_stretch_ furthest = {0};

    self->stretch_count = 0;
    for (Py_ssize_t i = 0; i < self->run_count; i++)
        if (self->runs[i].stored->count && !survey_run(self, i, &furthest))
            return 0;
    return 1;
}

/* A PHC's runs end at each step, so each is a stretch as it stands. */
static void hunt_in_runs(const Archive *self, phcsync_hunt_ *hunt)
{
    for (Py_ssize_t i = 0; i < self->run_count; i++) {
        const StoredRun *stored = self->runs[i].stored;
        phcsync_stretch_ stretch = stretch_of(self, i, 0, stored->span);

        stretch.since_ns = (int64_t)stored->first.time_ns;
        stretch.until_ns = (int64_t)phcsync_time_on_(&stored->last, span_of(&stored->last) - 1);
        if (stored->count)
            phcsync_consider_(locate_in_archive, self, &stretch, hunt);
    }
}

int archive_hunt(Finder *finder, const phcsync_pair_ *pair, phcsync_hunt_ *hunt)
{
    Archive *self = (Archive *)finder;

    hunt->count = hunt->is_doubted = 0;
    if (hunt->edge_ns) { /* which is only for PHC time */
        hunt_in_runs(self, hunt);
        return hunt->count ? 0 : PHCSYNC_OUT_OF_RANGE;
    }
    if (!self->is_surveyed && !(self->is_surveyed = survey(self)))
        return NO_MEMORY;
    for (size_t i = 0; i < self->stretch_count; i++)
        phcsync_consider_(locate_in_archive, self, &self->stretches[i], hunt);
    /* The system clock may also have come to this time in epochs that were lost. */
    for (const struct phcsync_gap_ *gap = self->gaps; gap < self->gaps + self->gap_count; gap++)
        hunt->is_doubted |= !gap->rate && gap->span == UINT64_MAX && (int64_t)gap->since_ns < hunt->time_ns &&
                            hunt->time_ns < (int64_t)gap->until_ns;
    return hunt->count ? 0 : self->uncovered;
}
