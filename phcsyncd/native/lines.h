/* Lines, by which a batch converts many stamps with one lookup, and a table of them.
 *
 * A line is a range of stamps whose lookups would all select the same segment, so that their
 * answers differ only in the time. lines.c finds lines, and batch.c converts stamps with them. */
#include "batch.h"

/* The `span` stamps from `first`, and their answers. It fills one cache line. */
typedef struct {
    uint64_t first, span;
    /* The first stamp is `offset` counts into a segment that has this time and rate. */
    uint64_t offset, time_ns, rate;
    Piece piece; /* the rest of each answer; its `end` is not used */
} Line;

/* A line, and the PHC's line by which its times are moved if PHC time is wanted. */
typedef struct {
    Line own;
    PhcLine phc;
} Lines;

/* Returns whether a stamp is in the line's range. */
static inline int is_on(const Line *line, uint64_t stamp)
{
    return stamp - line->first < line->span;
}

/* Returns the time of a stamp that is on the line. */
static inline uint64_t time_on(const Line *line, uint64_t stamp)
{
    return line->time_ns + phcsync_scale_(stamp - line->first + line->offset, line->rate);
}

/* Looks up a stamp, and finds a line that it is on. If the stamp is refused, or its neighbours
 * have other bounds, the line has only that stamp. */
void find_line(const Batch *, uint64_t stamp, Lines *found);

/* As find_line, but the line always has only that stamp, which makes the lookup cheaper. Its time
 * is already on the timescale that is wanted. */
void find_alone(const Batch *, uint64_t stamp, Lines *found);

/* A line repays its lookup if a batch has this many stamps on it. */
enum { STAMPS_PER_LINE = 2 };

/* The lines on which a batch has many stamps. They are in order, and do not overlap. The first is
 * the line of the stamp 0, and an empty line follows the last. */
typedef struct {
    Line *lines;        /* NULL if there is no table */
    PhcLine *phc_lines; /* one for each line if PHC time is wanted, and otherwise NULL */
    size_t count, capacity;
    /* A hint is the number of the first line that has a stamp with given middle bits. Distant
     * stamps may share a hint, so it must be verified. */
    uint32_t *hints;
    uint64_t hint_mask;
    int hint_shift;
} LineTable;

/* Builds the table for `count` of a batch's stamps. If memory runs out, there is no table. */
void build_table(const Batch *, const uint64_t *stamps, size_t count, LineTable *table);
void free_table(LineTable *table);

/* Returns the last of `count` lines that begins at or before a stamp, by a binary search. */
static inline const Line *bisect_table(const Line *line, size_t count, uint64_t stamp)
{
    for (size_t left = count; left > 1; left -= left / 2)
        line += line[left / 2].first <= stamp ? left / 2 : 0;
    return line;
}

/* Returns the address of a stamp's hint. */
static inline const uint32_t *hint_of(const LineTable *table, uint64_t stamp)
{
    return &table->hints[stamp >> table->hint_shift & table->hint_mask];
}

/* Returns the line that a stamp's hint leads to. It is nearly always the stamp's line, or the one
 * before that. Zeros are common, so they share no hint. */
static inline const Line *hinted_line(const LineTable *table, uint64_t stamp)
{
    return &table->lines[*hint_of(table, stamp) & -!!stamp];
}

/* Returns the table's line that a stamp is on, or NULL. */
static inline const Line *line_in_table(const LineTable *table, uint64_t stamp)
{
    const Line *line = hinted_line(table, stamp);

    line += !is_on(line, stamp); /* by arithmetic, because a branch would often be mispredicted */
    if (__builtin_expect(is_on(line, stamp), 1))
        return line;
    line = bisect_table(table->lines, table->count, stamp);
    return is_on(line, stamp) ? line : NULL;
}
