/* Emulates the parts of the mlx5 and ionic verbs drivers that the daemon uses when it opens a
 * context directly: GET_CONTEXT, the extended QUERY_DEVICE, the clock page and the counter
 * register. This is not enough for libibverbs, which needs tests/rigs/verbs.
 */
#define _GNU_SOURCE
#include <endian.h>
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>
#include <stddef.h>
#include <sys/mman.h>
#include <unistd.h>

#include "host.h"

#define REGISTER_PAGE_AT (0x500 * PAGE)
#define REGISTER_OFFSET 0x40 /* real cards have 0, which would hide code that ignores it */
#define QUERY_DEVICE_EX (IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_QUERY_DEVICE)

/* Each process has its own copy of the registers. If they were shared, a preempted process could
 * overwrite a newer count with an older one. The lock prevents the same among threads. */
static struct { int counter, fd; uint64_t *value; } registers[SLOTS];
static int register_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Store the counter's current value in register i, or a wrong value if a fault is set. */
static void refresh(int i)
{
	volatile struct counter *counter = &host->counters[registers[i].counter];
	uint64_t cycles = cycles_at(counter, now_ns(CLOCK_MONOTONIC_RAW));

	if (counter->register_reads_zeros)
		cycles = 0;
	else if (counter->register_is_stuck)
		cycles = counter->start_cycles;
	__atomic_store_n(registers[i].value, htobe64(cycles), __ATOMIC_RELEASE);
}

void refresh_registers(void)
{
	if (!__atomic_load_n(&register_count, __ATOMIC_ACQUIRE))
		return;
	pthread_mutex_lock(&lock);
	for (int i = 0; i < register_count; i++)
		refresh(i);
	pthread_mutex_unlock(&lock);
}

/* Return the file that holds a counter's register. All the counter's functions map this file. */
static int register_fd(int counter)
{
	int i = 0;

	pthread_mutex_lock(&lock);
	while (i < register_count && registers[i].counter != counter)
		i++;
	if (i == register_count) {
		int fd = memfd_create("register", MFD_CLOEXEC);
		if (fd < 0 || ftruncate(fd, PAGE))
			err(1, "register");
		char *page = REAL(mmap)(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
		registers[i].counter = counter;
		registers[i].fd = fd;
		registers[i].value = (uint64_t *)(page + REGISTER_OFFSET);
		__atomic_store_n(&register_count, i + 1, __ATOMIC_RELEASE);
	}
	refresh(i);
	pthread_mutex_unlock(&lock);
	return registers[i].fd;
}

/* Write the driver's own part of the reply to GET_CONTEXT. */
static void reply_as_driver(volatile struct function *function, uint64_t to, size_t room)
{
	if (function->is_ionic) {
		struct ionic_reply r = { .page_shift = 12, .version = 2, .phc_offset = function->page_at };
		reply(to, room, &r, sizeof r);
		return;
	}
	struct mlx5_ib_alloc_ucontext_resp r = { .num_ports = 1, .response_length = sizeof r };
	if (function->page_at)
		r.clock_info_versions = 1 << MLX5_IB_CLOCK_INFO_V1;
	if (function->has_register) {
		r.comp_mask |= MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET;
		r.hca_core_clock_offset = REGISTER_OFFSET;
	}
	if (function->tells_real_time)
		r.comp_mask |= MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_REAL_TIME_TS;
	reply(to, room, &r, sizeof r);
}

static int get_context(struct node *node, const struct ib_uverbs_cmd_hdr *header, size_t size)
{
	const struct ib_uverbs_get_context *request = (const void *)(header + 1);
	struct ib_uverbs_get_context_resp core = { .num_comp_vectors = 1 };
	size_t room = header->out_words * 4, head = sizeof *header + sizeof *request;

	if (header->in_words * 4u != size || node->has_context)
		return EINVAL;
	if (size < head || room < sizeof core)
		return ENOSPC;
	if (size - head < 8) /* the driver's part */
		return EINVAL;
	/* A test sends an asynchronous event by writing it to this file. */
	core.async_fd = open_in_root(O_RDONLY | O_CLOEXEC, "/events/%d", node->slot);
	node->has_context = 1;
	__atomic_add_fetch(&host->contexts_opened[node->slot], 1, __ATOMIC_SEQ_CST);
	reply(request->response, room, &core, sizeof core);
	reply_as_driver(&host->functions[node->slot], request->response + sizeof core, room - sizeof core);
	return 0;
}

static int query_device(const struct node *node, const struct ib_uverbs_cmd_hdr *header, size_t size)
{
	volatile struct function *function = &host->functions[node->slot];
	const struct ib_uverbs_ex_cmd_hdr *ex = (const void *)(header + 1);
	const struct ib_uverbs_ex_query_device *request = (const void *)(ex + 1);
	struct ib_uverbs_ex_query_device_resp r = { .base.phys_port_cnt = 1 };
	size_t room = header->out_words * 8, head = sizeof *header + sizeof *ex;

	if (size < head || head + (header->in_words + ex->provider_in_words) * 8u != size)
		return EINVAL;
	if (header->in_words * 8u < sizeof *request || room < offsetof(__typeof__(r), odp_caps))
		return ENOSPC;
	if (!node->has_context || ex->cmd_hdr_reserved || request->comp_mask || request->reserved)
		return EINVAL;
	r.response_length = room < sizeof r ? room : sizeof r;
	if (function->tells_rate) {
		r.timestamp_mask = INT64_MAX;
		r.hca_core_clock = host->counters[function->counter].khz;
	}
	reply(ex->response, room, &r, sizeof r);
	return 0;
}

int uverbs_write(struct node *node, const void *request, size_t size)
{
	const struct ib_uverbs_cmd_hdr *header = request;

	if (size < sizeof *header)
		return EINVAL;
	if (host->functions[node->slot].is_removed)
		return EIO;
	if (header->command == IB_USER_VERBS_CMD_GET_CONTEXT)
		return get_context(node, header, size);
	return header->command == QUERY_DEVICE_EX ? query_device(node, header, size) : EOPNOTSUPP;
}

/* Check an mmap() as the driver would. For the register, redirect *fd and *offset to its file. */
int uverbs_mmap(const struct node *node, size_t size, int prot, int flags, int *fd, off_t *offset)
{
	volatile struct function *function = &host->functions[node->slot];
	int is_page = function->page_at && *offset == function->page_at;
	int is_register = function->has_register && *offset == REGISTER_PAGE_AT;

	if (function->is_removed)
		return EIO;
	if (!node->has_context || size != PAGE || !(flags & MAP_SHARED) || !(is_page || is_register))
		return EINVAL;
	if (prot & (PROT_WRITE | PROT_EXEC))
		return EPERM;
	if (is_register) {
		*fd = register_fd(function->counter);
		*offset = 0;
	}
	return 0;
}
