/* readers RUNTIME_DIR CASE: times the C reader on the simulated clock "sim".
 *
 * It prints a line for each round, with the reader's cost and a baseline's, in nanoseconds a
 * stamp. The baseline is clock_gettime, or for batches rdma-core's own mlx5dv_ts_to_ns. */
#define _DEFAULT_SOURCE
#include <err.h>
#include <infiniband/mlx5dv.h>
#include <phcsync.h>

enum { ROUNDS = 301, CALLS = 20000, POLLED = 2000, BATCH_ROUNDS = 11, BATCH = 10000000 };
#define MASK ((1ULL << 48) - 1)
#define HOUR (3600 * 156250000ULL)
/* Stops the compiler from optimising away the computation of a value. */
#define KEEP(value) __asm__ volatile("" : : "r"(value) : "memory")

static phcsync_clock sim;
static uint64_t stamps[BATCH];
static int64_t time_ns[BATCH];

static uint64_t raw_ns(void)
{
    struct timespec t;

    clock_gettime(CLOCK_MONOTONIC_RAW, &t);
    return t.tv_sec * 1000000000ULL + t.tv_nsec;
}

/* Returns the simulated counter at a time on CLOCK_MONOTONIC_RAW. It runs at 156.25 MHz plus 25
 * ppm. */
static uint64_t counter_at(uint64_t at_ns)
{
    return (unsigned __int128)at_ns * 156250 * 1000025000 / 1000000000000000;
}

static uint64_t counter(void) { return counter_at(raw_ns()); }

/* Returns a random number below `limit`. */
static uint64_t below(uint64_t limit) { return ((uint64_t)random() << 31 | random()) % limit; }

typedef int converter(const phcsync_clock *, uint64_t, phcsync_time *);

/* Returns the mean cost of clock_gettime. */
static double gettime_ns(void)
{
    struct timespec ts;
    uint64_t start_ns = raw_ns();

    for (int i = 0; i < CALLS; i++) {
        clock_gettime(CLOCK_REALTIME, &ts);
        KEEP(ts.tv_nsec);
    }
    return (double)(raw_ns() - start_ns) / CALLS;
}

/* Returns the mean cost of a stamp in a loop that takes `size` stamps and then converts them.
 * With no converter the loop only takes them, which measures its own overhead. */
static inline __attribute__((always_inline)) double poll_ns(int size, converter *convert)
{
    uint64_t start_ns = raw_ns(), first = counter_at(start_ns), refused = 0;
    phcsync_time t;

    for (int poll = 0; poll < POLLED / size; poll++) {
        /* The counter runs at 0.15625390625 a nanosecond. The stamps are its last `size` values. */
        uint64_t newest = first + ((raw_ns() - start_ns) * 671105417 >> 32);

        for (int i = size; i--;) {
            KEEP(newest);
            if (!convert)
                continue;
            refused += convert(&sim, (newest - i) & MASK, &t) != 0;
            KEEP(t.time_ns);
            KEEP(t.bound_ns);
            KEEP(t.status);
        }
    }
    if (refused)
        errx(1, "%lu stamps got no time", refused);
    return (double)(raw_ns() - start_ns) / POLLED;
}

/* Times conversion in polls of `size`. Each poll's stamps are later than the last poll's check,
 * so each poll pays for a new check. */
static inline __attribute__((always_inline)) void in_polls(int size, converter *convert)
{
    for (int round = 0; round < ROUNDS; round++) {
        double polls_ns = poll_ns(size, convert) - poll_ns(size, NULL);

        printf("%f %f\n", polls_ns, gettime_ns());
    }
}

/* Times single calls, on random stamps up to `age` counts old, or on the newest stamps if that
 * is 0. */
