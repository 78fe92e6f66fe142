/* utc_poller RUNTIME_DIR CLOCK DEVICE: converts fresh stamps of a PHC that stands for UTC, until
 * standard input ends. So each stamp is its own true time. It prints a line when it has begun, and
 * at the end how many answers were refused, had a time and were outside their bound, how many plain
 * answers were outside theirs, and the largest error as a percentage of its bound. */
#define _GNU_SOURCE
#include <poll.h>

#include <phcsync.h>

int main(int argc, char **argv)
{
    struct pollfd input = {0, POLLIN, 0};
    const struct timespec pause = {0, 200000};
    long refused = 0, timed = 0, outside = 0, plain_outside = 0, worst_percent = 0;
    phcsync_clock clock;
    int device;

    if (argc != 4 || phcsync_open(&clock, argv[1], argv[2]) || (device = open(argv[3], O_RDONLY)) < 0)
        return 1;
    puts("polling");
    fflush(stdout);
    while (!ppoll(&input, 1, &pause, NULL)) {
        for (int i = 0; i < 20; i++) {
            struct timespec now;
            phcsync_time t;

            if (clock_gettime((clockid_t)(~(unsigned)device << 3 | 3), &now))
                return 1;
            int64_t utc_ns = now.tv_sec * 1000000000L + now.tv_nsec;

            if (phcsync_convert_utc(&clock, utc_ns, &t)) {
                refused++;
                continue;
            }
            long error_ns = labs(t.time_ns - utc_ns);

            timed++;
            if (error_ns > t.bound_ns && outside++ % 1000 == 0)
                fprintf(stderr, "at %ld: off by %ld, bound %ld\n", utc_ns, error_ns, t.bound_ns);
            if (error_ns * 100 / t.bound_ns > worst_percent)
                worst_percent = error_ns * 100 / t.bound_ns;
            if (!phcsync_convert(&clock, utc_ns, &t))
                plain_outside += labs(t.time_ns - utc_ns) > t.bound_ns;
        }
    }
    printf("%ld %ld %ld %ld %ld\n", refused, timed, outside, plain_outside, worst_percent);
    return 0;
}
