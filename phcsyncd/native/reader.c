/* Time and Reader.convert, which are in C only because a call to Python would cost more than the
 * conversion. Anything but a stamp with a time, plain or checked, goes to Clock._convert. */
#include "native.h"

typedef struct {
    PyObject_HEAD
    long long time_ns, bound_ns;
    unsigned int status, epoch;
} Time;

static PyObject *statuses;     /* a tuple: each Status at its number */
static PyObject *checked_name; /* interned, as the keywords of a call are */

static PyObject *set_statuses(PyObject *module, PyObject *tuple)
{
    Py_XDECREF(statuses);
    statuses = Py_NewRef(tuple);
    checked_name = PyUnicode_InternFromString("checked");
    return checked_name ? Py_NewRef(Py_None) : NULL;
}

static PyObject *address(PyObject *module, PyObject *exporter)
{
    Py_buffer buffer;

    if (PyObject_GetBuffer(exporter, &buffer, PyBUF_SIMPLE))
        return NULL;
    PyObject *number = PyLong_FromVoidPtr(buffer.buf);
    PyBuffer_Release(&buffer);
    return number;
}

PyMethodDef reader_functions[] = {
    {"set_statuses", set_statuses, METH_O, NULL}, {"address", address, METH_O, NULL}, {NULL}};

/* ---- Time ---- */

PyObject *new_time(const phcsync_time *answer)
{
    Time *self = PyObject_Malloc(sizeof *self);

    if (!self)
        return PyErr_NoMemory();
    self->time_ns = answer->time_ns;
    self->bound_ns = answer->bound_ns;
    self->status = answer->status;
    self->epoch = answer->epoch;
    return PyObject_Init((PyObject *)self, time_type);
}

static PyObject *time_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"time_ns", "bound_ns", "status", "epoch", NULL};
    phcsync_time answer;

    if (!PyArg_ParseTupleAndKeywords(args, keywords, "llII", names, &answer.time_ns, &answer.bound_ns,
                                     &answer.status, &answer.epoch))
        return NULL;
    return new_time(&answer);
}

static void time_dealloc(PyObject *self)
{
    PyObject_Free(self);
    Py_DECREF(time_type);
}

static PyObject *time_status(Time *self, void *unused)
{
    PyObject *status = self->status < PyTuple_Size(statuses) ? PyTuple_GetItem(statuses, self->status)
                                                             : Py_None;

    return status == Py_None ? PyLong_FromLong(self->status) : Py_NewRef(status);
}

static PyObject *time_fields(Time *self)
{
    return Py_BuildValue("LLII", self->time_ns, self->bound_ns, self->status, self->epoch);
}

static PyObject *time_repr(Time *self)
{
    return PyUnicode_FromFormat("Time(time_ns=%lld, bound_ns=%lld, status=%s, epoch=%u)", self->time_ns,
                                self->bound_ns, phcsync_status_name(self->status), self->epoch);
}

static PyObject *time_compare(Time *a, Time *b, int op)
{
    if (Py_TYPE((PyObject *)b) != time_type || (op != Py_EQ && op != Py_NE))
        Py_RETURN_NOTIMPLEMENTED;
    int same = a->time_ns == b->time_ns && a->bound_ns == b->bound_ns && a->status == b->status &&
               a->epoch == b->epoch;
    return PyBool_FromLong(same == (op == Py_EQ));
}

static Py_hash_t time_hash(Time *self) { return self->time_ns & PY_SSIZE_T_MAX; }

static PyObject *time_reduce(Time *self, PyObject *unused)
{
    return Py_BuildValue("ON", time_type, time_fields(self));
}

static PyMemberDef time_members[] = {
    {"time_ns", T_LONGLONG, offsetof(Time, time_ns), READONLY, "Nanoseconds since 1970."},
    {"bound_ns", T_LONGLONG, offsetof(Time, bound_ns), READONLY, "The most that it can be wrong by."},
    {"epoch", T_UINT, offsetof(Time, epoch), READONLY, "Which unbroken stretch of counting."},
    {NULL}};
static PyGetSetDef time_properties[] = {{"status", (getter)time_status, NULL, "A Status."}, {NULL}};
static PyMethodDef time_methods[] = {{"__reduce__", (PyCFunction)time_reduce, METH_NOARGS}, {NULL}};

