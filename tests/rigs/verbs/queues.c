/* Emulates enough of an mlx4 adapter's queues for one UD receiver.
 *
 * A thread acts as the hardware. It writes a stamped completion for each receive that the real
 * provider posts, and logs the stamp in $FAKEHCA_ROOT/completions, with readings of
 * CLOCK_REALTIME from before and after it.
 *
 * If $FAKEHCA_CARRY is set, every other completion occurs just as the stamp's low 16 bits wrap to
 * zero. With the value "late" the high part still lacks the carry, as the kernel's
 * mlx4_en_get_cqe_ts expects. With "prompt" the high part includes the carry.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx4-abi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fakehca.h"

enum { QPN = 0x48, OWNER = 0x80, RECEIVED_SEND = 1, STATE_RTR = 2, PERIOD_US = 2000, CARRY = 1 << 16 };

/* A completion queue entry. It is big-endian, as the hardware writes it. */
struct cqe {
	uint32_t qpn, unused[2], stamp_high, status, bytes;
	uint8_t more[5], stamp_low[2], owner_opcode;
};
_Static_assert(sizeof(struct cqe) == 32, "mlx4 CQE layout");

static struct cqe *cq;
static uint32_t cq_entries, *posted;
static pthread_t hardware;
static int running;

/* A count, and readings of CLOCK_REALTIME from before and after the counter reached it. */
struct moment {
	uint64_t count, before, after;
};

static struct moment at_once(void)
{
	uint64_t before = now(CLOCK_REALTIME), raw = now(CLOCK_MONOTONIC_RAW), after = now(CLOCK_REALTIME);

	return (struct moment){ cycles_at(&hcas[MLX4], raw), before, after };
}

/* Spin until the counter's low 16 bits wrap to zero, and return that count. */
static struct moment at_next_carry(void)
{
	struct moment last = at_once(), next;
	uint64_t count = (last.count / CARRY + 1) * CARRY;

	while ((next = at_once()).count < count)
		last = next;
	return (struct moment){ count, last.before, next.after };
}

/* The hardware thread: complete one posted receive each period, until `running` is cleared. */
static void *deliver(void *unused)
{
	const char *carry = getenv("FAKEHCA_CARRY");
	int is_late = carry && !strcmp(carry, "late");
	char path[PATH_MAX];

	snprintf(path, sizeof path, "%s/completions", getenv("FAKEHCA_ROOT"));
	FILE *log = fopen(path, "a");
	for (uint32_t n = 0; __atomic_load_n(&running, __ATOMIC_ACQUIRE); usleep(PERIOD_US)) {
		if ((uint16_t)be32toh(__atomic_load_n(posted, __ATOMIC_ACQUIRE)) == (uint16_t)n)
			continue;
		struct moment done = carry && n % 2 ? at_next_carry() : at_once();
		uint64_t lost = is_late && done.count % CARRY == 0 ? CARRY : 0;
		uint64_t stamp = (done.count - lost) & hcas[MLX4].stamp_mask;
		struct cqe *entry = &cq[n % cq_entries];

		fprintf(log, "%lu %lu %lu\n", stamp, done.before, done.after);
		fflush(log);
		entry->qpn = htobe32(QPN);
		entry->bytes = htobe32(64);
		entry->stamp_high = htobe32(stamp >> 16);
		entry->stamp_low[0] = stamp >> 8;
		entry->stamp_low[1] = stamp;
		__atomic_store_n(&entry->owner_opcode, RECEIVED_SEND | (n++ & cq_entries ? OWNER : 0), __ATOMIC_RELEASE);
	}
	fclose(log);
	return unused;
}

int create_cq(const void *request, void *response)
{
	const struct ib_uverbs_ex_create_cq *core = request;
	const struct mlx4_ib_create_cq *driver = (const void *)(core + 1);
	struct ib_uverbs_ex_create_cq_resp r = { .base.cqe = core->cqe, .response_length = sizeof r };

	if (!(core->flags & IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION))
		return EOPNOTSUPP;
	cq = (struct cqe *)driver->buf_addr;
	cq_entries = core->cqe + 1;
	for (uint32_t i = 0; i < cq_entries; i++)
		cq[i].owner_opcode = OWNER;
	memcpy(response, &r, sizeof r);
	return 0;
}

int queue_command(uint32_t command, const void *request)
{
	void *response = *(void *const *)request; /* where the command has one */

	switch (command) {
	case IB_USER_VERBS_CMD_ALLOC_PD:
		memset(response, 0, sizeof(struct ib_uverbs_alloc_pd_resp));
		return 0;
	case IB_USER_VERBS_CMD_REG_MR:
		memset(response, 0, sizeof(struct ib_uverbs_reg_mr_resp));
		return 0;
	case IB_USER_VERBS_CMD_CREATE_QP: {
		const struct ib_uverbs_create_qp *core = request;
		const struct mlx4_ib_create_qp *driver = (const void *)(core + 1);

		posted = (uint32_t *)driver->db_addr;
		*(struct ib_uverbs_create_qp_resp *)response = (struct ib_uverbs_create_qp_resp){
			.qpn = QPN, .max_send_wr = core->max_send_wr, .max_recv_wr = core->max_recv_wr,
			.max_send_sge = core->max_send_sge, .max_recv_sge = core->max_recv_sge };
		return 0;
	}
	case IB_USER_VERBS_CMD_MODIFY_QP:
		if (((const struct ib_uverbs_modify_qp *)request)->qp_state != STATE_RTR)
			return 0;
		running = 1;
		return pthread_create(&hardware, NULL, deliver, NULL);
	case IB_USER_VERBS_CMD_DESTROY_QP:
		if (__atomic_exchange_n(&running, 0, __ATOMIC_ACQ_REL))
			pthread_join(hardware, NULL);
		memset(response, 0, sizeof(struct ib_uverbs_destroy_qp_resp));
		return 0;
	case IB_USER_VERBS_CMD_DESTROY_CQ:
		memset(response, 0, sizeof(struct ib_uverbs_destroy_cq_resp));
		return 0;
	case IB_USER_VERBS_CMD_DEREG_MR:
	case IB_USER_VERBS_CMD_DEALLOC_PD:
		return 0;
	}
	return EOPNOTSUPP;
}
