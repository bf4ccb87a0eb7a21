// Apply an op's declared checks to its arguments. This is `Check.bounds` of _core/checks/declarations.py, in C++.
// Whatever it cannot settle, such as a malformed call, is left to Python.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "bounds.h"

namespace safeops {

enum Measure { FIXED, ALONG, ELEMENTS, CLASSES, NUMBER, SUBSCRIPT, PARAMETER = 7 };
constexpr i64 NONE = -1;

// Arguments are named by their position, or are NONE.
struct Check {
  i64 argument, measure, of, dim, dim_at, ignore_at, rows_at, negative, offsets, replaces;
  // For a check that a user declared. `unless` has a bit for each argument that must be None.
  i64 is_declared, at_once, unless, ndim;
  Range range;  // its ends count only if the measure is FIXED, or is PARAMETER with nothing to measure
};

// A bound, with what is needed to put its replacement among the arguments and to name its rule.
struct AppliedCheck {
  Bound bound;
  const Check* check;
  at::Tensor tensor;
  i64 slot, dim;  // in a list of indices, and of the indexed tensor
  Range range;
};
using AppliedChecks = c10::SmallVector<AppliedCheck, 4>;

// The sizes of its tensor, with 1 for each dimension that only repeats.
inline c10::IntArrayRef stored_sizes(const AppliedCheck& applied) {
  const Bound& bound = applied.bound;
  return bound.facts.repeats ? c10::IntArrayRef(reinterpret_cast<const int64_t*>(bound.size), bound.dims) : applied.tensor.sizes();
}

inline char letter_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kLong: return 'q';
    case at::kInt: return 'i';
    case at::kByte: return 'B';
    case at::kDouble: return 'd';
    case at::kFloat: return 'f';
    case at::kHalf: return 'e';
    case at::kBFloat16: return 'g';
    default: return 0;
  }
}

inline bool is_integer(const at::Tensor& tensor) { return letter_of(tensor) && !tensor.is_floating_point(); }

inline bool is_mask(const at::Tensor& tensor) { return tensor.scalar_type() == at::kBool || tensor.scalar_type() == at::kByte; }

inline bool add(AppliedChecks& found, const Check& check, const at::Tensor& tensor, const Range& range, i64 slot, i64 dim,
                const at::TensorBase* seen_as = nullptr) {
  if (!tensor.numel()) return true;
  const at::TensorBase& shown = seen_as ? *seen_as : tensor;
  if (shown.dim() > DIMS || !letter_of(tensor)) return false;
  View view{shown.const_data_ptr(), letter_of(tensor), shown.dim()};
  std::copy(shown.sizes().begin(), shown.sizes().end(), view.size);
  std::copy(shown.strides().begin(), shown.strides().end(), view.stride);
  found.push_back({make_bound(view, range), &check, tensor, slot, dim, range});
  return found.back().bound.low < found.back().bound.high;  // in an empty range, nothing can replace a bad value
}

inline bool add_subscript(AppliedChecks& found, const Check& check, const at::Tensor& indexed, const c10::IValue& list) {
  if (!indexed.numel()) return true;
  const size_t before = found.size();
  i64 slot = 0, dim = 0;
  for (const c10::IValue& item : list.toListRef()) {
    const at::Tensor* index = item.isTensor() && item.toTensor().defined() ? &item.toTensor() : nullptr;
    const bool masks = index && is_mask(*index);
    if (index && !masks && is_integer(*index)) {
      if (!index->numel()) {  // it broadcasts the others away
        found.erase(found.begin() + before, found.end());
        return true;
      }
      if (dim >= indexed.dim()) return false;
      const double size = indexed.size(dim);
      if (!add(found, check, *index, {-size, size}, slot, dim)) return false;
    }
    dim += masks ? index->dim() : 1;
    slot++;
  }
  return true;
}

inline bool add_offsets(AppliedChecks& found, const Check& check, const at::Tensor& offsets, double ids) {
  if (offsets.dim() != 1) return false;
  for (Part part : {WHOLE, FIRST_OFFSET, OFFSET_STEPS}) {
    Range range{0, part == FIRST_OFFSET ? 1 : ids + 1};
    range.part = part;
    range.from_zero = check.range.from_zero;
    if (part == FIRST_OFFSET && !range.from_zero) continue;
    if (part != OFFSET_STEPS && offsets.is_cpu()) continue;  // the last tests all three, and Python will say which failed
    if (!add(found, check, offsets, range, NONE, NONE)) return false;
  }
  return true;
}

