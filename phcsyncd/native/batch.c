/* Converts a batch for Python, with the same answers as a lookup for each stamp but far fewer
 * lookups.
 *
 * One lookup gives a line: a segment, and the range of stamps for which the lookup would select
 * it. Stamps on that line need only a multiplication. If lines keep turning out short, the
 * stamps are unordered, and are gathered from shared memory in blocks instead. This is the
 * method of phcsync_convert_many, extended to windows, timescales and archives, and with
 * run-length encoded output. */
#include "batch.h"

/* Records that the next `count` stamps, whose times are already written, share the rest of this
 * answer. It extends the last piece if that is the same. */
static inline void add_piece(Batch *batch, size_t count, const phcsync_time *answer, uint16_t boot)
{
    Piece *next = &batch->pieces[batch->piece_count];
    size_t end = batch->done += count;

    if (batch->piece_count && next[-1].bound_ns == answer->bound_ns &&
        next[-1].status == answer->status && next[-1].epoch == answer->epoch &&
        next[-1].boot == boot)
        next[-1].end = end;
    else
        batch->pieces[batch->piece_count++] =
            (Piece){end, answer->bound_ns, answer->status, boot, answer->epoch};
}

/* Writes the answer of the next stamp. */
static inline void add_answer(Batch *batch, const phcsync_time *answer)
{
    batch->time_ns[batch->done] = answer->time_ns;
    batch->refused += answer->status > PHCSYNC_STEPPED;
    add_piece(batch, 1, answer, 0);
}

/* Writes an answer with no time for the next stamp. */
static void add_refusal(Batch *batch, int refusal)
{
    add_answer(batch, &(phcsync_time){PHCSYNC_NO_TIME, PHCSYNC_NO_BOUND, refusal});
}

/* After this many consecutive stamps that are not zero, the vectorised loop is worth returning
 * to. */
enum { MANY_STAMPS = 32 };

/* A range of stamps in one segment, and the boot that the segment is from. */
typedef struct {
    phcsync_line_ range;
    uint16_t boot;
} Line;

/* Returns whether a stamp is in the line's range. */
static int is_on(const Line *line, uint64_t stamp)
{
    return stamp - line->range.first < line->range.span;
}

/* Returns the location of a stamp that is on the line. */
static phcsync_location_ location_on(const Line *line, uint64_t stamp)
{
    phcsync_location_ location = line->range.location;

    location.offset += stamp - line->range.first;
    return location;
}

/* Looks up a stamp, and sets `line` to the range of stamps that share its segment, with any TAI
 * offset applied. Returns 0, or the status that refuses the stamp, and the line is then empty.
 * The lookup itself is timeline_find or archive_find. */
static int find_line(Batch *batch, uint64_t stamp, Line *line)
{
    phcsync_location_ *location = &line->range.location;
    phcsync_valid_range_ valid;
    uint64_t shift_ns;
    int refusal =
        batch->finder->find(batch->finder, stamp, batch->window, batch->pair, location, &valid);

    line->range.span = 0;
    line->boot = batch->finder->boot;
    if (refusal || (refusal = shift_to_tai(batch->options, location, &shift_ns, &valid)))
        return refusal;

    /* Half of the slack is held back for rounding, and for the margins of gaps, which grow with
     * distance. */
    uint64_t slack_ns = phcsync_later_by_(valid.slack_ns / 2, 2);

    limit_range_ns(&valid, valid.rate, slack_ns, slack_ns);
    if (location->growth) /* each stamp then has a different bound */
        phcsync_narrow_range_(&valid, 0, 0);
    phcsync_extend_line_(&line->range, stamp, &valid);
    location->segment.time_ns += shift_ns;
    return 0;
}

/* Continues along a line through a mixture of its stamps and zeros, which mean "no stamp". It
 * has no branch on which is which, because that would often be mispredicted. It stops at a stamp
 * that is off the line, or after MANY_STAMPS with no zero. The last piece must be that of a
 * stamp on the line. */
