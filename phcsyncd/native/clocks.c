/* Reads of counters and of the system's clocks that must be close together, which they would not
 * be in Python.
 *
 * Most functions "bracket" a read: they read CLOCK_MONOTONIC_RAW before and after it, so that
 * the instant of the read is known to within the bracket's width. */
#include "native.h"

#include <endian.h>

/* A read is tried this many times, so that one interrupt or one carry does not spoil it. */
#define TRIES 3
#define MAX_PAIRS 16

static int64_t now_ns(clockid_t id) { return (int64_t)phcsync_clock_ns_(id); }

/* Returns CLOCK_REALTIME - CLOCK_MONOTONIC, which changes only when the system clock is stepped.
 * It is exact, because the two coarse clocks advance together, at a kernel tick. */
static int64_t step_ns(void)
{
    for (;;) {
        int64_t monotonic_ns = now_ns(CLOCK_MONOTONIC_COARSE);
        int64_t realtime_ns = now_ns(CLOCK_REALTIME_COARSE);
        if (now_ns(CLOCK_MONOTONIC_COARSE) == monotonic_ns)
            return realtime_ns - monotonic_ns;
    }
}

/* One clock's value, and the middle and half width of another clock's bracket round it. */
typedef struct {
    int64_t middle_ns, value_ns, half_width_ns;
} Bracketed;

/* Reads the clock `inner` between two reads of `outer`, and returns the narrowest of TRIES
 * attempts. */
static Bracketed read_bracketed(clockid_t outer, clockid_t inner)
{
    Bracketed best = {0, 0, INT64_MAX};

    for (int i = 0; i < TRIES; i++) {
        int64_t before_ns = now_ns(outer), value_ns = now_ns(inner), after_ns = now_ns(outer);
        int64_t half_width_ns = (after_ns - before_ns) / 2 + 2; /* both clocks round down */
        if (half_width_ns < best.half_width_ns)
            best = (Bracketed){before_ns + (after_ns - before_ns) / 2, value_ns, half_width_ns};
    }
    return best;
}

/* Returns the fields of SystemClocks, in __init__.py. It starts again if the system clock is
 * stepped while it reads. */
static PyObject *read_system(PyObject *module, PyObject *argument)
{
    long count = PyLong_AsLong(argument);
    Bracketed pairs[MAX_PAIRS], tai, boot;
    int64_t step, pair_ns = 0;

    if (count < 1 || count > MAX_PAIRS)
        return PyErr_Format(PyExc_ValueError, "1 to %d pairs", MAX_PAIRS);
    do {
        step = step_ns();
        for (long i = 0; i < count; i++)
            pairs[i] = read_bracketed(CLOCK_MONOTONIC_RAW, CLOCK_REALTIME);
        tai = read_bracketed(CLOCK_REALTIME, CLOCK_TAI);
        boot = read_bracketed(CLOCK_MONOTONIC, CLOCK_BOOTTIME);
    } while (step != step_ns());

    PyObject *list = PyList_New(count);
    for (long i = 0; list && i < count; i++) {
        PyObject *pair = Py_BuildValue("ll", pairs[i].middle_ns, pairs[i].value_ns);
        if (!pair || PyList_SetItem(list, i, pair))
            Py_CLEAR(list);
        pair_ns = pairs[i].half_width_ns > pair_ns ? pairs[i].half_width_ns : pair_ns;
    }
    return Py_BuildValue("Nllll", list, pair_ns, step,
                         (tai.value_ns - tai.middle_ns + 500000000) / 1000000000,
                         boot.value_ns - boot.middle_ns);
}

/* Calls a Python function, and returns (RAW before, its result, RAW after). */
static PyObject *bracket(PyObject *module, PyObject *read)
{
    int64_t before_ns = now_ns(CLOCK_MONOTONIC_RAW);
    PyObject *value = PyObject_CallNoArgs(read);
    int64_t after_ns = now_ns(CLOCK_MONOTONIC_RAW);

    return value ? Py_BuildValue("lNl", before_ns, value, after_ns) : NULL;
}

#if defined(__x86_64__) || defined(__aarch64__)
/* Reads the TSC or Arm's virtual counter. The barriers stop the processor from moving the read
 * out of its bracket. */
static uint64_t cpu_counter(void)
{
    uint64_t low, high = 0;

#ifdef __x86_64__
    __asm__ volatile("lfence; rdtsc; lfence" : "=a"(low), "=d"(high) : : "memory");
#else
    __asm__ volatile("isb; mrs %0, cntvct_el0; isb" : "=r"(low) : : "memory");
#endif
    return high << 32 | low;
}