// The table that `flat` is a view of, if it has `rows` rows.
inline const at::TensorBase* unflattened(const at::Tensor& flat, i64 rows) {
  if (!flat.is_view() || !flat.is_contiguous()) return nullptr;
  const at::TensorBase& table = flat._base();
  const bool fits = table.dim() == 2 && table.size(0) == rows && table.numel() == flat.numel();
  return fits && table.is_contiguous() && table.dtype() == flat.dtype() ? &table : nullptr;
}

// Give a range of indices, whose end is known, its start and its ignored value.
inline bool complete(Range& range, const Check& check, const c10::IValue* arguments) {
  range.low = check.negative ? -range.high : 0;
  if (check.ignore_at != NONE) {
    if (!arguments[check.ignore_at].isInt()) return false;
    range.ignores = true;
    range.ignore = arguments[check.ignore_at].toInt();
  }
  return true;
}

// These two are the methods of `ParameterCheck`, in _core/checks/parameters.py.
inline bool applies(const Check& check, const c10::IValue* arguments) {
  const auto is_none = [&](i64 at) { return arguments[at].isNone() || (arguments[at].isTensor() && !arguments[at].toTensor().defined()); };
  if (is_none(check.argument) || (check.of != NONE && is_none(check.of))) return false;
  for (i64 at = 0; check.unless >> at; at++)
    if (check.unless >> at & 1 && !is_none(at)) return false;
  const c10::IValue& given = arguments[check.argument];
  return check.ndim == NONE || !given.isTensor() || given.toTensor().dim() == check.ndim;
}

inline bool add_declared(AppliedChecks& found, const Check& check, const c10::IValue* arguments) {
  if (!applies(check, arguments)) return true;
  if (!arguments[check.argument].isTensor()) return false;
  for (const AppliedCheck& earlier : found)  // one replacement would undo the other
    if (earlier.check->argument == check.argument) return false;
  const at::Tensor& values = arguments[check.argument].toTensor();
  Range range = check.range;
  if (check.measure == FIXED) return add(found, check, values, range, NONE, NONE);
  if (!is_integer(values)) return false;
  i64 dim = NONE;
  if (check.of != NONE && arguments[check.of].isInt()) {
    range.high = arguments[check.of].toInt();
  } else if (check.of != NONE) {
    if (!arguments[check.of].isTensor() || (check.dim_at != NONE && !arguments[check.dim_at].isInt())) return false;
    const at::Tensor& sized = arguments[check.of].toTensor();
    dim = check.dim_at == NONE ? check.dim : arguments[check.dim_at].toInt();
    if (dim < -sized.dim() || dim >= sized.dim()) return false;
    dim = (dim + sized.dim()) % sized.dim();
    range.high = sized.size(dim);
  }
  if (check.offsets) return add_offsets(found, check, values, range.high);
  return complete(range, check, arguments) && add(found, check, values, range, NONE, dim);
}

inline bool declare(AppliedChecks& found, const Check& check, const c10::IValue* arguments) {
  if (check.is_declared) return add_declared(found, check, arguments);
  const c10::IValue &given = arguments[check.argument], &other = arguments[std::max<i64>(check.of, 0)];
  if (check.measure == SUBSCRIPT) return given.isList() && add_subscript(found, check, other.toTensor(), given);
  if (!given.isTensor()) return false;
  const at::Tensor& values = given.toTensor();
  Range range = check.range;
  if (check.measure == FIXED) return values.is_floating_point() && add(found, check, values, range, NONE, NONE);
  if (range.first_column ? values.dim() != 2 || !values.is_floating_point() : !is_integer(values))
    return !range.first_column;

  i64 dim = NONE;
  if (check.measure == NUMBER) {
    if (!other.isInt()) return false;
    range.high = other.toInt() == -1 ? INFINITY : double(other.toInt());
  } else {
    const at::Tensor& sized = other.toTensor();
    const i64 dims = std::max<i64>(sized.dim(), 1);
    if (check.measure == ELEMENTS) {
      range.high = sized.numel();
    } else if (check.measure == CLASSES) {
      if (!sized.dim()) return false;
      range.high = sized.size(sized.dim() > 1);
    } else {
      dim = check.dim_at == NONE ? check.dim : arguments[check.dim_at].toInt();
      if (dim < -dims || dim >= dims) return false;
      dim = (dim + dims) % dims;
      range.high = sized.dim() ? sized.size(dim) : 1;
      if (range.high && !sized.numel()) return true;  // nothing is read from an empty slice
    }
  }
  if (check.offsets) return add_offsets(found, check, values, range.high);
  if (!complete(range, check, arguments)) return false;
  const bool may_be_flat = check.rows_at != NONE && !values.is_cpu();
  const auto* table = may_be_flat ? unflattened(values, arguments[check.rows_at].toTensor().numel()) : nullptr;
  return add(found, check, values, range, NONE, dim, table);
}

}  // namespace safeops
