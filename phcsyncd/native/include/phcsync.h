/* phcsync.h: convert a NIC's hardware timestamps to wall-clock time, with an error bound.
 *
 * A NIC stamps packets and completions with the value of a free-running counter. This header calls
 * that value a "stamp". The phcsyncd daemon compares each counter with the system clock, in a
 * "burst" of a few readings 16 times a second by default, and publishes the relation in shared
 * memory. The functions here read that memory, and turn a stamp into a time on CLOCK_REALTIME and a
 * bound: the true time is within bound_ns of time_ns. `phcsyncd status` lists the clocks' names.
 *
 *     phcsync_clock clock;
 *     phcsync_time t;
 *     int error = phcsync_open(&clock, NULL, "mlx5_0");
 *
 *     if (error)
 *         errx(1, "can't open the clock: %s", strerror(-error));
 *     if (phcsync_convert(&clock, stamp, &t) == 0)
 *         printf("%" PRId64 " +/- %" PRId64 " ns\n", t.time_ns, t.bound_ns);
 *     else
 *         printf("no time: %s\n", phcsync_status_name(t.status));
 *     phcsync_close(&clock);
 *
 * Building
 *
 *   You need C11 or C++17, GCC or Clang, and 64-bit little-endian Linux. There is nothing to link:
 *   this file includes its implementation from the folder phcsync/ beside it, so copy the two
 *   together. `pkg-config --cflags phcsync` finds them. Two macros change the build:
 *
 *     PHCSYNC_SHARED    Only declare the functions, to link with libphcsync. `pkg-config --cflags
 *                       --libs libphcsync` defines it. phcsync_clock is then a different type, so
 *                       never pass a clock between code built with it and code built without.
 *     PHCSYNC_NO_SIMD   Do not use AVX2 for batches. The answers are the same.
 *
 *   Names that end in an underscore are private, as is everything in phcsync/.
 *
 * Errors
 *
 *   phcsync_open returns 0 or a negative errno. A function that converts one value returns 0 if it
 *   has an answer, and otherwise the phcsync_status that says why not. It fills *out in both cases.
 *   A long-running program must handle PHCSYNC_RETIRED by calling phcsync_reopen.
 *
 * Threads and signals
 *
 *   Converting makes no system call, takes no lock and allocates nothing. Any number of threads may
 *   convert with one open clock, a forked child may go on using it, and a signal handler may
 *   convert even if it interrupts a conversion. No thread may use a clock while it is being opened
 *   or closed. Each translation unit keeps 168 bytes of thread-local storage. In a plugin that is
 *   loaded by dlopen, the C library allocates those at each thread's first call.
 *
 * Checked answers
 *
 *   The daemon learns of a step or a slew of the system clock only from its next bursts. So every
 *   conversion except phcsync_convert_unchecked checks an answer that is not yet final: it compares
 *   the system clock with the daemon's prediction, and adds the difference to the bound. A stamp
 *   that turns out to be in the future is PHCSYNC_OUT_OF_RANGE. A check takes three clock reads,
 *   and a thread reuses its last check for stamps that are older, such as those of the same poll.
 *
 * mlx4
 *
 *   Pass every stamp as libibverbs gives it. An mlx4 stamp whose low 16 bits are zero may be 65,536
 *   counts early, so its answer lies between the two times, with a bound that covers both.
 *
 * The manual has more, in docs/readers.md. docs/shared-memory.md specifies the shared memory.
 */
#ifndef PHCSYNC_H
#define PHCSYNC_H

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#if !defined(__SIZEOF_INT128__) || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "phcsync.h needs a 64-bit little-endian target"
#endif

#ifdef PHCSYNC_SHARED
#define PHCSYNC_API_ extern
#elif !defined(PHCSYNC_API_)
#define PHCSYNC_API_ static inline
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* How far an answer can be trusted, or why there is none. No status is 0. A later release may add
 * statuses, so test a function's return value to see whether there is an answer. */
enum phcsync_status {
    /* These four come with an answer. */

