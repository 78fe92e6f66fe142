/* libphcsync: the header's own functions, compiled once and exported. */
#define PHCSYNC_API_ extern
#include <features.h>
#ifdef __GLIBC__ /* any other model costs a call, and after dlopen it allocates on a thread's first use */
#define PHCSYNC_THREAD_LOCAL_ __thread __attribute__((tls_model("initial-exec")))
#endif
#include "phcsync.h"

/* Programs have these sizes compiled in, so a change needs a new soname. */
_Static_assert(sizeof(phcsync_clock) <= PHCSYNC_CLOCK_BYTES && _Alignof(phcsync_clock) == 8, "ABI 1");
_Static_assert(sizeof(phcsync_time) == 40 && sizeof(phcsync_stamp) == 40, "ABI 1");
