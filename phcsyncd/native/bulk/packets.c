/* The per-packet loops for pcap and pcapng: index the packets in a chunk of a capture, and write
 * their new times.
 *
 * Python reads the file in chunks, and parses the file's header and every block that is not a
 * packet. The walk functions here index consecutive whole packets, and stop at anything else.
 * The rewriting functions then change the times in place, at the offsets in that index. */
#include "bulk.h"

#include <endian.h>
#include <net/if_arp.h>

enum { NO_DIRECTION, RECEIVED, SENT, FROM_ANY_DEVICE }; /* as in formats/codec.py */

/* The byte offsets of fields in a pcap record, and in a pcapng packet block. */
enum { RECORD_FRACTION = 4, RECORD_CAPTURED = 8, RECORD_LENGTH = 12, RECORD_PAYLOAD = 16 };
enum {
    BLOCK_LENGTH = 4,
    BLOCK_INTERFACE = 8,
    BLOCK_TIME = 12,
    BLOCK_CAPTURED = 20,
    BLOCK_PAYLOAD = 28
};
enum { LEAST_BLOCK_BYTES = BLOCK_PAYLOAD + 4 };
/* pcapng's block types for the obsolete and the enhanced packet block, and the option codes that
 * matter. The last two are custom options that a program which changes a file must not copy. */
enum { OLD_PACKET = 2, PACKET = 6 };
enum { FLAGS_OPTION = 2, UNCOPYABLE_TEXT_OPTION = 19372, UNCOPYABLE_OPTION = 19373 };
/* The link types of Linux's cooked headers, and their packet type for a sent packet. */
enum { LINUX_SLL = 113, LINUX_SLL2 = 276, PACKET_OUTGOING = 4 };
enum { ADDRESS_BYTES = 6, OTHER_ADDRESS = 0, NO_ADDRESS = 255 }; /* as in __init__.py */

/* An ERF record starts with a little-endian stamp: seconds, with a binary fraction of 32 bits. */
enum { ERF_STAMP_BYTES = 8 };

/* A chunk of a capture, and its byte order. */
typedef struct {
    uint8_t *bytes;
    size_t length;
    int is_big_endian;
} Capture;

/* Reads a word in the capture's byte order. The caller must have checked the offset. */
static uint32_t get_u32(const Capture *capture, size_t at)
{
    uint32_t word = *(const u32 *)(capture->bytes + at);

    return capture->is_big_endian ? __builtin_bswap32(word) : word;
}

/* As get_u32, for 16 bits. */
static uint32_t get_u16(const Capture *capture, size_t at)
{
    const uint8_t *bytes = capture->bytes + at;

    return capture->is_big_endian ? bytes[0] << 8 | bytes[1] : bytes[1] << 8 | bytes[0];
}

/* Writes a word in the capture's byte order. The caller must have checked the offset. */
static void set_u32(const Capture *capture, size_t at, uint32_t word)
{
    *(u32 *)(capture->bytes + at) = capture->is_big_endian ? __builtin_bswap32(word) : word;
}

/* Rounds a length up to a multiple of 4, as pcapng does. */
static size_t padded(size_t length) { return (length + 3) & ~(size_t)3; }

/* Returns the payload of the record or block at an offset, or NULL if fewer than `needed` of its
 * bytes were captured. */
static uint8_t *payload_at(const Capture *capture, int is_pcapng, size_t at, size_t needed)
{
    const size_t payload = at + (is_pcapng ? BLOCK_PAYLOAD : RECORD_PAYLOAD);

    if (payload + needed > capture->length ||
        get_u32(capture, at + (is_pcapng ? BLOCK_CAPTURED : RECORD_CAPTURED)) < needed)
        return NULL;
    return capture->bytes + payload;
}

/* Returns whether a cooked header's device type shows that the packet has no hardware stamp.
 * libpcap writes cooked headers for Ethernet and loopback devices only when it captures on
 * "any", where it has no hardware stamps. Tunnels have no hardware to stamp with. */