    /* The answer is final, because the daemon has read the counter before and after the stamp. */
    PHCSYNC_SETTLED = 1,
    /* The answer is not yet final. The bound holds, but a later call may give a better answer. */
    PHCSYNC_LIVE = 2,
    /* The answer is extrapolated over several burst intervals, so its bound is wider. */
    PHCSYNC_HOLDOVER = 3,
    /* The answer is final. The system clock was stepped near the stamp, and the bound covers the
     * step. */
    PHCSYNC_STEPPED = 4,

    /* These come with no answer. */

    /* The counter may have shown this value more than once, because it wrapped or was reset: use
     * phcsync_convert_near. From phcsync_to_stamp, the system clock showed this time twice. */
    PHCSYNC_AMBIGUOUS = 5,
    /* The daemon has no trustworthy estimate for this clock yet. Try again shortly. */
    PHCSYNC_NOT_READY = 6,
    /* The daemon's newest burst is older than its holdover limit. It may have stopped. */
    PHCSYNC_STALE = 7,
    /* The stamp is zero, wider than the counter, in the future, or from a time that is not kept. */
    PHCSYNC_OUT_OF_RANGE = 8,
    /* The daemon has replaced the shared memory, or the clock is closed. See phcsync_reopen. */
    PHCSYNC_RETIRED = 9,
    /* A bound to UTC was asked for, and the host had none at that time. */
    PHCSYNC_UNSYNCHRONISED = 10,
    /* An alignment file does not cover the stamp. No function in this header returns this. */
    PHCSYNC_UNALIGNED = 11
};

/* With no answer, time_ns and bound_ns hold these, so that a test of the bound fails safe. */
#define PHCSYNC_NO_TIME INT64_MIN
#define PHCSYNC_NO_BOUND INT64_MAX

/* The time of a stamp. */
typedef struct {
    int64_t time_ns;  /* nanoseconds since 1970, on CLOCK_REALTIME */
    int64_t bound_ns; /* the true time is at most this far from time_ns */
    uint32_t status;  /* an enum phcsync_status */
    uint32_t epoch;   /* changes whenever the counter's continuity is lost, as at a reset */
    uint64_t reserved[2];
} phcsync_time;

/* The stamp of a time, from phcsync_to_stamp. */
typedef struct {
    uint64_t stamp;   /* 0 if there is no answer */
    int64_t bound_ns; /* the counter shows the stamp at most this far from the time asked for */
    uint32_t status;  /* as in phcsync_time */
    uint32_t epoch;
    uint64_t reserved[2];
} phcsync_stamp;

/* An open clock. You provide the storage, and its fields are private. Conversions keep a cache in
 * it, even through a const pointer, so it must be in writable memory. */
typedef struct phcsync_clock phcsync_clock;

/* The size of a clock in every release of libphcsync.so.1. It is aligned as a uint64_t. */
#define PHCSYNC_CLOCK_BYTES 1024

#ifdef PHCSYNC_SHARED
struct phcsync_clock {
    uint64_t opaque_[PHCSYNC_CLOCK_BYTES / 8];
};
#endif

/* Opens the clock called `name`, by mapping its shared memory read-only. `runtime_dir` is the
 * daemon's runtime directory. NULL or "" means $PHCSYNCD_RUNTIME_DIR, or else /run/phcsyncd.
 * If another device has just taken the name, this waits up to 3 s for the daemon to follow.
 *
 * "realtime", "monotonic" and "monotonic_raw" are the system's own clocks. Their stamps are the
 * nanoseconds that clock_gettime gives the caller, in its own time namespace.
 *
 * Returns 0, or a negative errno, after which the clock is closed:
 *
 *     -ENOENT   There is no such clock, or no daemon has run.
 *     -EINVAL   The name is not valid for a clock.
 *     -EPROTO   The file is not a clock's shared memory in the version that this header reads.
 *     -ESTALE   The file is left over from an earlier boot.
 *     -EAGAIN   Here the name is that of another device than the daemon serves under it.
 *     -ENODATA  A time namespace seems to shift this monotonic clock, and /proc is not mounted.
 *
 * Any other error, such as -EACCES, is from opening or mapping the file. */
