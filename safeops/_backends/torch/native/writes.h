// Makes a write with a bad index do nothing, as intercept/writes.py does. That has the rarer forms too.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "aten.h"

namespace safeops {

enum class Write { FOR_PYTHON, SUBSCRIPT, ELEMENTS, SLICES, FILL, FLAT };

struct Writing {
  Write form = Write::FOR_PYTHON;
  bool adds = false;

  Writing() = default;
  Writing(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
    const std::string& name = op.schema().name();
    if (name == "aten::index_put_" || name == "aten::_index_put_impl_") form = Write::SUBSCRIPT, adds = arguments[3].toBool();
    else if (name == "aten::put_") form = Write::FLAT, adds = arguments[3].toBool();
    else if (name == "aten::scatter_" && arguments.size() == 4) form = Write::ELEMENTS;
    else if (name == "aten::scatter_add_") form = Write::ELEMENTS, adds = true;
    else if (name == "aten::index_add_") form = Write::SLICES, adds = true;
    else if (name == "aten::index_copy_") form = Write::SLICES;
    else if (name == "aten::index_fill_") form = Write::FILL;
    const at::Tensor& target = arguments[0].toTensor();
    if (form == Write::FOR_PYTHON) return;
    const c10::IValue& values = arguments[position()];
    if (!target.dim() || target.is_cpu() || (values.isTensor() && values.toTensor().scalar_type() != target.scalar_type()))
      form = Write::FOR_PYTHON;
  }

  size_t position() const { return form == Write::SUBSCRIPT || form == Write::FLAT ? 2 : 3; }  // of the values
};

inline at::Tensor without_repeats(const at::Tensor& tensor) {
  std::vector<int64_t> sizes = tensor.sizes().vec();
  for (int64_t dim = 0; dim < tensor.dim(); dim++)
    if (!tensor.stride(dim) && sizes[dim]) sizes[dim] = 1;
  return tensor.sizes() == c10::IntArrayRef(sizes) ? tensor : tensor.as_strided(sizes, tensor.strides());
}

// Narrows `valid` to the case that each index equals its replacement. It stays undefined if none was replaced.
inline void compare(const c10::IValue& given, const c10::IValue& replaced, at::Tensor& valid) {
  if (given.isList()) {
    for (size_t slot = 0; slot < given.toListRef().size(); slot++) compare(given.toListRef()[slot], replaced.toListRef()[slot], valid);
  } else if (given.isTensor() && !given.toTensor().is_same(replaced.toTensor())) {
    const at::Tensor same = without_repeats(given.toTensor()).eq(without_repeats(replaced.toTensor())).all();
    valid = valid.defined() ? valid.logical_and(same) : same;
  }
}

// Changes the values among `arguments`. True if it has made the write itself, since the op takes a single number.
inline bool cancel_if_bad(const Writing& writing, c10::ArrayRef<c10::IValue> given, c10::IValue* arguments) {
  const Unobserved unobserved;
  const size_t position = writing.position();
  at::Tensor valid, target = arguments[0].toTensor();
  compare(given[position - 1], arguments[position - 1], valid);
  if (!valid.defined()) return false;
  c10::IValue& values = arguments[position];
  if (writing.adds) {
    values = at::where(valid, values.toTensor(), false);
  } else if (writing.form == Write::SUBSCRIPT) {
    values = at::where(valid, values.toTensor(), target.index(arguments[1].to<c10::List<std::optional<at::Tensor>>>()));
  } else if (writing.form == Write::FLAT) {
    values = at::where(valid, values.toTensor(), target.take(arguments[1].toTensor()).reshape(values.toTensor().sizes()));
  } else {
    const int64_t dim = c10::maybe_wrap_dim(arguments[1].toInt(), target.dim());
    const at::Tensor& index = arguments[2].toTensor();
    if (writing.form == Write::FILL) {
      c10::List<std::optional<at::Tensor>> indices;
      for (int64_t before = 0; before < dim; before++) indices.push_back(std::nullopt);
      indices.push_back(index.dim() ? index : index.reshape({1}));
      at::Tensor there = target.index(indices);
      target.index_put_(indices, values.isTensor() ? there.masked_fill_(valid, values.toTensor()) : there.masked_fill_(valid, values.toScalar()));
      return true;
    }
    at::Tensor there = writing.form == Write::SLICES ? target.index_select(dim, index) : target.gather(dim, index);
    if (!values.isTensor()) {
      target.scatter_(dim, index, there.masked_fill_(valid, values.toScalar()));
      return true;
    }
    at::Tensor wanted = values.toTensor();
    if (writing.form == Write::ELEMENTS) {  // `scatter_` ignores what lies past its index
      for (int64_t each = 0; each < there.dim(); each++) wanted = wanted.narrow(each, 0, there.size(each));
    }
    TORCH_CHECK(wanted.sizes() == there.sizes());
    values = at::where(valid, wanted, there);
  }
  return false;
}

}  // namespace safeops