static int has_only_software_stamps(uint32_t device_type)
{
    return device_type == ARPHRD_ETHER || device_type == ARPHRD_LOOPBACK ||
           device_type == ARPHRD_NONE || device_type == ARPHRD_TUNNEL ||
           device_type == ARPHRD_TUNNEL6 || device_type == ARPHRD_SIT ||
           device_type == ARPHRD_IPGRE;
}

/* Returns a packet's direction from its Linux cooked header, or NO_DIRECTION if it has none, or
 * FROM_ANY_DEVICE if it can't have a hardware stamp. All packet types below PACKET_OUTGOING are
 * received. */
static inline uint8_t cooked_direction(uint32_t link_type, const uint8_t *payload, size_t captured)
{
    if (link_type != LINUX_SLL && link_type != LINUX_SLL2)
        return NO_DIRECTION;
    const size_t at = link_type == LINUX_SLL ? 1 : 10, device_at = link_type == LINUX_SLL ? 2 : 8;

    if (at >= captured || device_at + 2 > captured)
        return NO_DIRECTION;
    if (has_only_software_stamps(payload[device_at] << 8 | payload[device_at + 1]))
        return FROM_ANY_DEVICE;
    if (payload[at] > PACKET_OUTGOING)
        return NO_DIRECTION;
    return RECEIVED + (payload[at] == PACKET_OUTGOING) * (SENT - RECEIVED); /* with no branch */
}

/* ---- Indexing ---- */

/* The columns of PacketIndex, in __init__.py. */
enum { PLACES, INTERFACES, COUNTS, DIRECTIONS, UNCOPYABLE, FIELDS };
static const size_t field_bytes[FIELDS] = {sizeof(u32), sizeof(u32), sizeof(u64), 1, 1};

/* An index that is being built. Its columns have room for as many packets as the chunk could
 * hold. */
typedef struct {
    PyObject *arrays[FIELDS];
    void *fields[FIELDS];
    size_t count;
} PacketIndex;

static void drop_index(PacketIndex *index)
{
    for (int i = 0; i < FIELDS; i++)
        Py_XDECREF(index->arrays[i]);
}

/* Allocates the columns for up to `most` packets. Returns 0 with an exception set on failure. */
static int begin_index(PacketIndex *index, size_t most)
{
    for (int i = 0; i < FIELDS; i++)
        if (!(index->fields[i] = allocate(&index->arrays[i], most * field_bytes[i])))
            return 0;
    return 1;
}

/* Appends one packet's row to the index. */
static void add_packet(PacketIndex *index, size_t place, uint32_t interface, uint64_t count,
                       uint8_t direction, uint8_t has_uncopyable)
{
    ((u32 *)index->fields[PLACES])[index->count] = place;
    ((u32 *)index->fields[INTERFACES])[index->count] = interface;
    ((u64 *)index->fields[COUNTS])[index->count] = count;
    ((uint8_t *)index->fields[DIRECTIONS])[index->count] = direction;
    ((uint8_t *)index->fields[UNCOPYABLE])[index->count++] = has_uncopyable;
}

/* Trims the columns, and returns the fields of a PacketIndex that ends at the offset `end`. */
static PyObject *finish_index(PacketIndex *index, size_t end)
{
    PyObject **arrays = index->arrays;

    for (int i = 0; i < FIELDS; i++)
        if (!shrink(arrays[i], index->count * field_bytes[i]))
            return NULL;
    return Py_BuildValue("nOOOOO", end, arrays[PLACES], arrays[INTERFACES], arrays[COUNTS],
                         arrays[DIRECTIONS], arrays[UNCOPYABLE]);
}

/* Returns whether eight bytes are the magic number and the version of a pcap file, in either byte
 * order. */
static int is_file_header(const uint8_t *bytes)
{
    return !memcmp(bytes, "\xd4\xc3\xb2\xa1\2\0\4\0", 8) ||
           !memcmp(bytes, "\x4d\x3c\xb2\xa1\2\0\4\0", 8) ||
           !memcmp(bytes, "\xa1\xb2\xc3\xd4\0\2\0\4", 8) ||
           !memcmp(bytes, "\xa1\xb2\x3c\x4d\0\2\0\4", 8);
}

