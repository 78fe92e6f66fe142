/* phcsyncd.native.bulk._loops: gathers the functions. */
#include "bulk.h"

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "phcsyncd.native.bulk._loops", NULL, -1};

PyMODINIT_FUNC PyInit__loops(void)
{
    OWNED module = PyModule_Create(&definition);

    if (!module || PyModule_AddFunctions(module, text_functions) ||
        PyModule_AddFunctions(module, column_functions) ||
        PyModule_AddFunctions(module, packet_functions) || PyModule_AddFunctions(module, delay_functions))
        return NULL;
    return Py_NewRef(module);
}