PHCSYNC_API_ int phcsync_open(phcsync_clock *clock, const char *runtime_dir, const char *name);

/* Opens a retired clock again. Give it the arguments that phcsync_open had.
 *
 * The clock stays with its device, even if `name` has passed to another since. Returns 0, or
 * -ENODEV if the daemon does not serve that device at present, or an error of phcsync_open. After
 * an error the clock is as it was, and the call may be repeated. */
PHCSYNC_API_ int phcsync_reopen(phcsync_clock *clock, const char *runtime_dir, const char *name);

/* Unmaps the clock. A closed clock may be closed again, and its conversions are PHCSYNC_RETIRED. */
PHCSYNC_API_ void phcsync_close(phcsync_clock *clock);

/* Converts a stamp to a time. Returns 0 if there is a time, and otherwise the status.
 *
 * If the counter has shown the same value twice in this boot, the stamp is taken as the newer
 * provided that is recent, and is otherwise PHCSYNC_AMBIGUOUS. docs/wraps.md has the exact rule. */
PHCSYNC_API_ int phcsync_convert(const phcsync_clock *clock, uint64_t stamp, phcsync_time *out);

/* Converts a stamp whose value the counter may have shown several times, and returns as
 * phcsync_convert does. `near_ns` is a rough CLOCK_REALTIME of the event, which must be right to
 * within half of the counter's wrap period. The occurrence nearest to it is used. */
PHCSYNC_API_ int phcsync_convert_near(const phcsync_clock *clock, uint64_t stamp, int64_t near_ns,
                                      phcsync_time *out);

/* Another name for phcsync_convert, which says explicitly that the answer is checked. */
PHCSYNC_API_ int phcsync_convert_checked(const phcsync_clock *clock, uint64_t stamp,
                                         phcsync_time *out);

/* Gives the same time as phcsync_convert, but faster, because it makes no check. The bound assumes
 * that since the daemon's newest burst the system clock has not been stepped, and that its rate has
 * not changed by more than the daemon's allowance_ppm setting. */
PHCSYNC_API_ int phcsync_convert_unchecked(const phcsync_clock *clock, uint64_t stamp,
                                           phcsync_time *out);

/* Gives the same time as phcsync_convert, with a bound to UTC: it also covers the error of the
 * system clock. Returns PHCSYNC_UNSYNCHRONISED if the host had no bound to UTC at that time, or if
 * the daemon had published none when the clock was opened. */
PHCSYNC_API_ int phcsync_convert_utc(const phcsync_clock *clock, uint64_t stamp, phcsync_time *out);

/* Converts `n` stamps with one check, and returns how many of them got no time.
 *
 * Each output array has `n` elements. `bound_ns` and `status` may be NULL, and `time_ns` may be the
 * same memory as `stamps`. The stamps may be in any order, but ordered stamps are the fastest. */
PHCSYNC_API_ size_t phcsync_convert_many(const phcsync_clock *clock, const uint64_t *stamps,
                                         size_t n, int64_t *time_ns, int64_t *bound_ns,
                                         uint8_t *status);

/* Converts a time on CLOCK_REALTIME to the first stamp whose time is that or later. The time may be
 * in the future, as for a scheduled send.
 *
 * Returns 0 if there is a stamp, and otherwise the status. PHCSYNC_AMBIGUOUS means that the system
 * clock showed the time twice. PHCSYNC_OUT_OF_RANGE means that it was stepped over the time, or
 * that the time is not kept or is beyond the holdover limit. */
PHCSYNC_API_ int phcsync_to_stamp(const phcsync_clock *clock, int64_t time_ns, phcsync_stamp *out);

/* Returns a status's name as a static string: "settled", "out_of_range" and so on, or "unknown". */
PHCSYNC_API_ const char *phcsync_status_name(uint32_t status);

#ifdef __cplusplus
}
#endif

#ifndef PHCSYNC_SHARED
#include "phcsync/implementation.h"
#endif

#endif
