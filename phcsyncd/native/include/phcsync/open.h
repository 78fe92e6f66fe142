/* Opens and closes a clock: maps its timeline and the host's UTC file, and validates both.
 *
 * A file may be corrupt, or become so later. Every size and offset is therefore checked once and
 * copied into the phcsync_clock, so that no later change to the file can lead a reader outside
 * the mapping. */
#ifndef PHCSYNC_OPEN_H_
#define PHCSYNC_OPEN_H_

#include "check.h"
#include "names.h"

/* With -std=c11 the C library hides this function. */
extern int phcsync_nanosleep_(const struct timespec *, struct timespec *) __asm__("nanosleep");

/* How long phcsync_open waits for the daemon to follow a rename. */
#define PHCSYNC_RENAME_WAIT_NS_ 3000000000ULL

/* Validates a timeline that is in memory, and initialises the clock to read it. Returns 0 or
 * -EPROTO. */
static inline int phcsync_attach_(phcsync_clock *clock, const void *file, uint64_t bytes)
{
    const char *base = (const char *)file;
    struct phcsync_header_ h;

    memset(clock, 0, sizeof *clock);
    if (bytes < sizeof h)
        return -EPROTO;
    memcpy(&h, file, sizeof h);
    if (h.magic != PHCSYNC_MAGIC_ || h.version != PHCSYNC_VERSION_ ||
        h.segment_bytes != sizeof(struct phcsync_segment_) ||
        h.state_bytes < sizeof(struct phcsync_state_) ||
        (h.state_offset | h.state_bytes | h.ring_offset | h.hint_offset) % 8 ||
        h.state_offset > bytes || h.state_bytes > (bytes - h.state_offset) / 2 ||
        h.ring_offset > bytes || !h.capacity || h.capacity & (h.capacity - 1) ||
        h.capacity > (bytes - h.ring_offset) / h.segment_bytes || h.hint_offset > bytes ||
        !h.hint_count || h.hint_count > (bytes - h.hint_offset) / 2 || h.hint_shift > 63 ||
        h.stamp_bits - 1 > 63 || h.wrap_bits - 1 > 63)
        return -EPROTO;
    clock->header_ = (const struct phcsync_header_ *)file;
    for (uint64_t i = 0; i < 2; i++)
        clock->states_[i] = (const struct phcsync_state_ *)(const void *)(base + h.state_offset +
                                                                          i * h.state_bytes);
    clock->ring_ = (const struct phcsync_segment_ *)(const void *)(base + h.ring_offset);
    clock->hints_ = (const uint16_t *)(const void *)(base + h.hint_offset);
    clock->slot_mask_ = h.capacity - 1;
    clock->hint_mask_ = h.hint_count - 1;
    clock->hint_shift_ = h.hint_shift;
    clock->stamp_mask_ = UINT64_MAX >> (64 - h.stamp_bits);
    clock->wrap_mask_ = UINT64_MAX >> (64 - h.wrap_bits);
    clock->bytes_ = bytes;
    clock->is_realtime_ = !strncmp(h.identity, "CLOCK_REALTIME", sizeof h.identity);
    clock->opened_ns_ = phcsync_clock_ns_(PHCSYNC_RAW_);
    return 0;
}

/* Validates a UTC file that is in memory, and adds it to an open clock. Returns 0, -EPROTO, or
 * -ESTALE if it is from another boot than the timeline, in which case their RAW times can't be
 * compared. */
static inline int phcsync_attach_utc_(phcsync_clock *clock, const void *file, uint64_t bytes)
{
    struct phcsync_utc_header_ h;

    if (bytes < sizeof h)
        return -EPROTO;
    memcpy(&h, file, sizeof h);
    if (h.magic != PHCSYNC_UTC_MAGIC_ || h.version != PHCSYNC_UTC_VERSION_ ||
        h.state_bytes < sizeof(struct phcsync_utc_state_) || (h.state_offset | h.state_bytes) % 8 ||
        h.state_offset < sizeof h || h.state_offset > bytes ||
        h.state_bytes > (bytes - h.state_offset) / 2)
        return -EPROTO;
    if (memcmp(h.boot_id, clock->header_->boot_id, sizeof h.boot_id))
        return -ESTALE;
    clock->utc_ = (const struct phcsync_utc_header_ *)file;
    for (uint64_t i = 0; i < 2; i++)
        clock->utc_states_[i] =
            (const struct phcsync_utc_state_ *)(const void *)((const char *)file + h.state_offset +
                                                              i * h.state_bytes);
    clock->utc_bytes_ = bytes;
    return 0;
}

