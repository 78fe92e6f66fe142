/* torn RUNTIME_DIR READS: counts answers that mix two of the writer's updates.
 *
 * The writer makes every segment lie on time = 2 * stamp, with a bound that follows
 * from its first stamp. So any mixture of two segments shows.
 */
#include <phcsync.h>

enum { SPAN = 1024, BATCH = 64 };

/* Returns whether a bound is not the one that the writer gave this stamp. A check widens the
 * bound of any answer that is not final, so unless `is_exact`, only too small a bound counts. */
static int is_torn_bound(int64_t bound_ns, uint64_t stamp, int is_exact)
{
    return is_exact ? (uint64_t)bound_ns != stamp / SPAN : (uint64_t)bound_ns < stamp / SPAN;
}

/* Returns whether converting the stamp's time back to a stamp gives a wrong answer. */
static int is_torn_backwards(const phcsync_clock *clock, uint64_t stamp)
{
    phcsync_stamp s;
    int refusal = phcsync_to_stamp(clock, 2 * (int64_t)stamp, &s);

    return refusal ? refusal == PHCSYNC_AMBIGUOUS
                   : s.stamp != stamp || is_torn_bound(s.bound_ns, stamp, s.status == PHCSYNC_SETTLED);
}

/* Converts a batch of unordered stamps, and returns how many answers are wrong. */
static uint64_t torn_in_a_batch(const phcsync_clock *clock, uint64_t newest, uint64_t random)
{
    uint64_t stamps[BATCH], torn = 0;
    int64_t time_ns[BATCH], bound_ns[BATCH];
    uint8_t status[BATCH];

    for (uint64_t i = 0; i < BATCH; i++)
        stamps[i] = newest - (random * (2 * i + 1) >> 40) % (70 * SPAN);
    phcsync_convert_many(clock, stamps, BATCH, time_ns, bound_ns, status);
    for (int i = 0; i < BATCH; i++)
        torn += time_ns[i] != PHCSYNC_NO_TIME &&
                ((uint64_t)time_ns[i] != 2 * stamps[i] ||
                 is_torn_bound(bound_ns[i], stamps[i], status[i] == PHCSYNC_SETTLED));
    return torn;
}

int main(int argc, char **argv)
{
    phcsync_clock clock;
    uint64_t torn = 0, timed = 0, random = 1;

    if (argc != 3 || phcsync_open(&clock, argv[1], "t"))
        return 1;
    for (long reads = atol(argv[2]); reads > 0; reads--) {
        const struct phcsync_state_ *state = clock.states_[phcsync_read_begin_(&clock) & 1];
        phcsync_time t;

        /* The live line, the provisional segment, and the ring up to and past its oldest. */
        random = random * 6364136223846793005u + 1442695040888963407u;
        uint64_t back = (random >> 40) % (reads % 2 ? 3 * SPAN : 70 * SPAN);
        uint64_t stamp = PHCSYNC_LOAD_(state->live.first) + SPAN - 1 - back;
        if (reads % 63 == 0)
            torn += is_torn_backwards(&clock, stamp);
        if (reads % 1023 == 0)
            torn += torn_in_a_batch(&clock, stamp, random);
        int is_checked = reads % 3 == 0;
        if ((is_checked ? phcsync_convert : phcsync_convert_unchecked)(&clock, stamp, &t))
            continue;
        timed++;
        torn += (uint64_t)t.time_ns != 2 * stamp ||
                is_torn_bound(t.bound_ns, stamp, !is_checked || t.status == PHCSYNC_SETTLED);
    }
    printf("%lu %lu\n", timed, torn);
    return 0;
}
