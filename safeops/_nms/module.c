/* The kernel as the module safeops._nms._kernel. setup.py builds it against the stable ABI.
 *
 * Arrays arrive as bytes: Python 3.9's stable ABI has no buffer protocol, and no other thread can change
 * bytes while the GIL is released.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

static PyObject *keep(PyObject *module, PyObject *arguments) {
    PyObject *boxes, *scores, *classes;
    double threshold;
    (void)module;
    if (!PyArg_ParseTuple(arguments, "SSdS", &boxes, &scores, &threshold, &classes)) return NULL;

    Py_ssize_t size = PyBytes_Size(scores), count = size / 8;
    int is_double = PyBytes_Size(boxes) / 4 == size, has_classes = PyBytes_Size(classes) > 0;
    if (!(is_double || PyBytes_Size(boxes) / 2 == size) || (has_classes && PyBytes_Size(classes) != size))
        return PyErr_Format(PyExc_ValueError, "boxes, scores and classes differ in length");
    if (count > NMS_MAX_BOXES) return PyErr_Format(PyExc_ValueError, "%zd boxes are too many", count);
    if (threshold < 0) return PyErr_Format(PyExc_ValueError, "the kernel takes no negative threshold");

    PyObject *kept = PyByteArray_FromStringAndSize(NULL, size);
    if (!kept) return NULL;
    const void *box_data = PyBytes_AsString(boxes), *score_data = PyBytes_AsString(scores);
    const void *class_data = has_classes ? PyBytes_AsString(classes) : NULL;
    void *kept_data = PyByteArray_AsString(kept);

    PyThreadState *thread = PyEval_SaveThread();
    int32_t kept_count =
        nms_keep(box_data, is_double, score_data, class_data, (int32_t)count, threshold, kept_data);
    PyEval_RestoreThread(thread);

    if (kept_count < 0)
        PyErr_NoMemory();
    else if (PyByteArray_Resize(kept, (Py_ssize_t)kept_count * 8) == 0)
        return kept;
    Py_DECREF(kept);
    return NULL;
}

static PyMethodDef methods[] = {
    {"keep", keep, METH_VARARGS, "keep(boxes, scores, threshold, classes): see _kernel.pyi."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "safeops._nms._kernel",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__kernel(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
#ifdef Py_GIL_DISABLED
    PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    if (PyModule_AddStringConstant(module, "SIMD", nms_simd) < 0) Py_CLEAR(module);
    return module;
}
