/* pcap and pcapng: finds the packets in a piece of a capture, and writes their new times. */
#include "bulk.h"

#include <net/if_arp.h>

enum { NO_DIRECTION, RECEIVED, SENT, FROM_ANY_DEVICE }; /* as in formats/codec.py */

/* Where fields lie in a pcap record, and in a pcapng packet block. */
enum { RECORD_CAPTURED = 8, RECORD_LENGTH = 12, RECORD_PAYLOAD = 16 };
enum { BLOCK_LENGTH = 4, BLOCK_INTERFACE = 8, BLOCK_TIME = 12, BLOCK_CAPTURED = 20, BLOCK_PAYLOAD = 28 };
enum { LEAST_BLOCK_BYTES = BLOCK_PAYLOAD + 4 };
enum { OLD_PACKET = 2, PACKET = 6 };
enum { FLAGS_OPTION = 2, UNCOPYABLE_TEXT_OPTION = 19372, UNCOPYABLE_OPTION = 19373 };
enum { LINUX_SLL = 113, LINUX_SLL2 = 276, PACKET_OUTGOING = 4 };
enum { ADDRESS_BYTES = 6, OTHER_ADDRESS = 0, NO_ADDRESS = 255 }; /* as in __init__.py */

typedef struct {
    uint8_t *bytes;
    size_t length;
    int is_big_endian;
} Capture;

static uint32_t get(const Capture *capture, size_t at)
{
    uint32_t word = *(const u32 *)(capture->bytes + at);

    return capture->is_big_endian ? __builtin_bswap32(word) : word;
}

static uint32_t get_half(const Capture *capture, size_t at)
{
    const uint8_t *bytes = capture->bytes + at;

    return capture->is_big_endian ? bytes[0] << 8 | bytes[1] : bytes[1] << 8 | bytes[0];
}

static void set(const Capture *capture, size_t at, uint32_t word)
{
    *(u32 *)(capture->bytes + at) = capture->is_big_endian ? __builtin_bswap32(word) : word;
}

static size_t padded(size_t length) { return (length + 3) & ~(size_t)3; }

/* libpcap writes cooked headers for Ethernet and loopback devices only when it captures on "any",
 * where it has no hardware stamps. Tunnels have no hardware to stamp with. */
static int has_only_software_stamps(uint32_t device_type)
{
    return device_type == ARPHRD_ETHER || device_type == ARPHRD_LOOPBACK || device_type == ARPHRD_NONE ||
           device_type == ARPHRD_TUNNEL || device_type == ARPHRD_TUNNEL6 || device_type == ARPHRD_SIT ||
           device_type == ARPHRD_IPGRE;
}

/* By the packet type in Linux's cooked headers. All the lower types are kinds of arrival. */
static uint8_t cooked_direction(uint32_t link_type, const uint8_t *payload, size_t captured)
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
    return payload[at] == PACKET_OUTGOING ? SENT : RECEIVED;
}

/* ---- Walking ---- */

/* The fields of Walk in __init__.py, with room for as many packets as there can be. */
enum { PLACES, INTERFACES, COUNTS, DIRECTIONS, UNCOPYABLE, FIELDS };
static const size_t field_bytes[FIELDS] = {sizeof(u32), sizeof(u32), sizeof(u64), 1, 1};

typedef struct {
    PyObject *arrays[FIELDS];
    void *fields[FIELDS];
    size_t count;
} Walk;

static void drop_walk(Walk *walk)
{
    for (int i = 0; i < FIELDS; i++)
        Py_XDECREF(walk->arrays[i]);
}

static int begin_walk(Walk *walk, size_t most)
{
    for (int i = 0; i < FIELDS; i++)
        if (!(walk->fields[i] = allocate(&walk->arrays[i], most * field_bytes[i])))
            return 0;
    return 1;
}

static void add_packet(Walk *walk, size_t place, uint32_t interface, uint64_t count, uint8_t direction,
                       uint8_t has_uncopyable)
{
    ((u32 *)walk->fields[PLACES])[walk->count] = place;
    ((u32 *)walk->fields[INTERFACES])[walk->count] = interface;
    ((u64 *)walk->fields[COUNTS])[walk->count] = count;
    ((uint8_t *)walk->fields[DIRECTIONS])[walk->count] = direction;
    ((uint8_t *)walk->fields[UNCOPYABLE])[walk->count++] = has_uncopyable;
}

