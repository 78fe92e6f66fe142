/* A library for LD_PRELOAD, which shows one program a CLOCK_REALTIME that is 2 ms behind. No
 * clock is changed. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>

int clock_gettime(clockid_t id, struct timespec *t)
{
    static int (*real)(clockid_t, struct timespec *);

    real = real ? real : dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(id, t);
    if ((id == CLOCK_REALTIME || id == CLOCK_REALTIME_COARSE) && (t->tv_nsec -= 2000000) < 0) {
        t->tv_nsec += 1000000000;
        t->tv_sec--;
    }
    return result;
}
