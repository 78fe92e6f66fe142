/* What the loops over users' files share. _loops.pyi describes each function.
 *
 * No loop trusts what it is given: an offset or a row is checked where it is used. */
#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "phcsync.h"

/* A buffer may begin at any byte. */
typedef uint32_t u32 __attribute__((aligned(1), may_alias));
typedef uint64_t u64 __attribute__((aligned(1), may_alias));
typedef int64_t i64 __attribute__((aligned(1), may_alias));

/* A row's mask, as in columns.py. */
enum { SHORT = 240, DOTTED = 253, BLANK = 254, INVALID = 255 };

#define NS_PER_S 1000000000ULL
#define EACH_BYTE(byte) (0x0101010101010101ULL * (byte))

extern PyMethodDef text_functions[], answer_functions[], column_functions[];
extern PyMethodDef packet_functions[], delay_functions[], step_functions[];

static inline void drop(PyObject **object) { Py_XDECREF(*object); }

/* These let go as their scope ends, by whichever return. */
#define BORROWED __attribute__((cleanup(PyBuffer_Release))) Py_buffer
#define OWNED __attribute__((cleanup(drop))) PyObject *

#define COUNT(buffer, type) ((size_t)(buffer).len / sizeof(type))

/* Makes a bytearray, and returns its bytes or NULL. */
static inline void *allocate(PyObject **array, size_t bytes)
{
    *array = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)bytes);
    return *array ? PyByteArray_AsString(*array) : NULL;
}

static inline int shrink(PyObject *array, size_t bytes)
{
    return PyByteArray_Resize(array, (Py_ssize_t)bytes) == 0;
}

static inline uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }

static inline PyObject *unfit(void) { return PyErr_Format(PyExc_ValueError, "unfit arguments"); }
