/* damaged FILE ROUNDS: corrupts a copy of a timeline at random, and converts from it. The copy
 * is on the heap, where a sanitizer sees any read outside it. Prints how many answers had a
 * time. */
#include <phcsync.h>

/* Returns the next pseudo-random number, by xorshift64. */
static uint64_t next(void)
{
    static uint64_t state = 88172645463325252u;

    state ^= state << 13;
    state ^= state >> 7;
    return state ^= state << 17;
}

int main(int argc, char **argv)
{
    static uint64_t good[1 << 16];
    FILE *file = argc == 3 ? fopen(argv[1], "rb") : NULL;
    uint64_t timed = 0;

    if (!file)
        return 1;
    size_t words = fread(good, 8, sizeof good / 8, file);
    const struct phcsync_header_ *header = (const void *)good;
    size_t state = (header->state_offset + header->sequence % 2 * header->state_bytes) / 8;
    fclose(file);

    for (long round = atol(argv[2]); round > 0; round--) {
        size_t kept = next() % 16 ? words : 1 + next() % words;
        uint64_t *copy = memcpy(malloc(kept * 8), good, kept * 8), stamps[32];
        int64_t time_ns[32], bound_ns[32];
        phcsync_clock clock;
        phcsync_time t;
        phcsync_stamp s;

        for (uint64_t hits = next() % 6; hits > 0; hits--) {
            size_t places[] = {next() % 15, state + next() % 42, state + next() % 42, words - 1 - next() % 1792};
            size_t at = places[next() % 4] % kept;
            uint64_t values[] = {next(), 0, ~0ULL, 1ULL << 63, next() % 300, copy[at] ^ 1ULL << next() % 64};
            copy[at] = values[next() % 6];
        }
        if (phcsync_attach_(&clock, copy, kept * 8) == 0) {
            for (int i = 0; i < 32; i++) {
                stamps[i] = i % 8 ? stamps[i - 1] + 1 : i ? next() % 300000 : next();
                timed += !phcsync_convert(&clock, stamps[i], &t);
                timed += !phcsync_convert_unchecked(&clock, stamps[i], &t);
                timed += !phcsync_convert_near(&clock, stamps[i], (int64_t)(next() >> next() % 64), &t);
                timed += i % 8 == 0 && !phcsync_to_stamp(&clock, (int64_t)(i ? next() % 2100000 : next()), &s);
            }
            phcsync_convert_many(&clock, stamps, 32, time_ns, bound_ns, NULL);
            for (int i = 0; i < 32; i++)
                stamps[i] = next() % 300000;
            phcsync_convert_many(&clock, stamps, 32, time_ns, round % 2 ? bound_ns : NULL, NULL);
        }
        free(copy);
    }
    printf("%lu\n", timed);
    return 0;
}
