/* to_stamp RUNTIME_DIR NAME: prints the stamp of each time on standard input. It is both C and C++. */
#include <inttypes.h>
#include <stdio.h>

#include <phcsync.h>

int main(int argc, char **argv)
{
    phcsync_clock clock;
    phcsync_stamp s;
    int64_t time_ns;

    if (argc != 3 || phcsync_open(&clock, argv[1], argv[2]))
        return 1;
    while (scanf("%" SCNd64, &time_ns) == 1) {
        int refusal = phcsync_to_stamp(&clock, time_ns, &s);

        if (refusal != (s.status > PHCSYNC_STEPPED ? (int)s.status : 0))
            return 200;
        printf("%" PRIu64 " %" PRId64 " %u %u\n", s.stamp, s.bound_ns, s.status, s.epoch);
    }
    phcsync_close(&clock);
    return phcsync_to_stamp(&clock, 1, &s) == PHCSYNC_RETIRED ? 0 : 201;
}