/* Returns (RAW before, the CPU's counter, RAW after). */
static PyObject *read_cpu(PyObject *module, PyObject *unused)
{
    int64_t before_ns = now_ns(CLOCK_MONOTONIC_RAW);
    uint64_t counter = cpu_counter();
    int64_t after_ns = now_ns(CLOCK_MONOTONIC_RAW);

    return Py_BuildValue("lkl", before_ns, counter, after_ns);
}
#else
static PyObject *read_cpu(PyObject *module, PyObject *unused)
{
    return PyErr_Format(PyExc_NotImplementedError, "only x86-64 and 64-bit Arm have a cpu clock");
}
#endif

/* A barrier that stops the processor from reordering a load from a device and a clock read. */
static void order_loads(void)
{
#if defined(__x86_64__)
    __asm__ volatile("lfence" : : : "memory");
#elif defined(__aarch64__)
    __asm__ volatile("dsb ld; isb" : : : "memory");
#else
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
#endif
}

/* Loads a big-endian word from a device's register, between barriers. */
static uint32_t load_word(const volatile uint32_t *word)
{
    order_loads();
    uint32_t value = *word;
    order_loads();
    return be32toh(value);
}

/* Reads a mapped counter that is two big-endian words, high then low. Returns (RAW before, the
 * counter, RAW after), or None if the high word changed during every attempt. While the high
 * word is unchanged, the low word alone fixes the instant, so only its load is bracketed. */
static PyObject *read_register(PyObject *module, PyObject *arguments)
{
    Py_ssize_t offset;
    Py_buffer page;
    int64_t before_ns, after_ns;
    uint32_t high, low;
    int is_consistent = 0;

    if (!PyArg_ParseTuple(arguments, "y*n", &page, &offset))
        return NULL;
    if (offset < 0 || offset % 4 || offset > page.len - 8) {
        PyBuffer_Release(&page);
        return PyErr_Format(PyExc_ValueError, "no register lies at %zd", offset);
    }
    const volatile uint32_t *words = (const volatile uint32_t *)page.buf + offset / 4;
    for (int tries = 0; !is_consistent && tries < TRIES; tries++) {
        high = load_word(&words[0]);
        before_ns = now_ns(CLOCK_MONOTONIC_RAW);
        low = load_word(&words[1]);
        after_ns = now_ns(CLOCK_MONOTONIC_RAW);
        is_consistent = high == load_word(&words[0]);
    }
    PyBuffer_Release(&page);
    if (!is_consistent)
        Py_RETURN_NONE;
    return Py_BuildValue("lkl", before_ns, (uint64_t)high << 32 | low, after_ns);
}

/* Copies the mlx5 driver's clock-info page under the kernel's seqlock, and returns it as bytes,
 * or None if no attempt was consistent. The page's first word, `sign`, is odd during an update. */
static PyObject *read_clock_page(PyObject *module, PyObject *argument)
{
    uint64_t words[7];
    Py_buffer page;

    if (PyObject_GetBuffer(argument, &page, PyBUF_SIMPLE))
        return NULL;
    int is_consistent = 0;
    for (int tries = 0; !is_consistent && tries < 1000 && page.len >= (Py_ssize_t)sizeof words;
         tries++) {
        uint32_t sign = __atomic_load_n((const uint32_t *)page.buf, __ATOMIC_ACQUIRE);
        for (size_t i = 0; i < sizeof words / 8; i++)
            words[i] = PHCSYNC_LOAD_(((const uint64_t *)page.buf)[i]);
        __atomic_thread_fence(__ATOMIC_ACQUIRE);
        is_consistent = sign % 2 == 0 && sign == PHCSYNC_LOAD_(*(const uint32_t *)page.buf);
    }
    PyBuffer_Release(&page);
    return is_consistent ? PyBytes_FromStringAndSize((char *)words, sizeof words)
                         : Py_NewRef(Py_None);
}

PyMethodDef clock_functions[] = {{"read_system", read_system, METH_O, NULL},
                                 {"bracket", bracket, METH_O, NULL},
                                 {"read_cpu", read_cpu, METH_NOARGS, NULL},
                                 {"read_register", read_register, METH_VARARGS, NULL},
                                 {"read_clock_page", read_clock_page, METH_O, NULL},
                                 {NULL}};
