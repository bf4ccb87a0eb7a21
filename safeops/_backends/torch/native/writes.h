// Makes a write with a bad index do nothing. intercept/writes.py does so for the rarer forms.
//
// If any index is bad, all of them become 0, and the values become those that are already at 0. That place is a view of
// the target, so choosing the values is one launch. A write that adds gets zeros instead.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/scalar_tensor.h>

#include <cstring>

#include "aten.h"

namespace safeops {

inline at::Tensor without_repeats(const at::Tensor& tensor) {
  std::vector<int64_t> sizes = tensor.sizes().vec();
  for (int64_t dim = 0; dim < tensor.dim(); dim++)
    if (!tensor.stride(dim) && sizes[dim]) sizes[dim] = 1;
  return tensor.sizes() == c10::IntArrayRef(sizes) ? tensor : tensor.as_strided(sizes, tensor.strides());
}

class Writing {
 public:
  Writing() = default;
  Writing(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
    const std::string& name = op.schema().name();
    if (name == "aten::index_put_" || name == "aten::_index_put_impl_") form_ = SUBSCRIPT, adds_ = arguments[3].toBool();
    else if (name == "aten::put_") form_ = FLAT, adds_ = arguments[3].toBool();
    else if (name == "aten::scatter_" && arguments.size() == 4) form_ = ELEMENTS;
    else if (name == "aten::scatter_add_") form_ = ELEMENTS, adds_ = true;
    else if (name == "aten::index_add_") form_ = SLICES, adds_ = true;
    else if (name == "aten::index_copy_") form_ = SLICES;
    else if (name == "aten::index_fill_") form_ = FILL;
    else return;
    const at::Tensor& target = arguments[0].toTensor();
    const c10::IValue& values = arguments[position()];
    bool is_plain = target.dim() && !target.is_cpu() && (!values.isTensor() || values.toTensor().dtype() == target.dtype());
    for (const at::Tensor& index : indices(arguments.data())) is_plain &= !index.is_cpu() && !is_mask(index);
    if (!is_plain) form_ = FOR_PYTHON;
  }

  bool is_for_python() const { return form_ == FOR_PYTHON; }

  // Asks the check's own launch to zero the indices and to say whether they were valid. One block does all of that,
  // so a large write is left to `cancel_if_bad`.
  Cancel for_kernel(const AppliedChecks& applied, const c10::IValue* arguments) {
    const auto is_large = [](const AppliedCheck& each) { return each.bound.count > AtenDevice::SMALL; };
    if (applied.size() > BOUNDS || std::any_of(applied.begin(), applied.end(), is_large)) return {};
    const Unobserved unobserved;
    const at::TensorOptions options = arguments[0].toTensor().options();
    Cancel cancel{};
    if (const auto number = number_of(arguments)) {
      const at::Tensor on_host = at::empty({}, options.device(at::kCPU));
      try {
        on_host.fill_(*number);
      } catch (const std::exception&) {  // it does not fit the target's type, which torch will say
        return {};
      }
      std::memcpy(cancel.bytes, on_host.const_data_ptr(), cancel.width = on_host.element_size());
      cancel.number = static_cast<unsigned char*>((number_ = at::empty({}, options)).mutable_data_ptr());
    }
    cancel.valid = (valid_ = at::empty({}, options.dtype(at::kBool))).mutable_data_ptr<bool>();
    return cancel;
  }

