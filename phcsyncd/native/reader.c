/* Time, the answer for one stamp, and Reader, the base of phcsyncd.Clock.
 *
 * They are in C because a call to a Python function would cost more than the conversion.
 * Reader.convert handles only the common case: usual arguments, and a stamp that has a time. It
 * passes every other call to Clock._convert, in Python, which validates arguments, reopens the
 * clock and raises the exceptions. */
#include "timescales.h"

typedef struct {
    PyObject_HEAD
    long long time_ns, bound_ns;
    unsigned int status, epoch;
} Time;

static PyObject *statuses; /* a tuple of the Status members, indexed by number */

/* The keywords and the values of `to` that convert understands. They are interned, as a call's
 * keywords and a program's literals are, so that comparing pointers is usually enough. */
enum { NEAR_NS, WITHIN_NS, TO, CHECKED, REALTIME, TAI, PHC, UTC, WORD_COUNT };
static PyObject *words[WORD_COUNT];

/* Stores the Status members for Time.status, and interns the words. __init__.py calls it once. */
static PyObject *set_statuses(PyObject *module, PyObject *tuple)
{
    static const char *texts[] = {"near_ns",  "within_ns", "to",  "checked",
                                  "realtime", "tai",       "phc", "utc"};

    Py_XDECREF(statuses);
    statuses = Py_NewRef(tuple);
    for (int i = 0; i < WORD_COUNT; i++)
        if (!(words[i] = PyUnicode_InternFromString(texts[i])))
            return NULL;
    Py_RETURN_NONE;
}

/* Returns the address of a buffer's memory. */
static PyObject *address(PyObject *module, PyObject *exporter)
{
    Py_buffer buffer;

    if (PyObject_GetBuffer(exporter, &buffer, PyBUF_SIMPLE))
        return NULL;
    PyObject *number = PyLong_FromVoidPtr(buffer.buf);
    PyBuffer_Release(&buffer);
    return number;
}

/* Returns what phcsync_has_name_passed_ says of a timeline, a runtime directory and a name. */
static PyObject *has_name_passed(PyObject *module, PyObject *args)
{
    Finder *finder;
    const char *runtime_dir, *name;

    if (!PyArg_ParseTuple(args, "O!ys", finder_type, &finder, &runtime_dir, &name))
        return NULL;
    if (!finder->clock.header_)
        return PyErr_Format(PyExc_TypeError, "the finder must be a Timeline");
    return PyBool_FromLong(phcsync_has_name_passed_(&finder->clock, runtime_dir, name));
}

PyMethodDef reader_functions[] = {{"set_statuses", set_statuses, METH_O, NULL},
                                  {"address", address, METH_O, NULL},
                                  {"has_name_passed", has_name_passed, METH_VARARGS, NULL},
                                  {NULL}};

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

    if (!PyArg_ParseTupleAndKeywords(args, keywords, "llII", names, &answer.time_ns,
                                     &answer.bound_ns, &answer.status, &answer.epoch))
        return NULL;
    return new_time(&answer);
}

static void time_dealloc(PyObject *self)
{
    PyObject_Free(self);
    Py_DECREF(time_type);
}

/* Returns the Status member, or a plain int for a number that has none. */
static PyObject *time_status(Time *self, void *unused)
{
    PyObject *status =
        self->status < PyTuple_Size(statuses) ? PyTuple_GetItem(statuses, self->status) : Py_None;

    return status == Py_None ? PyLong_FromLong(self->status) : Py_NewRef(status);
}

/* Returns the four fields as a tuple, in the order that the constructor takes them. */
static PyObject *time_fields(Time *self)
{
    return Py_BuildValue("LLII", self->time_ns, self->bound_ns, self->status, self->epoch);
}

static PyObject *time_repr(Time *self)
{
    return PyUnicode_FromFormat("Time(time_ns=%lld, bound_ns=%lld, status=%s, epoch=%u)",
                                self->time_ns, self->bound_ns, phcsync_status_name(self->status),
                                self->epoch);
}

/* Implements == and !=, by all four fields. */
static PyObject *time_compare(Time *a, Time *b, int op)
{
    if (Py_TYPE((PyObject *)b) != time_type || (op != Py_EQ && op != Py_NE))
        Py_RETURN_NOTIMPLEMENTED;
    int same = a->time_ns == b->time_ns && a->bound_ns == b->bound_ns && a->status == b->status &&
               a->epoch == b->epoch;
    return PyBool_FromLong(same == (op == Py_EQ));
}

static Py_hash_t time_hash(Time *self) { return self->time_ns & PY_SSIZE_T_MAX; }

/* Makes a Time picklable. */
static PyObject *time_reduce(Time *self, PyObject *unused)
{
    return Py_BuildValue("ON", time_type, time_fields(self));
}