PyType_Spec time_spec = {
    "phcsyncd.Time", sizeof(Time), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
    (PyType_Slot[]){{Py_tp_doc, "The answer for one stamp."},
                    {Py_tp_new, time_new},
                    {Py_tp_dealloc, time_dealloc},
                    {Py_tp_repr, time_repr},
                    {Py_tp_richcompare, time_compare},
                    {Py_tp_hash, time_hash},
                    {Py_tp_members, time_members},
                    {Py_tp_getset, time_properties},
                    {Py_tp_methods, time_methods},
                    {0}}};

/* ---- Reader, the base of Clock ---- */

typedef struct {
    PyObject_HEAD
    Finder *finder; /* NULL once closed */
} Reader;

static PyObject *fall_back(Reader *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    PyObject *method = PyObject_GetAttrString((PyObject *)self, "_convert"), *result = NULL;
    PyObject *positional = PyTuple_New(count), *keywords = PyDict_New();
    int failed = !method || !positional || !keywords;

    for (Py_ssize_t i = 0; !failed && i < count; i++)
        PyTuple_SetItem(positional, i, Py_NewRef(args[i]));
    for (Py_ssize_t i = 0; !failed && names && i < PyTuple_Size(names); i++)
        failed = PyDict_SetItem(keywords, PyTuple_GetItem(names, i), args[count + i]);
    if (!failed)
        result = PyObject_Call(method, positional, keywords);
    Py_XDECREF(method);
    Py_XDECREF(positional);
    Py_XDECREF(keywords);
    return result;
}

/* Whether `checked=True` is all that follows the stamp. */
static int asks_for_check(PyObject *const *args, PyObject *names)
{
    return PyTuple_Size(names) == 1 && args[1] == Py_True && PyTuple_GetItem(names, 0) == checked_name;
}

static PyObject *reader_convert(Reader *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    if (count == 1 && (!names || asks_for_check(args, names)) && self->finder &&
        PyLong_CheckExact(args[0])) {
        const phcsync_clock *clock = &self->finder->clock;
        uint64_t stamp = PyLong_AsUnsignedLong(args[0]);
        phcsync_time answer;

        if (stamp == UINT64_MAX)
            PyErr_Clear();
        else if (!(names ? phcsync_convert_checked(clock, stamp, &answer)
                         : phcsync_convert(clock, stamp, &answer)))
            return new_time(&answer);
    }
    return fall_back(self, args, count, names);
}

static PyObject *reader_get_finder(Reader *self, void *unused)
{
    return Py_NewRef(self->finder ? (PyObject *)self->finder : Py_None);
}

static int reader_set_finder(Reader *self, PyObject *finder, void *unused)
{
    Finder *old = self->finder;

    if (!finder || (finder != Py_None && !PyObject_TypeCheck(finder, finder_type))) {
        PyErr_SetString(PyExc_TypeError, "finder must be a Finder or None");
        return -1;
    }
    self->finder = finder == Py_None ? NULL : (Finder *)Py_NewRef(finder);
    Py_XDECREF((PyObject *)old);
    return 0;
}

static void reader_dealloc(Reader *self)
{
    Py_XDECREF((PyObject *)self->finder);
    free_object((PyObject *)self);
}

static PyMethodDef reader_methods[] = {
    {"convert", (PyCFunction)(void (*)(void))reader_convert, METH_FASTCALL | METH_KEYWORDS,
     "convert($self, stamp, *, near_ns=None, within_ns=None, to='realtime', checked=False)\n--\n\n"
     "Return the stamp's Time, or raise NoTime."},
    {NULL}};
static PyGetSetDef reader_properties[] = {
    {"_finder", (getter)reader_get_finder, (setter)reader_set_finder}, {NULL}};

PyType_Spec reader_spec = {
    "phcsyncd.native._core.Reader", sizeof(Reader), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    (PyType_Slot[]){{Py_tp_new, PyType_GenericNew},
                    {Py_tp_dealloc, reader_dealloc},
                    {Py_tp_methods, reader_methods},
                    {Py_tp_getset, reader_properties},
                    {0}}};
