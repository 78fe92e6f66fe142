/* Emulates /dev/ptpN, with the faults that real drivers have. Every request is logged. */
#define _GNU_SOURCE
#include <linux/ptp_clock.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "host.h"

/* Older system headers lack these. */
#define IOCTL_PRECISE_CYCLES _IOWR(PTP_CLK_MAGIC, 21, struct ptp_sys_offset_precise)
#define IOCTL_EXTENDED_CYCLES _IOWR(PTP_CLK_MAGIC, 22, struct extended)

struct extended {
	uint32_t n_samples;
	clockid_t clock;
	uint32_t reserved[2];
	struct ptp_clock_time ts[PTP_MAX_SAMPLES][3];
};

static struct call begin(int slot, enum request request)
{
	return (struct call){ .phc = slot, .request = request, .raw_ns = now_ns(CLOCK_MONOTONIC_RAW) };
}

/* Append a finished call to the host's log, and return err. */
static int end(const struct call *call, int err)
{
	int64_t index = __atomic_fetch_add(&host->calls, 1, __ATOMIC_SEQ_CST);

	if (index < LOG_SIZE) {
		host->log[index] = (struct call){ call->phc, getpid(), call->request, call->reads, err, 0 };
		__atomic_store_n(&host->log[index].raw_ns, call->raw_ns, __ATOMIC_RELEASE);
	}
	return err;
}

static struct ptp_clock_time time_of(int64_t ns)
{
	return (struct ptp_clock_time){ .sec = ns / NS_PER_S, .nsec = ns % NS_PER_S };
}

/* Return the PHC's value at a RAW time: cycles for the CYCLES requests, else nanoseconds. */
static int64_t value_at(const struct call *call, int64_t raw_ns)
{
	volatile struct phc *phc = &host->phcs[call->phc];
	volatile struct counter *counter = &host->counters[phc->counter];
	int64_t cycles = cycles_at(counter, raw_ns - raw_ns % phc->tick_ns);

	if (call->request == EXTENDED_CYCLES || call->request == PRECISE_CYCLES)
		return cycles;
	return phc->start_ns + ((__int128)(cycles - counter->start_cycles) * phc->mult >> SHIFT);
}

/* Emulate one read of the device. Set *raw_ns to when the value was latched, or return EBUSY. */
static int latch(struct call *call, int64_t *raw_ns)
{
	volatile struct phc *phc = &host->phcs[call->phc];
	int64_t asked_ns = now_ns(CLOCK_MONOTONIC_RAW), second = asked_ns / NS_PER_S;

	call->reads++;
	if (phc->is_busy)
		return EBUSY;
	if (phc->ration) {
		if (__atomic_exchange_n(&phc->rationed_second, second, __ATOMIC_SEQ_CST) != second)
			phc->rationed_reads = 0;
		if (__atomic_add_fetch(&phc->rationed_reads, 1, __ATOMIC_SEQ_CST) > phc->ration)
			return EBUSY;
	}
	for (*raw_ns = asked_ns; *raw_ns < asked_ns + phc->read_ns;)
		*raw_ns = now_ns(CLOCK_MONOTONIC_RAW);
	return 0;
}

/* PTP_SYS_OFFSET: readings of CLOCK_REALTIME alternate with readings of the PHC. */
static int basic(struct call *call, struct ptp_sys_offset *request)
{
	struct ptp_clock_time *next = request->ts;
	int64_t raw_ns;

	if (request->n_samples > PTP_MAX_SAMPLES)
		return EINVAL;
	for (unsigned i = 0; i < request->n_samples; i++) {
		*next++ = time_of(now_ns(CLOCK_REALTIME));
		if (latch(call, &raw_ns))
			return EBUSY;
		*next++ = time_of(value_at(call, raw_ns));
	}
	*next = time_of(now_ns(CLOCK_REALTIME));
	return 0;
}

