// Known answers, which the kernel must give on each device before it is trusted there.
#pragma once

#include "gpu.h"

namespace safeops {

// Returns the first question that the kernel got wrong, or null.
inline const char* prove(Gpu& device) {
  constexpr i64 COUNT = 3 * THREADS, LAST = COUNT - 1;
  Gpu::Stream stream(device);
  auto* memory = static_cast<i64*>(device.host_memory((2 * COUNT + 1) * sizeof(i64)));
  Fault fault;
  auto ask = [&](auto* values, View view, Range range, const Cancel& cancel = {}) {
    view.data = values;
    Bound bound = make_bound(view, range);
    bound.replacements = memory + COUNT;
    bound.facts.site = 41;
    device.check_now(stream, &bound, 1, fault, cancel);
    return reinterpret_cast<decltype(values)>(memory + COUNT);
  };
  auto found = [&](i64 count, i64 offset, i64 value) {
    return fault.ready && fault.count == count && fault.offset == offset && fault.value == value && fault.facts.site == 41;
  };

  const View ids{nullptr, 'q', 1, {COUNT}, {1}};
  for (i64 at = 0; at < COUNT; at++) memory[at] = at;
  if (!std::equal(memory, memory + COUNT, ask(memory, ids, {0, COUNT})) || fault.ready) return "valid ids";
  auto* answer = reinterpret_cast<unsigned char*>(memory + 2 * COUNT);
  const Cancel write{reinterpret_cast<bool*>(answer), answer + 1, 1, {7}};
  std::fill_n(memory + COUNT, COUNT + 1, 0);
  if (!std::equal(memory, memory + COUNT, ask(memory, ids, {0, COUNT}, write)) || answer[0] != 1 || answer[1] != 7) return "a valid write";
  memory[THREADS + 1] = -1;
  if (ask(memory, ids, {0, COUNT}, write)[LAST] || answer[0] || !found(1, THREADS + 1, -1)) return "a refused write";
  memory[LAST] = COUNT;
  const i64* replaced = ask(memory, ids, {0, COUNT});
  if (!found(2, THREADS + 1, -1) || fault.largest != COUNT) return "ids out of range";
  if (replaced[THREADS + 1] || replaced[LAST] != LAST || replaced[LAST - 1] != LAST - 1) return "the replacements of ids";

  memory[THREADS + 1] = THREADS - 4;
  Range offsets{0, COUNT + 1};
  offsets.part = OFFSET_STEPS;
  if (ask(memory, ids, offsets)[LAST] || !found(1, THREADS, -4)) return "offsets that fall";

  auto* table = reinterpret_cast<int*>(memory);
  std::copy_n(std::initializer_list<int>{0, 9, 1, 2, 1, 0}.begin(), 6, table);
  if (ask(table, {nullptr, 'i', 2, {3, 2}, {1, 3}}, {0, 3})[1] != 2 || !found(1, 2, 9)) return "a transposed table";

  constexpr int MINUS_ZERO = INT32_MIN, ONE = 0x3f800000, HALF = 0x3f000000, NOT_A_NUMBER = 0x7fc00000;
  std::copy_n(std::initializer_list<int>{MINUS_ZERO, ONE, NOT_A_NUMBER, ONE + 1}.begin(), 4, table);
  const Range probabilities{0, 1, 0.5, false, true};
  const int* floats = ask(table, {nullptr, 'f', 1, {4}, {1}}, probabilities);
  if (floats[2] != HALF || floats[3] != ONE || !found(2, 2, NOT_A_NUMBER)) return "floats";
  std::copy_n(std::initializer_list<int>{MINUS_ZERO | HALF, MINUS_ZERO | (ONE + 1)}.begin(), 2, table);
  ask(table, {nullptr, 'f', 1, {2}, {1}}, {-1, 5, 0, false, true});
  if (!found(1, 1, MINUS_ZERO | (ONE + 1))) return "floats below zero";
  return nullptr;
}

}  // namespace safeops
