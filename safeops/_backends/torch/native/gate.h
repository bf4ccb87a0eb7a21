// The gate: a dispatcher kernel in front of each Python one. It settles a clean call, and hands any other on.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>

#include <optional>

#include "context.h"
#include "writes.h"

namespace at {
TORCH_API std::vector<int64_t> infer_dense_strides(IntArrayRef sizes, IntArrayRef strides);  // its header is slow to compile
}

namespace safeops {

// As `nesting.at_level`.
class AtLevel {
 public:
  explicit AtLevel(Level least) : before_(std::exchange(level, std::max<i64>(level, least))) {}
  ~AtLevel() { level = before_; }

 private:
  const i64 before_;
};

// Whether the tensors are dense and hold values, as `is_plain` in dispatcher.py has it.
inline bool is_plain(c10::DispatchKeySet keys) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet plain({Key::Dense, Key::BackendSelect, Key::ADInplaceOrView, Key::AutogradFunctionality});
  return (keys - plain).highestFunctionalityKey() == Key::Undefined && !keys.has_backend(c10::BackendComponent::MetaBit);
}

inline c10::DispatchKeySet below(c10::DispatchKeySet keys, c10::DispatchKey key = c10::DispatchKey::BackendSelect) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key);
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

// Whether a call may need its op's adaptation; `Sign` in guards.py.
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

// Offsets have three bounds, and the last replaces them.
inline bool needs_replacement(const AppliedCheck& applied) {
  return applied.check->replaces && (!applied.check->offsets || applied.bound.rising);
}

// Memory for the kernel to write a replacement to. An op's result follows its inputs' strides, so their order is kept.
inline at::Tensor make_room(AppliedCheck& applied) {
  const at::Tensor& given = applied.tensor;
  const auto sizes = stored_sizes(applied);
  at::Tensor room = given.is_non_overlapping_and_dense()
                        ? at::empty_strided(sizes, given.strides(), given.options())
                        : at::empty_strided(sizes, at::infer_dense_strides(sizes, given.strides()), given.options());
  applied.bound.replacements = room.mutable_data_ptr();
  applied.bound.replacements_dense = room.is_contiguous();
  std::copy(room.strides().begin(), room.strides().end(), applied.bound.replacement_stride);
  return room;
}

// Put a replacement in the place of its argument.
inline void substitute(const AppliedCheck& applied, at::Tensor replacement, c10::IValue* arguments) {
  if (applied.bound.facts.repeats) replacement = replacement.expand(applied.tensor.sizes());
  c10::IValue& argument = arguments[applied.check->argument];
  if (applied.slot == NONE) {
    argument = std::move(replacement);
  } else {
    auto list = argument.toList().copy();  // the caller's own may be saved for backward
    list.set(applied.slot, std::move(replacement));
    argument = std::move(list);
  }
}

