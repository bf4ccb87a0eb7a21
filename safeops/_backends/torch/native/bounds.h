// A rule on some memory, as the kernel takes it, and the same test on the host. Nothing here knows torch.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "check.cu"

namespace safeops {

// A tensor's memory. Its type is a letter of Python's `struct`, or 'g' for bfloat16.
struct View {
  const void* data;
  i64 type, dims, size[DIMS], stride[DIMS];
};

enum Part { WHOLE, FIRST_OFFSET, OFFSET_STEPS };

// A rule's range, which never holds NaN.
struct Range {
  double low, high, replacement;
  i64 low_is_open, high_is_closed, ignores, ignore, part, first_column, from_zero;
};

struct Format {
  int width, fraction_bits, bias;
};

inline Format format_of(i64 type) {
  switch (type) {
    case 'q': return {8, 0, 0};
    case 'i': return {4, 0, 0};
    case 'd': return {8, 52, 1023};
    case 'f': return {4, 23, 127};
    case 'e': return {2, 10, 15};
    case 'g': return {2, 7, 127};
    default: return {1, 0, 0};
  }
}

enum Rounding { DOWN, UP, NEAREST };

// The rank of a number, once it is rounded to the format.
inline i64 rank_in(Format format, double number, Rounding rounding) {
  const auto rounded = [&](double exact) {
    return rounding == DOWN ? std::floor(exact) : rounding == UP ? std::ceil(exact) : std::nearbyint(exact);
  };
  if (!format.fraction_bits) return number >= 0x1p63 ? INT64_MAX : number <= -0x1p63 ? INT64_MIN : i64(rounded(number));
  const i64 infinity = i64(2 * format.bias + 1) << format.fraction_bits, sign = number < 0 ? -1 : 1;
  if (number == 0) return 0;
  const int exponent = std::max(std::ilogb(number), 1 - format.bias);
  if (exponent > format.bias) return sign * infinity;
  const i64 binade = i64(exponent + format.bias - 1) << format.fraction_bits;
  return sign * binade + i64(rounded(std::ldexp(number, format.fraction_bits - exponent)));
}

inline double number_of(Format format, i64 rank) {
  const i64 one = i64(1) << format.fraction_bits, exponent = std::abs(rank) / one, fraction = std::abs(rank) % one;
  if (exponent > 2 * format.bias) return std::copysign(INFINITY, rank);
  const int scale = std::max<int>(exponent, 1) - format.bias - format.fraction_bits;
  return std::copysign(std::ldexp(exponent ? one + fraction : fraction, scale), rank);
}

inline i64 bits_of(i64 rank, i64 magnitude) { return magnitude && rank < 0 ? -rank | ~magnitude : rank; }

inline void set_range(Bound& bound, const Range& range) {
  const Format format = format_of(bound.type);
  // A closed end is compared as NumPy compares it: in the values' own type, which for bfloat16 is float32.
  const auto closed_end = [&](double end, Rounding inwards) {
    if (bound.type == 'g') return rank_in(format, float(end), inwards);
    return rank_in(format, end, format.fraction_bits ? NEAREST : inwards);
  };
  const auto next = [](i64 rank) { return rank + (rank < INT64_MAX); };
  bound.low = range.low_is_open ? next(rank_in(format, range.low, DOWN)) : closed_end(range.low, UP);
  bound.high = range.high_is_closed ? next(closed_end(range.high, DOWN)) : rank_in(format, range.high, UP);
  bound.magnitude = format.fraction_bits ? INT64_MAX >> (64 - 8 * format.width) : 0;
  bound.ignore = range.ignores ? range.ignore : bits_of(bound.low, bound.magnitude);
  const i64 replacement = std::max(bound.low, std::min(rank_in(format, range.replacement, NEAREST), bound.high - 1));
  bound.replacement = bits_of(replacement, bound.magnitude);
  bound.infinity = format.fraction_bits ? i64(2 * format.bias + 1) << format.fraction_bits : 0;
  const bool takes_nearest = !format.fraction_bits || (!range.low_is_open && range.high_is_closed);
  bound.below = takes_nearest ? bits_of(bound.low, bound.magnitude) : bound.replacement;
  bound.above = takes_nearest ? bits_of(bound.high - 1, bound.magnitude) : bound.replacement;
}

// Values that an expanded view only repeats are tested once.
inline Bound make_bound(const View& view, const Range& range) {
  Bound bound{};
  bound.values = view.data;
  bound.type = view.type;
  bound.width = format_of(view.type).width;
  bound.dims = bound.facts.dims = view.dims;
  bound.dense = bound.replacements_dense = true;
  bound.count = 1;
  for (int dim = view.dims - 1; dim >= 0; dim--) {
    const i64 size = range.part == FIRST_OFFSET ? 1 : view.size[dim];
    const bool repeats = size > 1 && !view.stride[dim] && range.part == WHOLE && !range.first_column;
    bound.facts.size[dim] = size;
    bound.facts.repeats |= i64(repeats) << dim;
    bound.size[dim] = repeats ? 1 : size;
    bound.stride[dim] = view.stride[dim];
    if (bound.size[dim] > 1 && view.stride[dim] != bound.count) bound.dense = false;
    bound.count *= bound.size[dim];
  }
  if (range.part == OFFSET_STEPS) {
    bound.rising = true;
    bound.from_zero = range.from_zero;
    bound.facts.size[0]--;
  }
  if (range.first_column) bound.period = view.size[--bound.facts.dims];
  set_range(bound, range);
  return bound;
}

// Point the bound at a dense copy of its values.
inline void move_bound(Bound& bound, const void* copy) {
  bound.values = copy;
  bound.dense = true;
  for (i64 dim = bound.dims - 1, stride = 1; dim >= 0; stride *= bound.size[dim--]) bound.stride[dim] = stride;
}

// A quick test of dense values, which the compiler can do several at a time: a value outside the range makes one of
// the differences negative. It knows nothing of `ignore` or of floats below zero, so false only means "look closer".
template <typename Value>
bool clearly_fit(const Bound& bound, const Value* values) {
  const uint64_t low = bound.low, last = bound.high - 1;
  if (!bound.dense || bound.period > 1 || i64(last - low) < 0 || (bound.magnitude && bound.low < 0)) return false;
  uint64_t signs = 0;
  for (i64 at = 0; at < bound.count; at++) signs |= (values[at] - low) | (last - values[at]);
  if (bound.rising)
    for (i64 at = 1; at < bound.count; at++) signs |= uint64_t(values[at]) - values[at - 1];
  return i64(signs) >= 0 && !(bound.from_zero && values[0]);
}

template <typename Value>
bool all_fit(const Bound& bound, const Value* values, int dim) {
  const bool last = (bound.dense && bound.period < 2) || dim >= bound.dims - 1;
  if (!last) {
    for (i64 row = 0; row < bound.size[dim]; row++)
      if (!all_fit(bound, values + row * bound.stride[dim], dim + 1)) return false;
    return true;
  }
  const i64 count = bound.period > 1 ? 1 : bound.dense ? bound.count : bound.size[dim];
  const i64 stride = bound.dense ? 1 : bound.stride[dim];
  const uint64_t low = bound.low, span = uint64_t(bound.high) - low;
  const i64 magnitude = bound.magnitude, ignore = bound.ignore;
  bool bad = bound.from_zero && values[0] != 0;
  for (i64 at = 0; at < count; at++) {
    const i64 value = values[at * stride];
    bad |= (uint64_t(rank_of(value, magnitude)) - low >= span) & (value != ignore);
  }
  for (i64 at = 1; bound.rising && at < count; at++) bad |= values[at * stride] < values[(at - 1) * stride];
  return !bad;
}

inline bool holds_on_host(const Bound& bound) {
  const auto holds = [&](const auto* values) { return clearly_fit(bound, values) || all_fit(bound, values, 0); };
  if (bound.width == 8) return holds(static_cast<const int64_t*>(bound.values));
  if (bound.width == 4) return holds(static_cast<const int32_t*>(bound.values));
  if (bound.width == 2) return holds(static_cast<const int16_t*>(bound.values));
  return holds(static_cast<const uint8_t*>(bound.values));
}

// The fault that the kernel would write for a bound that does not hold.
inline void find_on_host(const Bound& bound, Fault& fault) {
  i64 count = 0, first = 0, largest = INT64_MIN;
  for (i64 position = 0; position < bound.count; position++) {
    const i64 value = load(bound, position);
    if (fits(bound, position, value)) continue;
    if (!count++) first = position;
    largest = std::max(largest, value);
  }
  write_fault(&fault, bound, count, first, largest);
  fault.ready = true;
}

}  // namespace safeops
