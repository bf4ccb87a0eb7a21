// The gate's dealings with Python. The little of its C API that is used is declared here, since many systems lack
// Python's headers.
#pragma once

#include <cstddef>
#include <cstring>
#include <string_view>
#include <utility>

#include "check.cu"

struct _object;
extern "C" {
extern _object _Py_NoneStruct;
int Py_IsInitialized();
int PyGILState_Ensure();
void PyGILState_Release(int);
char* PyGILState_GetThisThreadState();
void Py_IncRef(_object*);
void Py_DecRef(_object*);
void PyErr_Clear();
_object* PyErr_Occurred();
int PyErr_ExceptionMatches(_object*);
extern _object* PyExc_Exception;
void PyErr_SetInterrupt();
_object* PyObject_CallMethod(_object*, const char*, const char*, ...);
_object* PyObject_GetAttrString(_object*, const char*);
long long PyLong_AsLongLong(_object*);
int PyBytes_AsStringAndSize(_object*, char**, std::ptrdiff_t*);
int PySet_Add(_object*, _object*);
}

namespace safeops {

// The places in the array of _core/runtime/signals.py.
enum Signal { GENERATION, ACTIVE, TAINTED, UNREAD, CAPTURES, NEWS };

// Offsets within the interpreter's own structures; `Layout` in interpreter.py.
struct Layout {
  i64 switches, frame, through, code, instruction, caller;
};

// Set once, before any gate is installed. None of it is ever freed, since threads may outlive Python.
inline _object* answers;  // the module answers.py
inline i64* signals;
inline Layout layout;

inline i64 signal(Signal which) { return __atomic_load_n(signals + which, __ATOMIC_ACQUIRE); }

// Python raised. The gate then leaves the call to the Python kernel, which meets the same error and can pass it on.
struct PythonError {
  PythonError() {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) PyErr_SetInterrupt();  // Ctrl-C must not be lost
    PyErr_Clear();
  }
};

// The result of a function in answers.py. The GIL is held for as long as it lives, and is taken nowhere else.
class Answer {
 public:
  // The format is that of `Py_BuildValue`.
  template <typename... Arguments>
  Answer(const char* function, const char* format, Arguments... arguments)
      : object(PyObject_CallMethod(answers, function, format, arguments...)) {
    if (!object) throw PythonError();
  }
  ~Answer() { Py_DecRef(object); }

  bool is_none() const { return object == &_Py_NoneStruct; }
  i64 integer() const { return PyLong_AsLongLong(object); }
  i64 integer(const char* attribute) const {
    _object* value = PyObject_GetAttrString(object, attribute);
    if (!value) throw PythonError();
    const i64 number = PyLong_AsLongLong(value);
    Py_DecRef(value);
    return number;
  }
  std::string_view bytes() const {
    char* data;
    std::ptrdiff_t size;
    if (PyBytes_AsStringAndSize(object, &data, &size)) throw PythonError();
    return {data, size_t(size)};
  }

 private:
  struct Gil {
    Gil() = default;
    Gil(const Gil&) = delete;
    ~Gil() { PyGILState_Release(state); }
    const int state = PyGILState_Ensure();
  } gil_;

 public:
  _object* const object;
};

// What the gate has to tell Python about an object. It waits in a list until Python next looks at `state.busy`.
struct News {
  enum Kind { HAS_CHECKS, RELEASED } kind;
  _object* object;
  News* next;

  static News** list() { return reinterpret_cast<News**>(signals + NEWS); }

  static void post(Kind kind, _object* object) {
    auto* news = new News{kind, object, __atomic_load_n(list(), __ATOMIC_RELAXED)};
    while (!__atomic_compare_exchange_n(list(), &news->next, news, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {
    }
  }

  // It needs the GIL. Releasing an object can let another thread run, so that comes last.
  static void deliver(_object* busy) {
    News* all = __atomic_exchange_n(list(), nullptr, __ATOMIC_ACQUIRE);
    for (News* news = all; news; news = news->next)
      if (news->kind == HAS_CHECKS) PySet_Add(busy, news->object);
    while (all) {
      if (all->kind == RELEASED) Py_DecRef(all->object);
      delete std::exchange(all, all->next);
    }
  }
};

// A reference that is taken with the GIL, and can be dropped without it.
class Reference {
 public:
  explicit Reference(_object* object) : object(object) { Py_IncRef(object); }
  ~Reference() { News::post(News::RELEASED, object); }
  Reference(const Reference&) = delete;

  _object* const object;
};

// What follows reads this thread's own interpreter state without the GIL. That is safe, because only the thread itself
// changes it, and the thread is here.

template <typename Value>
Value field(const char* structure, i64 offset) {
  Value value;
  std::memcpy(&value, structure + offset, sizeof value);
  return value;
}

// It changes whenever another `contextvars` context becomes current, as it does for each step of an asyncio task.
inline std::pair<i64, i64> context_stamp() {
  const char* thread = PyGILState_GetThisThreadState();
  if (!thread) return {};
  return {field<i64>(thread, layout.switches), field<i64>(thread, layout.switches + 8)};  // the count, and the thread's id
}

// One of the Python frames that led to this call.
class Frame {
 public:
  static Frame innermost() {
    const char* thread = PyGILState_GetThisThreadState();
    const char* frame = thread ? field<const char*>(thread, layout.frame) : nullptr;
    return Frame(frame && layout.through >= 0 ? field<const char*>(frame, layout.through) : frame);
  }

  explicit operator bool() const { return frame_; }
  Frame caller() const { return Frame(field<const char*>(frame_, layout.caller)); }
  i64 code() const { return field<i64>(frame_, layout.code) & ~i64(3); }  // since Python 3.14 the low bits are a tag
  i64 instruction() const { return field<i64>(frame_, layout.instruction); }

 private:
  explicit Frame(const char* frame) : frame_(frame) {}
  const char* frame_;
};

}  // namespace safeops
