// What is in force for a call. Python works that out, in answers.py. Each thread keeps the answers, which never
// change, and drops them all when the settings do. So a call that the thread has made before needs no GIL.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <array>
#include <unordered_map>

#include "aten.h"
#include "gpu.h"
#include "interpreter.h"

namespace torch::autograd {
int get_current_graph_task_id();  // its header is slow to compile
}

namespace safeops {

enum Level { OUTSIDE, CHECKED, REWRITING, UNGUARDED };
enum Action { TO_PYTHON, PASS, TRY, CHECK, DEFER, VOTE, DISARM };  // library.py explains each
enum Sign { NO_SIGN, MIXED_DEVICES, STRIDED_INT32, HALF_PRECISION };

// Once the library is loaded, `nesting.thread` keeps these two here.
inline thread_local i64 level = OUTSIDE;
inline thread_local bool learning = false;
// Python adds one whenever this thread enters or leaves a scope, or starts to work for another owner.
inline thread_local i64 caller_changes = 0;

inline std::atomic<i64> next_order;  // `state.clock`
inline auto& stricter_gradient = *new std::string;  // `STRICTER_GRADIENT` in adapter.py

// What to do with the calls of one op, on one device, under one policy.
struct Route {
  i64 action, provisional, hides_inner_ops, sign, warns, spares_weights, cancels, reads;
  Gpu* gpu;  // one of these two is set, unless the call is on the CPU
  AtenDevice* other;
  i64 count;  // NONE if the op's checks are a Python function
  Check checks[6];

  Device* device() const { return gpu ? static_cast<Device*>(gpu) : other; }
};

// Where a call's tensors are.
struct Placement {
  c10::Device device = c10::kCPU;  // the accelerator, if there is one
  bool on_host = false, on_several = false;
};

// Where the faults of one owner wait. It stands for a `Ledger` of ledger.py.
struct Ledger {
  explicit Ledger(const Answer& answer) : number(answer.integer("number")), python(answer.object) {}

  const i64 number;
  const Reference python;
};

// What `answers.code` says of a function: its rank as `location.origin` gives it, then three flags.
enum { USER = 0, FRAMEWORK = 2, HIDDEN = 3, RANK = 3, OURS = 4, ENGINE = 8, COMPILED = 16 };

struct Hash {
  template <size_t N>
  size_t operator()(const std::array<i64, N>& key) const noexcept {
    size_t mixed = 0;
    for (i64 word : key) mixed = (mixed ^ word) * 0x9e3779b97f4a7c15;
    return mixed;
  }
};
template <size_t N, typename Value>
using Table = std::unordered_map<std::array<i64, N>, Value, Hash>;

// All that Python has told one thread since the settings last changed.
struct Plan {
  struct Caller {
    std::array<i64, 4> stamp{-1};  // the rest holds for as long as this does
    i64 scope;
    std::shared_ptr<Ledger> ledger;  // null until a check has to wait
  };
  struct Code {
    i64 traits;
    std::optional<Reference> reference;  // so that no other code can get its address
  };

  i64 generation;
  Caller callers[2];  // for ordinary calls, and for the hooks of a backward pass
  Table<3, Route> routes;
  Table<13, i64> sites;
  std::unordered_map<i64, Code> codes;
  std::unordered_map<std::string, _object*> guards;  // of the checks in compiled graphs, by their text
  std::optional<std::vector<i64>> weights;           // the addresses of the optimizers' memory, in order

  // An answer may run guarded ops of its own and so replace the plan, which is why a call shares its ownership.
  static std::shared_ptr<Plan> current() {
    static thread_local std::shared_ptr<Plan> plan;
    const i64 generation = signal(GENERATION);
    if (!plan || plan->generation != generation) (plan = std::make_shared<Plan>())->generation = generation;
    return plan;
  }
};

// One call's view of the plan.
class Context {
 public:
  // The guard of a check in a compiled graph, or null if only Python can make that check.
  _object* guard_of(const std::string& text) {
    if (const auto known = plan_->guards.find(text); known != plan_->guards.end()) return known->second;
    const Answer answer("guard", "(s)", text.c_str());
    return answer.is_none() ? nullptr : plan_->guards[text] = answer.object;  // Python keeps it for good
  }

  // Null if nothing is in force.
  const Route* route(_object* guard, const Placement& placement) {
    if (level == UNGUARDED) return nullptr;
    const int pass = level ? -1 : torch::autograd::get_current_graph_task_id();
    const bool gradient = pass != -1 && is_built_in_gradient();
    hook_of_ = gradient ? -1 : pass;
    guard_ = guard;
    scope_ = caller().scope;
    if (!scope_) return nullptr;
    const bool late = !placement.device.is_cpu() && scope_ & EXPECTS_LATE_FAULTS && in_compiled_code();
    kind_ = i64(placement.device.type()) << 8 | uint8_t(placement.device.index());
    for (bool flag : {level > 0, gradient, hook_of_ != -1, placement.on_host, late}) kind_ = kind_ << 1 | flag;

    const std::array key{scope_, i64(guard), kind_};
    if (const auto known = plan_->routes.find(key); known != plan_->routes.end()) return &known->second;
    std::memcpy(&fresh_, Answer("route", "(OL)", guard, kind_).bytes().data(), sizeof fresh_);
    return fresh_.provisional ? &fresh_ : &plan_->routes.emplace(key, fresh_).first->second;
  }

