/* libphcsync: the functions of phcsync.h, compiled once for languages that can't inline C.
 *
 * Defining PHCSYNC_API_ as extern gives the header's public functions external linkage, and
 * exports.map exports them with their symbol versions. docs/library.md specifies the ABI. */
#define PHCSYNC_API_ extern
#include <features.h>

/* Any other model of thread-local storage costs a call for each conversion, and after dlopen it
 * allocates at a thread's first use. */
#ifdef __GLIBC__
#define PHCSYNC_THREAD_LOCAL_ __thread __attribute__((tls_model("initial-exec")))
#endif
#include "phcsync.h"

/* Programs have these sizes compiled in, so a change needs a new soname. */
_Static_assert(sizeof(phcsync_clock) <= PHCSYNC_CLOCK_BYTES && _Alignof(phcsync_clock) == 8,
               "ABI 1");
_Static_assert(sizeof(phcsync_time) == 40 && sizeof(phcsync_stamp) == 40, "ABI 1");
