// Checks made of torch's own ops, for any device that cannot run our kernel: Ascend, ROCm, XPU and the rest.
//
// A check that waits is one copy, which the host tests at the sync point. Nothing here reduces or searches integers on
// the device, since Ascend runs `argmax`, `aminmax` and `sum` of those on its fragile AI CPU.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <map>
#include <mutex>

#include "declarations.h"
#include "device.h"

namespace safeops {

// Hides our ops from autograd, autocast and dispatch modes.
struct Unobserved {
  at::AutoDispatchBelowADInplaceOrView autograd;
  c10::impl::ExcludeDispatchKeyGuard others{c10::autocast_dispatch_keyset | c10::python_ks};
};

// The bound's values, without the repeats of an expanded view.
inline at::Tensor stored_values(const AppliedCheck& applied) {
  const at::Tensor& given = applied.tensor;
  return applied.bound.facts.repeats ? given.as_strided(stored_sizes(applied), given.strides()) : given;
}

// `cat` is one trip through the dispatcher, where `clone` is three.
inline at::Tensor copy_of(const at::Tensor& values) { return values.dim() ? at::cat({values}) : values.clone(); }

// What the kernel would write, as _core/runtime/replacing.py has it. The order of the strides is kept.
inline at::Tensor replaced(const Bound& bound, const at::Tensor& values) {
  if (!values.is_floating_point()) {
    const int64_t least = bound.width == 8 ? INT64_MIN : bound.width == 4 ? INT32_MIN : 0;
    const int64_t most = bound.width == 8 ? INT64_MAX : bound.width == 4 ? INT32_MAX : UINT8_MAX;
    at::Tensor kept = values.clamp(std::max<int64_t>(bound.low, least), std::min<int64_t>(bound.high - 1, most));
    if (bound.from_zero) kept = kept.sub(kept.slice(0, 0, 1));
    if (bound.rising && bound.count > 1) return kept.mul(kept.slice(0, 1).ge(kept.slice(0, 0, -1)).all());
    const bool needless = (bound.ignore >= bound.low && bound.ignore < bound.high) || bound.ignore < least || bound.ignore > most;
    return needless ? kept : at::where(values.eq(int64_t(bound.ignore)), values, kept);
  }
  const Format format = format_of(bound.type);
  const double least = number_of(format, bound.low), most = number_of(format, bound.high - 1);
  const double harmless = number_of(format, rank_of(bound.replacement, bound.magnitude));
  if (bound.below != bound.above) return values.nan_to_num(harmless, INFINITY, -INFINITY).clamp(least, most);
  const bool by_rows = bound.period > 1;
  const at::Tensor tested = by_rows ? values.slice(1, 0, 1) : values;
  at::Tensor kept = tested.clamp(least, most);
  const at::Tensor bad = kept.ne(tested);
  return (by_rows ? values.clone() : kept).masked_fill_(bad, harmless);
}

// Beside a dimension that repeats, even the stride of one of size 1 decides the layout of an op's result.
inline at::Tensor replacement_for(const AppliedCheck& applied) {
  const at::Tensor &given = applied.tensor, stored = stored_values(applied), found = replaced(applied.bound, stored);
  if (!applied.bound.facts.repeats || !std::count(given.sizes().begin(), given.sizes().end(), 1)) return found;
  const at::Tensor room = at::empty_like(stored);
  for (int64_t dim = 0; dim < given.dim(); dim++)
    if (given.stride(dim) && found.stride(dim) != room.stride(dim)) return room.copy_(found);
  return found;
}

// For a capture that Python did not see begin. Only a recent torch can ask, and not every vendor answers.
inline bool is_captured(const auto& stream) {
  if constexpr (requires { stream.is_capturing(); }) return stream.is_capturing();
  return false;
}

class AtenDevice : public Device {
 public:
  // The same limits as those of records.py. What is beyond them is left to Python, which reduces it on the device.
  static constexpr i64 SMALL = 1 << 15, MOST_CHECKS = 4096, MOST_VALUES = 1 << 21;

