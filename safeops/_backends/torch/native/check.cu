// The CUDA kernel. One launch tests a call's bounds, writes their replacements, and leaves the first fault in host memory.
//
// Every rule is a range of ranks. An integer is its own rank. A float's rank is the bits of its magnitude, with its
// sign, so ranks are in the order of the values and NaN lies beyond the infinities. The host includes this file too.
#pragma once

typedef long long i64;
enum { DIMS = 6, BOUNDS = 6, THREADS = 512 };

// What the host needs in order to word a fault; `Facts` in _core/runtime/sites.py. The kernel only copies it.
struct Facts {
  i64 order, site, low, high, dims, repeats, size[DIMS];
};

struct Bound {
  const void* values;
  void* replacements;  // where the replaced values go, or null if none are wanted
  i64 count;
  i64 low, high, ignore;  // a value fits if its rank is in [low, high), or if it is `ignore`
  i64 magnitude;  // the bits of a float but for its sign; 0 for integers
  i64 infinity;   // its rank, beyond which lies NaN
  i64 below, above, replacement;  // what replaces a value that is too small, too large, or NaN
  int width, type;  // an element's size in bytes, and a letter that tells the host how to read it
  int dims, dense, replacements_dense;  // dense memory is row-major and has no gaps
  int rising;  // the values are offsets, which never fall
  int from_zero;  // and the first of them is 0
  int period;  // above 1, the first of each row of this many values is tested, and stands for the row
  i64 size[DIMS], stride[DIMS], replacement_stride[DIMS];
  Facts facts;
};

struct Fault {
  i64 ready, count, offset, value, largest, consecutive, type;
  Facts facts;
};

// For a write, which must do nothing if any of its indices is bad. See writes.h.
struct Cancel {
  bool* valid;            // null for any other call
  unsigned char* number;  // where `bytes` go, so that a number reaches the device with no launch of its own
  i64 width;
  unsigned char bytes[16];
};

struct Launch {
  int* claimed;           // on the device; it is zeroed before the record is used again
  volatile Fault* fault;  // null for a gradient, which needs only the replacements
  Cancel cancel;
  i64 bounds;
  Bound bound[BOUNDS];
};

#if defined(__CUDACC__) || defined(__CUDACC_RTC__)
#define ON_DEVICE
#define SHARED __device__ __forceinline__
#else
#define SHARED inline
#endif

SHARED i64 rank_of(i64 bits, i64 magnitude) { return magnitude && bits < 0 ? -(bits & magnitude) : bits; }

// From a position in row-major order to an offset in memory.
SHARED i64 offset_of(const Bound& bound, const i64* stride, i64 position) {
  i64 at = 0;
  for (int dim = bound.dims - 1; dim > 0; dim--) {
    at += position % bound.size[dim] * stride[dim];
    position /= bound.size[dim];
  }
  return at + position * stride[0];
}

SHARED i64 load(const Bound& bound, i64 position) {
  const i64 at = bound.dense ? position : offset_of(bound, bound.stride, position);
  if (bound.width == 8) return ((const i64*)bound.values)[at];
  if (bound.width == 4) return ((const int*)bound.values)[at];
  if (bound.width == 2) return ((const short*)bound.values)[at];
  return ((const unsigned char*)bound.values)[at];
}

SHARED void store(const Bound& bound, i64 position, i64 value) {
  const i64 at = bound.replacements_dense ? position : offset_of(bound, bound.replacement_stride, position);
  if (bound.width == 8) ((i64*)bound.replacements)[at] = value;
  else if (bound.width == 4) ((int*)bound.replacements)[at] = value;
  else if (bound.width == 2) ((short*)bound.replacements)[at] = value;
  else ((unsigned char*)bound.replacements)[at] = value;
}

SHARED bool fits(const Bound& bound, i64 position, i64 value) {
  if (bound.period > 1 && position % bound.period) return true;
  if (bound.rising && (position ? value < load(bound, position - 1) : bound.from_zero && value != 0)) return false;
  const i64 rank = rank_of(value, bound.magnitude);
  return (rank >= bound.low && rank < bound.high) || value == bound.ignore;
}

SHARED void write_fault(volatile Fault* fault, const Bound& bound, i64 count, i64 first, i64 largest) {
  const i64 value = load(bound, first);
  const bool has_next = first + 1 < bound.count;
  const bool is_step = bound.rising && first;  // the host counts the steps between offsets
  fault->count = count;
  fault->offset = bound.period > 1 ? first / bound.period : first - is_step;
  fault->value = is_step ? value - load(bound, first - 1) : value;
  fault->largest = is_step ? fault->value : largest;
  fault->consecutive = has_next && load(bound, first + 1) - value == 1 && !fits(bound, first + 1, value + 1);
  fault->type = bound.type;
  for (unsigned word = 0; word < sizeof(Facts) / sizeof(i64); word++)
    ((volatile i64*)&fault->facts)[word] = ((const i64*)&bound.facts)[word];
}

