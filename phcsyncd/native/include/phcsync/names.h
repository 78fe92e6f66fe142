/* Tells whether a clock's name has passed to another device than the one in its timeline.
 *
 * The daemon polls for renames, so for a second or two a name leads to the device that had it
 * before. This is the one rule by which C, Python and the daemon's socket notice that. */
#ifndef PHCSYNC_NAMES_H_
#define PHCSYNC_NAMES_H_

#include "segment.h"

/* With -std=c11 the C library hides this function. */
extern ssize_t phcsync_readlink_(const char *, char *, size_t) __asm__("readlink");

enum {
    /* Nothing suggests that the name means another device. */
    PHCSYNC_NAME_HOLDS_ = 0,
    /* Another device has the name here. The daemon may be about to move the timeline, or the name
     * may be its own: from its config, or from another network namespace. */
    PHCSYNC_NAME_IN_DOUBT_ = 1,
    /* Another device has the name in the very sysfs from which the daemon takes its names. */
    PHCSYNC_NAME_PASSED_ = 2
};

/* Reads the start of a small file as a string, which is empty if that fails. */
static inline void phcsync_read_text_(const char *path, char *text, size_t bytes)
{
    int fd = open(path, O_RDONLY | PHCSYNC_CLOEXEC_);
    ssize_t got = fd < 0 ? 0 : read(fd, text, bytes - 1);

    text[got < 0 ? 0 : got] = 0;
    if (fd >= 0)
        close(fd);
}

/* Copies the DEVICE of an identity that is DEVICE/cycles or DEVICE/phc. Returns 0 for any other. */
static inline int phcsync_device_of_(const phcsync_clock *clock, char *device)
{
    memcpy(device, clock->header_->identity, sizeof clock->header_->identity);
    device[sizeof clock->header_->identity - 1] = 0;
    char *counter = strrchr(device, '/');
    if (!counter || (strcmp(counter, "/cycles") && strcmp(counter, "/phc")))
        return 0;
    *counter = 0;
    return 1;
}

/* Returns the rest of `text` if it starts with `start`, and otherwise NULL. */
static inline const char *phcsync_after_(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) ? NULL : text + strlen(start);
}

/* Compares a device with the entry `name` of a sysfs class. Returns 1 if they are the same, -1 if
 * they differ, and 0 if there is no such entry with a bus address.
 *
 * sources/discovery.py knows a device by its address, a further port as ADDRESS-dev_port1 or the
 * like, and an RDMA device with no address of its own as NAME-GUID. */
static inline int phcsync_compare_entry_(const char *sysfs, const char *kind, const char *name,
                                         const char *device)
{
    static const char *const attributes[] = {"dev_port", "dev_id", "ifindex"};
    char path[4096], text[4096];

    if ((size_t)snprintf(path, sizeof path, "%s/class/%s/%s/device", sysfs, kind, name) >=
        sizeof path)
        return 0;
    ssize_t got = phcsync_readlink_(path, text, sizeof text - 1);
    if (got <= 0 || text[got - 1] == '.')
        return 0;
    text[got] = 0;

    const char *slash = strrchr(text, '/'), *rest = phcsync_after_(device, slash ? slash + 1 : text);
    if (!rest || (*rest && *rest != '-'))
        return (rest = phcsync_after_(device, name)) && *rest == '-' ? 1 : -1;
    for (size_t i = 0; *rest && i < sizeof attributes / sizeof *attributes; i++) {
        const char *port = phcsync_after_(rest + 1, attributes[i]);

        if (port && (size_t)snprintf(path, sizeof path, "%s/class/%s/%s/%s", sysfs, kind, name,
                                     attributes[i]) < sizeof path) {
            phcsync_read_text_(path, text, sizeof text);
            text[strcspn(text, "\n")] = 0;
            return strcmp(text, port) ? -1 : 1;
        }
    }
    return 1;
}

/* Returns whether the daemon takes all its devices' names from this sysfs. Each network namespace
 * has a sysfs with a device number of its own. */
static inline int phcsync_names_are_from_(const char *sysfs, const char *runtime_dir)
{
    char path[4096], ours[48], theirs[48];
    struct stat about;

    if ((size_t)snprintf(path, sizeof path, "%s/class", sysfs) >= sizeof path ||
        stat(path, &about) ||
        (size_t)snprintf(path, sizeof path, "%s/names-from", runtime_dir) >= sizeof path)
        return 0;
    phcsync_read_text_(path, theirs, sizeof theirs);
    snprintf(ours, sizeof ours, "%llu %llu\n", (unsigned long long)about.st_dev,
             (unsigned long long)about.st_ino);
    return !strcmp(ours, theirs);
}

/* Returns one of PHCSYNC_NAME_*, for a clock that was found by `name`. It never blocks. */
static inline int phcsync_check_name_(const phcsync_clock *clock, const char *runtime_dir,
                                      const char *name)
{
    char device[sizeof clock->header_->identity], label[64];
    const char *sysfs = getenv("SYSFS_PATH");
    size_t length = strlen(name);

    if (length >= sizeof label || !phcsync_device_of_(clock, device))
        return PHCSYNC_NAME_HOLDS_;
    memcpy(label, name, length + 1);
    if (length > 4 && !strcmp(label + length - 4, ".phc"))
        label[length - 4] = 0;
    sysfs = sysfs && *sysfs ? sysfs : "/sys";

    int net = phcsync_compare_entry_(sysfs, "net", label, device);
    int rdma = net > 0 ? 0 : phcsync_compare_entry_(sysfs, "infiniband", label, device);
    if (net > 0 || rdma > 0 || (!net && !rdma))
        return PHCSYNC_NAME_HOLDS_;
    if (phcsync_names_are_from_(sysfs, runtime_dir))
        return PHCSYNC_NAME_PASSED_;

    /* A sampler's lock would not show whether a daemon is at work, because the daemon stops the
     * sampler before it moves the file. */
    const struct phcsync_state_ *state = clock->states_[phcsync_read_begin_(clock) & 1];
    uint64_t age_ns = phcsync_distance_(phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_),
                                        PHCSYNC_LOAD_(state->newest_ns));
    return age_ns <= PHCSYNC_LOAD_(state->holdover_ns) ? PHCSYNC_NAME_IN_DOUBT_
                                                       : PHCSYNC_NAME_HOLDS_;
}

#endif