/* Indexes the whole pcap records at the start of a chunk. It stops at a file header, which shows
 * that captures were joined. Returns the index, and the fields that only pcap's has. */
static PyObject *walk_pcap(PyObject *module, PyObject *args)
{
    BORROWED data = {0};
    __attribute__((cleanup(drop_index))) PacketIndex index = {0};
    unsigned int units_per_s, link_type;
    int is_big_endian, is_at_header = 0;
    size_t at = 0;
    uint64_t most_seconds = 0, most_fraction = 0;

    if (!PyArg_ParseTuple(args, "y*pII", &data, &is_big_endian, &units_per_s, &link_type))
        return NULL;
    const Capture capture = {data.buf, phcsync_min_(data.len, UINT32_MAX), is_big_endian};
    if (!begin_index(&index, capture.length / RECORD_PAYLOAD))
        return NULL;
    while (at + RECORD_PAYLOAD <= capture.length) {
        size_t captured = get_u32(&capture, at + RECORD_CAPTURED), payload = at + RECORD_PAYLOAD;
        uint64_t seconds = get_u32(&capture, at);
        uint64_t fraction = get_u32(&capture, at + RECORD_FRACTION);

        if ((is_at_header = is_file_header(capture.bytes + at)) ||
            payload + captured > capture.length)
            break;
        most_seconds = larger(most_seconds, seconds);
        most_fraction = larger(most_fraction, fraction);
        add_packet(&index, at, 0, seconds * units_per_s + fraction,
                   cooked_direction(link_type, capture.bytes + payload, captured), 0);
        at = payload + captured;
    }
    return Py_BuildValue("N(KKO)", finish_index(&index, at), most_seconds, most_fraction,
                         is_at_header ? Py_True : Py_False);
}

/* Reads a packet block's options. Sets *direction from its flags, if they give one, and returns
 * whether any option must not be copied. Malformed options are ignored, so that the packet still
 * gets its time. */
static int read_options(const Capture *capture, size_t at, size_t end, uint8_t *direction)
{
    int has_uncopyable = 0, is_flagged = 0;

    for (; at + 4 <= end && get_u16(capture, at); at += 4 + padded(get_u16(capture, at + 2))) {
        uint32_t code = get_u16(capture, at);

        has_uncopyable |= code == UNCOPYABLE_OPTION || code == UNCOPYABLE_TEXT_OPTION;
        if (code == FLAGS_OPTION && !is_flagged && get_u16(capture, at + 2) == 4 && at + 8 <= end) {
            uint8_t flagged = get_u32(capture, at + 4) & 3;
            is_flagged = flagged == RECEIVED || flagged == SENT;
            *direction = is_flagged && *direction != FROM_ANY_DEVICE ? flagged : *direction;
        }
    }
    return has_uncopyable;
}

/* Indexes the consecutive packet blocks from an offset. It stops at a block that is of another
 * type, incomplete, malformed, or from an unknown interface, and leaves that to Python. */
