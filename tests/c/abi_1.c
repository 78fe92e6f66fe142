/* abi_1 RUNTIME_DIR NAME STAMP NEAR_NS: calls every function of libphcsync.so.1, with no header.
 * These declarations are the ABI as released, so they never change. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { uint64_t room[128]; } clock_1;
typedef struct { int64_t value, bound_ns; uint32_t status, epoch; uint64_t reserved[2]; } answer_1;

int phcsync_open(clock_1 *, const char *, const char *);
void phcsync_close(clock_1 *);
int phcsync_convert(const clock_1 *, uint64_t, answer_1 *);
int phcsync_convert_near(const clock_1 *, uint64_t, int64_t, answer_1 *);
int phcsync_convert_checked(const clock_1 *, uint64_t, answer_1 *);
int phcsync_convert_utc(const clock_1 *, uint64_t, answer_1 *);
size_t phcsync_convert_many(const clock_1 *, const uint64_t *, size_t, int64_t *, int64_t *, uint8_t *);
int phcsync_to_stamp(const clock_1 *, int64_t, answer_1 *);
const char *phcsync_status_name(uint32_t);

/* The fences show whether the library writes past the sizes that the ABI allows. */
static struct { clock_1 clock; char fence[64]; answer_1 t; char last_fence[64]; } kept;

static void show(const char *call, int result)
{
    printf("%s %d %" PRId64 " %" PRId64 " %s %u\n", call, result, kept.t.value, kept.t.bound_ns,
           phcsync_status_name(kept.t.status), kept.t.epoch);
}

int main(int argc, char **argv)
{
    memset(&kept, 'x', sizeof kept);
    if (argc != 5 || phcsync_open(&kept.clock, argv[1], argv[2]))
        return 1;
    uint64_t stamp = strtoull(argv[3], NULL, 10);
    uint8_t status;

    show("utc", phcsync_convert_utc(&kept.clock, stamp, &kept.t));
    show("plain", phcsync_convert(&kept.clock, stamp, &kept.t));
    show("near", phcsync_convert_near(&kept.clock, stamp, strtoll(argv[4], NULL, 10), &kept.t));
    show("checked", phcsync_convert_checked(&kept.clock, stamp, &kept.t));
    kept.t.value = kept.t.bound_ns = 0;
    size_t refused = phcsync_convert_many(&kept.clock, &stamp, 1, &kept.t.value, &kept.t.bound_ns, &status);
    kept.t.status = status;
    show("many", (int)refused);
    show("stamp", phcsync_to_stamp(&kept.clock, kept.t.value, &kept.t));
    phcsync_close(&kept.clock);
    show("closed", phcsync_convert(&kept.clock, stamp, &kept.t));
    return kept.fence[0] != 'x' || kept.last_fence[0] != 'x';
}