static inline __attribute__((always_inline)) void singly(uint64_t age, converter *convert)
{
    for (int round = 0; round < ROUNDS; round++) {
        uint64_t now = counter(), refused = 0;
        phcsync_time t;

        if (age && convert == phcsync_convert_utc) /* the daemon's restart left a gap */
            now -= HOUR / 4;
        for (int i = 0; i < CALLS; i++)
            stamps[i] = (age ? now - below(age) : now - CALLS + i) & MASK;
        uint64_t a = raw_ns();
        for (int i = 0; i < CALLS; i++) {
            refused += convert(&sim, stamps[i], &t) != 0;
            KEEP(t.time_ns);
            KEEP(t.bound_ns);
            KEEP(t.status);
        }
        uint64_t b = raw_ns();
        if (refused)
            errx(1, "%lu stamps got no time", refused);
        printf("%f %f\n", (double)(b - a) / CALLS, gettime_ns());
    }
}

/* Times phcsync_to_stamp, on random times up to `ahead_ns` from now, or as far back if it is
 * negative. */
static void to_stamps(int64_t ahead_ns)
{
    for (int round = 0; round < ROUNDS; round++) {
        uint64_t refused = 0;
        struct timespec ts;
        phcsync_stamp s;

        clock_gettime(CLOCK_REALTIME, &ts);
        for (int i = 0; i < CALLS; i++)
            time_ns[i] = ts.tv_sec * 1000000000LL + ts.tv_nsec +
                         (ahead_ns < 0 ? -below(-ahead_ns) : below(ahead_ns));
        uint64_t a = raw_ns();
        for (int i = 0; i < CALLS; i++) {
            refused += phcsync_to_stamp(&sim, time_ns[i], &s) != 0;
            KEEP(s.stamp);
            KEEP(s.bound_ns);
            KEEP(s.status);
        }
        uint64_t b = raw_ns();
        if (refused)
            errx(1, "%lu times got no stamp", refused);
        printf("%f %f\n", (double)(b - a) / CALLS, gettime_ns());
    }
}

/* Times phcsync_convert_many on an hour of stamps, in order or shuffled. */
static void in_batches(int shuffled)
{
    struct mlx5dv_clock_info info = {1800000000000000000, counter(), 0, 53687091, 23, MASK};
    uint64_t first = counter() - HOUR - HOUR / 100;

    for (size_t i = 0; i < BATCH; i++)
        stamps[i] = (first + (shuffled ? below(HOUR) : i * (HOUR / BATCH))) & MASK;
    memset(time_ns, 1, sizeof time_ns);
    KEEP(&info);
    for (int round = 0; round < BATCH_ROUNDS; round++) {
        struct mlx5dv_clock_info copy = info; /* so that it can stay in registers */
        uint64_t a = raw_ns();
        if (phcsync_convert_many(&sim, stamps, BATCH, time_ns, NULL, NULL))
            errx(1, "some stamps got no time");
        KEEP(time_ns);
        uint64_t b = raw_ns();
        for (size_t i = 0; i < BATCH; i++)
            time_ns[i] = mlx5dv_ts_to_ns(&copy, stamps[i]);
        KEEP(time_ns);
        printf("%f %f\n", (double)(b - a) / BATCH, (double)(raw_ns() - b) / BATCH);
    }
}

int main(int argc, char **argv)
{
    if (argc != 3 || phcsync_open(&sim, argv[1], "sim"))
        errx(1, "can't open the clock");
    if (!strcmp(argv[2], "polls"))
        in_polls(16, phcsync_convert);
    else if (!strcmp(argv[2], "alone"))
        in_polls(1, phcsync_convert);
    else if (!strcmp(argv[2], "unchecked"))
        singly(0, phcsync_convert_unchecked);
    else if (!strcmp(argv[2], "anywhere"))
        singly(10 * HOUR, phcsync_convert);
    else if (!strcmp(argv[2], "utc"))
        in_polls(16, phcsync_convert_utc);
    else if (!strcmp(argv[2], "utc anywhere"))
        singly(9 * HOUR, phcsync_convert_utc);
    else if (!strcmp(argv[2], "soon"))
        to_stamps(1000000000);
    else if (!strcmp(argv[2], "past"))
        to_stamps(-10 * 3600 * 1000000000LL);
    else
        in_batches(!strcmp(argv[2], "shuffled"));
}
