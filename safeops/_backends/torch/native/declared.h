// The gates for the ops, functions and Triton kernels that users declare checks on. intercept/declared.py has the same
// in Python. Unlike a built-in op's gate, these leave the ops inside the call guarded.
#pragma once

#include <c10/core/AutogradState.h>

#include "gate.h"

namespace safeops {

// True if the call may go on, perhaps with replacements among `arguments`. If not, those may have been changed.
inline bool screen_declared(Context& context, _object* guard, c10::IValue* arguments, c10::ArrayRef<c10::IValue> given) {
  const Placement placement = placement_of(given);
  if (placement.on_several) return false;
  try {
    const Route* route = context.route(guard, placement);
    if (!route) return true;
    const bool in_graph = route->gpu && route->gpu->captures;
    for (i64 number = 0; number < route->count && (in_graph || route->action != CHECK); number++) {
      const Check& check = route->checks[number];
      const c10::IValue& values = given[check.argument];
      // A replacement that is made here would be outside autograd's graph.
      const bool needs_gradient = values.isTensor() && values.toTensor().requires_grad() && at::GradMode::is_enabled();
      if ((check.at_once || needs_gradient) && applies(check, given.data())) return false;
    }
    Writing none;
    return Gate::screen(context, *route, none, placement, arguments, given);
  } catch (const PythonError&) {
    return false;
  } catch (const DriverError&) {
    return false;
  }
}

class DeclaredOpGate : public c10::OperatorKernel {
 public:
  DeclaredOpGate(_object* usual, _object* if_saved, c10::SafeKernelFunction python, c10::DispatchKey key, size_t arguments)
      : usual_(usual), if_saved_(if_saved), python_(std::move(python)), above_autograd_(key != Key::BackendSelect),
        arguments_(arguments) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    // An op can be defined again with other parameters, as when a notebook's cell runs twice.
    if (!signal(ACTIVE) || !Py_IsInitialized() || op.schema().arguments().size() != arguments_) return launch(op, keys, stack);
    if (!is_plain(keys)) return python_.callBoxed(op, keys, stack);
    c10::IValue* arguments = stack->data() + stack->size() - arguments_;
    bool settled;
    {
      const c10::SmallVector<c10::IValue, 8> given(arguments, arguments + arguments_);
      Context context;
      settled = screen_declared(context, may_be_saved() ? if_saved_ : usual_, arguments, given);
      if (!settled) std::copy(given.begin(), given.end(), arguments);
    }
    if (settled) launch(op, keys - c10::DispatchKeySet(Key::BackendSelect), stack);
    else python_.callBoxed(op, keys, stack);
  }

 private:
  using Key = c10::DispatchKey;

  bool may_be_saved() const {
    const c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
    return !autograd.get_inference_mode() && !(above_autograd_ && (autograd.get_grad_mode() || autograd.get_fw_grad_mode()));
  }

  void launch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) const {
    if (!above_autograd_) return op.redispatchBoxed(below(keys), stack);
    if (op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd)) return Gate::launch_composite(op, keys, stack);
    op.redispatchBoxed(below(keys, Key::AutogradOther) | c10::DispatchKeySet(Key::AutogradOther), stack);
  }

  _object *const usual_, *const if_saved_;
  const c10::SafeKernelFunction python_;
  const bool above_autograd_;
  const size_t arguments_;
};

// The kernel of `safeops::screened`, for a function or a Triton kernel. Each argument is in the list for its type. The
// result has the replacement for each, or None. It is empty if the call is Python's.
inline void screened(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const c10::IValue text = torch::jit::pop(*stack), numbers = torch::jit::pop(*stack), tensors = torch::jit::pop(*stack);
  c10::SmallVector<c10::IValue, 8> given;
  bool plain = true;
  for (size_t at = 0; at < tensors.toListRef().size(); at++) {
    const c10::IValue& tensor = tensors.toListRef()[at];
    const bool is_tensor = tensor.isTensor() && tensor.toTensor().defined();
    given.push_back(is_tensor ? tensor : numbers.toListRef()[at]);
    plain &= !is_tensor || is_plain(tensor.toTensor().key_set() - c10::autocast_dispatch_keyset);
  }
  c10::SmallVector<c10::IValue, 8> arguments(given);
  c10::List<std::optional<at::Tensor>> found;
  try {
    Context context;
    _object* guard = plain ? context.guard_of(text.toStringRef()) : nullptr;
    if (guard && screen_declared(context, guard, arguments.data(), given))
      for (size_t at = 0; at < given.size(); at++)
        found.push_back(given[at].isTensor() && !arguments[at].is(given[at]) ? std::optional(arguments[at].toTensor()) : std::nullopt);
  } catch (const PythonError&) {
  }
  stack->push_back(std::move(found));
}

}  // namespace safeops
