// What is in force for a call. The gate reads it from safeops's own objects, under the GIL, and runs none of its code
// unless it meets a setting or a line for the first time. routes.py answers those questions.
#pragma once

#include <torch/csrc/autograd/function.h>

#include "declarations.h"
#include "device.h"
#include "interpreter.h"

namespace torch::autograd {
int get_current_graph_task_id();  // its header is slow to compile
}

namespace safeops {

enum Level { OUTSIDE, CHECKED, REWRITING, UNGUARDED };
enum Action { TO_PYTHON, PASS, TRY, CHECK, DEFER, VOTE, DISARM };
enum Sign { NO_SIGN, MIXED_DEVICES, STRIDED_INT32, HALF_PRECISION };

// What to do with the calls of one op, on one device, under one policy.
struct Route {
  i64 action, guarded, hides_inner_ops, sign, warns, writes;
  Device* device;  // null for the CPU
  i64 count;       // NONE if the op's checks are a Python function
  Check checks[2];
};

// The fields of `LINKS` in routes.py.
struct Links {
  Object state, thread, innermost, route, site, files, file_kind, owners, running_loop, current_task, ledger_in, optimizers;
  std::string stricter_gradient;
};
inline Links* links;  // never freed, since Python may be gone by then

// Where a call's tensors are.
struct Placement {
  c10::Device device = c10::kCPU;  // the accelerator, if there is one
  bool on_host = false, on_several = false;
};

// The bits of a file's kind: its rank as `location.locate` orders them, then three flags.
enum { USER = 0, FRAMEWORK = 2, HIDDEN = 3, RANK = 3, OURS = 4, ENGINE = 8, COMPILED = 16 };

inline i64 kind_of(const Object& frame, Object& file) {
  file = Object::own(PyFrame_GetCode(frame.get()))[NAME(co_filename)];
  _object* known = PyDict_GetItem(links->files.get(), file.get());
  return known ? PyLong_AsLongLong(known) : links->file_kind(Object::own(Py_BuildValue("(O)", frame.get()))).integer();
}

inline bool is_built_in_gradient() {
  Object file;
  for (auto frame = Object::share(PyEval_GetFrame()); !frame.is_none(); frame = Object::maybe(PyFrame_GetBack(frame.get()))) {
    const i64 kind = kind_of(frame, file);
    if (kind & OURS) continue;
    if (kind & ENGINE) break;
    return false;
  }
  const auto node = torch::autograd::get_current_node();
  return !node || node->name() != links->stricter_gradient;
}

// As `location.in_compiled_code`.
inline bool in_compiled_code() {
  Object file;
  for (auto frame = Object::share(PyEval_GetFrame()); !frame.is_none(); frame = Object::maybe(PyFrame_GetBack(frame.get()))) {
    const i64 kind = kind_of(frame, file);
    if (kind & COMPILED) return true;
    if ((kind & RANK) < FRAMEWORK) break;
  }
  return false;
}

// The user's line, and the library's that made the call.
struct Lines {
  Object user, library;
  int user_number = 0, library_number = 0;

