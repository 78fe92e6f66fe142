/* system_clocks RUNTIME_DIR NAME CLOCK_ID: reads a clock of the system, and converts the reading
 * with each function. It prints the true interval, and then each answer's time and bound. */
#define _GNU_SOURCE
#include <inttypes.h>

#include <phcsync.h>

static int64_t now_ns(clockid_t id)
{
    struct timespec t;

    clock_gettime(id, &t);
    return t.tv_sec * 1000000000LL + t.tv_nsec;
}

int main(int argc, char **argv)
{
    phcsync_clock clock;
    phcsync_time t[5];
    phcsync_stamp back;
    int error = argc == 4 ? phcsync_open(&clock, argv[1], argv[2]) : -EINVAL;

    if (error)
        return -error;
    int64_t before_ns = now_ns(CLOCK_REALTIME);
    uint64_t stamp = (uint64_t)now_ns(atoi(argv[3]));
    int64_t after_ns = now_ns(CLOCK_REALTIME);

    if (phcsync_convert(&clock, stamp, &t[0]) || phcsync_convert_unchecked(&clock, stamp, &t[1]) ||
        phcsync_convert_near(&clock, stamp, after_ns, &t[2]) ||
        phcsync_convert_many(&clock, &stamp, 1, &t[3].time_ns, &t[3].bound_ns, NULL) ||
        phcsync_convert_utc(&clock, stamp, &t[4]))
        return 200;
    if (phcsync_to_stamp(&clock, t[0].time_ns, &back) ||
        llabs((int64_t)(back.stamp - stamp)) > back.bound_ns + t[0].bound_ns)
        return 201;
    printf("%" PRId64 " %" PRId64 "\n", before_ns, after_ns);
    for (int i = 0; i < 5; i++)
        printf("%" PRId64 " %" PRId64 "\n", t[i].time_ns, t[i].bound_ns);
    return 0;
}
