/* convert RUNTIME_DIR NAME: converts the stamps on standard input, singly and as a batch, and
 * prints the answers if the two agree. It is both C and C++. */
#include <inttypes.h>
#include <stdio.h>

#include <phcsync.h>

enum { MOST = 1 << 16 };
static uint64_t stamps[MOST];
static int64_t time_ns[MOST], bound_ns[MOST], times_only_ns[MOST];
static uint8_t status[MOST];

int main(int argc, char **argv)
{
    phcsync_clock clock;
    phcsync_time t, plain;
    size_t n = 0, refused = 0;
    int error = argc == 3 ? phcsync_open(&clock, argv[1], argv[2]) : -EINVAL;

    if (error)
        return -error;
    while (n < MOST && scanf("%" SCNu64, &stamps[n]) == 1)
        n++;
    size_t untimed = phcsync_convert_many(&clock, stamps, n, time_ns, bound_ns, status);
    memcpy(times_only_ns, stamps, sizeof stamps); /* in place */
    phcsync_convert_many(&clock, (const uint64_t *)times_only_ns, n, times_only_ns, NULL, NULL);
    for (size_t i = 0; i < n; i++) {
        refused += phcsync_convert(&clock, stamps[i], &t) != 0;
        if (t.time_ns != time_ns[i] || t.time_ns != times_only_ns[i] || t.status != status[i])
            return 200;
        /* A check widens these by an amount that depends on when it was made. */
        if (t.bound_ns != bound_ns[i] && t.status != PHCSYNC_LIVE && t.status != PHCSYNC_HOLDOVER)
            return 200;
        if (t.status <= PHCSYNC_STEPPED && (phcsync_convert_unchecked(&clock, stamps[i], &plain) ||
                                            plain.time_ns != t.time_ns || plain.bound_ns > t.bound_ns))
            return 203;
        printf("%" PRId64 " %" PRId64 " %u %u\n", t.time_ns, t.bound_ns, t.status, t.epoch);
    }
    phcsync_close(&clock);
    if (phcsync_convert_many(&clock, stamps, n, time_ns, bound_ns, status) != n ||
        (n && status[n - 1] != PHCSYNC_RETIRED))
        return 202;
    return refused == untimed && phcsync_convert(&clock, 1, &t) == PHCSYNC_RETIRED ? 0 : 201;
}
