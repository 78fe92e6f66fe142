/* Converts a batch for Python, with the same answers as a lookup for each stamp but far fewer
 * lookups.
 *
 * One lookup gives a line, as lines.h explains, and stamps on that line need only a
 * multiplication. Ordered stamps follow one line for as long as they can. If they keep changing
 * lines, they are converted in blocks instead, from a table of lines. This is the method of
 * phcsync_convert_many, extended to windows, timescales and archives, and with run-length encoded
 * output. */
#include "lines.h"

enum {
    BLOCK_STAMPS = PHCSYNC_GATHERED_,
    /* The cost of changing to a new line or to a zero, where a return to the previous line costs 1.
     * Blocks take over once consecutive short lines have cost MOST_WASTE. */
    CHANGE_COST = 32,
    MOST_WASTE = 3 * CHANGE_COST,
    /* Fewer stamps than these do not repay a block, or the building of a table. */
    LEAST_FOR_BLOCK = 8,
    LEAST_FOR_TABLE = 64,
    /* A table of more lines than this does not stay in the cache, and so is prefetched. */
    CACHED_LINES = 8192
};

/* Returns whether an answer counts as refused, which makes Python look for a cause and perhaps
 * convert the batch again. Nothing can help a zero that is OUT_OF_RANGE, so that does not. */
static inline int is_refused(uint64_t stamp, int status)
{
    return (status > PHCSYNC_STEPPED) & (!!stamp | (status != PHCSYNC_OUT_OF_RANGE));
}

/* ---- Ordered stamps ---- */

/* Records that the next `count` stamps, whose times are already written, share the rest of their
 * answer. It extends the last piece if that is the same. */
static inline void add_piece(Batch *batch, size_t count, const Piece *piece)
{
    Piece *last = batch->last;

    if (!last || last->bound_ns != piece->bound_ns || last->status != piece->status ||
        last->epoch != piece->epoch || last->boot != piece->boot) {
        last = batch->last = &batch->pieces[batch->piece_count++];
        *last = *piece;
    }
    last->end = batch->done += count;
}

/* Converts the next stamp, which is on the line, and the following ones for as long as they are
 * too. */
static void convert_on_line(Batch *batch, const Lines *lines)
{
    const Line *line = &lines->own;
    const phcsync_line_ range = {line->first, line->span,
                                 {{.time_ns = line->time_ns, .rate = line->rate}, line->offset}};
    int64_t *time_ns = batch->time_ns + batch->done;
    size_t count = phcsync_convert_on_line_(&range, batch->stamps + batch->done,
                                            batch->count - batch->done, time_ns, NULL);

    if (!count) /* another thread has changed the stamp since it was read */
        return;
    if (batch->options->phc) {
        const PhcLine phc = lines->phc;

        for (size_t i = 0; i < count; i++)
            time_ns[i] = (int64_t)phc_time_on(&phc, (uint64_t)time_ns[i]);
    }
    add_piece(batch, count, &line->piece);
    batch->refused += is_refused(line->first, line->piece.status) ? count : 0;
}

/* ---- Unordered stamps ---- */

/* The next `count` stamps of a batch, and where their answers go. */
typedef struct {
    const uint64_t *stamps;
    size_t count;
    int64_t *time_ns;
    BlockColumns columns;
} Block;

/* Writes the answer of a block's stamp `i`. */
static inline void set_answer(const Block *block, size_t i, uint64_t time_ns, const Piece piece)
{
    block->time_ns[i] = (int64_t)time_ns;
    block->columns.bound_ns[i] = piece.bound_ns;
    block->columns.epoch[i] = piece.epoch;
    block->columns.boot[i] = piece.boot;
    block->columns.status[i] = (uint8_t)piece.status;
}

/* Converts those of a block's stamps that are on the table's lines. It lists the places of the
 * others in `missed`, and returns how many they are. The arguments are copies and the flags are
 * constants, so that the compiler makes a loop for each case and keeps all in registers. */
PHCSYNC_INLINE_ size_t convert_by_table(const Block block, const LineTable table, int to_phc,
                                        int is_prefetched, uint16_t *missed)
{
    size_t missed_count = 0;

    for (size_t i = 0; is_prefetched && i < block.count; i++)
        __builtin_prefetch(hint_of(&table, block.stamps[i]));
    for (size_t i = 0; i < block.count; i++) {
        if (is_prefetched && i + 2 * PHCSYNC_PREFETCH_AHEAD_ < block.count) {
            const Line *ahead = hinted_line(&table, block.stamps[i + 2 * PHCSYNC_PREFETCH_AHEAD_]);

            __builtin_prefetch(ahead);
            __builtin_prefetch(ahead + 1);
            if (to_phc)
                __builtin_prefetch(&table.phc_lines[ahead - table.lines]);
        }
        const uint64_t stamp = block.stamps[i];
        const Line *line = line_in_table(&table, stamp);

        if (!line) {
            missed[missed_count++] = (uint16_t)i;
            continue;
        }
        uint64_t time_ns = time_on(line, stamp);

        if (to_phc)
            time_ns = phc_time_on(&table.phc_lines[line - table.lines], time_ns);
        set_answer(&block, i, time_ns, line->piece);
    }
    return missed_count;
}

/* Converts the `count` stamps of a block that the table missed: together from shared memory if the
 * options allow that, and otherwise by a lookup for each. */
