// The gate: a dispatcher kernel in front of each Python one. It settles a clean call, and hands any other on.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>

#include <optional>

#include "context.h"

namespace at {
TORCH_API std::vector<int64_t> infer_dense_strides(IntArrayRef sizes, IntArrayRef strides);  // its header is slow to compile
}

namespace safeops {

// This thread is in an op that the gate has dealt with. It is `nesting.CHECKED`, kept where no GIL is needed.
inline thread_local bool inside = false;

class Inside {
 public:
  explicit Inside(bool hides) : before_(std::exchange(inside, inside || hides)) {}
  ~Inside() { inside = before_; }

 private:
  bool before_;
};

// Lets Python know that the thread is inside an op.
class PythonLevel {
 public:
  PythonLevel() {
    if (!inside) return;
    Gil gil;
    raised_ = links->thread[NAME(level)].integer() == OUTSIDE;
    if (raised_) set(CHECKED);
  }
  ~PythonLevel() {
    if (!raised_) return;
    Gil gil;
    set(OUTSIDE);
  }

 private:
  static void set(Level level) {
    PyObject_SetAttr(links->thread.get(), NAME(level), Object::own(PyLong_FromLongLong(level)).get());
  }
  bool raised_ = false;
};

// A ledger, kept alive while the gate works without the GIL.
class HeldLedger {
 public:
  explicit HeldLedger(Object ledger) : number(ledger[NAME(number)].integer()), ledger_(std::move(ledger)) { note(); }
  ~HeldLedger() {
    Gil gil;
    if (is_new) note();  // a checkpoint on another thread may have emptied it before the launch
    ledger_ = {};
  }

  const i64 number;
  bool is_new = false;

 private:
  void note() { PySet_Add(links->state[NAME(busy)].get(), ledger_.get()); }
  Object ledger_;
};

// Whether the tensors are dense and hold values, as `is_plain` in dispatcher.py has it.
inline bool is_plain(c10::DispatchKeySet keys) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet plain({Key::Dense, Key::BackendSelect, Key::ADInplaceOrView, Key::AutogradFunctionality});
  return (keys - plain).highestFunctionalityKey() == Key::Undefined && !keys.has_backend(c10::BackendComponent::MetaBit);
}

template <typename Visit>
void each_tensor(c10::ArrayRef<c10::IValue> values, const Visit& visit) {
  for (const c10::IValue& value : values) {
    if (value.isList()) each_tensor(value.toListRef(), visit);
    else if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  }
}

inline Placement placement_of(c10::ArrayRef<c10::IValue> arguments) {
  Placement found;
  each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (tensor.is_cpu()) found.on_host = true;
    else if (found.device.is_cpu()) found.device = tensor.device();
    else found.on_several |= found.device != tensor.device();
  });
  return found;
}

inline bool is_differentiable(c10::ArrayRef<c10::IValue> arguments) {
  bool found = false;
  if (at::GradMode::is_enabled()) each_tensor(arguments, [&](const at::Tensor& tensor) { found |= tensor.requires_grad(); });
  return found;
}

inline bool shows(i64 sign, c10::ArrayRef<c10::IValue> arguments, const Placement& placement) {
  if (sign == MIXED_DEVICES) return !placement.device.is_cpu() && arguments[0].toTensor().is_cpu();
  bool shown = false;
  if (sign != NO_SIGN)
    each_tensor(arguments, [&](const at::Tensor& tensor) {
      const auto type = tensor.scalar_type();
      if (sign == HALF_PRECISION) shown |= type == at::kHalf || type == at::kBFloat16;
      else shown |= type == at::kInt && tensor.is_cpu() && !tensor.is_contiguous();
    });
  return shown;
}