/* Maps a whole regular file, read-only. Returns 0 or -errno. */
static inline int phcsync_map_(const char *path, void **file, size_t *bytes)
{
    int fd = open(path, O_RDONLY | O_NONBLOCK | PHCSYNC_CLOEXEC_);
    struct stat about;

    if (fd < 0)
        return -errno;
    if (fstat(fd, &about) || !S_ISREG(about.st_mode) || !about.st_size) {
        close(fd);
        return -EPROTO;
    }
    *bytes = (size_t)about.st_size;
    *file = mmap(NULL, *bytes, PROT_READ, MAP_SHARED, fd, 0);
    int error = *file == MAP_FAILED ? -errno : 0;
    close(fd);
    return error;
}

/* Returns how far this process's time namespace shifts RAW, or 0 if /proc does not say. The
 * file's first line is for the monotonic clocks. If the result is wrong, every check deviates by
 * the same amount, so answers are wide or refused. */
static inline uint64_t phcsync_raw_shift_ns_(void)
{
    char text[64];
    long long s, ns;

    phcsync_read_text_("/proc/self/timens_offsets", text, sizeof text);
    return sscanf(text, "%*s %lld %lld", &s, &ns) == 2 ? (uint64_t)s * 1000000000u + (uint64_t)ns
                                                       : 0;
}

/* Returns whether the timeline is left over from an earlier boot. A container may have a boot id
 * of its own, so a different id is not enough: the newest burst must also be older than this
 * boot. */
static inline int phcsync_is_from_earlier_boot_(const phcsync_clock *clock)
{
    const struct phcsync_state_ *state = clock->states_[phcsync_read_begin_(clock) & 1];
    uint64_t newest_ns = PHCSYNC_LOAD_(state->newest_ns);
    uint64_t age_ns = phcsync_distance_(phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_), newest_ns);
    char id[37];

    if (!newest_ns || age_ns < phcsync_clock_ns_(PHCSYNC_BOOTTIME_))
        return 0;
    phcsync_read_text_("/proc/sys/kernel/random/boot_id", id, sizeof id);
    return strlen(id) == sizeof id - 1 && memcmp(id, clock->header_->boot_id, sizeof id - 1) != 0;
}

/* Returns whether a time namespace seems to shift the monotonic clocks, and there is no /proc to
 * say by how much. Their stamps would then be taken for those of another time. */
static inline int phcsync_has_unknown_shift_(const phcsync_clock *clock)
{
    const uint64_t least_ns = 1000000;
    phcsync_pair_ pair = phcsync_read_pair_(clock);
    phcsync_check_ check;
    uint64_t sequence;

    do {
        sequence = phcsync_read_begin_(clock);
        check = phcsync_make_check_(clock->states_[sequence & 1], &pair);
    } while (!phcsync_read_valid_(clock, sequence));
    return check.deviation_ns > least_ns + check.error_ns && access("/proc/self", F_OK);
}

static inline const char *phcsync_runtime_dir_(const char *given)
{
    if (!given || !*given)
        given = getenv("PHCSYNCD_RUNTIME_DIR");
    return given && *given ? given : "/run/phcsyncd";
}

/* Returns the name of the system clock that a valid name spells, in any case and with or without
 * CLOCK_, or NULL. The name is written to `lower`, which has 64 bytes. */
static inline const char *phcsync_system_clock_(const char *name, char *lower)
{
    size_t i = 0;

    do
        lower[i] = (char)(name[i] == '-'                     ? '_'
                          : name[i] >= 'A' && name[i] <= 'Z' ? name[i] - 'A' + 'a'
                                                             : name[i]);
    while (name[i++]);
    name = strncmp(lower, "clock_", 6) ? lower : lower + 6;
    return strcmp(name, "realtime") && strcmp(name, "monotonic") && strcmp(name, "monotonic_raw")
               ? NULL
               : name;
}

/* Validates the name, so that it can't lead outside the directory, and maps the timeline. A
 * missing or invalid UTC file is not an error: only conversions to UTC are then refused. */
