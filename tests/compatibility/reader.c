/* Usage: reader RUNTIME_DIR NAME
 *
 * This program opens a clock once, and then answers each line of standard input. A line is a
 * stamp, optionally followed by near_ns. An answer is the time, the bound, the status and the
 * epoch. */
#include <inttypes.h>
#include <phcsync.h>
#include <stdio.h>

int main(int count, char **arguments)
{
    phcsync_clock clock;
    phcsync_time t;
    char line[100];

    if (count != 3 || phcsync_open(&clock, arguments[1], arguments[2]))
        return 1;
    while (fgets(line, sizeof line, stdin)) {
        uint64_t stamp = 0;
        int64_t near_ns = 0;

        if (sscanf(line, "%" SCNu64 " %" SCNd64, &stamp, &near_ns) == 2)
            phcsync_convert_near(&clock, stamp, near_ns, &t);
        else
            phcsync_convert(&clock, stamp, &t);
        printf("%" PRId64 " %" PRId64 " %u %u\n", t.time_ns, t.bound_ns, t.status, t.epoch);
        fflush(stdout);
    }
    phcsync_close(&clock);
    return 0;
}
