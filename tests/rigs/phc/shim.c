/* An LD_PRELOAD library that stands in for the kernel of the emulated host in $FAKENIC_ROOT: its
 * PTP and verbs device nodes, its clock source files, and ethtool.
 *
 * This file intercepts the libc calls, and passes those on device nodes to ptp.c and uverbs.c.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "host.h"

#define MAX_FDS 4096
#define RTNL_POLL_US 2000
#define CLOCKFD 3 /* the low bits of a clock id that names a descriptor */

volatile struct host *host;
static const char *root;
static struct node nodes[MAX_FDS];

/* Open a path, given as a printf format, under $FAKENIC_ROOT. */
int open_in_root(int flags, const char *format, ...)
{
	char path[PATH_MAX];
	int length = snprintf(path, sizeof path, "%s", root);
	va_list ap;

	va_start(ap, format);
	vsnprintf(path + length, sizeof path - length, format, ap);
	va_end(ap);
	return REAL(open)(path, flags);
}

int64_t now_ns(clockid_t clock)
{
	struct timespec t;

	REAL(clock_gettime)(clock, &t);
	return t.tv_sec * NS_PER_S + t.tv_nsec;
}

__attribute__((constructor)) static void start(void)
{
	if (!(root = getenv("FAKENIC_ROOT")))
		errx(1, "FAKENIC_ROOT is not set");
	int fd = open_in_root(O_RDWR, "/state");
	if (lseek(fd, 0, SEEK_END) != sizeof *host)
		errx(1, "%s/state is not laid out as host.h says", root);
	host = REAL(mmap)(NULL, sizeof *host, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	close(fd);
}

/* ---- device nodes ---- */

static struct node *node_of(int fd, unsigned kind)
{
	return fd >= 0 && fd < MAX_FDS && nodes[fd].kind == kind ? &nodes[fd] : NULL;
}

static struct node *node_of_clock(clockid_t clock)
{
	return clock < 0 && (clock & 7) == CLOCKFD ? node_of(~(clock >> 3), PTP) : NULL;
}

static int result(int err)
{
	return err ? fail(err) : 0;
}

static int begins(const char *text, const char *prefix)
{
	return !strncmp(text, prefix, strlen(prefix));
}

/* Return the number at the start of a file, and close the file. */
static int read_number(int fd)
{
	char text[16] = "";

	if (read(fd, text, sizeof text - 1) < 0)
		err(1, "read");
	close(fd);
	return atoi(text);
}

/* Open an emulated device node, and remember which device the descriptor refers to. */
static int open_node(unsigned kind, const char *path, int flags)
{
	int fd = open_in_root(flags, "%s", path);

	if (fd < 0)
		return -1;
	if (fd >= MAX_FDS)
		errx(1, "too many descriptors");
	int slot = read_number(dup(fd)), err = kind == PTP ? ptp_open(slot) : 0;
	if (err) {
		close(fd);
		return fail(err);
	}
	nodes[fd] = (struct node){ .kind = kind, .slot = slot };
	return fd;
}

int open(const char *path, int flags, ...)
{
	mode_t mode = 0;

	if (begins(path, "/dev/ptp"))
		return open_node(PTP, path, flags);
	if (begins(path, "/dev/infiniband/uverbs"))
		return open_node(UVERBS, path, flags);
	if (begins(path, "/sys/devices/system/clocksource/"))
		return open_in_root(flags, "%s", path);
	if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE) {
		va_list ap;
		va_start(ap, flags);
		mode = va_arg(ap, mode_t);
		va_end(ap);
	}
	return REAL(open)(path, flags, mode);
}

int __open_2(const char *path, int flags) /* what _FORTIFY_SOURCE calls */
{
	return open(path, flags);
}

int close(int fd)
{
	if (fd >= 0 && fd < MAX_FDS)
		nodes[fd].kind = NOT_OURS;
	return REAL(close)(fd);
}

ssize_t write(int fd, const void *data, size_t size)
{
	struct node *node = node_of(fd, UVERBS);

	if (!node)
		return REAL(write)(fd, data, size);
	return result(uverbs_write(node, data, size)) ? -1 : (ssize_t)size;
}

void *mmap(void *address, size_t size, int prot, int flags, int fd, off_t offset)
{
	struct node *node = flags & MAP_ANONYMOUS ? NULL : node_of(fd, UVERBS);

	if (node && result(uverbs_mmap(node, size, prot, flags, &fd, &offset)))
		return MAP_FAILED;
	return REAL(mmap)(address, size, prot, flags, fd, offset);
}

ALIAS(open64, open);
ALIAS(__open64_2, __open_2);
ALIAS(mmap64, mmap);

/* ---- ethtool: $FAKENIC_ROOT/ethtool/NETDEV holds the index of its PHC, or -1 ---- */

static int ethtool(const struct ifreq *request)
{
	struct ethtool_ts_info *info = (void *)request->ifr_data;

	__atomic_add_fetch(&host->rtnl_waiters, 1, __ATOMIC_SEQ_CST);
	while (host->rtnl_is_held)
		usleep(RTNL_POLL_US);
	__atomic_sub_fetch(&host->rtnl_waiters, 1, __ATOMIC_SEQ_CST);
	__atomic_add_fetch(&host->ethtool_calls, 1, __ATOMIC_SEQ_CST);

	int fd = open_in_root(O_RDONLY, "/ethtool/%.*s", IFNAMSIZ - 1, request->ifr_name);
	if (fd < 0)
		return ENODEV;
	int index = read_number(fd);
	if (info->cmd != ETHTOOL_GET_TS_INFO)
		return EOPNOTSUPP;
	*info = (struct ethtool_ts_info){ .cmd = ETHTOOL_GET_TS_INFO, .phc_index = index };
	return 0;
}

int ioctl(int fd, unsigned long number, ...)
{
	struct node *node = node_of(fd, PTP);
	va_list ap;

	va_start(ap, number);
	void *argument = va_arg(ap, void *);
	va_end(ap);
	if (number == SIOCETHTOOL)
		return result(ethtool(argument));
	if (node)
		return result(ptp_ioctl(node->slot, number, argument));
	return REAL(ioctl)(fd, number, argument);
}

/* ---- clocks ---- */

/* Every read of a system clock refreshes the counter registers. A register that is read between
 * two such calls therefore has a value from between them, however the process is scheduled. */
int clock_gettime(clockid_t clock, struct timespec *time)
{
	struct node *node = node_of_clock(clock);

	if (node)
		return result(ptp_gettime(node->slot, time));
	int rc = REAL(clock_gettime)(clock, time);
	refresh_registers();
	return rc;
}

int clock_adjtime(clockid_t clock, struct timex *timex)
{
	struct node *node = node_of_clock(clock);

	return node ? result(ptp_adjtime(node->slot, timex)) : REAL(clock_adjtime)(clock, timex);
}
