/* The entry point of the extension phcsyncd.native._core, which registers the types and
 * functions that the other files define. _core.pyi documents them for Python, and native.h says
 * how they fit together. */
#include "native.h"

PyTypeObject *finder_type, *time_type;

/* Creates a type and adds it to the module. Returns the type, or NULL with an exception set. */
static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base)
{
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpecWithBases(spec, (PyObject *)base);

    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "phcsyncd.native._core", NULL, -1};

PyMODINIT_FUNC PyInit__core(void)
{
    PyObject *module = PyModule_Create(&definition);

    if (module && (finder_type = add_type(module, &finder_spec, NULL)) &&
        (time_type = add_type(module, &time_spec, NULL)) &&
        add_type(module, &timeline_spec, finder_type) &&
        add_type(module, &archive_spec, finder_type) && add_type(module, &reader_spec, NULL) &&
        add_type(module, &line_monitor_spec, NULL) &&
        !PyModule_AddFunctions(module, clock_functions) &&
        !PyModule_AddFunctions(module, finder_functions) &&
        !PyModule_AddFunctions(module, writer_functions) &&
        !PyModule_AddFunctions(module, scan_functions) &&
        !PyModule_AddFunctions(module, utc_functions) &&
        !PyModule_AddFunctions(module, reader_functions))
        return module;
    Py_XDECREF(module);
    return NULL;
}