static PyObject *walk_pcapng(PyObject *module, PyObject *args)
{
    BORROWED data = {0}, link_types = {0};
    __attribute__((cleanup(drop_index))) PacketIndex index = {0};
    int is_big_endian;
    size_t at;

    if (!PyArg_ParseTuple(args, "y*npy*", &data, &at, &is_big_endian, &link_types))
        return NULL;
    const Capture capture = {data.buf, phcsync_min_(data.len, UINT32_MAX), is_big_endian};
    if (at > capture.length)
        return invalid_arguments();
    if (!begin_index(&index, (capture.length - at) / LEAST_BLOCK_BYTES))
        return NULL;
    while (at + LEAST_BLOCK_BYTES <= capture.length) {
        uint32_t kind = get_u32(&capture, at);
        uint32_t interface =
            (kind == OLD_PACKET ? get_u16 : get_u32)(&capture, at + BLOCK_INTERFACE);
        size_t length = get_u32(&capture, at + BLOCK_LENGTH),
               captured = get_u32(&capture, at + BLOCK_CAPTURED);

        if ((kind != PACKET && kind != OLD_PACKET) || at + length > capture.length || length % 4 ||
            captured + LEAST_BLOCK_BYTES > length || interface >= COUNT(link_types, u32) ||
            get_u32(&capture, at + length - 4) != length)
            break;
        size_t payload = at + BLOCK_PAYLOAD;
        uint32_t link_type = ((const u32 *)link_types.buf)[interface];
        uint8_t direction = cooked_direction(link_type, capture.bytes + payload, captured);
        int has_uncopyable =
            read_options(&capture, payload + padded(captured), at + length - 4, &direction);
        uint64_t count = (uint64_t)get_u32(&capture, at + BLOCK_TIME) << 32 |
                         get_u32(&capture, at + BLOCK_TIME + 4);

        add_packet(&index, at, interface, count, direction, has_uncopyable);
        at += length;
    }
    return finish_index(&index, at);
}

/* Returns an Ethernet address as one integer. */
static uint64_t address_at(const uint8_t *bytes)
{
    return *(const u32 *)bytes | (uint64_t)(bytes[4] | bytes[5] << 8) << 32;
}

/* Returns an Ethernet address's number among distinct known ones, from 1, or OTHER_ADDRESS. It does
 * not branch on a match, because sent and received packets alternate unpredictably. */
static inline uint8_t number_of_address(uint64_t address, const uint64_t *known, size_t count)
{
    uint8_t number = OTHER_ADDRESS;

    while (count--)
        number |= -(address == known[count]) & (count + 1);
    return number;
}

/* Looks up each Ethernet frame's destination and source among the known addresses. Returns a
 * column for each, of numbers from number_of_address, with NO_ADDRESS for a frame that is too
 * short. */
static PyObject *match_addresses(PyObject *module, PyObject *args)
{
    BORROWED data = {0}, places = {0}, known = {0};
    OWNED destinations = NULL;
    OWNED sources = NULL;
    int is_big_endian, is_pcapng;

    if (!PyArg_ParseTuple(args, "y*ppy*y*", &data, &is_big_endian, &is_pcapng, &places, &known))
        return NULL;
    const Capture capture = {data.buf, data.len, is_big_endian};
    const size_t count = COUNT(places, u32), known_count = known.len / ADDRESS_BYTES;
    if (known_count >= NO_ADDRESS)
        return invalid_arguments();
    uint8_t *to = allocate(&destinations, count), *from = to ? allocate(&sources, count) : NULL;
    if (!from)
        return NULL;
    uint64_t own[NO_ADDRESS];
    for (size_t i = 0; i < known_count; i++)
        own[i] = address_at((const uint8_t *)known.buf + i * ADDRESS_BYTES);
    const u32 *offsets = places.buf;
    for (size_t i = 0; i < count; i++) {
        const uint8_t *frame = payload_at(&capture, is_pcapng, offsets[i], 2 * ADDRESS_BYTES);

        to[i] = frame ? number_of_address(address_at(frame), own, known_count) : NO_ADDRESS;
        from[i] = frame ? number_of_address(address_at(frame + ADDRESS_BYTES), own, known_count)
                        : NO_ADDRESS;
    }
    return PyTuple_Pack(2, destinations, sources);
}

/* Returns an ERF stamp in nanoseconds, rounded to the nearest, as Wireshark shows it. */
static uint64_t erf_time_ns(const uint8_t *stamp)
{
    const uint64_t fixed = le64toh(*(const u64 *)stamp);

    return (fixed >> 32) * NS_PER_S + (((fixed & UINT32_MAX) * NS_PER_S + (1ULL << 31)) >> 32);
}

/* Returns the time in each packet's ERF header, or the given time of its record where that header
 * is missing or has 0. Also returns the first row that has both times, and in which they differ by
 * more than a limit, or else -1. */
