/* A library for LD_PRELOAD in a daemon. On SIGUSR1 it fires the process's timerfd that detects
 * steps, with the count of 2 that a step and its reversal would give. It uses the kernel's own
 * ioctl for that, and sets no clock. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SET_TICKS _IOW('T', 0, uint64_t)

static int alarm_fd;

static void fire(int number)
{
    uint64_t count = 2;

    (void)number;
    ioctl(alarm_fd, SET_TICKS, &count);
}

int timerfd_create(int clock, int flags)
{
    alarm_fd = (int)syscall(SYS_timerfd_create, clock, flags);
    signal(SIGUSR1, fire);
    return alarm_fd;
}