static void convert_among_zeros(Batch *batch, const Line *line)
{
    const phcsync_line_ on = line->range;
    Piece *piece = &batch->pieces[batch->piece_count - 1];
    const Piece kinds[2] = {*piece, {0, PHCSYNC_NO_BOUND, batch->zero_refusal, 0, 0}};
    size_t i = batch->done, zeros = 0, since_zero = 0, was_zero = 0;

    for (; i < batch->count && since_zero < MANY_STAMPS; i++) {
        uint64_t stamp = batch->stamps[i], is_zero = !stamp, unless_zero = is_zero - 1;
        uint64_t into = (stamp - on.first) & unless_zero;

        if (into >= on.span)
            break;
        uint64_t time_ns = phcsync_time_on_(&on.location.segment, on.location.offset + into);

        batch->time_ns[i] = (int64_t)((time_ns & unless_zero) | (PHCSYNC_NO_TIME & ~unless_zero));
        piece += is_zero ^ was_zero;
        *piece = kinds[is_zero];
        piece->end = i + 1;
        since_zero = (since_zero + 1) & unless_zero;
        zeros += was_zero = is_zero;
    }
    batch->done = i;
    batch->refused += zeros;
    batch->piece_count = piece + 1 - batch->pieces;
}

/* Converts the next stamp, which is on the line, and the following ones for as long as they are
 * too. */
static void convert_on_line(Batch *batch, const Line *line)
{
    size_t at = batch->done, most = batch->count - at;
    size_t count = phcsync_convert_on_line_(&line->range, batch->stamps + at, most,
                                            batch->time_ns + at, NULL);
    phcsync_time answer;

    if (!count) /* another thread has changed the stamp since it was read */
        return;
    phcsync_fill_answer_(0, &line->range.location, &answer);
    add_piece(batch, count, &answer, line->boot);
    if (count < most && batch->zero_refusal)
        convert_among_zeros(batch, line);
}

/* Converts the next stamp, which is on the line, to the PHC's time. */
static void convert_one_to_phc(Batch *batch, const Line *line, uint64_t stamp)
{
    phcsync_location_ location = location_on(line, stamp);
    phcsync_time answer;

    phcsync_fill_answer_(0, &location, &answer);
    move_to_phc(batch->finder, batch->options->phc, batch->pair, stamp, &answer);
    add_answer(batch, &answer);
}

/* Converts the next block of stamps, in any order, from shared memory. */
static void gather(Batch *batch)
{
    phcsync_gathered_ all;
    size_t count = phcsync_min_(batch->count - batch->done, PHCSYNC_GATHERED_);

    phcsync_gather_(&batch->finder->clock, batch->stamps + batch->done, count, batch->pair, 0,
                    &all);
    for (size_t i = 0; i < count; i++)
        add_answer(batch,
                   &(phcsync_time){all.time_ns[i], all.bound_ns[i], all.status[i], all.epoch[i]});
}

/* Converts each stamp from one of the last two lines if it is on either, and otherwise by a new
 * lookup. After three short lines in a row it gathers a block instead, if the options allow
 * that. */
static void convert_part(Batch *batch)
{
    const BatchOptions *options = batch->options;
    int can_gather =
        batch->finder->clock.header_ && !batch->window && !options->tai && !options->phc;
    size_t searched_at = 0, short_lines = 0;
    /* The last two lines are kept, because nearly ordered stamps alternate between two segments
     * where they meet. */
    Line lines[2] = {0};
    Line *line = &lines[0], *other = &lines[1];

    while (batch->done < batch->count) {
        uint64_t stamp = batch->stamps[batch->done];
        int refusal = stamp ? 0 : batch->zero_refusal;

        if (!refusal && !is_on(line, stamp)) {
            Line *older = other;

            other = line;
            line = older;
            if (!is_on(line, stamp)) {
                short_lines = batch->done - searched_at < PHCSYNC_SHORT_LINE_ ? short_lines + 1 : 0;
                if (can_gather && short_lines > 2) {
                    gather(batch);
                    searched_at = batch->done;
                    short_lines = 1;
                    continue;
                }
                searched_at = batch->done;
                refusal = find_line(batch, stamp, line);
                if (!stamp)
                    batch->zero_refusal = refusal;
            }
        }
        if (refusal)
            add_refusal(batch, refusal);
        else if (options->phc)
            convert_one_to_phc(batch, line, stamp);
        else
            convert_on_line(batch, line);
    }
}

/* Converts the batch in one part, unless its stamps may lack their carry. Each stamp that has two
 * readings is then a part by itself. */
void convert_batch(Batch *batch)
{
    const size_t count = batch->count;

    while (batch->done < count) {
        if (may_lack_carry(batch->finder))
            batch->count = batch->done +
                           phcsync_carry_part_(batch->stamps + batch->done, count - batch->done);
        convert_part(batch);
        batch->count = count;
    }
}