static PyMemberDef time_members[] = {
    {"time_ns", T_LONGLONG, offsetof(Time, time_ns), READONLY, "Nanoseconds since 1970."},
    {"bound_ns", T_LONGLONG, offsetof(Time, bound_ns), READONLY,
     "The most that time_ns can be wrong by."},
    {"epoch", T_UINT, offsetof(Time, epoch), READONLY,
     "Changes whenever the counter's continuity is lost."},
    {NULL}};
static PyGetSetDef time_properties[] = {
    {"status", (getter)time_status, NULL, "How far the answer can be trusted, as a Status."},
    {NULL}};
static PyMethodDef time_methods[] = {{"__reduce__", (PyCFunction)time_reduce, METH_NOARGS}, {NULL}};

static const char time_doc[] =
    "The answer for one stamp: a time, its error bound, a status and an epoch.\n\n"
    "If status.has_time is true, the true time is within bound_ns of time_ns.\n"
    "Otherwise time_ns is NO_TIME, bound_ns is NO_BOUND, and status says why.";

PyType_Spec time_spec = {"phcsyncd.Time", sizeof(Time), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
                         (PyType_Slot[]){{Py_tp_doc, (void *)time_doc},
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
    Finder *phc;    /* the finder of the clock's PHC, once PHC time has been asked for */
} Reader;

/* Passes a call on to the Python method `_convert`, with the same arguments. */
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

/* The keyword arguments of one call to convert. */
typedef struct {
    BatchOptions options;
    int64_t near_ns, within_ns;
    phcsync_window_ window;
    int is_near, is_within, is_utc;
} Request;

/* Returns whether an object is a str equal to one of the interned words. */
static int is_word(PyObject *text, int word)
{
    return text == words[word] ||
           (PyUnicode_CheckExact(text) && !PyUnicode_Compare(text, words[word]));
}

/* Parses an optional int. Returns 0 if the value is neither None nor an int that fits in 64
 * bits. */
static int read_ns(PyObject *value, int *is_given, int64_t *ns)
{
    int overflow = 0;

    if ((*is_given = PyLong_CheckExact(value)))
        *ns = PyLong_AsLongAndOverflow(value, &overflow);
    return *is_given ? !overflow : value == Py_None;
}

/* Parses the argument `to`. Returns 0 if the call must go to Python: the value is unknown, the
 * UTC file is not current, or the PHC's finder is not open or is busy. */
static int read_timescale(const Reader *self, PyObject *to, Request *request)
{
    BatchOptions *options = &request->options;

    if (to != words[REALTIME] && to != words[TAI] && to != words[PHC] && is_word(to, UTC))
        return request->is_utc = is_utc_current(&self->finder->clock);
    if (to != words[REALTIME] && to != words[TAI] && is_word(to, PHC))
        return (options->phc = self->phc) && !self->phc->is_busy;
    return to == words[REALTIME] || (options->tai = is_word(to, TAI)) || is_word(to, REALTIME);
}

/* Parses one keyword argument. Returns 0 if the call must go to Python. */
static int read_keyword(const Reader *self, PyObject *name, PyObject *value, Request *request)
{
    if (name == words[CHECKED])
        return (request->options.checked = value == Py_True) || value == Py_False;
    if (name == words[TO])
        return read_timescale(self, value, request);
    if (name == words[NEAR_NS])
        return read_ns(value, &request->is_near, &request->near_ns);
    return name == words[WITHIN_NS] && read_ns(value, &request->is_within, &request->within_ns);
}

/* Parses all the keyword arguments, and builds the window from near_ns and within_ns. Returns 0
 * if the call must go to Python. */
static int read_request(const Reader *self, PyObject *const *values, PyObject *names,
                        Request *request)
{
    BatchOptions *options = &request->options;

    options->checked = 1;
    options->tai = options->tai_settings.len = request->is_near = request->is_within = 0;
    request->near_ns = request->is_utc = 0;
    options->phc = NULL;
    for (Py_ssize_t i = 0, count = names ? PyTuple_Size(names) : 0; i < count; i++)
        if (!read_keyword(self, PyTuple_GetItem(names, i), values[i], request))
            return 0;
    request->window = (phcsync_window_){INT64_MIN, INT64_MAX, request->near_ns, PHCSYNC_NEAREST_};
    if (!request->is_within)
        return 1;
    request->window.rule = PHCSYNC_UNIQUE_;
    return request->is_near && request->within_ns >= 0 &&
           !__builtin_sub_overflow(request->near_ns, request->within_ns,
                                   &request->window.since_ns) &&
           !__builtin_add_overflow(request->near_ns, request->within_ns, &request->window.until_ns);
}

/* Converts a stamp to CLOCK_REALTIME, TAI or PHC time. Returns 0 if there is a time. Otherwise
 * the result is not a status, and `answer` may not be filled in. */
static int answer_request(Finder *finder, uint64_t stamp, const Request *request,
                          phcsync_time *answer)
{
    const BatchOptions *options = &request->options;
    const phcsync_window_ *window = request->is_near ? &request->window : NULL;
    const phcsync_clock *clock = &finder->clock;
    phcsync_last_check_ *last = options->checked && clock->header_ ? &finder->last_check : NULL;
    int refusal;

    if (clock->header_ && !window && !options->tai) { /* this case has fast paths */
        refusal = last ? phcsync_convert_cached_(clock, last, stamp, NULL, answer)
                       : phcsync_convert_unchecked(clock, stamp, answer);
    } else {
        phcsync_location_ location;
        uint64_t shift_ns;

        /* With no check, finder->find is timeline_find or archive_find. */
        refusal =
            last ? phcsync_find_cached_(clock, last, phcsync_clock_ns_(PHCSYNC_REALTIME_COARSE_),
                                        stamp, window, &location)
                 : finder->find(finder, stamp, window, NULL, &location, NULL);
        if (refusal || shift_to_tai(options, &location, &shift_ns, NULL))
            return 1;
        location.segment.time_ns += shift_ns;
        phcsync_fill_answer_(0, &location, answer);
    }
    return refusal || (options->phc && move_to_phc(finder, options->phc, last ? &last->pair : NULL,
                                                   stamp, answer, NULL));
}

/* As answer_request, with the bound widened to UTC. If the timeline changes meanwhile it fails,
 * and Python tries again. */
static int answer_to_utc(Finder *finder, uint64_t stamp, const Request *request,
                         phcsync_time *answer)
{
    const phcsync_clock *clock = &finder->clock;
    uint64_t sequence = phcsync_read_begin_(clock);
    phcsync_system_line_ line = phcsync_system_line_of_(clock->states_[sequence & 1]);

    return answer_request(finder, stamp, request, answer) ||
           !phcsync_read_valid_(clock, sequence) || phcsync_widen_to_utc_(clock, &line, answer);
}

/* Reader.convert: returns the stamp's Time if it can be found here, and otherwise calls
 * `_convert`. */
static PyObject *reader_convert(Reader *self, PyObject *const *args, Py_ssize_t count,
                                PyObject *names)
{
    if (count == 1 && self->finder && !self->finder->is_busy && PyLong_CheckExact(args[0])) {
        uint64_t stamp = PyLong_AsUnsignedLong(args[0]);
        Request request;
        phcsync_time answer;

        /* This value is also how Python reports an int that is negative or too large. */
        if (stamp == UINT64_MAX) {
            PyErr_Clear();
        } else if (!names && self->finder->clock.header_) { /* the usual call in a polling loop */
            if (!phcsync_convert_cached_(&self->finder->clock, &self->finder->last_check, stamp,
                                         NULL, &answer))
                return new_time(&answer);
        } else if (read_request(self, args + 1, names, &request) &&
                   !(request.is_utc ? answer_to_utc : answer_request)(self->finder, stamp, &request,
                                                                      &answer)) {
            return new_time(&answer);
        }
    }
    return fall_back(self, args, count, names);
}

static int is_finder_or_none(PyObject *object)
{
    return object == Py_None || PyObject_TypeCheck(object, finder_type);
}

/* Reader._use: sets the finder that convert uses, and the finder of its PHC. */
static PyObject *reader_use(Reader *self, PyObject *args)
{
    Finder *old = self->finder, *old_phc = self->phc;
    PyObject *finder, *phc;

    if (!PyArg_ParseTuple(args, "OO", &finder, &phc))
        return NULL;
    if (!is_finder_or_none(finder) || !is_finder_or_none(phc))
        return PyErr_Format(PyExc_TypeError, "each must be a Finder or None");
    if (phc == Py_None && finder == (PyObject *)old) /* the finder is the same, so keep its PHC */
        Py_RETURN_NONE;
    self->finder = finder == Py_None ? NULL : (Finder *)Py_NewRef(finder);
    self->phc = phc == Py_None ? NULL : (Finder *)Py_NewRef(phc);
    Py_XDECREF((PyObject *)old);
    Py_XDECREF((PyObject *)old_phc);
    Py_RETURN_NONE;
}

static void reader_dealloc(Reader *self)
{
    Py_XDECREF((PyObject *)self->finder);
    Py_XDECREF((PyObject *)self->phc);
    free_object((PyObject *)self);
}

static PyMethodDef reader_methods[] = {
    {"convert", (PyCFunction)(void (*)(void))reader_convert, METH_FASTCALL | METH_KEYWORDS,
     "convert($self, stamp, *, near_ns=None, within_ns=None, to='realtime', checked=True)\n--\n\n"
     "Return the stamp's Time, or raise NoTime."},
    {"_use", (PyCFunction)reader_use, METH_VARARGS, NULL},
    {NULL}};

PyType_Spec reader_spec = {"phcsyncd.native._core.Reader", sizeof(Reader), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                           (PyType_Slot[]){{Py_tp_new, PyType_GenericNew},
                                           {Py_tp_dealloc, reader_dealloc},
                                           {Py_tp_methods, reader_methods},
                                           {0}}};