class Gate : public c10::OperatorKernel {
 public:
  // The check that compiled graphs call has no guard of its own. Its last argument is a text that names one.
  Gate(_object* guard, c10::SafeKernelFunction python, c10::DispatchKey key, size_t arguments)
      : guard_(guard), python_(std::move(python)), above_autograd_(key != c10::DispatchKey::BackendSelect), arguments_(arguments) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    if ((guard_ && !signal(ACTIVE)) || !Py_IsInitialized()) return launch(op, keys, stack);
    if (!is_plain(keys) || !settle(op, keys, stack)) python_.callBoxed(op, keys, stack);
  }

 private:
  // False if the call is Python's. Nothing has then been written, and the stack is as it was.
  bool settle(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const size_t start = stack->size() - arguments_;
    const c10::ArrayRef<c10::IValue> arguments(stack->data() + start, arguments_);
    const Placement placement = placement_of(arguments);
    if (placement.on_several) return false;
    c10::SmallVector<c10::IValue, 8> given;  // a copy, if Python may have to start over with them
    const auto start_over = [&] {
      if (!given.empty()) stack->resize(start), stack->insert(stack->end(), given.begin(), given.end());
      return false;
    };
    Context context;
    const Route* route;
    Writing writing;
    try {
      _object* guard = guard_ ? guard_ : context.guard_of(arguments.back().toStringRef());
      if (!guard) return false;
      route = signal(ACTIVE) ? context.route(guard, placement) : nullptr;
      if (route && (route->action == TRY || route->device())) given.assign(arguments.begin(), arguments.end());
      if (route && route->cancels) writing = Writing(op, arguments);
      if (route && !screen(context, *route, writing, placement, stack->data() + start, given.empty() ? arguments : given))
        return start_over();
    } catch (const PythonError&) {
      return start_over();
    } catch (const DriverError&) {  // the device has failed, and torch has the words for that
      return start_over();
    }
    if (!guard_) {
      const at::Tensor passed = arguments[0].toTensor();
      const bool is_replacement = !given.empty() && !passed.is_same(given[0].toTensor());
      stack->resize(start);
      stack->push_back(is_replacement ? passed.contiguous() : passed.clone(at::MemoryFormat::Contiguous));
      return true;
    }
    if (!writing.is_for_python() && !given.empty() && route->action != DISARM) {
      try {
        const AtLevel ours(CHECKED);
        if (writing.cancel_if_bad(given, stack->data() + start)) return stack->resize(start + 1), true;
      } catch (const std::exception&) {  // the call is malformed, or the device lacks a kernel
        return start_over();
      }
    }
    const AtLevel inside(route && route->hides_inner_ops ? CHECKED : OUTSIDE);
    try {
      launch(op, keys, stack);
    } catch (const std::exception& error) {
      if (!route || !(route->action == TRY || (route->device() && is_missing_kernel(error)))) throw;
      return start_over();
    }
    return true;
  }

 public:
  // True if the op may now be launched, perhaps on replacements.
  static bool screen(Context& context, const Route& route, Writing& writing, const Placement& placement,
                     c10::IValue* arguments, c10::ArrayRef<c10::IValue> given) {
    if (route.action == TO_PYTHON || shows(route.sign, given, placement)) return false;
    if (route.spares_weights && context.is_weight(given[0].toTensor())) return false;
    if (route.action == PASS || route.action == TRY) return true;
    const bool in_graph = route.gpu && route.gpu->captures && Gpu::Stream(*route.gpu).capturing;
    // A sync point marks a fault before it gives the record back, so the two are read in the opposite order.
    const bool waits = route.device() && route.device()->waiting;
    if (route.reads && (waits || signal(UNREAD)) && shows_values(route, given)) return false;
    if (route.action == DISARM && !waits && !in_graph && !may_hold_bad_input()) return true;

    if (route.count == NONE) return false;
    AppliedChecks applied;
    for (i64 number = 0; number < route.count; number++)
      if (!declare(applied, route.checks[number], arguments)) return false;
    for (const AppliedCheck& each : applied)
      if (each.tensor.is_cpu() && !holds_on_host(each.bound)) return false;
    applied.erase(std::remove_if(applied.begin(), applied.end(), [](auto& each) { return each.tensor.is_cpu(); }), applied.end());
    if (applied.empty()) return true;
    const bool replaces = route.action != DISARM && (in_graph || route.action != CHECK);
    if (route.cancels && replaces && writing.is_for_python()) return false;

    std::shared_ptr<Ledger> ledger;
    if (!in_graph && (route.action == DEFER || route.action == VOTE)) {
      const bool step_surely_follows = at::GradMode::is_enabled() && learning;
      if ((route.action == VOTE && !step_surely_follows) || !(ledger = context.ledger())) return false;
    }
    if (ledger || (in_graph && route.action != DISARM)) context.describe(route, applied);
    const Cancel cancel = route.gpu && route.cancels && replaces ? writing.for_kernel(applied, arguments) : Cancel{};
    return route.gpu ? with_kernel(*route.gpu, route, applied, arguments, ledger.get(), in_graph, cancel)
                     : with_ops(*route.other, route, applied, arguments, ledger.get());
  }

  // What torch would have run for a composite op, as `below_autograd` in dispatcher.py has it.
  static void launch_composite(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    using Key = c10::DispatchKey;
    if (!op.hasKernelForDispatchKey(c10::toRuntimePerBackendFunctionalityKey(Key::Dense, keys.highestBackendKey())))
      return op.callBoxedForDispatchKey(Key::CompositeImplicitAutograd, *stack);
    if (op.hasKernelForDispatchKey(Key::Autograd)) return op.callBoxedForDispatchKey(Key::Autograd, *stack);
    op.redispatchBoxed(below(keys, Key::AutogradOther), stack);
  }

 private:
  // For an op that can tell the host what a device holds, by the size of its result. `t[i]` does so only with a mask.
  static bool shows_values(const Route& route, c10::ArrayRef<c10::IValue> arguments) {
    bool shown = route.checks[0].measure != SUBSCRIPT;
    each_tensor(arguments.slice(1), [&](const at::Tensor& index) { shown |= is_mask(index) && !index.is_cpu(); });
    return shown;
  }

  static bool with_ops(AtenDevice& device, const Route& route, AppliedChecks& applied, c10::IValue* arguments, Ledger* ledger) {
    const c10::Stream stream = device.current_stream();
    if (signal(CAPTURES) || is_captured(stream)) return false;  // only our kernel can be captured, and Python says so
    if (route.action != DISARM && !device.has_room(applied, ledger ? &ledger->number : nullptr)) return false;
    const AtLevel ours(REWRITING);
    const Unobserved unobserved;
    try {
      if (route.action == CHECK) return device.holds_now(applied);
      for (const AppliedCheck& each : applied)
        if (needs_replacement(each)) substitute(each, replacement_for(each), arguments);
      if (ledger && device.check_later(stream, applied, ledger->number, route.warns))
        News::post(News::HAS_CHECKS, ledger->python.object);
    } catch (const std::exception& error) {
      if (!is_missing_kernel(error)) throw;
      return false;
    }
    return true;
  }

  // Whether autograd may hold a bad argument that only Python knows of.
  static bool may_hold_bad_input() { return signal(UNREAD) || signal(TAINTED); }

  static bool with_kernel(Gpu& gpu, const Route& route, AppliedChecks& applied, c10::IValue* arguments, Ledger* ledger,
                          bool in_graph, const Cancel& cancel) {
    const Gpu::Stream stream(gpu);
    if (stream.capturing && !in_graph) return false;
    if (route.action == DISARM && !in_graph && !may_hold_bad_input() && gpu.is_clean() && !may_hold_bad_input())
      return true;  // the second look is for a sync point on another thread meanwhile
    c10::SmallVector<Bound, BOUNDS> bounds;
    for (AppliedCheck& each : applied) {
      if ((in_graph || route.action != CHECK) && needs_replacement(each)) substitute(each, make_room(each), arguments);
      bounds.push_back(each.bound);
    }
    if (ledger) {
      if (gpu.check_later(stream, bounds.data(), bounds.size(), ledger->number, route.warns, cancel))
        News::post(News::HAS_CHECKS, ledger->python.object);
    } else if (route.action == DISARM) {
      gpu.disarm(stream, bounds.data(), bounds.size());
    } else if (in_graph) {
      gpu.check_in_graph(stream, bounds.data(), bounds.size(), route.warns, cancel);
    } else {
      Fault fault;
      gpu.check_now(stream, bounds.data(), bounds.size(), fault);
      return !fault.ready;
    }
    return true;
  }

  void launch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) const {
    if (above_autograd_) launch_composite(op, keys, stack);
    else op.redispatchBoxed(below(keys), stack);
  }

  static bool is_missing_kernel(const std::exception& error) {
    if (dynamic_cast<const c10::NotImplementedError*>(&error)) return true;
    return std::string_view(error.what()).rfind("NotImplementedError", 0) == 0;  // from a kernel written in Python
  }

  _object* const guard_;
  const c10::SafeKernelFunction python_;
  const bool above_autograd_;
  const size_t arguments_;
};

// `async` watches the ops that can read a device. Most of their calls cannot, and are far too many to send to Python.
class ReadGate : public c10::OperatorKernel {
 public:
  explicit ReadGate(c10::SafeKernelFunction python) : python_(std::move(python)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const bool on_device = !placement_of(torch::jit::last(*stack, op.schema().arguments().size())).device.is_cpu();
    if (on_device && signal(ACTIVE) && Py_IsInitialized()) return python_.callBoxed(op, keys, stack);
    op.redispatchBoxed(below(keys), stack);
  }

 private:
  const c10::SafeKernelFunction python_;
};

// The same for `copy_`, which a step calls so often that putting its arguments on a stack would show.
inline const c10::SafeKernelFunction* python_copy;

inline at::Tensor& copy_gate(c10::DispatchKeySet keys, at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  const bool reads = target.is_cpu() && source.defined() && !source.is_cpu() && level < REWRITING;
  if (!reads || !signal(ACTIVE) || !Py_IsInitialized())
    return at::_ops::copy_::redispatch(below(keys), target, source, non_blocking);
  torch::jit::Stack stack{target, source, non_blocking};
  python_copy->callBoxed(python_copy->opHandle(), keys, &stack);
  return target;
}

}  // namespace safeops
