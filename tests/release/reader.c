/* Keeps a clock open, and answers each stamp on standard input. It never opens the clock again.
 * It uses every public name of 1.0.0's header, each with the type and the value that it had. */
#include <inttypes.h>
#include <phcsync.h>

_Static_assert(PHCSYNC_SETTLED == 1 && PHCSYNC_LIVE == 2 && PHCSYNC_HOLDOVER == 3 &&
                   PHCSYNC_STEPPED == 4 && PHCSYNC_AMBIGUOUS == 5 && PHCSYNC_NOT_READY == 6 &&
                   PHCSYNC_STALE == 7 && PHCSYNC_OUT_OF_RANGE == 8 && PHCSYNC_RETIRED == 9,
               "the statuses");
_Static_assert(PHCSYNC_NO_TIME == INT64_MIN && PHCSYNC_NO_BOUND == INT64_MAX, "no time");
_Static_assert(sizeof(phcsync_time) == 40 && offsetof(phcsync_time, bound_ns) == 8 &&
                   offsetof(phcsync_time, status) == 16 && offsetof(phcsync_time, epoch) == 20,
               "an answer");

int (*open_clock)(phcsync_clock *, const char *, const char *) = phcsync_open;
void (*close_clock)(phcsync_clock *) = phcsync_close;
int (*convert)(const phcsync_clock *, uint64_t, phcsync_time *) = phcsync_convert;
int (*convert_near)(const phcsync_clock *, uint64_t, int64_t, phcsync_time *) = phcsync_convert_near;
size_t (*convert_many)(const phcsync_clock *, const uint64_t *, size_t, int64_t *, int64_t *,
                       uint8_t *) = phcsync_convert_many;
const char *(*status_name)(uint32_t) = phcsync_status_name;

int main(int count, char **arguments)
{
    phcsync_clock clock;
    phcsync_time t;
    uint64_t stamp;

    if (count != 3 || open_clock(&clock, arguments[1], arguments[2]))
        return 1;
    while (scanf("%" SCNu64, &stamp) == 1) {
        convert(&clock, stamp, &t);
        printf("%" PRId64 " %" PRId64 " %u %u\n", t.time_ns, t.bound_ns, t.status, t.epoch);
        fflush(stdout);
    }
    close_clock(&clock);
    return 0;
}
