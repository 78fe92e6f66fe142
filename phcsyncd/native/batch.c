/* Converts a batch with as few searches as it can, and to the answers that a search each would give. */
#include "batch.h"

/* The next `count` stamps have their times, and share the rest of the answer. */
static inline void add_piece(Batch *batch, size_t count, const phcsync_time *answer, uint16_t boot)
{
    Piece *next = &batch->pieces[batch->piece_count];
    size_t end = batch->done += count;

    if (batch->piece_count && next[-1].bound_ns == answer->bound_ns &&
        next[-1].status == answer->status && next[-1].epoch == answer->epoch && next[-1].boot == boot)
        next[-1].end = end;
    else
        batch->pieces[batch->piece_count++] =
            (Piece){end, answer->bound_ns, answer->status, boot, answer->epoch};
}

static inline void add_answer(Batch *batch, const phcsync_time *answer)
{
    batch->time_ns[batch->done] = answer->time_ns;
    batch->refused += answer->status > PHCSYNC_STEPPED;
    add_piece(batch, 1, answer, 0);
}

static void add_refusal(Batch *batch, int refusal)
{
    add_answer(batch, &(phcsync_time){PHCSYNC_NO_TIME, PHCSYNC_NO_BOUND, refusal});
}

/* ---- Lines. One search answers every stamp that it would have answered from the same segment. ---- */

/* So many stamps with no zero among them are worth the vector unit. */
enum { MANY_STAMPS = 32 };

typedef struct {
    phcsync_line_ stamps;
    uint16_t boot;
} Line;

static int is_on(const Line *line, uint64_t stamp) { return stamp - line->stamps.first < line->stamps.span; }

static phcsync_place_ place_on(const Line *line, uint64_t stamp)
{
    phcsync_place_ place = line->stamps.place;

    place.offset += stamp - line->stamps.first;
    return place;
}

/* Returns 0 and the stamp's line, or the status that refuses it. */
static int find_line(Batch *batch, uint64_t stamp, Line *line)
{
    phcsync_place_ *place = &line->stamps.place;
    phcsync_leeway_ leeway;
    uint64_t shift_ns;
    int refusal = batch->finder->find(batch->finder, stamp, batch->window, batch->pair, place, &leeway);

    line->stamps.span = 0;
    line->boot = batch->finder->boot;
    if (refusal || (refusal = shift_to_tai(batch->search, place, &shift_ns, &leeway)))
        return refusal;

    /* Half of the slack is kept for rounding, and for the margins of gaps, which grow with distance. */
    uint64_t slack_ns = phcsync_past_(leeway.slack_ns / 2, 2);

    keep_within_ns(&leeway, leeway.rate, slack_ns, slack_ns);
    if (place->growth) /* each has a bound of its own */
        phcsync_narrow_(&leeway, 0, 0);
    phcsync_draw_(&line->stamps, stamp, &leeway);
    place->segment.time_ns += shift_ns;
    return 0;
}

/* Goes on from a stamp on the line, through a mix of such stamps and zeros, with no branch on which.
 * It stops where the zeros thin out. */
static void follow_among_zeros(Batch *batch, const Line *line)
{
    const phcsync_line_ on = line->stamps;
    Piece *piece = &batch->pieces[batch->piece_count - 1];
    const Piece kinds[2] = {*piece, {0, PHCSYNC_NO_BOUND, batch->zero_refusal, 0, 0}};
    size_t i = batch->done, zeros = 0, since_zero = 0, was_zero = 0;

    for (; i < batch->count && since_zero < MANY_STAMPS; i++) {
        uint64_t stamp = batch->stamps[i], is_zero = !stamp, unless_zero = is_zero - 1;
        uint64_t into = (stamp - on.first) & unless_zero;

        if (into >= on.span)
            break;
        uint64_t time_ns = phcsync_time_on_(&on.place.segment, on.place.offset + into);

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

/* Answers the next stamp, which is on the line, and as many after it as are. */
static void follow(Batch *batch, const Line *line)
{
    size_t at = batch->done, most = batch->count - at;
    size_t count = phcsync_follow_(&line->stamps, batch->stamps + at, most, batch->time_ns + at, NULL);
    phcsync_time answer;

    if (!count) /* another thread has changed the stamp since it was read */
        return;
    phcsync_answer_(0, &line->stamps.place, &answer);
    add_piece(batch, count, &answer, line->boot);
    if (count < most && batch->zero_refusal)
        follow_among_zeros(batch, line);
}

/* Answers the next stamp, which is on the line, with the PHC's time. */
static void follow_to_phc(Batch *batch, const Line *line, uint64_t stamp)
{
    phcsync_place_ place = place_on(line, stamp);
    phcsync_time answer;

    phcsync_answer_(0, &place, &answer);
    move_to_phc(batch->finder, batch->search->phc, batch->pair, stamp, &answer);
    add_answer(batch, &answer);
}

static void gather(Batch *batch)
{
    phcsync_gathered_ all;
    size_t count = phcsync_min_(batch->count - batch->done, PHCSYNC_GATHERED_);

    phcsync_gather_(&batch->finder->clock, batch->stamps + batch->done, count, batch->pair, 0, &all);
    for (size_t i = 0; i < count; i++)
        add_answer(batch, &(phcsync_time){all.time_ns[i], all.bound_ns[i], all.status[i], all.epoch[i]});
}

void convert_batch(Batch *batch)
{
    const Search *search = batch->search;
    int can_gather = batch->finder->clock.header_ && !batch->window && !search->tai && !search->phc;
    size_t searched_at = 0, short_lines = 0;
    Line lines[2] = {0}; /* where segments meet, stamps that are nearly ordered go to and fro */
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
        else if (search->phc)
            follow_to_phc(batch, line, stamp);
        else
            follow(batch, line);
    }
}
