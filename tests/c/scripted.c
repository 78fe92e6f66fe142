/* scripted RUNTIME_DIR: makes default calls under system clocks that standard input sets. No real clock
 * is changed: this program has a clock_gettime of its own. Each answer is a line, which ends with how
 * often CLOCK_REALTIME was read for it.
 *
 *   at RAW REALTIME COARSE     sets the clocks
 *   open NAME, use NAME        close the clock in use and open another; or switch, leaving it open
 *   convert STAMP, near STAMP NEAR_NS, to_stamp TIME_NS, many COUNT STAMP...
 *   thread STAMP               converts in a new thread
 *   interrupted STAMP OTHER    converts, while a signal handler converts OTHER in mid-check
 */
#define _GNU_SOURCE
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>

#include <phcsync.h>

enum { MOST = 4096 };
static phcsync_clock clocks[2], *in_use = clocks;
static int64_t raw_ns, realtime_ns, coarse_ns;
static volatile int64_t reads, other_stamp;

/* Replaces the C library's function with the scripted clocks. For `interrupted`, it raises the
 * signal in the middle of a check. */
int clock_gettime(clockid_t id, struct timespec *t)
{
    int64_t now_ns = id == CLOCK_REALTIME ? realtime_ns : id == CLOCK_REALTIME_COARSE ? coarse_ns : raw_ns;

    reads += id == CLOCK_REALTIME;
    if (id == CLOCK_REALTIME && other_stamp)
        raise(SIGUSR1);
    if (id == CLOCK_MONOTONIC_RAW)
        now_ns += (int64_t)in_use->raw_shift_ns_;
    *t = (struct timespec){now_ns / 1000000000, now_ns % 1000000000};
    return 0;
}

static int64_t number(void)
{
    int64_t value;

    if (scanf("%" SCNd64, &value) != 1)
        exit(2);
    return value;
}

static void show(int64_t value, int64_t bound_ns, uint32_t status)
{
    printf("%" PRId64 " %" PRId64 " %u %" PRId64 "\n", value, bound_ns, status, reads);
    reads = 0;
}

static void *convert(void *stamp)
{
    phcsync_time t;

    phcsync_convert(in_use, (uintptr_t)stamp, &t);
    show(t.time_ns, t.bound_ns, t.status);
    return NULL;
}

static void convert_other(int signal_number)
{
    int64_t stamp = other_stamp;

    (void)signal_number;
    other_stamp = 0;
    convert((void *)stamp);
}

static void convert_many(size_t count)
{
    static uint64_t stamps[MOST];
    static int64_t time_ns[MOST], bound_ns[MOST];
    static uint8_t status[MOST];

    for (size_t i = 0; i < count; i++)
        stamps[i] = (uint64_t)number();
    phcsync_convert_many(in_use, stamps, count, time_ns, bound_ns, status);
    for (size_t i = 0; i < count; i++)
        show(time_ns[i], bound_ns[i], status[i]);
}

/* Runs one command of the script, whose first number has been read. */
static void ask(const char *call, int64_t first)
{
    pthread_t thread;
    phcsync_stamp s;
    phcsync_time t;

    if (!strcmp(call, "at")) {
        raw_ns = first;
        realtime_ns = number();
        coarse_ns = number();
    } else if (!strcmp(call, "near")) {
        phcsync_convert_near(in_use, (uint64_t)first, number(), &t);
        show(t.time_ns, t.bound_ns, t.status);
    } else if (!strcmp(call, "to_stamp")) {
        phcsync_to_stamp(in_use, first, &s);
        show((int64_t)s.stamp, s.bound_ns, s.status);
    } else if (!strcmp(call, "many") && first <= MOST) {
        convert_many((size_t)first);
    } else if (!strcmp(call, "thread")) {
        if (pthread_create(&thread, NULL, convert, (void *)first) || pthread_join(thread, NULL))
            exit(3);
    } else {
        other_stamp = strcmp(call, "interrupted") ? 0 : number();
        convert((void *)first);
    }
}

int main(int argc, char **argv)
{
    char call[16], name[64];

    signal(SIGUSR1, convert_other);
    for (; argc == 2 && scanf("%15s", call) == 1; fflush(stdout)) {
        if (strcmp(call, "open") && strcmp(call, "use")) {
            ask(call, number());
            continue;
        }
        if (!strcmp(call, "open"))
            phcsync_close(in_use);
        else
            in_use = &clocks[in_use == clocks];
        if (scanf("%63s", name) != 1 || (!in_use->header_ && phcsync_open(in_use, argv[1], name)))
            return 1;
    }
    return 0;
}