static PyObject *read_erf_times(PyObject *module, PyObject *args)
{
    BORROWED data = {0}, places = {0}, times = {0};
    OWNED result = NULL;
    int is_big_endian, is_pcapng;
    uint64_t limit_ns;
    Py_ssize_t conflict = -1;

    if (!PyArg_ParseTuple(args, "y*ppy*y*K", &data, &is_big_endian, &is_pcapng, &places, &times,
                          &limit_ns))
        return NULL;
    const Capture capture = {data.buf, data.len, is_big_endian};
    const size_t count = COUNT(places, u32);
    if (count != COUNT(times, u64))
        return invalid_arguments();
    u64 *times_ns = allocate(&result, count * sizeof *times_ns);
    if (!times_ns)
        return NULL;
    for (size_t i = 0; i < count; i++) {
        const uint8_t *stamp =
            payload_at(&capture, is_pcapng, ((const u32 *)places.buf)[i], ERF_STAMP_BYTES);
        const uint64_t erf_ns = stamp ? erf_time_ns(stamp) : 0;
        const uint64_t record_ns = ((const u64 *)times.buf)[i];
        const uint64_t least_ns = phcsync_min_(erf_ns, record_ns);

        if (least_ns && larger(erf_ns, record_ns) - least_ns > limit_ns && conflict < 0)
            conflict = i;
        times_ns[i] = erf_ns ? erf_ns : record_ns;
    }
    return Py_BuildValue("On", result, conflict);
}

/* ---- Sent and received packets ---- */

/* Returns the rows of all packets but those that were sent and have a date in the given range. The
 * loop does not branch, because directions alternate unpredictably. */
static PyObject *rows_not_sent(PyObject *module, PyObject *args)
{
    BORROWED directions = {0}, dates = {0};
    OWNED result = NULL;
    uint64_t least_ns, most_ns;
    size_t found = 0;

    if (!PyArg_ParseTuple(args, "y*y*KK", &directions, &dates, &least_ns, &most_ns))
        return NULL;
    const size_t count = COUNT(dates, u64);
    const uint8_t *direction = directions.buf;
    const u64 *dates_ns = dates.buf;
    const uint64_t first_ns = least_ns, span_ns = most_ns - least_ns;
    if (count != (size_t)directions.len || most_ns < least_ns)
        return invalid_arguments();
    u32 *rows = allocate(&result, count * sizeof *rows);
    if (!rows)
        return NULL;
    for (size_t row = 0; row < count; row++) {
        rows[found] = row;
        found += (direction[row] != SENT) | (dates_ns[row] - first_ns > span_ns);
    }
    return shrink(result, found * sizeof *rows) ? Py_NewRef(result) : NULL;
}

/* Returns a copy of a column of times, in which the given rows have new values. */
static PyObject *replace_times(PyObject *module, PyObject *args)
{
    BORROWED old = {0}, rows = {0}, new = {0};
    OWNED result = NULL;

    if (!PyArg_ParseTuple(args, "y*y*y*", &old, &rows, &new))
        return NULL;
    const size_t count = COUNT(old, u64), new_count = COUNT(new, u64);
    const u32 *new_rows = rows.buf;
    const u64 *new_ns = new.buf;
    if (new_count != COUNT(rows, u32))
        return invalid_arguments();
    u64 *times_ns = allocate(&result, count * sizeof *times_ns);
    if (!times_ns)
        return NULL;
    if (count)
        memcpy(times_ns, old.buf, count * sizeof *times_ns);
    for (size_t i = 0; i < new_count; i++) {
        if (new_rows[i] >= count)
            return invalid_arguments();
        times_ns[new_rows[i]] = new_ns[i];
    }
    return Py_NewRef(result);
}

/* Returns the rows whose time is earlier than the previous row's by more than a limit. Rows next to
 * a NO_TIME are not among them. */
