/* The frozen list of C names. This file compiles only if phcsync.h has each public function, type
 * and macro, with the type, layout or value that is given here. Add lines, but never change one. */
#include <phcsync.h>

#define HOLDS(condition) _Static_assert(condition, #condition)
#define FIELD(record, type, name, offset)                                                          \
    HOLDS(offsetof(record, name) == offset && _Generic(((record *)0)->name, type: 1, default: 0))

HOLDS(PHCSYNC_SETTLED == 1);
HOLDS(PHCSYNC_LIVE == 2);
HOLDS(PHCSYNC_HOLDOVER == 3);
HOLDS(PHCSYNC_STEPPED == 4);
HOLDS(PHCSYNC_AMBIGUOUS == 5);
HOLDS(PHCSYNC_NOT_READY == 6);
HOLDS(PHCSYNC_STALE == 7);
HOLDS(PHCSYNC_OUT_OF_RANGE == 8);
HOLDS(PHCSYNC_RETIRED == 9);
HOLDS(PHCSYNC_UNSYNCHRONISED == 10);
HOLDS(PHCSYNC_UNALIGNED == 11);
enum phcsync_status any_status;

HOLDS(PHCSYNC_NO_TIME == INT64_MIN);
HOLDS(PHCSYNC_NO_BOUND == INT64_MAX);

HOLDS(sizeof(phcsync_time) == 40);
FIELD(phcsync_time, int64_t, time_ns, 0);
FIELD(phcsync_time, int64_t, bound_ns, 8);
FIELD(phcsync_time, uint32_t, status, 16);
FIELD(phcsync_time, uint32_t, epoch, 20);

HOLDS(sizeof(phcsync_stamp) == 40);
FIELD(phcsync_stamp, uint64_t, stamp, 0);
FIELD(phcsync_stamp, int64_t, bound_ns, 8);
FIELD(phcsync_stamp, uint32_t, status, 16);
FIELD(phcsync_stamp, uint32_t, epoch, 20);

HOLDS(PHCSYNC_CLOCK_BYTES == 1024);
HOLDS(_Alignof(phcsync_clock) == 8);
#ifdef PHCSYNC_SHARED
HOLDS(sizeof(phcsync_clock) == 1024);
#else
HOLDS(sizeof(phcsync_clock) <= 1024);
#endif

int (*open_clock)(phcsync_clock *, const char *, const char *) = phcsync_open;
int (*reopen_clock)(phcsync_clock *, const char *, const char *) = phcsync_reopen;
void (*close_clock)(phcsync_clock *) = phcsync_close;
int (*convert)(const phcsync_clock *, uint64_t, phcsync_time *) = phcsync_convert;
int (*convert_near)(const phcsync_clock *, uint64_t, int64_t, phcsync_time *) = phcsync_convert_near;
int (*convert_checked)(const phcsync_clock *, uint64_t, phcsync_time *) = phcsync_convert_checked;
int (*convert_unchecked)(const phcsync_clock *, uint64_t, phcsync_time *) = phcsync_convert_unchecked;
int (*convert_utc)(const phcsync_clock *, uint64_t, phcsync_time *) = phcsync_convert_utc;
size_t (*convert_many)(const phcsync_clock *, const uint64_t *, size_t, int64_t *, int64_t *,
                       uint8_t *) = phcsync_convert_many;
int (*to_stamp)(const phcsync_clock *, int64_t, phcsync_stamp *) = phcsync_to_stamp;
const char *(*status_name)(uint32_t) = phcsync_status_name;

/* Print the word for each status, in the order of their numbers. */
int main(void)
{
    for (uint32_t status = PHCSYNC_SETTLED; status <= PHCSYNC_UNALIGNED; status++)
        puts(status_name(status));
    return 0;
}
