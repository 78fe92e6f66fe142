/* Tells whether a clock's name has passed to another device than the one in its timeline.
 *
 * The daemon polls for renames, so for a second or two a name leads to the device that had it
 * before. This is the one rule by which C, Python and the daemon's socket notice that. */
#ifndef PHCSYNC_NAMES_H_
#define PHCSYNC_NAMES_H_

#include "segment.h"

/* With -std=c11 the C library hides this function. */
extern ssize_t phcsync_readlink_(const char *, char *, size_t) __asm__("readlink");

/* Reads the start of a small file as a string, which is empty if that fails. */
static inline void phcsync_read_text_(const char *path, char *text, size_t bytes)
{
    int fd = open(path, O_RDONLY | O_NONBLOCK | PHCSYNC_CLOEXEC_);
    ssize_t got = fd < 0 ? 0 : read(fd, text, bytes - 1);

    text[got < 0 ? 0 : got] = 0;
    if (fd >= 0)
        close(fd);
}

/* Cuts an identity that is DEVICE/cycles or DEVICE/phc down to its DEVICE. Returns 0 for any other. */
static inline int phcsync_cut_to_device_(char *identity)
{
    char *counter = strrchr(identity, '/');

    if (!counter || (strcmp(counter, "/cycles") && strcmp(counter, "/phc")))
        return 0;
    *counter = 0;
    return 1;
}

/* Copies a clock's DEVICE. Returns 0 if it has none. */
static inline int phcsync_device_of_(const phcsync_clock *clock, char *device)
{
    memcpy(device, clock->header_->identity, sizeof clock->header_->identity);
    device[sizeof clock->header_->identity - 1] = 0;
    return phcsync_cut_to_device_(device);
}

/* Returns the rest of `text` if it starts with `start`, and otherwise NULL. */
static inline const char *phcsync_after_(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) ? NULL : text + strlen(start);
}

/* Compares a port's key, such as "dev_port1", with the netdev `name`. Returns 1 if it is that port,
 * -1 if it is another, and 0 if `key` is no port's key. */
static inline int phcsync_compare_port_(const char *sysfs, const char *name, const char *key)
{
    static const char *const attributes[] = {"dev_port", "dev_id", "ifindex"};
    char path[4096], text[64];

    for (size_t i = 0; i < sizeof attributes / sizeof *attributes; i++) {
        const char *port = phcsync_after_(key, attributes[i]);

        if (port && (size_t)snprintf(path, sizeof path, "%s/class/net/%s/%s", sysfs, name,
                                     attributes[i]) < sizeof path) {
            phcsync_read_text_(path, text, sizeof text);
            text[strcspn(text, "\n")] = 0;
            return strcmp(text, port) ? -1 : 1;
        }
    }
    return 0;
}

/* Compares a device with the entry `name` of a sysfs class. Returns 1 if they are the same, -1 if
 * they differ, and 0 if there is no such entry with a bus address.
 *
 * sources/discovery.py knows a device by its address, a further port as ADDRESS-dev_port1 or the
 * like, and an RDMA device with no address of its own as NAME-GUID. */
static inline int phcsync_compare_entry_(const char *sysfs, const char *kind, const char *name,
                                         const char *device)
{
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
    return *rest && phcsync_compare_port_(sysfs, name, rest + 1) < 0 ? -1 : 1;
}

/* Returns whether the netdev `name` is a further port of `device` with a timeline of its own. A
 * function's first port is known by the bare address, which its other ports have too. */
static inline int phcsync_is_further_port_(const char *sysfs, const char *runtime_dir,
                                           const char *name, const char *device)
{
    char path[4096];
    struct stat about;
    int is_found = 0;

    /* A folder has two links, and one more for each folder in it, which here is a netdev. */
    if ((size_t)snprintf(path, sizeof path, "%s/class/net/%s/device/net", sysfs, name) >=
            sizeof path ||
        stat(path, &about) || about.st_nlink == 3 ||
        (size_t)snprintf(path, sizeof path, "%s/clocks/v1", runtime_dir) >= sizeof path)
        return 0;

    DIR *folder = opendir(path);
    for (struct dirent *entry; folder && !is_found && (entry = readdir(folder));) {
        struct phcsync_header_ header;
        const char *rest;

        if (entry->d_name[0] == '.' || (size_t)snprintf(path, sizeof path, "%s/clocks/v1/%s",
                                                        runtime_dir, entry->d_name) >= sizeof path)
            continue;
        memset(&header, 0, sizeof header);
        phcsync_read_text_(path, (char *)&header, sizeof header);
        header.identity[sizeof header.identity - 1] = 0;
        is_found = phcsync_cut_to_device_(header.identity) &&
                   (rest = phcsync_after_(header.identity, device)) && *rest == '-' &&
                   phcsync_compare_port_(sysfs, name, rest + 1) > 0;
    }
    if (folder)
        closedir(folder);
    return is_found;
}

/* Returns whether the daemon's config chose `label` as a clock's name, so that it does not stand
 * for the device of that name. shm/names.py writes the list, with one on each line. */
static inline int phcsync_is_chosen_name_(const char *runtime_dir, const char *label)
{
    char path[4096], line[80];
    int is_found = 0;

    if ((size_t)snprintf(path, sizeof path, "%s/chosen-names", runtime_dir) >= sizeof path)
        return 0;
    FILE *file = fopen(path, "re");
    while (file && !is_found && fgets(line, sizeof line, file)) {
        line[strcspn(line, "\n")] = 0;
        is_found = !strcmp(line, label);
    }
    if (file)
        fclose(file);
    return is_found;
}

/* Returns the sysfs to look in: $SYSFS_PATH, or else the daemon's if it has one that is visible
 * here, or else /sys. `text` has 4096 bytes, for the second. */
static inline const char *phcsync_sysfs_(const char *runtime_dir, char *text)
{
    const char *given = getenv("SYSFS_PATH");
    char path[4096];

    if (given && *given)
        return given;
    if ((size_t)snprintf(path, sizeof path, "%s/sysfs-path", runtime_dir) >= sizeof path)
        return "/sys";
    phcsync_read_text_(path, text, sizeof path);
    return *text && !access(text, F_OK) ? text : "/sys";
}

/* Returns whether `name`, by which a clock was found, is another device's. It never blocks. */
static inline int phcsync_has_name_passed_(const phcsync_clock *clock, const char *runtime_dir,
                                           const char *name)
{
    char device[sizeof clock->header_->identity], label[64], text[4096];
    size_t length = strlen(name);

    if (length >= sizeof label || !phcsync_device_of_(clock, device))
        return 0;
    memcpy(label, name, length + 1);
    if (length > 4 && !strcmp(label + length - 4, ".phc"))
        label[length - 4] = 0;

    const char *sysfs = phcsync_sysfs_(runtime_dir, text);
    int net = phcsync_compare_entry_(sysfs, "net", label, device);
    if (net > 0 && phcsync_is_further_port_(sysfs, runtime_dir, label, device))
        net = -1;
    int rdma = net > 0 ? 0 : phcsync_compare_entry_(sysfs, "infiniband", label, device);
    return net <= 0 && rdma <= 0 && (net || rdma) && !phcsync_is_chosen_name_(runtime_dir, label);
}

#endif
