/* A preloaded library that steps CLOCK_REALTIME for its own process only, by the number of
 * nanoseconds in the file $STEP_FILE. The machine's clock is not touched, and no timerfd fires. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

static int (*real_gettime)(clockid_t, struct timespec *);
static const volatile int64_t *step_ns;

__attribute__((constructor)) static void map_step(void)
{
    real_gettime = dlsym(RTLD_NEXT, "clock_gettime");
    step_ns = mmap(NULL, 8, PROT_READ, MAP_SHARED, open(getenv("STEP_FILE"), O_RDONLY), 0);
}

int clock_gettime(clockid_t id, struct timespec *t)
{
    int result = real_gettime(id, t);

    if (id == CLOCK_REALTIME || id == CLOCK_REALTIME_COARSE || id == CLOCK_TAI) {
        int64_t ns = t->tv_sec * 1000000000LL + t->tv_nsec + *step_ns;

        *t = (struct timespec){ns / 1000000000, ns % 1000000000};
    }
    return result;
}
