/* The kernel as the module safeops._nms._kernel. setup.py builds it against the stable ABI.
 *
 * Arrays arrive as bytes: Python 3.9's stable ABI has no buffer protocol, and no other thread can change
 * bytes while the GIL is released.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

typedef struct {
    PyObject *boxes, *scores, *classes;
    double threshold;
    Py_ssize_t count;
    int is_double; /* said of the boxes */
} Call;

static int holds(Py_ssize_t bytes, Py_ssize_t count, Py_ssize_t size) {
    return bytes % size == 0 && bytes / size == count;
}

/* Returns 0, with an exception set, for arguments that the kernel cannot take. */
static int parse(PyObject *arguments, Py_ssize_t score_size, Call *call) {
    if (!PyArg_ParseTuple(arguments, "SSdS", &call->boxes, &call->scores, &call->threshold, &call->classes))
        return 0;
    Py_ssize_t count = call->count = PyBytes_Size(call->scores) / score_size;
    Py_ssize_t box_bytes = PyBytes_Size(call->boxes), class_bytes = PyBytes_Size(call->classes);
    call->is_double = holds(box_bytes, count, 4 * sizeof(double));
    if (!(call->is_double || holds(box_bytes, count, 4 * sizeof(float))) ||
        (class_bytes && !holds(class_bytes, count, sizeof(int64_t))))
        PyErr_Format(PyExc_ValueError, "boxes, scores and classes differ in length");
    else if (count > NMS_MAX_BOXES)
        PyErr_Format(PyExc_ValueError, "%zd boxes are too many", count);
    else if (call->threshold < 0)
        PyErr_Format(PyExc_ValueError, "the kernel takes no negative threshold");
    else
        return 1;
    return 0;
}

static PyObject *run(const Call *call, const void *scores) {
    PyObject *kept = PyByteArray_FromStringAndSize(NULL, call->count * 8);
    if (!kept) return NULL;
    const void *boxes = PyBytes_AsString(call->boxes);
    const void *classes = PyBytes_Size(call->classes) ? PyBytes_AsString(call->classes) : NULL;
    void *kept_data = PyByteArray_AsString(kept);

    PyThreadState *thread = PyEval_SaveThread();
    int32_t kept_count =
        nms_keep(boxes, call->is_double, scores, classes, (int32_t)call->count, call->threshold, kept_data);
    PyEval_RestoreThread(thread);

    if (kept_count < 0)
        PyErr_NoMemory();
    else if (PyByteArray_Resize(kept, (Py_ssize_t)kept_count * 8) == 0)
        return kept;
    Py_DECREF(kept);
    return NULL;
}

static PyObject *keep(PyObject *module, PyObject *arguments) {
    Call call;
    (void)module;
    return parse(arguments, sizeof(double), &call) ? run(&call, PyBytes_AsString(call.scores)) : NULL;
}

/* It has no early exit, so that the compiler can use vectors. */
static int holds_nan(const float *values, Py_ssize_t count) {
    int found = 0;
    for (Py_ssize_t i = 0; i < count; i++) found |= values[i] != values[i];
    return found;
}

static PyObject *keep_floats(PyObject *module, PyObject *arguments) {
    Call call;
    (void)module;
    if (!parse(arguments, sizeof(float), &call)) return NULL;
    if (call.is_double && call.count) return PyErr_Format(PyExc_ValueError, "the boxes must be float32");
    const void *boxes = PyBytes_AsString(call.boxes), *score_data = PyBytes_AsString(call.scores);
    const float *scores = score_data;
    /* Py_RETURN_NONE from Python 3.12's headers takes no reference, which an older Python needs. */
    if (holds_nan(boxes, 4 * call.count) || holds_nan(scores, call.count)) return Py_BuildValue("");

    double *widened = PyMem_Malloc((size_t)call.count * sizeof(double));
    if (!widened) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < call.count; i++) widened[i] = scores[i];
    PyObject *kept = run(&call, widened);
    PyMem_Free(widened);
    return kept;
}

static PyMethodDef methods[] = {
    {"keep", keep, METH_VARARGS, "keep(boxes, scores, threshold, classes): see _kernel.pyi."},
    {"keep_floats", keep_floats, METH_VARARGS, "keep, for float32 input with no NaN: see _kernel.pyi."},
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
