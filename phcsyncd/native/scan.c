/* The inner loops that scan a history file when it is opened, for history/scan.py and
 * history/utc_records.py.
 *
 * They find valid records among corrupt bytes, and measure how far a run of consecutive records
 * extends, so that Python need not look at each record. The first half of the file is for a
 * clock's history, and the second for the UTC history. */
#include "records.h"

static uint32_t crc_table[4][256];

/* Fills the tables for a CRC-32 by slicing-by-4, when the extension is loaded. */
__attribute__((constructor)) static void make_crc_table(void)
{
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 1; bit <= 32; bit++) {
            crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
            if (bit % 8 == 0)
                crc_table[bit / 8 - 1][byte] = crc;
        }
    }
}

/* Returns the same CRC-32 as zlib's. `size` must be a multiple of 4. */
static uint32_t crc_of(const void *data, size_t size)
{
    uint32_t crc = ~0u, word;

    for (size_t at = 0; at < size; at += 4) {
        memcpy(&word, (const char *)data + at, 4);
        crc ^= word;
        crc = crc_table[3][crc & 255] ^ crc_table[2][crc >> 8 & 255] ^
              crc_table[1][crc >> 16 & 255] ^ crc_table[0][crc >> 24];
    }
    return ~crc;
}

int is_valid_record(const Record *record)
{
    return crc_of(record, offsetof(Record, checksum)) == record->checksum;
}

/* Returns a copy of the record at a byte offset, which need not be aligned. */
static Record record_in(const Py_buffer *data, size_t at)
{
    Record record;

    memcpy(&record, (const char *)data->buf + at, sizeof record);
    return record;
}

/* Returns the offset of the first valid record, or -1. It tries every byte, because in
 * concatenated files the records after a torn one are not aligned. */
static PyObject *find_record(PyObject *module, PyObject *args)
{
    Py_buffer data;
    Py_ssize_t found = -1;

    if (!PyArg_ParseTuple(args, "y*", &data))
        return NULL;
    for (size_t at = 0; found < 0 && at + sizeof(Record) <= (size_t)data.len; at++) {
        uint8_t kind = ((const uint8_t *)data.buf)[at + offsetof(Record, segment.tags)];
        if (is_segment_kind(kind) || (kind >= DESCRIPTION_KIND && kind <= CONTAINER_KIND)) {
            Record record = record_in(&data, at);
            found = is_valid_record(&record) ? (Py_ssize_t)at : -1;
        }
    }
    PyBuffer_Release(&data);
    return PyLong_FromSsize_t(found);
}

/* Returns whether a record is the segment that directly continues the run of the record before
 * it. */
static int follows(const Record *before, const Record *record)
{
    return record->run_start == before->run_start && is_segment_kind(kind_of(record)) &&
           is_long(&record->segment) == is_long(&before->segment) &&
           epoch_of(&record->segment) == epoch_of(&before->segment) &&
           record->segment.first == before->segment.first + span_of(&before->segment);
}

/* Returns how many records after the first continue its run with no gap, ending with a valid
 * one. Only that last record's checksum is verified here. The others are verified when a lookup
 * reads them. */
static PyObject *count_following(PyObject *module, PyObject *args)
{
    Py_buffer data;
    size_t count = 0;

    if (!PyArg_ParseTuple(args, "y*", &data))
        return NULL;
    for (; (count + 2) * sizeof(Record) <= (size_t)data.len; count++) {
        Record before = record_in(&data, count * sizeof(Record));
        Record record = record_in(&data, (count + 1) * sizeof(Record));
        if (!follows(&before, &record))
            break;
    }
    for (; count; count--) {
        Record last = record_in(&data, count * sizeof(Record));
        if (is_valid_record(&last))
            break;
    }
    PyBuffer_Release(&data);
    return PyLong_FromSize_t(count);
}

/* A record of the UTC history: the host's bound over one period. A negative length marks a
 * record of another kind. */
typedef struct {
    int64_t length_ns, raw_ns, since_ns, until_ns, bound_ns;
    uint32_t terms[6], key, checksum;
} Period;
_Static_assert(sizeof(Period) == 72, "RECORD_BYTES in history/utc_records.py");

/* Copies the record at a byte offset, and returns whether it is valid. Besides matching its
 * checksum, a period must have a bound that is not negative, and times that its length does not
 * overflow. */
static int read_period(const Py_buffer *data, size_t at, Period *p)
{
    if (at + sizeof *p > (size_t)data->len)
        return 0;
    memcpy(p, (const char *)data->buf + at, sizeof *p);
    if (crc_of(p, offsetof(Period, checksum)) != p->checksum)
        return 0;
    return p->length_ns < 0 ||
           (p->bound_ns >= 0 && p->raw_ns <= INT64_MAX - p->length_ns &&
            p->since_ns <= INT64_MAX - p->length_ns && p->until_ns >= INT64_MIN + p->length_ns);
}

/* Finds the next valid UTC record from an offset, and the periods that follow it with no gap on
 * RAW. Returns its offset, their number, and the earliest and the latest CLOCK_REALTIME in them. */
static PyObject *find_periods(PyObject *module, PyObject *args)
{
    Py_buffer data;
    Py_ssize_t at, count = 0;
    Period p = {0};
    long long since_ns = INT64_MAX, until_ns = INT64_MIN;

    if (!PyArg_ParseTuple(args, "y*n", &data, &at))
        return NULL;
    at = Py_MAX(at, 0);
    while (at < data.len && !read_period(&data, at, &p))
        at++;
    for (int goes_on = at < data.len && p.length_ns >= 0; goes_on;) {
        int64_t end_ns = p.raw_ns + p.length_ns;
        since_ns = Py_MIN(since_ns, Py_MIN(p.since_ns, p.until_ns - p.length_ns));
        until_ns = Py_MAX(until_ns, Py_MAX(p.until_ns, p.since_ns + p.length_ns));
        count++;
        goes_on = p.length_ns && read_period(&data, at + count * sizeof p, &p) &&
                  p.length_ns >= 0 && p.raw_ns == end_ns;
    }
    PyBuffer_Release(&data);
    return Py_BuildValue("nnLL", at, count, since_ns, until_ns);
}

PyMethodDef scan_functions[] = {{"find_record", find_record, METH_VARARGS, NULL},
                                {"count_following", count_following, METH_VARARGS, NULL},
                                {"find_periods", find_periods, METH_VARARGS, NULL},
                                {NULL}};
