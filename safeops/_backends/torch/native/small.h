// Read the host's small tensors for `skip`. A model has hundreds, and an op for each costs more than its memory does.
#pragma once

#include <cstring>

#include "gate.h"

namespace safeops {

constexpr size_t MOST_BYTES = 1 << 21;         // a larger tensor is worth torch's threads
constexpr size_t MOST_COPIED_BYTES = 1 << 16;  // enough for any layer's statistics

// The memory of a tensor that is small, plain, on the host and without gaps. For any other it is empty.
inline std::string_view memory_of(const at::Tensor& tensor) {
  if (!is_plain(tensor.key_set() - c10::autocast_dispatch_keyset) || !tensor.is_cpu()) return {};
  if (!letter_of(tensor) || !tensor.is_non_overlapping_and_dense()) return {};
  const size_t start = tensor.storage_offset() * tensor.itemsize(), bytes = tensor.nbytes();
  if (bytes > MOST_BYTES || start + bytes > tensor.storage().nbytes()) return {};  // FSDP frees memory, and keeps the shape
  return {static_cast<const char*>(tensor.storage().data()) + start, bytes};
}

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

inline bool has_no_bad_gradient(const at::Tensor& weight) {
  const at::Tensor& gradient = weight.unsafeGetTensorImpl()->grad();
  if (!gradient.defined()) return true;
  const std::string_view memory = memory_of(gradient);
  return !memory.empty() && gradient.is_floating_point() && are_finite(memory.data(), memory.size(), format_of(letter_of(gradient)));
}

// What a vector or a scalar was, for a copy of its memory. The type is 0 if it was not copied.
struct Copied {
  i64 type, dims, count;
};

inline Copied append(std::string& copies, const at::Tensor& tensor) {
  const std::string_view memory = memory_of(tensor);
  if (memory.empty() || tensor.dim() > 1 || memory.size() > MOST_COPIED_BYTES) return {};
  copies += memory;
  return {letter_of(tensor), tensor.dim(), tensor.numel()};
}

}  // namespace safeops