  Lines() {
    i64 best = HIDDEN;
    Object file;
    for (auto frame = Object::share(PyEval_GetFrame()); !frame.is_none() && best != USER;
         frame = Object::maybe(PyFrame_GetBack(frame.get()))) {
      const i64 rank = kind_of(frame, file) & RANK;
      if (rank >= best) continue;
      best = rank;
      (rank == USER ? user_number : library_number) = PyFrame_GetLineNumber(frame.get());
      (rank == USER ? user : library) = std::move(file);
    }
  }
};

class Context {
 public:
  Context(_object* guard, const Placement& placement, bool inside) : guard_(guard) {
    const i64 level = std::max<i64>(links->thread[NAME(level)].integer(), inside);
    Object own = links->innermost();
    const bool in_scope = !own.is_none();
    scope_ = in_scope ? std::move(own) : links->state[NAME(outside)];
    if (scope_.is_none() || level == UNGUARDED) return;
    in_backward_ = !level && torch::autograd::get_current_graph_task_id() != -1;
    const bool gradient = in_backward_ && is_built_in_gradient();
    if (in_backward_ && !gradient && !in_scope)
      if (Object lent = links->state[NAME(backward)]; !lent.is_none()) scope_ = std::move(lent);
    policy_ = scope_[NAME(policy)];
    const bool late = !placement.device.is_cpu() && links->state[NAME(late)].is_true() && in_compiled_code();
    const bool flags[] = {level > 0, gradient, scope_[NAME(checks)].is_true(), scope_[NAME(in_loss)].is_true(), placement.on_host, late};
    i64 call = i64(placement.device.type()) << 8 | uint8_t(placement.device.index());
    for (bool flag : flags) call = call << 1 | flag;
    call_ = Object::own(PyLong_FromLongLong(call));
    const Object key = Object::own(Py_BuildValue("(OOO)", policy_.get(), guard, call_.get()));
    route = reinterpret_cast<const Route*>(remembered(links->state[NAME(plans)], key, links->route).integer());
  }

  const Route* route = nullptr;  // null if nothing is in force

  // Whether autograd may hold a bad argument that only Python knows of.
  bool is_in_doubt() const { return links->state[NAME(tainted)].is_true() || links->state[NAME(unread)].is_true(); }
  bool anything_waits() const { return links->state[NAME(busy)].is_true(); }
  bool step_surely_follows() const { return at::GradMode::is_enabled() && links->thread[NAME(learning)].is_true(); }

  // Whether a tensor may share the memory of an optimizer's weight.
  bool may_be_weight(const at::Tensor& tensor) const {
    const Object addresses = links->optimizers[NAME(addresses)];
    if (addresses.is_none()) return true;
    const Object address = Object::own(PyLong_FromLongLong(reinterpret_cast<i64>(tensor.storage().data())));
    return PySet_Contains(addresses.get(), address.get()) != 0;
  }

  // The ledger of whoever the call belongs to, or None.
  Object ledger() const {
    const Object whose = owner();
    if (whose.is_none()) return {};
    const Object book = scope_[NAME(book)], id = Object::own(PyLong_FromLongLong(reinterpret_cast<i64>(whose.get())));
    _object* known = PyDict_GetItem(book[NAME(ledgers)].get(), id.get());
    return known ? Object::share(known) : links->ledger_in(Object::own(Py_BuildValue("(OO)", book.get(), whose.get())));
  }

  // Give each bound what the host will need to word its fault.
  void describe(AppliedChecks& applied) const {
    const Lines lines;
    for (AppliedCheck& each : applied) {
      const Range& range = each.range;
      const bool sized = each.check->measure != FIXED && std::isfinite(range.high);
      const Object key = Object::own(Py_BuildValue(
          "(OOOLLLLLiOiOi)", policy_.get(), guard_, call_.get(), i64(each.check - route->checks), range.part, each.slot,
          each.dim, range.ignore, int(sized), lines.user.get(), lines.user_number, lines.library.get(), lines.library_number));
      Facts& facts = each.bound.facts;
      facts.site = remembered(links->state[NAME(plans)], key, links->site).integer();
      facts.order = Object::own(PyIter_Next(links->state[NAME(clock)].get())).integer();
      facts.low = sized ? i64(range.low) : 0;
      facts.high = sized ? i64(range.high) : 0;
    }
  }

 private:
  // As `State.owner`.
  Object owner() const {
    if (in_backward_) return links->state[NAME(backward_owner)];
    Object task = links->running_loop().is_none() ? Object() : links->current_task();
    return task.is_none() ? links->owners[NAME(owner)] : std::move(task);
  }

  _object* guard_;
  Object scope_, policy_, call_;
  bool in_backward_ = false;
};

}  // namespace safeops