static PyObject *end_walk(Walk *walk, size_t end)
{
    PyObject **arrays = walk->arrays;

    for (int i = 0; i < FIELDS; i++)
        if (!shrink(arrays[i], walk->count * field_bytes[i]))
            return NULL;
    return Py_BuildValue("nOOOOO", end, arrays[PLACES], arrays[INTERFACES], arrays[COUNTS],
                         arrays[DIRECTIONS], arrays[UNCOPYABLE]);
}

static PyObject *walk_pcap(PyObject *module, PyObject *args)
{
    BORROWED data = {0};
    __attribute__((cleanup(drop_walk))) Walk walk = {0};
    unsigned int units_per_s, link_type;
    int is_big_endian;
    size_t at = 0;

    if (!PyArg_ParseTuple(args, "y*pII", &data, &is_big_endian, &units_per_s, &link_type))
        return NULL;
    const Capture capture = {data.buf, phcsync_min_(data.len, UINT32_MAX), is_big_endian};
    if (!begin_walk(&walk, capture.length / RECORD_PAYLOAD))
        return NULL;
    while (at + RECORD_PAYLOAD <= capture.length) {
        size_t captured = get(&capture, at + RECORD_CAPTURED), payload = at + RECORD_PAYLOAD;

        if (payload + captured > capture.length)
            break;
        add_packet(&walk, at, 0, (uint64_t)get(&capture, at) * units_per_s + get(&capture, at + 4),
                   cooked_direction(link_type, capture.bytes + payload, captured), 0);
        at = payload + captured;
    }
    return end_walk(&walk, at);
}

/* Returns whether one is not to be copied. Damage to them does not cost a packet its time. */
static int read_options(const Capture *capture, size_t at, size_t end, uint8_t *direction)
{
    int has_uncopyable = 0, is_flagged = 0;

    for (; at + 4 <= end; at += 4 + padded(get_half(capture, at + 2))) {
        uint32_t code = get_half(capture, at);

        has_uncopyable |= code == UNCOPYABLE_OPTION || code == UNCOPYABLE_TEXT_OPTION;
        if (code == FLAGS_OPTION && !is_flagged && get_half(capture, at + 2) == 4 && at + 8 <= end) {
            uint8_t flagged = get(capture, at + 4) & 3;
            is_flagged = flagged == RECEIVED || flagged == SENT;
            *direction = is_flagged && *direction != FROM_ANY_DEVICE ? flagged : *direction;
        }
    }
    return has_uncopyable;
}

static PyObject *walk_pcapng(PyObject *module, PyObject *args)
{
    BORROWED data = {0}, link_types = {0};
    __attribute__((cleanup(drop_walk))) Walk walk = {0};
    int is_big_endian;
    size_t at;

    if (!PyArg_ParseTuple(args, "y*npy*", &data, &at, &is_big_endian, &link_types))
        return NULL;
    const Capture capture = {data.buf, phcsync_min_(data.len, UINT32_MAX), is_big_endian};
    if (at > capture.length)
        return unfit();
    if (!begin_walk(&walk, (capture.length - at) / LEAST_BLOCK_BYTES))
        return NULL;
    while (at + LEAST_BLOCK_BYTES <= capture.length) {
        uint32_t kind = get(&capture, at);
        uint32_t interface = (kind == OLD_PACKET ? get_half : get)(&capture, at + BLOCK_INTERFACE);
        size_t length = get(&capture, at + BLOCK_LENGTH), captured = get(&capture, at + BLOCK_CAPTURED);

        if ((kind != PACKET && kind != OLD_PACKET) || at + length > capture.length || length % 4 ||
            captured + LEAST_BLOCK_BYTES > length || interface >= COUNT(link_types, u32))
            break;
        size_t payload = at + BLOCK_PAYLOAD;
        uint32_t link_type = ((const u32 *)link_types.buf)[interface];
        uint8_t direction = cooked_direction(link_type, capture.bytes + payload, captured);
        int has_uncopyable = read_options(&capture, payload + padded(captured), at + length - 4, &direction);
        uint64_t count = (uint64_t)get(&capture, at + BLOCK_TIME) << 32 | get(&capture, at + BLOCK_TIME + 4);

        add_packet(&walk, at, interface, count, direction, has_uncopyable);
        at += length;
    }
    return end_walk(&walk, at);
}