static PyObject *rows_going_back(PyObject *module, PyObject *args)
{
    BORROWED times = {0};
    OWNED result = NULL;
    uint64_t limit_ns;
    size_t found = 0;

    if (!PyArg_ParseTuple(args, "y*K", &times, &limit_ns))
        return NULL;
    const size_t count = COUNT(times, i64);
    const i64 *times_ns = times.buf;
    u32 *rows = allocate(&result, count * sizeof *rows);
    if (!rows)
        return NULL;
    for (size_t row = 1; row < count; row++) {
        const int64_t before_ns = times_ns[row - 1], time_ns = times_ns[row];

        if ((phcsync_i128_)before_ns - time_ns > limit_ns && time_ns != PHCSYNC_NO_TIME)
            rows[found++] = row;
    }
    return shrink(result, found * sizeof *rows) ? Py_NewRef(result) : NULL;
}

/* ---- Rewriting ---- */

/* Overwrites the times of the packets at the given offsets, in nanosecond resolution. NO_TIME,
 * and a time that the format can't hold, are written as 0. */
static PyObject *set_packet_times(PyObject *module, PyObject *args)
{
    BORROWED data = {0}, places = {0}, times = {0};
    int is_big_endian, is_pcapng;

    if (!PyArg_ParseTuple(args, "w*ppy*y*", &data, &is_big_endian, &is_pcapng, &places, &times))
        return NULL;
    if (COUNT(places, u32) != COUNT(times, i64))
        return invalid_arguments();
    const Capture capture = {data.buf, data.len, is_big_endian};
    const u32 *offsets = places.buf;
    const u64 *times_ns = times.buf;
    for (size_t i = 0, count = COUNT(places, u32); i < count; i++) {
        size_t at = (size_t)offsets[i] + (is_pcapng ? BLOCK_TIME : 0);
        uint64_t time_ns = times_ns[i];

        if (at + 8 > capture.length)
            return invalid_arguments();
        if (is_pcapng ? time_ns == (uint64_t)PHCSYNC_NO_TIME : time_ns / NS_PER_S > UINT32_MAX)
            time_ns = 0;
        set_u32(&capture, at, is_pcapng ? time_ns >> 32 : time_ns / NS_PER_S);
        set_u32(&capture, at + 4, is_pcapng ? time_ns : time_ns % NS_PER_S);
    }
    Py_RETURN_NONE;
}

/* Overwrites the stamp in each packet's ERF header, unless it shows that time already. The fraction
 * is rounded up, so that a reader gets the same nanosecond whether it rounds or truncates. NO_TIME,
 * and a time that ERF can't hold, are written as 0. */
static PyObject *set_erf_times(PyObject *module, PyObject *args)
{
    BORROWED data = {0}, places = {0}, times = {0};
    int is_big_endian, is_pcapng;

    if (!PyArg_ParseTuple(args, "w*ppy*y*", &data, &is_big_endian, &is_pcapng, &places, &times))
        return NULL;
    if (COUNT(places, u32) != COUNT(times, u64))
        return invalid_arguments();
    const Capture capture = {data.buf, data.len, is_big_endian};
    for (size_t i = 0; i < COUNT(places, u32); i++) {
        uint8_t *stamp =
            payload_at(&capture, is_pcapng, ((const u32 *)places.buf)[i], ERF_STAMP_BYTES);
        const uint64_t time_ns = ((const u64 *)times.buf)[i], seconds = time_ns / NS_PER_S,
                       fraction = ((time_ns % NS_PER_S << 32) + NS_PER_S - 1) / NS_PER_S;

        if (stamp && erf_time_ns(stamp) != time_ns)
            *(u64 *)stamp = seconds > UINT32_MAX ? 0 : htole64(seconds << 32 | fraction);
    }
    Py_RETURN_NONE;
}

/* Converts packets' timestamps from the capture's units to nanoseconds, and adds an offset in
 * seconds. A result that is negative or does not fit in 64 bits becomes 0. */
