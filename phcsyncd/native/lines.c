/* Finds the line of a stamp, and builds a table of lines for a batch that is not in order.
 * lines.h documents the entry points.
 *
 * The table is built in the order of the stamps, because a store finds the next segment much
 * faster than one at random. A sorted sample of the batch shows where its stamps are dense enough
 * for that to pay. The table decides only the speed: every line in it comes from an ordinary
 * lookup, and a stamp that is on none of them gets a lookup of its own. */
#include "lines.h"

#include <sys/mman.h>

/* ---- One line ---- */

/* Does the work of find_line, or of find_alone if `valid` is NULL. The lookup itself is
 * timeline_find or archive_find. */
static inline void look_up(const Batch *batch, uint64_t stamp, phcsync_valid_range_ *valid,
                           Lines *found)
{
    Line *line = &found->own;
    Finder *finder = batch->finder, *phc = batch->options->phc;
    phcsync_location_ location;
    phcsync_time answer;
    PhcLine on_phc = SAME_TIME;
    uint64_t shift_ns;
    int refusal = finder->find(finder, stamp, batch->window, batch->pair, &location, valid);

    if (!refusal && !(refusal = shift_to_tai(batch->options, &location, &shift_ns, valid)))
        location.segment.time_ns += shift_ns;
    if (!phcsync_fill_answer_(refusal, &location, &answer) && phc) {
        PhcRange range;

        refusal = move_to_phc(finder, phc, batch->pair, stamp, &answer, valid ? &range : NULL);
        if (!refusal && valid && phc != finder) {
            phcsync_narrow_range_(valid, location.before, location.after);
            limit_range_ns(valid, location.segment.rate, range.earlier_ns, range.later_ns);
            on_phc = range.line;
        }
    }
    *line = (Line){stamp, 1, .time_ns = answer.time_ns};
    line->piece =
        (Piece){0, answer.bound_ns, answer.status, refusal ? 0 : finder->boot, answer.epoch};
    found->phc = SAME_TIME;
    if (refusal || !valid || location.growth) /* with growth, each stamp has a different bound */
        return;

    /* Half of the slack is held back for rounding, and for the margins of gaps, which grow with
     * distance. */
    uint64_t slack_ns = phcsync_later_by_(valid->slack_ns / 2, 2);

    phcsync_narrow_range_(valid, location.before, location.after);
    limit_range_ns(valid, valid->rate, slack_ns, slack_ns);
    if (!valid->before && !valid->after)
        return;
    line->first = stamp - valid->before;
    line->span = valid->before + 1 + valid->after;
    if (phc == finder) { /* a PHC's stamp is its own time */
        line->time_ns = line->first;
        line->rate = RATE_ONE;
    } else {
        line->offset = location.offset - valid->before;
        line->time_ns = location.segment.time_ns;
        line->rate = location.segment.rate;
        found->phc = on_phc;
    }
}

void find_line(const Batch *batch, uint64_t stamp, Lines *found)
{
    phcsync_valid_range_ valid;

    look_up(batch, stamp, &valid, found);
}

void find_alone(const Batch *batch, uint64_t stamp, Lines *found)
{
    look_up(batch, stamp, NULL, found);
}

/* ---- The table ---- */

enum {
    STAMPS_PER_SAMPLE = 64, /* so that sorting the sample costs little beside the batch */
    LEAST_SAMPLES = 8,
    MOST_SAMPLES = 1024,
    SAMPLES_PER_INTERVAL = 4, /* the density is judged over intervals with this many samples */
    SPANS_COMPARED = 5,       /* the typical span of a line is judged from this many */
    MOST_LINES = 1 << 21,     /* this is 134 MB, and two weeks of a steered host's segments */
    HINTS_PER_LINE = 4        /* at least; two lines then seldom begin within one hint's stamps */
};

/* Returns memory that is aligned to a cache line, or NULL. If it is large it is in huge pages,
 * because faulting in 4 KiB pages would take longer than finding the lines. */