static inline int phcsync_open_file_(phcsync_clock *clock, const char *runtime_dir, const char *name)
{
    static const char allowed[] =
        "_.-0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    char path[4096], lower[64];
    const char *system_clock = NULL;
    void *file = NULL;
    size_t bytes = 0;

    memset(clock, 0, sizeof *clock);
    if (!name || !*name || strlen(name) > 63 || name[strspn(name, allowed)] || strchr("_.-", *name))
        return -EINVAL;
    runtime_dir = phcsync_runtime_dir_(runtime_dir);
    if ((size_t)snprintf(path, sizeof path, "%s/clocks/v1/%s", runtime_dir, name) >= sizeof path)
        return -ENAMETOOLONG;

    int error = phcsync_map_(path, &file, &bytes);
    /* A clock that the config names keeps its name, even while it has no timeline. */
    if (error == -ENOENT && (system_clock = phcsync_system_clock_(name, lower)) &&
        !phcsync_is_chosen_name_(runtime_dir, name) &&
        (size_t)snprintf(path, sizeof path, "%s/system/v1/%s", runtime_dir, system_clock) <
            sizeof path)
        error = phcsync_map_(path, &file, &bytes);
    if (error)
        return error;
    error = phcsync_attach_(clock, file, bytes);
    if (!error && phcsync_is_from_earlier_boot_(clock))
        error = -ESTALE;
    if (!error && system_clock && !clock->is_realtime_ && phcsync_has_unknown_shift_(clock))
        error = -ENODATA;
    if (error) {
        munmap(file, bytes);
        memset(clock, 0, sizeof *clock);
        return error;
    }
    clock->raw_shift_ns_ = phcsync_raw_shift_ns_();
    clock->stamp_shift_ns_ = system_clock && !clock->is_realtime_ ? clock->raw_shift_ns_ : 0;
    if ((size_t)snprintf(path, sizeof path, "%s/utc/v1", runtime_dir) < sizeof path &&
        !phcsync_map_(path, &file, &bytes) && phcsync_attach_utc_(clock, file, bytes))
        munmap(file, bytes);
    return 0;
}

PHCSYNC_API_ void phcsync_close(phcsync_clock *clock)
{
    if (clock->header_)
        munmap((void *)(uintptr_t)clock->header_, clock->bytes_);
    if (clock->utc_)
        munmap((void *)(uintptr_t)clock->utc_, clock->utc_bytes_);
    memset(clock, 0, sizeof *clock);
}

/* Opens the name's file, again and again while the name is another device's. A name may have no
 * file for a moment while the daemon moves them. */
PHCSYNC_API_ int phcsync_open(phcsync_clock *clock, const char *runtime_dir, const char *name)
{
    const struct timespec interval = {0, 20000000};
    uint64_t start_ns = phcsync_clock_ns_(PHCSYNC_RAW_);

    runtime_dir = phcsync_runtime_dir_(runtime_dir);
    for (int is_waiting = 0;; is_waiting = 1) {
        int is_late = phcsync_clock_ns_(PHCSYNC_RAW_) - start_ns >= PHCSYNC_RENAME_WAIT_NS_;
        int error = phcsync_open_file_(clock, runtime_dir, name);

        if (!error) {
            if (!phcsync_has_name_passed_(clock, runtime_dir, name))
                return 0;
            phcsync_close(clock);
            if (is_late)
                return -EAGAIN;
        } else if (error != -ENOENT || !is_waiting || is_late) {
            return error;
        }
        phcsync_nanosleep_(&interval, NULL);
    }
}

/* Returns whether a clock's identity is a device's, which is DEVICE/cycles or DEVICE/phc. */
static inline int phcsync_has_device_(const phcsync_clock *clock)
{
    char device[sizeof clock->header_->identity];

    return phcsync_device_of_(clock, device);
}

static inline int phcsync_is_system_clock_(const phcsync_clock *clock)
{
    return !strncmp(clock->header_->identity, "CLOCK_", 6);
}

/* Replaces a clock by the one called `name`, if that is the same counter, or if neither is a
 * device's or the system's. Returns 0, -ENODEV if it is another, or an error of phcsync_open. */
static inline int phcsync_replace_(phcsync_clock *clock, const char *runtime_dir, const char *name)
{
    phcsync_clock found;
    int error = phcsync_open_file_(&found, runtime_dir, name);

    if (error)
        return error;
    if (memcmp(found.header_->identity, clock->header_->identity, sizeof found.header_->identity) &&
        (phcsync_has_device_(&found) || phcsync_has_device_(clock) ||
         phcsync_is_system_clock_(&found) || phcsync_is_system_clock_(clock))) {
        phcsync_close(&found);
        return -ENODEV;
    }
    phcsync_close(clock);
    *clock = found;
    return 0;
}

/* Tries the name, and then every other. A closed clock has no device, so it is simply opened. */
PHCSYNC_API_ int phcsync_reopen(phcsync_clock *clock, const char *runtime_dir, const char *name)
{
    char path[4096];

    if (!clock->header_)
        return phcsync_open(clock, runtime_dir, name);
    int error = phcsync_replace_(clock, runtime_dir, name);
    if ((error != -ENODEV && error != -ENOENT) || !phcsync_has_device_(clock))
        return error;
    if ((size_t)snprintf(path, sizeof path, "%s/clocks/v1", phcsync_runtime_dir_(runtime_dir)) >=
        sizeof path)
        return -ENAMETOOLONG;

    DIR *folder = opendir(path);
    if (!folder)
        return -errno;
    for (struct dirent *entry; error && (entry = readdir(folder));)
        error = phcsync_replace_(clock, runtime_dir, entry->d_name);
    closedir(folder);
    return error ? -ENODEV : 0;
}

#endif