/* PTP_SYS_OFFSET_EXTENDED: each reading of the PHC has its own two system clock readings. */
static int extended(struct call *call, struct extended *request)
{
	volatile struct phc *phc = &host->phcs[call->phc];
	clockid_t clock = request->clock;
	int is_choice = clock == CLOCK_MONOTONIC || clock == CLOCK_MONOTONIC_RAW;
	int64_t raw_ns;

	if (!phc->has_extended)
		return EOPNOTSUPP;
	if (request->n_samples > PTP_MAX_SAMPLES || request->reserved[0] || request->reserved[1] ||
	    (clock != CLOCK_REALTIME && !(is_choice && phc->has_clock_choice)))
		return EINVAL;
	if (phc->extended_ignores_clock)
		clock = CLOCK_REALTIME;
	for (unsigned i = 0; i < request->n_samples; i++) {
		int64_t before_ns = now_ns(clock);

		if (latch(call, &raw_ns))
			return EBUSY;
		request->ts[i][2] = time_of(now_ns(clock) + phc->after_error_ns);
		request->ts[i][1] = time_of(value_at(call, raw_ns));
		request->ts[i][0] = time_of(before_ns + phc->before_error_ns);
	}
	return 0;
}

/* PTP_SYS_OFFSET_PRECISE: one hardware cross-timestamp of the PHC and the system clocks. */
static int precise(struct call *call, struct ptp_sys_offset_precise *request)
{
	volatile struct phc *phc = &host->phcs[call->phc];
	int64_t raw_ns;

	if (!phc->has_precise)
		return EOPNOTSUPP;
	if (latch(call, &raw_ns))
		return EBUSY;
	*request = (struct ptp_sys_offset_precise){
		.sys_realtime = time_of(now_ns(CLOCK_REALTIME)),
		.sys_monoraw = time_of(phc->precise_lacks_raw ? 0 : raw_ns),
		.device = time_of(value_at(call, raw_ns + phc->precise_error_ns)) };
	return 0;
}

static int answer(struct call *call, void *argument)
{
	volatile struct phc *phc = &host->phcs[call->phc];

	if (phc->is_removed)
		return ENODEV;
	switch (call->request) {
	case GETCAPS:
		*(struct ptp_clock_caps *)argument =
			(struct ptp_clock_caps){ .cross_timestamping = phc->has_precise };
		return 0;
	case BASIC:
		return basic(call, argument);
	case EXTENDED:
		return extended(call, argument);
	case PRECISE:
		return precise(call, argument);
	case EXTENDED_CYCLES:
		return phc->has_cycles ? extended(call, argument) : EOPNOTSUPP;
	case PRECISE_CYCLES:
		return phc->has_cycles ? precise(call, argument) : EOPNOTSUPP;
	}
	return ENOTTY;
}

static enum request request_of(uint32_t number)
{
	switch (number) {
	case PTP_CLOCK_GETCAPS:
		return GETCAPS;
	case PTP_SYS_OFFSET:
		return BASIC;
	case PTP_SYS_OFFSET_EXTENDED:
		return EXTENDED;
	case PTP_SYS_OFFSET_PRECISE:
		return PRECISE;
	case IOCTL_EXTENDED_CYCLES:
		return EXTENDED_CYCLES;
	case IOCTL_PRECISE_CYCLES:
		return PRECISE_CYCLES;
	}
	return UNKNOWN;
}

int ptp_open(int slot)
{
	struct call call = begin(slot, OPEN);

	return end(&call, host->phcs[slot].is_removed ? ENODEV : 0);
}

int ptp_ioctl(int slot, unsigned long number, void *argument)
{
	struct call call = begin(slot, request_of(number));

	return end(&call, answer(&call, argument));
}

int ptp_gettime(int slot, struct timespec *time)
{
	struct call call = begin(slot, GETTIME);
	int64_t raw_ns = 0;
	int err = host->phcs[slot].is_removed ? ENODEV : latch(&call, &raw_ns);

	if (!err) {
		int64_t ns = value_at(&call, raw_ns);
		*time = (struct timespec){ ns / NS_PER_S, ns % NS_PER_S };
	}
	return end(&call, err);
}

/* Report the PHC's frequency adjustment. Any attempt to change the clock fails with EACCES. */
int ptp_adjtime(int slot, struct timex *timex)
{
	struct call call = begin(slot, ADJTIME);

	timex->freq = host->phcs[slot].steered_ppb * 65536 / 1000;
	return end(&call, host->phcs[slot].is_removed ? ENODEV : timex->modes ? EACCES : 0);
}
