/* reopen RUNTIME_DIR NAME: opens a clock and prints "open". For each stamp on standard input it
 * then reopens the clock if that is retired, and prints the result and the answer. If the clock
 * can't be opened, the exit status is the errno. */
#include <inttypes.h>
#include <stdio.h>

#include <phcsync.h>

int main(int argc, char **argv)
{
    phcsync_clock clock;
    phcsync_time t;
    uint64_t stamp;

    int failure = argc == 3 ? phcsync_open(&clock, argv[1], argv[2]) : -EINVAL;
    if (failure)
        return -failure;
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("open");
    while (scanf("%" SCNu64, &stamp) == 1) {
        int error = 1;

        if (phcsync_convert(&clock, stamp, &t) == PHCSYNC_RETIRED)
            error = phcsync_reopen(&clock, argv[1], argv[2]);
        phcsync_convert(&clock, stamp, &t);
        printf("%d %" PRId64 " %" PRId64 " %u %u\n", error, t.time_ns, t.bound_ns, t.status, t.epoch);
    }
    phcsync_close(&clock);
    return 0;
}