static void convert_missed(const Batch *batch, const Block block, const uint16_t *missed,
                           size_t count)
{
    if (can_gather(batch)) {
        uint64_t stamps[BLOCK_STAMPS] = {0};
        phcsync_gathered_ all;

        for (size_t i = 0; i < count; i++)
            stamps[i] = block.stamps[missed[i]];
        phcsync_gather_(&batch->finder->clock, stamps, count, batch->pair, 0, &all);
        for (size_t i = 0; i < count; i++)
            set_answer(&block, missed[i], (uint64_t)all.time_ns[i],
                       (Piece){0, all.bound_ns[i], all.status[i], 0, all.epoch[i]});
        return;
    }
    for (size_t i = 0; i < count; i++) {
        Lines found;

        find_alone(batch, block.stamps[missed[i]], &found);
        set_answer(&block, missed[i], found.own.time_ns, found.own.piece);
    }
}

/* Converts the next block of stamps, in any order. There must be LEAST_FOR_BLOCK, so that their
 * columns fit in the room of their pieces. */
static void convert_block(Batch *batch, const LineTable *table)
{
    const size_t count = phcsync_min_(batch->count - batch->done, BLOCK_STAMPS);
    Piece *piece = &batch->pieces[batch->piece_count];
    const Block block = {batch->stamps + batch->done, count, batch->time_ns + batch->done,
                         columns_after(piece, count)};
    uint16_t missed[BLOCK_STAMPS];
    size_t missed_count = table->phc_lines ? convert_by_table(block, *table, 1, 1, missed)
                          : table->count > CACHED_LINES
                              ? convert_by_table(block, *table, 0, 1, missed)
                              : convert_by_table(block, *table, 0, 0, missed);

    if (missed_count)
        convert_missed(batch, block, missed, missed_count);
    /* The table's only refusal is that of its first line, the zeros'. */
    for (size_t i = 0; i < missed_count; i++)
        batch->refused += is_refused(block.stamps[missed[i]], block.columns.status[missed[i]]);
    for (size_t i = 0; is_refused(0, table->lines->piece.status) && i < count; i++)
        batch->refused += !block.stamps[i];
    *piece = (Piece){batch->done += count, .status = IN_COLUMNS};
    batch->last = piece;
    batch->piece_count += room_of_block(count);
}

/* ---- The whole batch ---- */

/* Finds a stamp's line: in the table if there is one that has it, and otherwise by a lookup. */
static void fetch_line(const Batch *batch, const LineTable *table, uint64_t stamp, Lines *found)
{
    const Line *known = table->lines ? line_in_table(table, stamp) : NULL;

    /* A stamp that may have two readings is not served by another stamp's line. */
    if (!known || phcsync_is_at_carry_(stamp)) {
        find_line(batch, stamp, found);
        return;
    }
    found->own = *known;
    if (table->phc_lines)
        found->phc = table->phc_lines[known - table->lines];
}

/* Converts each stamp from one of the last two lines if it is on either, and otherwise fetches its
 * line. While lines keep turning out short it converts blocks instead, by a table that it builds
 * for the stamps before `end`. */
static void convert_part(Batch *batch, LineTable *table, size_t end)
{
    /* The last two lines are kept, because nearly ordered stamps alternate between two segments
     * where they meet. Zeros, which mean "no stamp", have a line of their own. */
    Lines lines[2] = {0}, zero = {0};
    Lines *line = &lines[0], *other = &lines[1];
    size_t waste = 0;

    while (batch->done < batch->count) {
        const size_t begin = batch->done;
        const uint64_t stamp = batch->stamps[begin];
        size_t enough = PHCSYNC_SHORT_LINE_; /* a line with fewer stamps than this is short */

        if (waste >= MOST_WASTE && batch->count - begin >= LEAST_FOR_BLOCK) {
            if (!table->lines && end - begin >= LEAST_FOR_TABLE)
                build_table(batch, batch->stamps + begin, end - begin, table);
            waste = table->lines ? MOST_WASTE - 1 : 0; /* one short line leads to another block */
            if (table->lines)
                convert_block(batch, table);
            continue;
        }
        if (!stamp) {
            if (!zero.own.span)
                find_alone(batch, 0, &zero);
            waste += CHANGE_COST;
        } else if (!is_on(&line->own, stamp)) {
            Lines *older = other;

            other = line;
            line = older;
            waste++;
            if (!is_on(&line->own, stamp)) {
                fetch_line(batch, table, stamp, line);
                waste += CHANGE_COST;
                /* A table would not spare the lookups of stamps that only move forward. */
                if (stamp > other->own.first && !can_gather(batch))
                    enough = STAMPS_PER_LINE;
            }
        }
        convert_on_line(batch, stamp ? line : &zero);
        if (batch->done - begin >= enough)
            waste = 0;
    }
}

/* Converts the batch in one part, unless its stamps may lack their carry. Each stamp that has two
 * readings is then a part by itself. */
void convert_batch(Batch *batch)
{
    const size_t count = batch->count;
    LineTable table = {0};

    while (batch->done < count) {
        if (may_lack_carry(batch->finder))
            batch->count = batch->done +
                           phcsync_carry_part_(batch->stamps + batch->done, count - batch->done);
        convert_part(batch, &table, count);
        batch->count = count;
    }
    free_table(&table);
}
