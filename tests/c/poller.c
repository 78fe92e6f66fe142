/* poller RUNTIME_DIR SHIFT_S: converts fresh stamps of the clock `sim`, plainly and checked, until
 * standard input ends. Its time namespace is SHIFT_S ahead. It prints a line when it has begun, and
 * at the end how many checked answers had a time, how many of those had a bound under a
 * millisecond, and how many checked and plain ones were outside their bound. */
#define _GNU_SOURCE
#include <inttypes.h>
#include <poll.h>

#include <phcsync.h>

static int64_t now_ns(clockid_t id)
{
    struct timespec t;

    clock_gettime(id, &t);
    return t.tv_sec * 1000000000L + t.tv_nsec;
}

static int is_outside(const phcsync_time *t, int64_t before_ns, int64_t after_ns)
{
    return t->time_ns + t->bound_ns < before_ns || t->time_ns - t->bound_ns > after_ns;
}

int main(int argc, char **argv)
{
    struct pollfd input = {0, POLLIN, 0};
    const struct timespec pause = {0, 500000};
    long timed = 0, narrow = 0, checked_outside = 0, plain_outside = 0;
    phcsync_clock clock;

    if (argc != 3 || phcsync_open(&clock, argv[1], "sim"))
        return 1;
    for (int round = 0; !ppoll(&input, 1, &pause, NULL); round++) {
        int64_t before_ns = now_ns(CLOCK_REALTIME);
        unsigned __int128 raw_ns = now_ns(CLOCK_MONOTONIC_RAW) - atol(argv[2]) * 1000000000;
        int64_t after_ns = now_ns(CLOCK_REALTIME);
        uint64_t stamp = (uint64_t)(raw_ns * 156250 * 1000025000 / 1000000000000000) % (1ULL << 48);
        phcsync_time t;

        if (after_ns < before_ns) /* a bracket with a step back in it says nothing */
            continue;
        if (!phcsync_convert(&clock, stamp, &t))
            plain_outside += is_outside(&t, before_ns, after_ns);
        if (!phcsync_convert_checked(&clock, stamp, &t)) {
            timed++;
            narrow += t.bound_ns < 1000000;
            checked_outside += is_outside(&t, before_ns, after_ns);
        }
        if (round == 100) {
            puts("polling");
            fflush(stdout);
        }
    }
    printf("%ld %ld %ld %ld\n", timed, narrow, checked_outside, plain_outside);
    return 0;
}