#ifdef ON_DEVICE

// As _core/runtime/replacing.py says.
SHARED i64 replacement(const Bound& bound, i64 value) {
  if ((value & bound.magnitude) > bound.infinity) return bound.replacement;
  return rank_of(value, bound.magnitude) < bound.low ? bound.below : bound.above;
}

SHARED i64 offset_in_range(const Bound& bound, i64 position) {
  const i64 value = load(bound, position);
  return value < bound.low ? bound.low : value < bound.high ? value : bound.high - 1;
}

// One block copies all of a write's indices, or zeroes them all if any is bad.
SHARED void replace_together(const Launch& launch) {
  bool bad = false;
  for (int number = 0; number < launch.bounds; number++) {
    const Bound& bound = launch.bound[number];
    for (i64 position = threadIdx.x; position < bound.count; position += THREADS) bad |= !fits(bound, position, load(bound, position));
  }
  bad = __syncthreads_or(bad);
  for (int number = 0; number < launch.bounds; number++) {
    const Bound& bound = launch.bound[number];
    for (i64 position = threadIdx.x; position < bound.count; position += THREADS) store(bound, position, bad ? 0 : load(bound, position));
  }
  if (threadIdx.x == 0) *launch.cancel.valid = !bad;
  if (threadIdx.x < launch.cancel.width) launch.cancel.number[threadIdx.x] = launch.cancel.bytes[threadIdx.x];
}

// The grid has a row of blocks for each bound, and one more for a write.
extern "C" __global__ void __launch_bounds__(THREADS) check(const Launch launch) {
  if (blockIdx.y == launch.bounds) {
    if (blockIdx.x == 0) replace_together(launch);
    return;
  }
  const Bound& own = launch.bound[blockIdx.y];
  if (own.rising && blockIdx.x) return;  // a single block, so that it can replace them all
  const i64 start = (i64)blockIdx.x * THREADS + threadIdx.x;
  const i64 step = own.rising ? THREADS : (i64)gridDim.x * THREADS;
  bool bad = false;
  for (i64 position = start; position < own.count; position += step) {
    i64 value = load(own, position);
    const i64 tested = own.period > 1 ? position - position % own.period : position;
    if (!fits(own, tested, tested == position ? value : load(own, tested))) {
      bad = true;
      value = replacement(own, value);
    }
    if (own.replacements && !launch.cancel.valid) store(own, position, value);
  }
  if (!__syncthreads_or(bad)) return;
  if (own.rising && own.replacements) {
    bool falls = false;
    for (i64 position = start; position < own.count; position += step)
      falls |= position && offset_in_range(own, position) < offset_in_range(own, position - 1);
    falls = __syncthreads_or(falls);
    const i64 shift = own.from_zero ? offset_in_range(own, 0) : 0;
    for (i64 position = start; position < own.count; position += step)
      store(own, position, falls ? 0 : offset_in_range(own, position) - shift);
  }
  if (!launch.fault) return;

  // Only after a fault. One block wins the record and looks at everything again, so that the answer does not depend
  // on which block ran first.
  __shared__ int won;
  __shared__ unsigned long long count, first;
  __shared__ i64 largest;
  const i64 least = -0x7fffffffffffffffLL - 1;
  if (threadIdx.x == 0) {
    won = atomicCAS(launch.claimed, 0, 1) == 0;
    count = 0;
    first = ~0ull;
    largest = least;
  }
  __syncthreads();
  if (!won) return;
  for (int number = 0; number < launch.bounds; number++) {
    const Bound& bound = launch.bound[number];
    unsigned long long found = 0, earliest = ~0ull;
    i64 most = least;
    for (i64 position = threadIdx.x; position < bound.count; position += THREADS) {
      const i64 value = load(bound, position);
      if (fits(bound, position, value)) continue;
      if (!found++) earliest = position;
      if (value > most) most = value;
    }
    if (found) {
      atomicAdd(&count, found);
      atomicMin(&first, earliest);
      atomicMax(&largest, most);
    }
    if (!__syncthreads_or(found != 0)) continue;
    if (threadIdx.x) return;
    write_fault(launch.fault, bound, count, first, largest);
    __threadfence_system();
    launch.fault->ready = 1;
    return;
  }
}

#endif