// Make room for a check's stand-in, and put it in the place of its argument.
inline void substitute(AppliedCheck& applied, c10::IValue* arguments) {
  const Check& check = *applied.check;
  Bound& bound = applied.bound;
  if (!check.replaces || (check.offsets && !bound.rising)) return;
  // An op's result follows its inputs' strides, so the stand-in keeps their order, as `torch.empty_like` does.
  const at::Tensor& given = applied.tensor;
  const bool repeats = bound.facts.repeats;
  const auto sizes = repeats ? c10::IntArrayRef(reinterpret_cast<const int64_t*>(bound.size), bound.dims) : given.sizes();
  at::Tensor stand_in = given.is_non_overlapping_and_dense()
                            ? at::empty_strided(sizes, given.strides(), given.options())
                            : at::empty_strided(sizes, at::infer_dense_strides(sizes, given.strides()), given.options());
  bound.stand_ins = stand_in.mutable_data_ptr();
  bound.stand_ins_dense = stand_in.is_contiguous();
  std::copy(stand_in.strides().begin(), stand_in.strides().end(), bound.stand_in_stride);
  if (repeats) stand_in = stand_in.expand(given.sizes());
  c10::IValue& argument = arguments[check.argument];
  if (applied.slot == NONE) {
    argument = std::move(stand_in);
  } else {
    auto list = argument.toList().copy();  // the caller's own may be saved for backward
    list.set(applied.slot, std::move(stand_in));
    argument = std::move(list);
  }
}

