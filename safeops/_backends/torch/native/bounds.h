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

// A rule's range. An integer's is half-open. A float's starts at 0 or at minus infinity, and never holds NaN.
struct Range {
  double low, high, stand_in;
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

// The bits of the least float that is above `limit`, or not below it. The limit is 0, or at least a half.
inline i64 bits_from(Format format, double limit, bool above) {
  const i64 infinity = i64(2 * format.bias + 1) << format.fraction_bits;
  if (limit == 0) return above;
  if (std::isinf(limit)) return infinity + above;
  const int exponent = std::ilogb(limit);
  const double fraction = std::ldexp(std::ldexp(limit, -exponent) - 1, format.fraction_bits);
  const i64 steps = above ? i64(std::floor(fraction)) + 1 : i64(std::ceil(fraction));
  return std::min((i64(exponent + format.bias) << format.fraction_bits) + steps, infinity);
}

inline void set_range(Bound& bound, const Range& range) {
  const Format format = format_of(bound.type);
  bound.keep = -1;
  if (!format.fraction_bits) {
    bound.low = i64(range.low) + range.low_is_open;
    bound.high = range.high >= 0x1p63 ? INT64_MAX : i64(range.high) + range.high_is_closed;
    bound.ignore = range.ignores ? range.ignore : bound.low;
    bound.stand_in = i64(range.stand_in);
    return;
  }
  const i64 minus_zero = INT64_MIN >> (64 - 8 * format.width);
  if (range.low < 0) bound.keep = ~minus_zero;
  bound.low = range.low == 0 && range.low_is_open;
  bound.high = bits_from(format, range.high, range.high_is_closed);
  bound.ignore = bound.low ? bound.low : minus_zero;
  bound.stand_in = bits_from(format, range.stand_in, false);
}

// Values that an expanded view only repeats are tested once.
inline Bound make_bound(const View& view, const Range& range) {
  Bound bound{};
  bound.values = view.data;
  bound.type = view.type;
  bound.width = format_of(view.type).width;
  bound.dims = bound.facts.dims = view.dims;
  bound.dense = true;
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
  const i64 keep = bound.keep, ignore = bound.ignore;
  bool bad = bound.from_zero && values[0] != 0;
  // With no branch, these loops run at the speed of memory.
  for (i64 at = 0; at < count; at++) {
    const i64 value = values[at * stride];
    bad |= (uint64_t(value & keep) - low >= span) & (value != ignore);
  }
  for (i64 at = 1; bound.rising && at < count; at++) bad |= values[at * stride] < values[(at - 1) * stride];
  return !bad;
}

inline bool holds_on_host(const Bound& bound) {
  if (bound.width == 8) return all_fit(bound, static_cast<const int64_t*>(bound.values), 0);
  if (bound.width == 4) return all_fit(bound, static_cast<const int32_t*>(bound.values), 0);
  if (bound.width == 2) return all_fit(bound, static_cast<const int16_t*>(bound.values), 0);
  return all_fit(bound, static_cast<const uint8_t*>(bound.values), 0);
}

}  // namespace safeops