  explicit AtenDevice(c10::Device device) : device_(device) {}

  bool has_room(const AppliedChecks& applied, const i64* owner) {
    for (const AppliedCheck& each : applied)
      if (each.bound.count > SMALL) return false;
    std::lock_guard<std::mutex> lock(mutex_);
    const auto found = owner ? open_.find(*owner) : open_.end();
    return found == open_.end() || (found->second.checks.size() < MOST_CHECKS && found->second.values < MOST_VALUES);
  }

  // Wait for the answer, in one sync.
  bool holds_now(const AppliedChecks& applied) {
    Copies copies;
    copies.add(applied, false, stored_values);
    copies.move_to_host();
    return std::all_of(copies.checks.begin(), copies.checks.end(), [](auto& check) { return holds_on_host(check.bound); });
  }

  // Leave copies in the owner's record. True if that record is new.
  bool check_later(const c10::Stream& stream, const AppliedChecks& applied, i64 owner, bool suspect) {
    c10::SmallVector<at::Tensor, 4> clones;  // no op runs under the lock, since a device's kernel may need the GIL
    for (size_t at = 0; at < applied.size(); at++)
      if (!shares_values(applied, at)) clones.push_back(copy_of(stored_values(applied[at])));
    std::lock_guard<std::mutex> lock(mutex_);
    const auto [found, is_new] = open_.try_emplace(owner);
    waiting += is_new;
    Copies& record = found->second;
    record.add(applied, suspect, [&, next = 0](auto&) mutable { return std::move(clones[next++]); });
    if (std::find(record.streams.begin(), record.streams.end(), stream) == record.streams.end()) record.streams.push_back(stream);
    return is_new;
  }

  bool has_record(i64 owner) override {
    std::lock_guard<std::mutex> lock(mutex_);
    return open_.count(owner);
  }

  void* collect(i64 owner, Fault* faults) override {
    std::unique_lock<std::mutex> lock(mutex_);
    auto found = open_.extract(owner);
    lock.unlock();
    if (!found) return nullptr;
    Copies& record = found.mapped();
    try {
      const Unobserved unobserved;
      for (const c10::Stream& stream : record.streams)
        if (stream != current_stream()) stream.synchronize();  // the copy to the host waits for the current one alone
      record.move_to_host();
    } catch (...) {
      waiting--;
      throw;
    }
    for (const Copies::Waiting& check : record.checks)
      if (!faults[check.suspect].ready && !holds_on_host(check.bound)) find_on_host(check.bound, faults[check.suspect]);
    return this;
  }

  void recycle(void*) override { waiting--; }

  const c10::Device& device() const { return device_; }

  // It does not drain torch_npu's queue of tasks, as asking for the raw stream would.
  c10::Stream current_stream() const { return c10::impl::getDeviceGuardImpl(device_.type())->getStream(device_); }

 private:
  // The three bounds of offsets are on one tensor.
  static bool shares_values(const AppliedChecks& applied, size_t at) {
    return at && applied[at].range.part != WHOLE && applied[at].tensor.is_same(applied[at - 1].tensor) && !applied[at - 1].bound.facts.repeats;
  }

  struct Copies {
    struct Waiting {
      Bound bound;
      size_t tensor;
      bool suspect;
    };
    std::vector<Waiting> checks;
    std::vector<at::Tensor> tensors;
    std::vector<c10::Stream> streams;
    i64 values = 0;
    at::Tensor on_host;

    template <typename Copy>
    void add(const AppliedChecks& applied, bool suspect, Copy copy) {
      for (size_t at = 0; at < applied.size(); at++) {
        if (!shares_values(applied, at)) values += tensors.emplace_back(copy(applied[at])).numel();
        checks.push_back({applied[at].bound, tensors.size() - 1, suspect});
      }
    }

