/* Reads the CPU's counter between two reads of CLOCK_REALTIME, 10,000 times, and prints the
 * three values. A test compares the daemon's answers for those stamps with these independent
 * brackets. */
#include <stdint.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static int64_t now_ns(void)
{
    struct timespec t;

    clock_gettime(CLOCK_REALTIME, &t);
    return t.tv_sec * 1000000000L + t.tv_nsec;
}

int main(void)
{
    for (int i = 0; i < 10000; i++) {
        int64_t before_ns = now_ns();
        uint64_t counter;
#ifdef __x86_64__
        __builtin_ia32_lfence();
        counter = __builtin_ia32_rdtsc();
        __builtin_ia32_lfence();
#else
        __asm__ volatile("isb; mrs %0, cntvct_el0; isb" : "=r"(counter));
#endif
        int64_t after_ns = now_ns();
        printf("%lu %ld %ld\n", counter, before_ns, after_ns);
        usleep(100);
    }
}
