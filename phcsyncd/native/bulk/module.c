/* The entry point of the extension phcsyncd.native.bulk._loops, which registers the functions
 * that the other files define. _loops.pyi documents them for Python. */
#include "bulk.h"

#include <malloc.h>

/* Tells glibc to keep freed memory. By default it would return each batch's memory to the
 * kernel, and take page faults to get it back for the next. */
static PyObject *keep_heap(PyObject *module, PyObject *unused)
{
#ifdef __GLIBC__
    mallopt(M_MMAP_THRESHOLD, 12 << 20);
    mallopt(M_TRIM_THRESHOLD, 32 << 20);
#endif
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {{"keep_heap", keep_heap, METH_NOARGS, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "phcsyncd.native.bulk._loops", NULL,
                                        -1, functions};

PyMODINIT_FUNC PyInit__loops(void)
{
    OWNED module = PyModule_Create(&definition);

    if (!module || PyModule_AddFunctions(module, text_functions) ||
        PyModule_AddFunctions(module, row_functions) ||
        PyModule_AddFunctions(module, cell_functions) ||
        PyModule_AddFunctions(module, json_functions) ||
        PyModule_AddFunctions(module, column_functions) ||
        PyModule_AddFunctions(module, packet_functions) ||
        PyModule_AddFunctions(module, delay_functions) ||
        PyModule_AddFunctions(module, step_functions))
        return NULL;
    return Py_NewRef(module);
}
