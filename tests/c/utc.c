/* phcsync_convert_utc, in four ways. The clock is "t".
 *
 *   utc convert RUNTIME_DIR     answers each stamp on standard input as it comes
 *   utc torn RUNTIME_DIR READS  counts the answers, and those that mix two of the writer's updates
 *   utc damaged RUNTIME_DIR N   damages a copy on the heap N times, and counts the answers
 *   utc offsets                 prints where the fields lie
 */
#define _GNU_SOURCE
#include <inttypes.h>
#include <sys/syscall.h>

#include <phcsync.h>

enum { STAMPS = 4000 };
static phcsync_clock timeline;

/* Replaces the C library's function. The timeline's times are made up, so this program's clocks
 * stand still on its system line, a little after its newest burst. A check then adds only the 2
 * ns by which the clocks round down. */
int clock_gettime(clockid_t id, struct timespec *t)
{
    const uint64_t age_ns = 4096;

    if (!timeline.header_ || id == CLOCK_BOOTTIME)
        return (int)syscall(SYS_clock_gettime, id, t);

    phcsync_system_line_ line = phcsync_system_line_of_(timeline.states_[phcsync_read_begin_(&timeline) & 1]);
    uint64_t now_ns = id == CLOCK_MONOTONIC_RAW ? line.raw_ns + age_ns + timeline.raw_shift_ns_
                                                : line.time_ns + phcsync_scale_(age_ns, line.rate);

    *t = (struct timespec){(time_t)(now_ns / 1000000000), (long)(now_ns % 1000000000)};
    return 0;
}

/* Returns the next pseudo-random number, by xorshift64. */
static uint64_t next(void)
{
    static uint64_t state = 88172645463325252u;

    state ^= state << 13;
    state ^= state >> 7;
    return state ^= state << 17;
}

static void convert(void)
{
    phcsync_time t;

    for (uint64_t stamp; scanf("%" SCNu64, &stamp) == 1; fflush(stdout)) {
        int refusal = phcsync_convert_utc(&timeline, stamp, &t);

        if (refusal != (t.status > PHCSYNC_STEPPED ? (int)t.status : 0))
            exit(2);
        printf("%" PRId64 " %" PRId64 " %u %u\n", t.time_ns, t.bound_ns, t.status, t.epoch);
    }
}

/* Prints how many answers mix two of the writer's updates. Every whole update gives a bound of
 * 1000. */
static void torn(long reads)
{
    long wrong = 0;
    phcsync_time t;

    for (long i = 0; i < reads; i++) {
        phcsync_convert_utc(&timeline, 1 + next() % (STAMPS - 1), &t); /* the last is live */
        wrong += t.bound_ns != 1000;
    }
    printf("%ld\n", wrong);
}

/* Corrupts a copy of the UTC file in each round, and prints how many answers had a time. It
 * exits with 2 if an answer has another time or a smaller bound than phcsync_convert gives. */
static void damaged(long rounds)
{
    const size_t words = timeline.utc_bytes_ / 8;
    const size_t state = (size_t)((const uint64_t *)timeline.utc_states_[timeline.utc_->sequence & 1] -
                                  (const uint64_t *)timeline.utc_);
    const size_t rows = state + offsetof(struct phcsync_utc_state_, rows_since_ns) / 8;
    uint64_t *copy = memcpy(malloc(words * 8), timeline.utc_, words * 8), timed = 0;

    for (; rounds > 0; rounds--) {
        phcsync_clock clock = timeline;
        size_t at[4];
        phcsync_time t, plain;

        for (int i = 0; i < 4; i++) {
            size_t places[] = {next() % 24, state + next() % 7, rows + next() % 40,
                               rows + PHCSYNC_UTC_ROWS_ + next() % 40};
            at[i] = places[next() % 4];
            uint64_t values[] = {next(), 0, ~0ULL, 1ULL << 63, INT64_MAX, copy[at[i]] ^ 1ULL << next() % 64};
            copy[at[i]] = values[next() % 6];
        }
        clock.utc_ = NULL;
        phcsync_attach_utc_(&clock, copy, next() % 16 ? words * 8 : next() % (words * 8));
        for (int i = 0; i < 16; i++) {
            uint64_t stamp = 1 + next() % STAMPS;

            if (phcsync_convert_utc(&clock, stamp, &t))
                continue;
            timed++;
            if (phcsync_convert(&clock, stamp, &plain) || t.time_ns != plain.time_ns ||
                t.bound_ns < plain.bound_ns)
                exit(2);
        }
        for (int i = 0; i < 4; i++)
            copy[at[i]] = ((const uint64_t *)timeline.utc_)[at[i]];
    }
    free(copy);
    printf("%" PRIu64 "\n", timed);
}

#define H(field) printf("header " #field " %zu\n", offsetof(struct phcsync_utc_header_, field));
#define S(field) printf("state " #field " %zu\n", offsetof(struct phcsync_utc_state_, field));

static void offsets(void)
{
    H(magic) H(version) H(state_offset) H(state_bytes) H(sequence) H(retired) H(boot_id)
    S(raw_ns) S(realtime_ns) S(bound_ns) S(rate) S(growth) S(overdue_growth) S(row_count) S(step_ns)
    S(rate_ppb) S(growth_ppb) S(state) S(stratum) S(terms) S(source) S(reference) S(reason)
    S(rows_since_ns) S(rows_bound_ns)
}

int main(int argc, char **argv)
{
    if (argc == 2)
        offsets();
    else if (argc < 3 || phcsync_open(&timeline, argv[2], "t"))
        return 1;
    else if (argc == 3)
        convert();
    else
        (strcmp(argv[1], "torn") ? damaged : torn)(atol(argv[3]));
    phcsync_close(&timeline);
    return phcsync_convert_utc(&timeline, 1, &(phcsync_time){0}) != PHCSYNC_RETIRED;
}