  // Changes the values among `arguments`. True if it has made the write itself, since the op takes a single number.
  bool cancel_if_bad(c10::ArrayRef<c10::IValue> given, c10::IValue* arguments) {
    const Unobserved unobserved;
    if (!valid_.defined() && !compare(given.data(), arguments)) return false;
    at::Tensor target = arguments[0].toTensor();
    c10::IValue& values = arguments[position()];
    if (const auto number = number_of(arguments); number && !number_.defined()) number_ = at::scalar_tensor(*number, target.options());
    at::Tensor wanted = values.isTensor() ? values.toTensor() : number_;
    if (adds_) return values = at::where(valid_, wanted, number_), false;
    if (form_ == SUBSCRIPT) return values = at::where(valid_, wanted, at_origin(target, arguments[1].toListRef())), false;
    if (form_ == FLAT) return values = at::where(valid_, wanted, target.as_strided({}, {})), false;
    const int64_t dim = c10::maybe_wrap_dim(arguments[1].toInt(), target.dim());
    const at::Tensor& index = arguments[2].toTensor();
    at::Tensor there = target.narrow(dim, 0, 1);
    if (form_ == FILL) {
      TORCH_CHECK(index.dim() < 2 && !wanted.dim());
      c10::List<std::optional<at::Tensor>> subscript;
      for (int64_t before = 0; before < dim; before++) subscript.push_back(std::nullopt);
      subscript.push_back(index.dim() ? index : index.reshape({1}));
      return target.index_put_(subscript, at::where(valid_, wanted, there)), true;
    }
    if (form_ == ELEMENTS) {  // `scatter_` ignores what lies past its index
      TORCH_CHECK(index.dim() == target.dim());
      for (int64_t each = 0; each < index.dim(); each++) {
        if (each != dim) there = there.narrow(each, 0, index.size(each));
        if (values.isTensor()) wanted = wanted.narrow(each, 0, index.size(each));
      }
      if (!values.isTensor()) return target.scatter_(dim, index, at::where(valid_, wanted, there).expand(index.sizes())), true;
    }
    values = at::where(valid_, wanted, there);
    TORCH_CHECK(values.toTensor().sizes() == wanted.sizes());  // or broadcasting would hide a malformed call
    return false;
  }

 private:
  enum Form { FOR_PYTHON, SUBSCRIPT, ELEMENTS, SLICES, FILL, FLAT };

  size_t position() const { return form_ == SUBSCRIPT || form_ == FLAT ? 2 : 3; }  // of the values

  c10::SmallVector<at::Tensor, 4> indices(const c10::IValue* arguments) const {
    const c10::IValue& given = arguments[position() - 1];
    c10::SmallVector<at::Tensor, 4> found;
    for (const c10::IValue& each : given.isList() ? given.toListRef() : c10::ArrayRef<c10::IValue>(given))
      if (each.isTensor() && each.toTensor().defined()) found.push_back(each.toTensor());
    return found;
  }

  // The one number that the choice of values needs on the device, if any.
  std::optional<c10::Scalar> number_of(const c10::IValue* arguments) const {
    if (adds_) return c10::Scalar(false);
    return arguments[position()].isTensor() ? std::nullopt : std::optional(arguments[position()].toScalar());
  }

  // Does with torch's ops what `for_kernel` asks of our kernel. False if no index was replaced.
  bool compare(const c10::IValue* given, const c10::IValue* arguments) {
    const auto before = indices(given), after = indices(arguments);
    c10::SmallVector<at::Tensor, 4> replacements;
    at::Tensor same;
    for (size_t slot = 0; slot < before.size(); slot++) {
      if (before[slot].is_same(after[slot])) continue;
      replacements.push_back(without_repeats(after[slot]));
      const at::Tensor equal = without_repeats(before[slot]).eq(replacements.back());
      same = same.defined() ? same.logical_and(equal) : equal;
    }
    if (!same.defined()) return false;
    valid_ = same.all();
    for (size_t at = 0; !adds_ && at < replacements.size(); at++) replacements[at].mul_(valid_);
    return true;
  }

  // A view that broadcasts to what `target[subscript]` would be if every index were 0.
  static at::Tensor at_origin(const at::Tensor& target, c10::ArrayRef<c10::IValue> subscript) {
    std::vector<int64_t> sizes, strides, indexed;
    int64_t index_dims = 0;
    for (size_t dim = 0; dim < size_t(target.dim()); dim++) {
      if (dim < subscript.size() && subscript[dim].isTensor() && subscript[dim].toTensor().defined())
        indexed.push_back(dim), index_dims = std::max(index_dims, subscript[dim].toTensor().dim());
      else sizes.push_back(target.size(dim)), strides.push_back(target.stride(dim));
    }
    const bool are_adjacent = size_t(indexed.back() - indexed.front()) < indexed.size();
    const int64_t place = are_adjacent ? indexed.front() : 0;  // of the indices' own dimensions in the result
    sizes.insert(sizes.begin() + place, index_dims, 1);
    strides.insert(strides.begin() + place, index_dims, 1);
    return target.as_strided(sizes, strides);
  }

  Form form_ = FOR_PYTHON;
  bool adds_ = false;
  at::Tensor valid_, number_;  // on the device
};

}  // namespace safeops
