/* The loops that walk a history file's bytes, for history/scan.py. */
#include "records.h"

static uint32_t crc_table[4][256];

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

/* zlib's CRC-32, a word at a time. */
int is_sound(const Record *record)
{
    uint32_t crc = ~0u, word;

    for (size_t at = 0; at < offsetof(Record, checksum); at += 4) {
        memcpy(&word, (const char *)record + at, 4);
        crc ^= word;
        crc = crc_table[3][crc & 255] ^ crc_table[2][crc >> 8 & 255] ^
              crc_table[1][crc >> 16 & 255] ^ crc_table[0][crc >> 24];
    }
    return ~crc == record->checksum;
}

static Record record_in(const Py_buffer *data, size_t at)
{
    Record record;

    memcpy(&record, (const char *)data->buf + at, sizeof record);
    return record;
}

/* At any byte, since what follows a torn record in joined files is not aligned. */
static PyObject *find_record(PyObject *module, PyObject *args)
{
    Py_buffer data;
    Py_ssize_t found = -1;

    if (!PyArg_ParseTuple(args, "y*", &data))
        return NULL;
    for (size_t at = 0; found < 0 && at + sizeof(Record) <= (size_t)data.len; at++) {
        uint8_t kind = ((const uint8_t *)data.buf)[at + offsetof(Record, segment.tags)];
        if (is_segment_kind(kind) || (kind >= DESCRIPTION_KIND && kind <= TRAILER_KIND)) {
            Record record = record_in(&data, at);
            found = is_sound(&record) ? (Py_ssize_t)at : -1;
        }
    }
    PyBuffer_Release(&data);
    return PyLong_FromSsize_t(found);
}

static int follows(const Record *before, const Record *record)
{
    return record->run_start == before->run_start && is_segment_kind(kind_of(record)) &&
           epoch_of(&record->segment) == epoch_of(&before->segment) &&
           record->segment.first == before->segment.first + span_of(&before->segment);
}

/* Only the last is checked against its checksum. The rest are when a stamp needs them. */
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
        if (is_sound(&last))
            break;
    }
    PyBuffer_Release(&data);
    return PyLong_FromSize_t(count);
}

PyMethodDef scan_functions[] = {{"find_record", find_record, METH_VARARGS, NULL},
                                {"count_following", count_following, METH_VARARGS, NULL},
                                {NULL}};
