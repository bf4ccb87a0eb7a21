// The little of Python's C API that the gate uses. It is declared here, since many systems lack Python's headers.
#pragma once

#include <cstddef>
#include <utility>

struct _object;
extern "C" {
extern _object _Py_NoneStruct, _Py_TrueStruct;
int Py_IsInitialized();
int PyGILState_Ensure();
void PyGILState_Release(int);
void Py_IncRef(_object*);
void Py_DecRef(_object*);
void PyErr_Clear();
_object* PyErr_Occurred();
int PyErr_ExceptionMatches(_object*);
extern _object* PyExc_Exception;
void PyErr_SetInterrupt();
_object* Py_BuildValue(const char*, ...);
_object* PyUnicode_InternFromString(const char*);
_object* PyUnicode_FromString(const char*);
_object* PyByteArray_FromStringAndSize(const char*, std::ptrdiff_t);
_object* PyLong_FromLongLong(long long);
long long PyLong_AsLongLong(_object*);
int PyObject_IsTrue(_object*);
_object* PyObject_GetAttr(_object*, _object*);
int PyObject_SetAttr(_object*, _object*, _object*);
_object* PyObject_CallObject(_object*, _object*);
_object* PyDict_GetItem(_object*, _object*);
int PySet_Add(_object*, _object*);
int PySet_Contains(_object*, _object*);
_object* PyIter_Next(_object*);
_object* PyEval_GetFrame();
_object* PyFrame_GetBack(_object*);
_object* PyFrame_GetCode(_object*);
int PyFrame_GetLineNumber(_object*);
}

namespace safeops {

class Gil {
 public:
  Gil() : state_(PyGILState_Ensure()) {}
  ~Gil() { PyGILState_Release(state_); }
  Gil(const Gil&) = delete;

 private:
  int state_;
};

// Python raised. The gate then leaves the call to the Python kernel, which meets the same error and can pass it on.
struct PythonError {
  PythonError() {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) PyErr_SetInterrupt();  // Ctrl-C must not be lost
    PyErr_Clear();
  }
};

// A reference, for use under the GIL.
class Object {
 public:
  Object() = default;
  Object(Object&& other) : object_(std::exchange(other.object_, nullptr)) {}
  Object& operator=(Object&& other) {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Object() { Py_DecRef(object_); }

  static Object maybe(_object* fresh) { return Object(fresh); }
  static Object own(_object* fresh) { return fresh ? Object(fresh) : throw PythonError(); }
  static Object share(_object* borrowed) {
    Py_IncRef(borrowed);
    return Object(borrowed);
  }

  _object* get() const { return object_ ? object_ : &_Py_NoneStruct; }
  _object* release() { return std::exchange(object_, nullptr); }
  bool is_none() const { return get() == &_Py_NoneStruct; }
  bool is_true() const { return PyObject_IsTrue(get()) > 0; }
  long long integer() const { return PyLong_AsLongLong(get()); }
  Object operator[](_object* name) const { return own(PyObject_GetAttr(get(), name)); }
  Object operator()() const { return own(PyObject_CallObject(get(), nullptr)); }
  Object operator()(const Object& arguments) const { return own(PyObject_CallObject(get(), arguments.object_)); }

 private:
  explicit Object(_object* object) : object_(object) {}
  _object* object_ = nullptr;
};

// An attribute's name, made once.
#define NAME(word) ([] { static _object* name = PyUnicode_InternFromString(#word); return name; }())

// `table[key]`. If it is not there, `function(*key)` gives it, and may put it there.
inline Object remembered(const Object& table, const Object& key, const Object& function) {
  _object* known = PyDict_GetItem(table.get(), key.get());
  return known ? Object::share(known) : function(key);
}

}  // namespace safeops
