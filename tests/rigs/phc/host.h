/* The state of an emulated host's devices, which every process maps from $FAKENIC_ROOT/state.
 *
 * tests/support/nics.py mirrors these structures, and may change any field while programs run.
 * Every field has 64 bits, so each change is atomic.
 */
#ifndef HOST_H
#define HOST_H

#include <stdint.h>
#include <sys/timex.h>
#include <sys/types.h>
#include <time.h>

#include "../preload.h"

#pragma GCC visibility push(hidden)

#define NS_PER_S 1000000000LL
#define SLOTS 256
#define LOG_SIZE (1 << 20)
#define SHIFT 23 /* the fraction bits of every PHC's mult */

/* A card's free-running cycle counter. The last two fields are faults of its mapped register. */
struct counter {
	int64_t start_raw_ns, start_cycles, khz, drift_ppb;
	int64_t register_is_stuck, register_reads_zeros;
};

/* A PHC, which scales a counter's cycles to nanoseconds as the kernel's timecounter does. */
struct phc {
	int64_t counter, start_ns, mult, steered_ppb;
	int64_t tick_ns; /* the interval at which its value advances */
	int64_t read_ns; /* how long a read takes; the value is latched at the end */
	/* Which ioctls work, and whether EXTENDED accepts a system clock other than REALTIME. */
	int64_t has_extended, has_clock_choice, has_precise, has_cycles;
	/* A limit on the reads a second by all callers together, or 0 for none. Further reads fail
	 * with EBUSY. The other two fields are the current second, and its reads so far. */
	int64_t ration, rationed_second, rationed_reads;
	int64_t is_busy, is_removed;
	/* Driver faults that make the PRECISE and EXTENDED ioctls return wrong times. */
	int64_t precise_lacks_raw, precise_error_ns;
	int64_t extended_ignores_clock, before_error_ns, after_error_ns;
};

/* An RDMA function. Its clock page is in the file of its device node, at the offset page_at. */
struct function {
	int64_t counter, is_ionic, page_at;
	int64_t has_register, tells_rate, tells_real_time, is_removed;
};

enum request {
	OPEN, GETCAPS, BASIC, EXTENDED, PRECISE, EXTENDED_CYCLES, PRECISE_CYCLES, GETTIME, ADJTIME,
	UNKNOWN
};

/* One logged request to a PHC, with the number of device reads that it made and its errno. */
struct call {
	int64_t phc, pid, request, reads, error;
	int64_t raw_ns; /* written last, so an entry is complete once this is not 0 */
};

struct host {
	/* While rtnl_is_held is set, ethtool calls block, as they do on the kernel's RTNL lock. */
	int64_t rtnl_is_held, rtnl_waiters, ethtool_calls;
	int64_t contexts_opened[SLOTS];
	struct counter counters[SLOTS];
	struct phc phcs[SLOTS];
	struct function functions[SLOTS];
	int64_t calls;
	struct call log[LOG_SIZE];
};

/* An open device node. Its file begins with the slot of its PHC or function. */
struct node {
	enum { NOT_OURS, PTP, UVERBS } kind;
	int slot, has_context;
};

/* shim.c */
extern volatile struct host *host;
int open_in_root(int flags, const char *format, ...);
int64_t now_ns(clockid_t clock);

/* ptp.c and uverbs.c. Each function that returns an int returns 0 or an errno. */
int ptp_open(int slot);
int ptp_ioctl(int slot, unsigned long number, void *argument);
int ptp_gettime(int slot, struct timespec *time);
int ptp_adjtime(int slot, struct timex *timex);
int uverbs_write(struct node *node, const void *request, size_t size);
int uverbs_mmap(const struct node *node, size_t size, int prot, int flags, int *fd, off_t *offset);
void refresh_registers(void);

/* Return a counter's true value at a RAW time. Counter.at in tests/support/nics.py must agree. */
static inline int64_t cycles_at(const volatile struct counter *c, int64_t raw_ns)
{
	__int128 scaled = (__int128)(raw_ns - c->start_raw_ns) * c->khz * (NS_PER_S + c->drift_ppb);

	return c->start_cycles + scaled / (NS_PER_S * 1000000);
}

#pragma GCC visibility pop

#endif
