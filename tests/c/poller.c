/* poller RUNTIME_DIR SHIFT_S: converts polls of fresh stamps of the clock `sim` by every default call,
 * and unchecked for comparison, until standard input ends. Its time namespace is SHIFT_S ahead. It
 * prints a line when it has begun. At the end it prints a line for each call: how many answers it gave,
 * how many of those had a bound under a millisecond, and how many were outside their bound. */
#define _GNU_SOURCE
#include <inttypes.h>
#include <poll.h>

#include <phcsync.h>

enum { POLL = 8 };
enum { SINGLE, NEAR, MANY, TO_STAMP, UNCHECKED, CALLS };

static struct {
    const char *name;
    long answered, narrow, outside;
} counts[CALLS] = {{.name = "single"}, {.name = "near"}, {.name = "many"}, {.name = "to_stamp"}, {.name = "unchecked"}};

static phcsync_clock sim;
static int64_t shift_ns;

static int64_t now_ns(clockid_t id)
{
    struct timespec t;

    clock_gettime(id, &t);
    return t.tv_sec * 1000000000L + t.tv_nsec;
}

/* Returns the simulated counter, which is 48 bits at 156.25 MHz plus 25 ppm of the host's RAW. */
static uint64_t read_counter(void)
{
    unsigned __int128 raw_ns = now_ns(CLOCK_MONOTONIC_RAW) - shift_ns;

    return (uint64_t)(raw_ns * 156250 * 1000025000 / 1000000000000000) % (1ULL << 48);
}

/* Counts one answer, and whether it is outside its bound. The answer is `value`, and the truth
 * is from `low` to `high`. Each unit of those three lasts at least `unit_ps`. */
static void judge(int call, int64_t value, int64_t bound_ns, int64_t low, int64_t high, int64_t unit_ps)
{
    __int128 error_ns = (__int128)(value < low ? low - value : value > high ? value - high : 0) * unit_ps / 1000;

    if (high < low) /* a bracket with a step back in it says nothing */
        return;
    counts[call].answered++;
    counts[call].narrow += bound_ns < 1000000;
    if (error_ns > bound_ns && counts[call].outside++ < 5 && call != UNCHECKED)
        fprintf(stderr, "%s at %ld: off by %ld ns, bound %ld\n", counts[call].name, low, (long)error_ns, bound_ns);
}

/* Reads a poll of stamps and converts them by one call. Each call gets a poll of its own, so
 * that it is that call which decides whether to reuse the last check. */
static void convert_a_poll(int call)
{
    int64_t read_ns[POLL + 1], time_ns[POLL], bound_ns[POLL];
    uint64_t stamps[POLL];

    read_ns[0] = now_ns(CLOCK_REALTIME);
    for (int i = 0; i < POLL; i++) {
        stamps[i] = read_counter();
        read_ns[i + 1] = now_ns(CLOCK_REALTIME);
    }
    if (call == MANY)
        phcsync_convert_many(&sim, stamps, POLL, time_ns, bound_ns, NULL);
    for (int i = 0; i < POLL; i++) {
        phcsync_time t;

        if (call == MANY)
            t = (phcsync_time){.time_ns = time_ns[i], .bound_ns = bound_ns[i]};
        else if (call == NEAR)
            phcsync_convert_near(&sim, stamps[i], read_ns[i], &t);
        else
            (call == SINGLE ? phcsync_convert : phcsync_convert_unchecked)(&sim, stamps[i], &t);
        if (t.time_ns != PHCSYNC_NO_TIME)
            judge(call, t.time_ns, t.bound_ns, read_ns[i], read_ns[i + 1], 1000);
    }
}

/* Converts the present time to a stamp. A count lasts 6.4 ns by RAW, and a tenth less by a
 * system clock that is slewed as hard as it can be. */
static void ask_for_a_stamp(void)
{
    int64_t before = (int64_t)read_counter(), time_ns = now_ns(CLOCK_REALTIME), after = (int64_t)read_counter();
    phcsync_stamp s;

    if (!phcsync_to_stamp(&sim, time_ns, &s))
        judge(TO_STAMP, (int64_t)s.stamp, s.bound_ns, before, after + 1, 5760);
}

int main(int argc, char **argv)
{
    struct pollfd input = {0, POLLIN, 0};
    const struct timespec pause = {0, 500000};

    if (argc != 3 || phcsync_open(&sim, argv[1], "sim"))
        return 1;
    shift_ns = atol(argv[2]) * 1000000000;
    for (int round = 0; !ppoll(&input, 1, &pause, NULL); round++) {
        for (int call = 0; call < CALLS; call++)
            call == TO_STAMP ? ask_for_a_stamp() : convert_a_poll(call);
        if (round == 100) {
            puts("polling");
            fflush(stdout);
        }
    }
    for (int call = 0; call < CALLS; call++)
        printf("%s %ld %ld %ld\n", counts[call].name, counts[call].answered, counts[call].narrow, counts[call].outside);
    return 0;
}