static PyObject *counts_as_ns(PyObject *module, PyObject *args)
{
    BORROWED counts = {0};
    OWNED result = NULL;
    uint64_t units_per_s;
    long long offset_s;

    if (!PyArg_ParseTuple(args, "y*KL", &counts, &units_per_s, &offset_s))
        return NULL;
    if (!units_per_s)
        return invalid_arguments();
    const uint64_t unit_ns = NS_PER_S % units_per_s ? 0 : NS_PER_S / units_per_s;
    u64 *times_ns = allocate(&result, COUNT(counts, u64) * sizeof *times_ns);
    for (size_t i = 0; times_ns && i < COUNT(counts, u64); i++) {
        phcsync_i128_ count = ((const u64 *)counts.buf)[i];
        phcsync_i128_ time_ns = unit_ns ? count * unit_ns : count * NS_PER_S / units_per_s;

        time_ns += (phcsync_i128_)offset_s * NS_PER_S;
        times_ns[i] = time_ns < 0 || time_ns > UINT64_MAX ? 0 : (uint64_t)time_ns;
    }
    return Py_XNewRef(result);
}

/* Returns pcap records rewritten as pcapng enhanced packet blocks of interface 0, with the given
 * times. NO_TIME is written as 0. */
static PyObject *as_packet_blocks(PyObject *module, PyObject *args)
{
    BORROWED data = {0}, counts = {0};
    OWNED result = NULL;
    int is_big_endian;
    size_t at = 0, done = 0;

    if (!PyArg_ParseTuple(args, "y*py*", &data, &is_big_endian, &counts))
        return NULL;
    const Capture from = {data.buf, data.len, is_big_endian};
    const size_t most = from.length + COUNT(counts, u64) * (LEAST_BLOCK_BYTES + 3 - RECORD_PAYLOAD);
    const Capture to = {allocate(&result, most), most, is_big_endian};
    if (!to.bytes)
        return NULL;
    const u64 *times_ns = counts.buf;
    for (size_t i = 0, packets = COUNT(counts, u64); i < packets; i++) {
        size_t payload = at + RECORD_PAYLOAD;
        if (payload > from.length || get_u32(&from, at + RECORD_CAPTURED) > from.length - payload)
            return invalid_arguments();
        size_t captured = get_u32(&from, at + RECORD_CAPTURED),
               length = LEAST_BLOCK_BYTES + padded(captured);
        uint64_t count = times_ns[i] == (uint64_t)PHCSYNC_NO_TIME ? 0 : times_ns[i];
        const uint32_t head[] = {
            PACKET, length, 0, count >> 32, count, captured, get_u32(&from, at + RECORD_LENGTH)};

        set_u32(&to, done + length - 8, 0); /* any padding, before the rest overwrites part of it */
        for (size_t word = 0; word < sizeof head / sizeof *head; word++)
            set_u32(&to, done + 4 * word, head[word]);
        memcpy(to.bytes + done + BLOCK_PAYLOAD, from.bytes + payload, captured);
        set_u32(&to, done + length - 4, length);
        at = payload + captured, done += length;
    }
    return shrink(result, done) ? Py_NewRef(result) : NULL;
}

PyMethodDef packet_functions[] = {{"walk_pcap", walk_pcap, METH_VARARGS, NULL},
                                  {"walk_pcapng", walk_pcapng, METH_VARARGS, NULL},
                                  {"match_addresses", match_addresses, METH_VARARGS, NULL},
                                  {"read_erf_times", read_erf_times, METH_VARARGS, NULL},
                                  {"rows_not_sent", rows_not_sent, METH_VARARGS, NULL},
                                  {"replace_times", replace_times, METH_VARARGS, NULL},
                                  {"rows_going_back", rows_going_back, METH_VARARGS, NULL},
                                  {"set_erf_times", set_erf_times, METH_VARARGS, NULL},
                                  {"set_packet_times", set_packet_times, METH_VARARGS, NULL},
                                  {"counts_as_ns", counts_as_ns, METH_VARARGS, NULL},
                                  {"as_packet_blocks", as_packet_blocks, METH_VARARGS, NULL},
                                  {NULL}};
