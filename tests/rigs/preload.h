/* What the preloaded rigs share: the means to stand in for libc, and the kernel's structures that
 * older system headers lack. For 64-bit Linux with 4 KiB pages and glibc 2.33 or newer.
 */
#ifndef PRELOAD_H
#define PRELOAD_H

#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <string.h>

#define PAGE 4096L

/* The function that ours hides. */
#define REAL(fn) ({ static __typeof__(&fn) p; p ? p : (p = dlsym(RTLD_NEXT, #fn)); })
/* On 64-bit systems the large-file names are the same functions. */
#define ALIAS(name, target) __asm__(".globl " #name "\n.set " #name ", " #target)

/* ionic's part of the GET_CONTEXT reply. */
struct ionic_reply {
	uint32_t pad0, page_shift;
	uint64_t doorbell_offset;
	uint16_t version;
	uint8_t qp_opcodes, unused[7], udma_count, pad1[5];
	uint64_t phc_offset;
};
_Static_assert(sizeof(struct ionic_reply) == 40, "ionic reply layout");

static inline int fail(int err)
{
	errno = err;
	return -1;
}

/* As in the kernel, a reply that does not fit is cut short. */
static inline void reply(uint64_t to, size_t room, const void *data, size_t size)
{
	memcpy((void *)to, data, size < room ? size : room);
}

#endif
