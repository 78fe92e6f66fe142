/* Types and helpers that the files of the extension phcsyncd.native.bulk._loops share.
 *
 * The extension holds the inner loops over users' files. Its functions take columns as buffers
 * of native integers, and return new columns as bytearrays. _loops.pyi documents each function's
 * arguments. No loop trusts its input: every offset and row number is checked where it is used. */
#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "phcsync.h"

/* Integer types for the items of a buffer, which may be unaligned and may alias anything. */
typedef uint32_t u32 __attribute__((aligned(1), may_alias));
typedef uint64_t u64 __attribute__((aligned(1), may_alias));
typedef int64_t i64 __attribute__((aligned(1), may_alias));

/* The values of a Column's mask, as in columns.py. DOTTED is seconds with nine decimal places,
 * and SHORT + n is seconds with only n. */
enum { SHORT = 240, DOTTED = 253, BLANK = 254, INVALID = 255 };

#define NS_PER_S 1000000000ULL
/* A 64-bit word with this value in each byte. */
#define EACH_BYTE(byte) (0x0101010101010101ULL * (byte))

extern PyMethodDef text_functions[], row_functions[], cell_functions[], json_functions[];
extern PyMethodDef column_functions[];
extern PyMethodDef packet_functions[], delay_functions[], step_functions[];

static inline void drop(PyObject **object) { Py_XDECREF(*object); }

/* These declare a buffer or a reference that is released automatically when it goes out of
 * scope. */
#define BORROWED __attribute__((cleanup(PyBuffer_Release))) Py_buffer
#define OWNED __attribute__((cleanup(drop))) PyObject *

/* The number of whole items of a type in a buffer. */
#define COUNT(buffer, type) ((size_t)(buffer).len / sizeof(type))

/* Creates an uninitialised bytearray in *array. Returns its memory, or NULL with an exception
 * set. */
static inline void *allocate(PyObject **array, size_t bytes)
{
    *array = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)bytes);
    return *array ? PyByteArray_AsString(*array) : NULL;
}

/* Truncates a bytearray. Returns 0 with an exception set on failure. */
static inline int shrink(PyObject *array, size_t bytes)
{
    return PyByteArray_Resize(array, (Py_ssize_t)bytes) == 0;
}

static inline uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }

/* Raises ValueError and returns NULL. This means a fault in the calling code, and not in a
 * user's file. */
static inline PyObject *invalid_arguments(void)
{
    return PyErr_Format(PyExc_ValueError, "an argument has the wrong size or is out of range");
}

/* The offsets of a cell in a text, including any quotes. */
typedef struct {
    u32 begin, end;
} Span;

/* Returns whether a span is well formed and within the text. */
static inline int lies_in(Span span, const Py_buffer *text)
{
    return span.begin <= span.end && span.end <= (size_t)text->len;
}

/* Returns whether a row is not null, by Arrow's validity bitmap. An empty bitmap has no nulls. */
static inline int is_valid(const Py_buffer *validity, size_t row)
{
    return !validity->len || ((const uint8_t *)validity->buf)[row / 8] >> row % 8 & 1;
}

/* Returns the end of any decimal digits from `at`. It reads eight bytes at a time, but not beyond
 * `end`. */
static inline const char *end_of_digits(const char *at, const char *end)
{
    for (; end - at >= 8; at += 8) {
        uint64_t eight = *(const u64 *)at ^ EACH_BYTE('0');
        uint64_t others = ((eight + EACH_BYTE(0x80 - 10)) | eight) & EACH_BYTE(0x80);
        if (others)
            return at + __builtin_ctzll(others) / 8;
    }
    while (at < end && (uint8_t)(*at - '0') <= 9)
        at++;
    return at;
}

/* ---- From cells.c ---- */

/* Returns whether a column's offsets are in order and within its values, and sets *longest to the
 * length of its longest cell. */
int check_offsets(const Py_buffer *offsets, const Py_buffer *values, size_t *longest);

/* Returns the code unit of the JSON escape \uXXXX at `at`, or -1 if there is no such escape. */
long code_unit_at(const char *at, const char *end);

/* Parses a real, and appends it to `out` as Python prints it, but with no ".0" if `is_bare`. Returns
 * the new end of the output, or NULL with an exception set. Neither text may exceed LONGEST_REAL. */
enum { LONGEST_REAL = 32 };
char *put_python_real(char *out, const char *at, size_t length, int is_bare);
