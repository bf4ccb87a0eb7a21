// Clear the host's small gradients for `skip`. A model has hundreds, and an op for each costs more than reading them.
#pragma once

#include <cstring>

#include "gate.h"

namespace safeops {

// A larger one is worth torch's threads.
constexpr size_t MOST_GRADIENT_BYTES = 1 << 21;

// Adding one to a float's exponent carries into its sign only if the exponent is all ones, as for infinity and NaN.
// So integer arithmetic tests floats of any width, many at a time.
inline bool are_finite(const char* data, size_t bytes, Format format) {
  using Words = uint64_t __attribute__((vector_size(16)));
  uint64_t ones = 0, signs = 0;
  for (int at = 0; at < 64; at += 8 * format.width) {
    ones |= uint64_t(1) << (at + format.fraction_bits);
    signs |= uint64_t(1) << (at + 8 * format.width - 1);
  }
  Words carries{};
  const auto add = [&](size_t at, size_t count) {
    Words words{};
    std::memcpy(&words, data + at, count);
    carries |= (words & (signs - ones)) + ones;
  };
  constexpr size_t LINE = 64, PAGE = 4096;
  size_t at = 0;
  for (; at + LINE <= bytes; at += LINE) {
    __builtin_prefetch(data + std::min(at + PAGE, bytes));  // the processor's own prefetching stops at each page's end
#pragma GCC unroll 4
    for (size_t part = 0; part < LINE; part += sizeof(Words)) add(at + part, sizeof(Words));
  }
  for (; at < bytes; at += sizeof(Words)) add(at, std::min(sizeof(Words), bytes - at));
  return !((carries[0] | carries[1]) & signs);
}

inline bool is_cleared(const at::Tensor& gradient) {
  if (!is_plain(gradient.key_set() - c10::autocast_dispatch_keyset) || !gradient.is_cpu()) return false;
  const Format format = format_of(letter_of(gradient));
  if (!format.fraction_bits || !gradient.is_non_overlapping_and_dense()) return false;
  const size_t start = gradient.storage_offset() * format.width, bytes = gradient.numel() * format.width;
  // FSDP frees a tensor's memory and keeps its shape.
  if (bytes > MOST_GRADIENT_BYTES || start + bytes > gradient.storage().nbytes()) return false;
  return are_finite(static_cast<const char*>(gradient.storage().data()) + start, bytes, format);
}

}  // namespace safeops