static void *allocate(size_t bytes)
{
    const size_t huge_page_bytes = 2 << 20;
    void *memory;

    if (posix_memalign(&memory, bytes < huge_page_bytes ? sizeof(Line) : huge_page_bytes, bytes))
        return NULL;
    if (bytes >= huge_page_bytes)
        madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

static int compare_words(const void *a, const void *b)
{
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;

    return (left > right) - (left < right);
}

/* Fills `sample` with stamps from all through the batch, in order and without zeros, and returns
 * how many there are. The batch probably reaches a little further than they do, so one more value
 * is added at each end. */
static size_t take_sample(const uint64_t *stamps, size_t count, uint64_t *sample)
{
    const size_t wanted =
        phcsync_min_(phcsync_max_(count / STAMPS_PER_SAMPLE, LEAST_SAMPLES), MOST_SAMPLES);
    uint64_t *taken = sample + 1;
    size_t size = 0;

    for (size_t part = 0; part < wanted; part++) {
        size_t i = part * count / wanted, end = (part + 1) * count / wanted;

        while (i < end && !stamps[i])
            i++;
        if (i < end)
            taken[size++] = stamps[i];
    }
    if (!size)
        taken[size++] = 1;
    qsort(taken, size, sizeof *taken, compare_words);

    const size_t inner = phcsync_min_(SAMPLES_PER_INTERVAL, size - 1);
    const uint64_t least = taken[0], greatest = taken[size - 1];

    sample[0] = least - phcsync_min_(taken[inner] - least, least);
    taken[size] = greatest + phcsync_min_(greatest - taken[size - 1 - inner], ~greatest);
    return size + 2;
}

/* Returns the median span of the lines of a few of the sample's stamps. Lines of one stamp are
 * left out, and the result is 1 if there is no other. */
static uint64_t typical_span(const Batch *batch, const uint64_t *sample, size_t size)
{
    uint64_t spans[SPANS_COMPARED];
    size_t count = 0;

    for (size_t i = 0; i < SPANS_COMPARED; i++) {
        Lines found;

        find_line(batch, sample[(2 * i + 1) * size / (2 * SPANS_COMPARED)], &found);
        if (found.own.span > 1)
            spans[count++] = found.own.span;
    }
    qsort(spans, count, sizeof *spans, compare_words);
    return count ? spans[count / 2] : 1;
}

/* Returns the last stamp of a line. */
static uint64_t last_of(const Line *line) { return line->first + line->span - 1; }

/* Appends a line to the table, which must have room for it. */
static void append(LineTable *table, const Lines *found)
{
    if (table->phc_lines)
        table->phc_lines[table->count] = found->phc;
    table->lines[table->count++] = found->own;
}

/* Appends the lines of the stamps from `stamp` to `last` to the table, as far as it has room and
 * `lookups` are enough. `span` is the typical span of a line. */
static void add_lines(const Batch *batch, uint64_t stamp, uint64_t last, uint64_t span,
                      size_t lookups, LineTable *table)
{
    /* Where two segments meet, a few stamps may have tiny lines of their own. A line extends both
     * ways from its lookup, so the next lookup is made this far beyond them. */
    const uint64_t margin = span / 1024 + 1;

    for (; lookups && table->count < table->capacity; lookups--) {
        const uint64_t known = last_of(&table->lines[table->count - 1]);
        Lines found;
        Line *line = &found.own;

        if (known >= last)
            return;
        if (stamp <= known)
            stamp = known + phcsync_min_(margin, last - known);
        find_line(batch, stamp, &found);
        if (line->span > 1) {
            uint64_t overlap = line->first <= known ? known + 1 - line->first : 0;

            line->first += overlap;
            line->offset += overlap;
            line->span -= overlap;
            append(table, &found);
        } else if (stamp < last) {
            stamp += phcsync_min_(span / 2 + 1, last - stamp);
        } else {
            return;
        }
    }
}

/* Makes the hints for the table's lines. Returns 0 if memory runs out. */
static int add_hints(LineTable *table)
{
    const Line *lines = table->lines;
    const size_t count = table->count;
    uint64_t covered = 0, extent = count > 1 ? last_of(&lines[count - 1]) - lines[1].first : 0;

    for (size_t i = 1; i < count; i++)
        covered += lines[i].span;
    const int shift = 63 - __builtin_clzll(covered / count / HINTS_PER_LINE | 1);
    /* If the lines are in distant groups, spare hints make it unlikely that two share any. */
    uint64_t needed = phcsync_min_(extent >> shift, 4 * (covered >> shift)) + 1;

    table->hint_shift = shift;
    table->hint_mask = UINT64_MAX >> __builtin_clzll(needed);
    if (!(table->hints = allocate((table->hint_mask + 1) * sizeof *table->hints)))
        return 0;
    memset(table->hints, 0, (table->hint_mask + 1) * sizeof *table->hints);
    for (size_t i = count; --i;) {
        uint64_t hint = lines[i].first >> shift;

        for (uint64_t left = (last_of(&lines[i]) >> shift) - hint + 1; left; left--)
            table->hints[hint++ & table->hint_mask] = (uint32_t)i;
    }
    return 1;
}

void build_table(const Batch *batch, const uint64_t *stamps, size_t count, LineTable *table)
{
    uint64_t sample[MOST_SAMPLES + 2];
    const size_t size = take_sample(stamps, count, sample);
    const uint64_t span = typical_span(batch, sample, size);
    /* Gathering is so much cheaper than a lookup that a line then needs more stamps to repay. */
    const size_t stamps_per_line = can_gather(batch) ? PHCSYNC_SHORT_LINE_ : STAMPS_PER_LINE;
    const size_t most_lines = count * SAMPLES_PER_INTERVAL / size / stamps_per_line;
    const size_t phc_bytes = batch->options->phc ? sizeof(PhcLine) : 0;
    Lines zero;

    table->capacity = phcsync_min_(count / stamps_per_line + 1, MOST_LINES);
    if (!(table->lines = allocate((table->capacity + 1) * (sizeof(Line) + phc_bytes))))
        return;
    table->phc_lines = phc_bytes ? (PhcLine *)(table->lines + table->capacity + 1) : NULL;
    find_alone(batch, 0, &zero);
    append(table, &zero);
    for (size_t i = 0; i + 1 < size; i += SAMPLES_PER_INTERVAL) {
        uint64_t first = sample[i], last = sample[phcsync_min_(i + SAMPLES_PER_INTERVAL, size - 1)];

        if ((last - first) / span < most_lines)
            add_lines(batch, first, last, span, 2 * most_lines, table);
    }
    table->lines[table->count] = (Line){0};
    if (!add_hints(table))
        free_table(table);
}

void free_table(LineTable *table)
{
    free(table->lines);
    free(table->hints);
    *table = (LineTable){0};
}