static uint8_t number_of_address(const uint8_t *address, const uint8_t *known, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!memcmp(address, known + i * ADDRESS_BYTES, ADDRESS_BYTES))
            return i + 1;
    return OTHER_ADDRESS;
}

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
        return unfit();
    uint8_t *to = allocate(&destinations, count), *from = to ? allocate(&sources, count) : NULL;
    if (!from)
        return NULL;
    for (size_t i = 0; i < count; i++) {
        size_t at = ((const u32 *)places.buf)[i], frame = at + (is_pcapng ? BLOCK_PAYLOAD : RECORD_PAYLOAD);

        to[i] = from[i] = NO_ADDRESS;
        if (frame + 2 * ADDRESS_BYTES > capture.length ||
            get(&capture, at + (is_pcapng ? BLOCK_CAPTURED : RECORD_CAPTURED)) < 2 * ADDRESS_BYTES)
            continue;
        to[i] = number_of_address(capture.bytes + frame, known.buf, known_count);
        from[i] = number_of_address(capture.bytes + frame + ADDRESS_BYTES, known.buf, known_count);
    }
    return PyTuple_Pack(2, destinations, sources);
}

/* ---- Rewriting ---- */

static PyObject *date_packets(PyObject *module, PyObject *args)
{
    BORROWED data = {0}, places = {0}, times = {0};
    int is_big_endian, is_pcapng;

    if (!PyArg_ParseTuple(args, "w*ppy*y*", &data, &is_big_endian, &is_pcapng, &places, &times))
        return NULL;
    if (COUNT(places, u32) != COUNT(times, i64))
        return unfit();
    const Capture capture = {data.buf, data.len, is_big_endian};
    for (size_t i = 0; i < COUNT(places, u32); i++) {
        size_t at = (size_t)((const u32 *)places.buf)[i] + (is_pcapng ? BLOCK_TIME : 0);
        uint64_t time_ns = ((const u64 *)times.buf)[i];

        if (at + 8 > capture.length)
            return unfit();
        if (is_pcapng ? time_ns == (uint64_t)PHCSYNC_NO_TIME : time_ns / NS_PER_S > UINT32_MAX)
            time_ns = 0;
        set(&capture, at, is_pcapng ? time_ns >> 32 : time_ns / NS_PER_S);
        set(&capture, at + 4, is_pcapng ? time_ns : time_ns % NS_PER_S);
    }
    Py_RETURN_NONE;
}

static PyObject *counts_as_ns(PyObject *module, PyObject *args)
{
    BORROWED counts = {0};
    OWNED result = NULL;
    uint64_t units_per_s;
    long long offset_s;

    if (!PyArg_ParseTuple(args, "y*KL", &counts, &units_per_s, &offset_s))
        return NULL;
    if (!units_per_s)
        return unfit();
    const uint64_t unit_ns = NS_PER_S % units_per_s ? 0 : NS_PER_S / units_per_s;
    u64 *times_ns = allocate(&result, COUNT(counts, u64) * sizeof *times_ns);
    for (size_t i = 0; times_ns && i < COUNT(counts, u64); i++) {
        phcsync_signed_wide_ count = ((const u64 *)counts.buf)[i];
        phcsync_signed_wide_ time_ns = unit_ns ? count * unit_ns : count * NS_PER_S / units_per_s;

        time_ns += (phcsync_signed_wide_)offset_s * NS_PER_S;
        times_ns[i] = time_ns < 0 || time_ns > UINT64_MAX ? 0 : (uint64_t)time_ns;
    }
    return Py_XNewRef(result);
}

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
    memset(to.bytes, 0, most);
    for (size_t i = 0; i < COUNT(counts, u64); i++) {
        size_t payload = at + RECORD_PAYLOAD;
        if (payload > from.length || get(&from, at + RECORD_CAPTURED) > from.length - payload)
            return unfit();
        size_t captured = get(&from, at + RECORD_CAPTURED), length = LEAST_BLOCK_BYTES + padded(captured);
        uint64_t count = ((const u64 *)counts.buf)[i];
        const uint32_t head[] = {PACKET, length, 0, count >> 32, count, captured,
                                 get(&from, at + RECORD_LENGTH)};

        for (size_t word = 0; word < sizeof head / sizeof *head; word++)
            set(&to, done + 4 * word, head[word]);
        memcpy(to.bytes + done + BLOCK_PAYLOAD, from.bytes + payload, captured);
        set(&to, done + length - 4, length);
        at = payload + captured, done += length;
    }
    return shrink(result, done) ? Py_NewRef(result) : NULL;
}

PyMethodDef packet_functions[] = {{"walk_pcap", walk_pcap, METH_VARARGS, NULL},
                                  {"walk_pcapng", walk_pcapng, METH_VARARGS, NULL},
                                  {"match_addresses", match_addresses, METH_VARARGS, NULL},
                                  {"date_packets", date_packets, METH_VARARGS, NULL},
                                  {"counts_as_ns", counts_as_ns, METH_VARARGS, NULL},
                                  {"as_packet_blocks", as_packet_blocks, METH_VARARGS, NULL},
                                  {NULL}};
