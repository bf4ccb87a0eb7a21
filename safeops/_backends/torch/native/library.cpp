// The library's entry points, which library.py calls. None lets an exception out: one that can fail returns what went
// wrong, or null.
#include <torch/library.h>

#include "declared.h"
#include "proof.h"

using namespace safeops;
#define ENTRY extern "C" __attribute__((visibility("default")))

namespace {

// torch warns of any replaced kernel, but this one is our own.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Returns what went wrong, or null.
template <typename Work>
const char* problem_of(const Work& work) {
  static thread_local std::string problem;
  try {
    work();
    return nullptr;
  } catch (const DriverError& error) {
    problem = "CUDA error " + std::to_string(error.code);
  } catch (const std::exception& error) {
    problem = error.what();
  }
  return problem.c_str();
}

void install(const c10::OperatorHandle& op, c10::DispatchKey key, torch::CppFunction gate) {
  const std::string space(*op.operator_name().getNamespace());
  auto* library = new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);  // its kernels last as it does
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  library->impl(c10::toString(op.operator_name()).c_str(), std::move(gate));
}

}  // namespace

// These are called with the GIL.

ENTRY void safeops_link(_object* module, i64* shared, const Layout* offsets, i64 order, const char* gradient) {
  Py_IncRef(answers = module);
  signals = shared;
  layout = *offsets;
  next_order = order;
  stricter_gradient = gradient;
}

ENTRY i64 safeops_next_order() { return next_order++; }
ENTRY void safeops_deliver_news(_object* busy) { News::deliver(busy); }
ENTRY void safeops_note_new_caller() { caller_changes++; }

// The getters and setters of two properties.
ENTRY i64 safeops_level(_object*) { return level; }
ENTRY void safeops_set_level(_object*, i64 value) { level = value; }
ENTRY bool safeops_learning(_object*) { return learning; }
ENTRY void safeops_set_learning(_object*, bool value) { learning = value; }

// For the build's trial: the stamp of this thread's context, then the code and the instruction of two frames.
ENTRY void safeops_read_thread(i64* found) {
  std::tie(found[0], found[1]) = context_stamp();
  const Frame inner = Frame::innermost(), outer = inner.caller();
  std::copy_n(std::array{inner.code(), inner.instruction(), outer.code(), outer.instruction()}.begin(), 4, found + 2);
}

// Put a gate in front of the Python kernel that the op has for a key. With None for a guard, the op only reads,
// unless it is our own check for compiled graphs.
ENTRY const char* safeops_add_gate(const char* name, const char* overload, const char* key_name, _object* guard) {
  return problem_of([&] {
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
    const c10::DispatchKey key = c10::parseDispatchKey(key_name);
    auto python = op.getComputedKernelForDispatchKey(key);
    const bool is_ours = *op.operator_name().getNamespace() == "safeops";
    Py_IncRef(guard);
    const bool is_copy = op.operator_name().name == "aten::copy_" && !*overload;
    if (is_copy) python_copy = new c10::SafeKernelFunction(python);
    using torch::CppFunction;
    const size_t arguments = op.schema().arguments().size();
    auto gate = is_copy                               ? CppFunction(TORCH_FN(copy_gate))
                : guard == &_Py_NoneStruct && !is_ours ? CppFunction::makeFromBoxedFunctor(std::make_unique<ReadGate>(python))
                : CppFunction::makeFromBoxedFunctor(std::make_unique<Gate>(is_ours ? nullptr : guard, python, key, arguments));
    install(op, key, std::move(gate));
  });
}

// The same for an op that a user declared. The guards are those of `DeclaredOp` in intercept/declared.py.
ENTRY const char* safeops_add_declared_gate(const char* name, const char* overload, const char* key_name, _object* usual,
                                            _object* if_saved) {
  return problem_of([&] {
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
    const c10::DispatchKey key = c10::parseDispatchKey(key_name);
    Py_IncRef(usual);
    Py_IncRef(if_saved);
    auto gate = std::make_unique<DeclaredOpGate>(usual, if_saved, op.getComputedKernelForDispatchKey(key), key,
                                                 op.schema().arguments().size());
    install(op, key, torch::CppFunction::makeFromBoxedFunctor(std::move(gate)));
  });
}