class Gate : public c10::OperatorKernel {
 public:
  // For the check that compiled graphs call, `guard` is a table of guards, by the text that is its last argument.
  Gate(_object* guard, c10::SafeKernelFunction python, c10::DispatchKey key, bool is_point)
      : guard_(guard), python_(std::move(python)), above_autograd_(key != c10::DispatchKey::BackendSelect), is_point_(is_point) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    if (!Py_IsInitialized()) return launch(op, keys, stack);
    if (is_plain(keys)) {
      const size_t start = stack->size() - op.schema().arguments().size();
      const c10::SmallVector<c10::IValue, 8> given(stack->begin() + start, stack->end());
      if (settle(op, keys, stack, stack->data() + start, given)) return;
      stack->resize(start);
      stack->insert(stack->end(), given.begin(), given.end());
    }
    PythonLevel level;
    python_.callBoxed(op, keys, stack);
  }

 private:
  // False if the call is Python's. Nothing has then been written.
  bool settle(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack, c10::IValue* arguments,
              c10::ArrayRef<c10::IValue> given) {
    const Route* route = nullptr;
    try {
      if (!screen(route, arguments, given)) return false;
    } catch (const PythonError&) {
      return false;
    } catch (const DriverError&) {  // the device has failed, and torch has the words for that
      return false;
    }
    if (is_point_) {
      const at::Tensor passed = arguments[0].toTensor();
      stack->resize(arguments - stack->data());
      stack->push_back(passed.is_same(given[0].toTensor()) ? passed.clone(at::MemoryFormat::Contiguous) : passed.contiguous());
      return true;
    }
    Inside level(route && route->hides_inner_ops);
    try {
      launch(op, keys, stack);
    } catch (const std::exception& error) {
      if (!route || !(route->action == TRY || (route->guarded && route->device && is_missing_kernel(error)))) throw;
      return false;
    }
    return true;
  }

  // True if the op may now be launched, perhaps on stand-ins.
  bool screen(const Route*& route, c10::IValue* arguments, c10::ArrayRef<c10::IValue> given) {
    const Placement placement = placement_of(given);
    if (placement.on_several) return false;
    AppliedChecks applied;
    std::optional<HeldLedger> owner;
    bool in_doubt = false, in_graph = false;
    {
      Gil gil;
      _object* guard = guard_;
      if (is_point_) guard = PyDict_GetItem(guard_, Object::own(PyUnicode_FromString(given.back().toStringRef().c_str())).get());
      if (!guard) return false;
      const Context context(guard, placement, inside);
      route = context.route;
      if (!route) return true;
      if (route->action == TO_PYTHON || shows(route->sign, given, placement)) return false;
      if (route->writes && context.may_be_weight(given[0].toTensor())) return false;
      if (route->action == PASS || route->action == TRY) return true;
      in_graph = route->device && route->device->captures && Device::Stream(*route->device).capturing;
      if (route->action == DISARM) {
        in_doubt = in_graph || context.is_in_doubt();
        if (!in_doubt && !(route->device && context.anything_waits())) return true;
      }
      if (route->count == NONE) return false;
      for (i64 number = 0; number < route->count; number++)
        if (!declare(applied, route->checks[number], arguments)) return false;
      if (in_graph) {
        if (route->action != DISARM) context.describe(applied);
      } else if (route->device && (route->action == DEFER || route->action == VOTE) && !applied.empty()) {
        if (route->action == VOTE && !context.step_surely_follows()) return false;
        Object ledger = context.ledger();
        if (ledger.is_none()) return false;
        if (is_differentiable(given)) PyObject_SetAttr(ledger.get(), NAME(feeds_gradients), &_Py_TrueStruct);
        context.describe(applied);
        owner.emplace(std::move(ledger));
      }
    }
    bool on_device = false;
    for (const AppliedCheck& each : applied) {
      if (!each.tensor.is_cpu()) on_device = true;
      else if (!holds_on_host(each.bound)) return false;
    }
    if (!on_device) return true;

    Device& device = *route->device;
    const Device::Stream stream(device);
    if (stream.capturing && !in_graph) return false;
    if (route->action == DISARM && !in_doubt && device.is_clean()) return true;
    c10::SmallVector<Bound, BOUNDS> bounds;
    for (AppliedCheck& each : applied) {
      if (each.tensor.is_cpu()) continue;
      if (in_graph || route->action != CHECK) substitute(each, arguments);
      bounds.push_back(each.bound);
    }
    if (owner) {
      owner->is_new = device.check_later(stream, bounds.data(), bounds.size(), owner->number, route->warns);
    } else if (route->action == DISARM) {
      device.disarm(stream, bounds.data(), bounds.size());
    } else if (in_graph) {
      device.check_in_graph(stream, bounds.data(), bounds.size(), route->warns);
    } else {
      Fault fault;
      device.check_now(stream, bounds.data(), bounds.size(), fault);
      return !fault.ready;
    }
    return true;
  }

  // What torch would have run, as `_below_backend_select` and `_below_autograd` in dispatcher.py have it.
  void launch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) const {
    using Key = c10::DispatchKey;
    auto after = [&](Key key) { return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key); };
    if (!above_autograd_) return op.redispatchBoxed(after(Key::BackendSelect), stack);
    if (!op.hasKernelForDispatchKey(c10::toRuntimePerBackendFunctionalityKey(Key::Dense, keys.highestBackendKey())))
      return op.callBoxedForDispatchKey(Key::CompositeImplicitAutograd, *stack);
    if (op.hasKernelForDispatchKey(Key::Autograd)) return op.callBoxedForDispatchKey(Key::Autograd, *stack);
    op.redispatchBoxed(after(Key::AutogradOther), stack);
  }

  static bool is_missing_kernel(const std::exception& error) {
    if (dynamic_cast<const c10::NotImplementedError*>(&error)) return true;
    return std::string_view(error.what()).rfind("NotImplementedError", 0) == 0;  // from a kernel written in Python
  }

  _object* const guard_;
  const c10::SafeKernelFunction python_;
  const bool above_autograd_, is_point_;
};

// `async` watches the ops that can read a device. Most of their calls cannot, and are far too many to send to Python.
class ReadGate : public c10::OperatorKernel {
 public:
  ReadGate(c10::SafeKernelFunction python, bool is_copy) : python_(std::move(python)), is_copy_(is_copy) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    const bool on_device = !placement_of(arguments).device.is_cpu();
    if (on_device && (!is_copy_ || arguments[0].toTensor().is_cpu()) && Py_IsInitialized()) {
      PythonLevel level;
      return python_.callBoxed(op, keys, stack);
    }
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect), stack);
  }

 private:
  const c10::SafeKernelFunction python_;
  const bool is_copy_;
};

}  // namespace safeops