  // Whether a tensor shares the memory of an optimizer's weight.
  bool is_weight(const at::Tensor& tensor) {
    if (!plan_->weights) {
      const Answer answer("weights", "()");
      std::vector<i64> addresses(answer.bytes().size() / sizeof(i64));
      std::memcpy(addresses.data(), answer.bytes().data(), answer.bytes().size());
      plan_->weights = std::move(addresses);
    }
    return std::binary_search(plan_->weights->begin(), plan_->weights->end(), i64(tensor.storage().data()));
  }

  // That of whoever the call belongs to, or null if that cannot be told.
  std::shared_ptr<Ledger> ledger() {
    if (auto known = caller().ledger) return known;
    std::shared_ptr<Ledger> found;
    if (const Answer answer("ledger", "(i)", int(hook_of_ != -1)); !answer.is_none()) found = std::make_shared<Ledger>(answer);
    return caller().ledger = found;
  }

  // Give each bound what the host will need to word its fault.
  void describe(const Route& route, AppliedChecks& applied) {
    const auto [user, library] = lines();
    for (AppliedCheck& each : applied) {
      const Range& range = each.range;
      const i64 position = each.check - route.checks, sized = each.check->measure != FIXED && std::isfinite(range.high);
      const std::array key{scope_, i64(guard_), kind_, position, range.part, each.slot, each.dim, range.ignore, sized,
                           user.code, user.instruction, library.code, library.instruction};
      auto site = plan_->sites.find(key);
      if (site == plan_->sites.end()) {
        const Answer answer("site", "(OLLLLLLL)", guard_, kind_, sized, position, range.part, each.slot, each.dim, range.ignore);
        site = plan_->sites.emplace(key, answer.integer()).first;
      }
      Facts& facts = each.bound.facts;
      facts.site = site->second;
      facts.order = next_order++;
      facts.low = sized ? i64(range.low) : 0;
      facts.high = sized ? i64(range.high) : 0;
    }
  }

 private:
  static constexpr i64 EXPECTS_LATE_FAULTS = 1;  // a bit of what `answers.scope` gives
  struct Line {
    i64 code, instruction;
  };

  Plan::Caller& caller() {
    const auto [switches, thread] = context_stamp();
    const std::array<i64, 4> stamp{caller_changes, switches, thread, hook_of_};
    Plan::Caller& known = plan_->callers[hook_of_ != -1];
    if (known.stamp != stamp) known = {stamp, Answer("scope", "(i)", int(hook_of_ != -1)).integer()};
    return known;
  }

  i64 traits_of(Frame frame) {
    if (const auto known = plan_->codes.find(frame.code()); known != plan_->codes.end()) return known->second.traits;
    const Answer answer("code", "(L)", frame.code());
    Plan::Code& code = plan_->codes[frame.code()];
    if (answer.is_none()) return code.traits = HIDDEN | OURS;  // a frame of the interpreter's own, where C calls Python
    code.reference.emplace(reinterpret_cast<_object*>(frame.code()));
    return code.traits = answer.integer();
  }

  // As `TorchBackend.backward_origin`: autograd itself makes the call, and not a hook or a custom function.
  bool is_built_in_gradient() {
    for (Frame frame = Frame::innermost(); frame; frame = frame.caller()) {
      const i64 traits = traits_of(frame);
      if (traits & OURS) continue;
      if (traits & ENGINE) break;
      return false;
    }
    const auto node = torch::autograd::get_current_node();
    return !node || node->name() != stricter_gradient;
  }

  // As `location.in_compiled_code`.
  bool in_compiled_code() {
    for (Frame frame = Frame::innermost(); frame; frame = frame.caller()) {
      const i64 traits = traits_of(frame);
      if (traits & COMPILED) return true;
      if ((traits & RANK) < FRAMEWORK) break;
    }
    return false;
  }

  // The two that `location.locate` would name: the user's, and the library's that made the call.
  std::pair<Line, Line> lines() {
    Line user{}, library{};
    i64 best = HIDDEN;
    for (Frame frame = Frame::innermost(); frame && best != USER; frame = frame.caller()) {
      const i64 rank = traits_of(frame) & RANK;
      if (rank >= best) continue;
      best = rank;
      (rank == USER ? user : library) = {frame.code(), frame.instruction()};
    }
    return {user, library};
  }

  const std::shared_ptr<Plan> plan_ = Plan::current();
  _object* guard_;
  i64 scope_, kind_, hook_of_;  // the last is the number of the backward pass whose hook makes the call, or -1
  Route fresh_;
};

}  // namespace safeops