ENTRY const char* safeops_define_screened() {
  return problem_of([&] {
    auto* library = new torch::Library(torch::Library::FRAGMENT, "safeops", std::nullopt, __FILE__, __LINE__);
    library->def("screened(Tensor?[] tensors, int?[] numbers, str guard) -> Tensor?[]");
    library->impl("screened", torch::dispatch(c10::DispatchKey::BackendSelect, torch::CppFunction::makeFromBoxedFunction<screened>()));
  });
}

ENTRY const char* safeops_device_type(int type) {
  static std::string name;
  return (name = c10::DeviceTypeName(c10::DeviceType(type), true)).c_str();
}

// The rest are called without the GIL, since they may wait.

// These two make a device and try it. `wrong` is then the first known answer that it did not give, or null.
ENTRY const char* safeops_new_gpu(const Driver* driver, int index, void* context, void* kernel, Gpu** made, const char** wrong) {
  return problem_of([&] { *wrong = prove(*(*made = new Gpu(*driver, index, context, kernel))); });
}

ENTRY const char* safeops_new_aten_device(const char* name, AtenDevice** made, const char** wrong) {
  const AtLevel ours(UNGUARDED);
  return problem_of([&] { *wrong = prove(*(*made = new AtenDevice(c10::Device(name)))); });
}

// For bounds that Python has worked out. During a capture they become the graph's, and the owner does not matter.
ENTRY const char* safeops_check_later(Gpu* device, i64 owner, bool suspect, i64 count, const View* views,
                                      const Range* ranges, const Facts* facts) {
  std::vector<Bound> bounds;
  for (i64 number = 0; number < count; number++) {
    bounds.push_back(make_bound(views[number], ranges[number]));
    bounds.back().facts = facts[number];
  }
  return problem_of([&] {
    const Gpu::Stream stream(*device);
    if (stream.capturing) device->check_in_graph(stream, bounds.data(), count, suspect);
    else device->check_later(stream, bounds.data(), count, owner, suspect);
  });
}

// The same for any other device, with the addresses of tensors that the caller keeps alive. `taken` is false if
// Python must keep these checks, as when they are too large.
ENTRY const char* safeops_copy_for_later(AtenDevice* device, i64 owner, bool suspect, i64 count, c10::TensorImpl* const* tensors,
                                         const Range* ranges, const Facts* facts, bool* taken) {
  return problem_of([&] {
    const Unobserved unobserved;
    const Check check{};
    AppliedChecks applied;
    for (i64 number = 0; number < count; number++) {
      const at::Tensor tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(tensors[number]));
      if (!(*taken = tensor.numel() && add(applied, check, tensor, ranges[number], NONE, NONE))) return;
      applied.back().bound.facts = facts[number];
    }
    if ((*taken = device->has_room(applied, &owner))) device->check_later(device->current_stream(), applied, owner, suspect);
  });
}

ENTRY const char* safeops_count_capture(Gpu* device, int change) {
  return problem_of([&] {
    const Gpu::Stream stream(*device);
    device->count_capture(stream, change);
  });
}

ENTRY const char* safeops_note_replay(Gpu* device) {
  return problem_of([&] { device->note_replay(Gpu::Stream(*device)); });
}

ENTRY bool safeops_shows_fault(Gpu* device, i64 owner) { return device->shows_fault(owner); }
ENTRY bool safeops_has_record(Device* device, i64 owner) { return device->has_record(owner); }

// `record` must then go to `safeops_recycle`, unless it is null.
ENTRY const char* safeops_collect(Device* device, i64 owner, void** record, Fault* faults) {
  return problem_of([&] { *record = device->collect(owner, faults); });
}

ENTRY const char* safeops_recycle(Device* device, void* record) {
  return problem_of([&] { device->recycle(record); });
}