    // Join the tensors, bring them over in one sync, and point each bound at its part.
    void move_to_host() {
      std::map<std::pair<int, at::ScalarType>, std::vector<size_t>> types;  // the widest first, so that all are aligned
      for (size_t at = 0; at < tensors.size(); at++) types[{-int(tensors[at].itemsize()), tensors[at].scalar_type()}].push_back(at);
      std::vector<size_t> starts(tensors.size());
      std::vector<at::Tensor> blocks;
      size_t bytes = 0;
      for (const auto& [type, members] : types) {
        std::vector<at::Tensor> flat;
        for (size_t at : members) {
          starts[at] = std::exchange(bytes, bytes + tensors[at].nbytes());
          flat.push_back(tensors.size() == 1 || tensors[at].dim() == 1 ? tensors[at] : tensors[at].reshape({-1}));
        }
        const at::Tensor block = flat.size() == 1 ? flat[0] : at::cat(flat);
        blocks.push_back(types.size() == 1 ? block : block.contiguous().as_strided({block.numel()}, {1}).view(at::kByte));
      }
      const at::Tensor all = blocks.size() == 1 ? blocks[0] : at::cat(blocks);
      on_host = at::empty(all.sizes(), all.options().device(at::kCPU)).copy_(all);
      for (Waiting& check : checks) move_bound(check.bound, static_cast<const char*>(on_host.const_data_ptr()) + starts[check.tensor]);
    }
  };

  const c10::Device device_;
  std::mutex mutex_;
  std::map<i64, Copies> open_;
};

// Known answers, which a device's ops must give before they are trusted. Returns the first that is wrong, or null.
inline const char* prove(AtenDevice& device) {
  constexpr i64 OWNER = -2;
  const Unobserved unobserved;
  const Check check{};
  AppliedChecks applied;
  std::vector<at::Tensor> replacements;
  const auto ask = [&](auto values, Range range) {
    using Value = typename decltype(values)::value_type;
    const at::Tensor given = at::empty({int64_t(values.size())}, c10::CppTypeToScalarType<Value>::value);
    std::copy(values.begin(), values.end(), given.mutable_data_ptr<Value>());
    applied.clear();
    add(applied, check, given.to(device.device()), range, NONE, NONE);
    const at::Tensor found = replaced(applied[0].bound, applied[0].tensor).cpu();
    std::copy_n(found.const_data_ptr<Value>(), values.size(), values.begin());
    return values;
  };
  using Ids = std::array<int64_t, 4>;
  using Floats = std::array<float, 3>;
  constexpr int64_t WIDE = (int64_t(1) << 32) + 1;  // a device that narrows it would take it for 1

  if (ask(Ids{0, 2, 1, 2}, {0, 3}) != Ids{0, 2, 1, 2} || !device.holds_now(applied)) return "valid ids";
  Range offsets{0, 9};
  offsets.part = OFFSET_STEPS;
  offsets.from_zero = true;
  if (ask(Ids{1, 2, 4, 9}, offsets) != Ids{0, 1, 3, 7} || ask(Ids{0, 4, 3, 5}, offsets) != Ids{}) return "offsets";
  Range labels{0, 3};
  labels.ignores = true;
  labels.ignore = -100;
  if (ask(Ids{-100, WIDE, -1, 1}, labels) != Ids{-100, 2, 0, 1}) return "the replacements of ids";
  device.check_later(device.current_stream(), applied, OWNER, false);
  if (ask(Floats{NAN, -1, 2}, {0, 1, 0.5, false, true}) != Floats{0.5, 0, 1}) return "the replacements of floats";
  if (ask(Floats{NAN, INFINITY, 2}, {0, INFINITY, 1}) != Floats{1, 1, 2}) return "the replacements of floats";
  device.check_later(device.current_stream(), applied, OWNER, true);
  Fault faults[2] = {};
  device.recycle(device.collect(OWNER, faults));
  if (faults[0].count != 2 || faults[0].offset != 1 || faults[0].value != WIDE) return "ids out of range";
  return faults[1].count == 2 && faults[1].offset == 0 ? nullptr : "floats";
}

}  // namespace safeops
