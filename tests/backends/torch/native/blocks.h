// Runs the real kernel source on the host. Each of a block's threads is a fiber, which gives way at a barrier.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <vector>

struct Coordinates {
  unsigned x, y;
};
static Coordinates threadIdx, blockIdx, gridDim;
static int __syncthreads_or(int mine);
static void __syncthreads() { __syncthreads_or(0); }
static void __threadfence_system() {}
static int atomicCAS(int* at, int expected, int value) { return __sync_val_compare_and_swap(at, expected, value); }
static void atomicAdd(unsigned long long* at, unsigned long long value) { *at += value; }
static void atomicMin(unsigned long long* at, unsigned long long value) { *at = std::min(*at, value); }
static void atomicMax(long long* at, long long value) { *at = std::max(*at, value); }
#define __CUDACC__
#define __device__ static
#define __forceinline__ inline
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
#include "check.cu"

namespace blocks {

struct Fiber {
  jmp_buf place;
  bool finished;
  char stack[16 << 10];
};
static Fiber fibers[THREADS];
static jmp_buf scheduler;
static const Launch* running;
static int votes, verdict;

static void give_way() {
  if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

static void work() {
  for (;;) {
    give_way();
    check(*running);
    fibers[threadIdx.x].finished = true;
  }
}

static void start_fibers() {
  static ucontext_t context;
  for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) {
    getcontext(&context);
    context.uc_stack = {fibers[threadIdx.x].stack, 0, sizeof(Fiber::stack)};
    makecontext(&context, work, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

__attribute__((noinline)) static void resume(unsigned thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].place, 1);
}

// False if some threads of a block left while others waited at a barrier, which CUDA leaves undefined.
static bool run(const Launch& launch, unsigned columns, unsigned rows) {
  static unsigned launches = (start_fibers(), 0);
  const bool backwards = launches++ % 2;  // the answer must not depend on the order of blocks or of threads
  running = &launch;
  gridDim = {columns, rows};
  bool uniform = true;
  for (unsigned turn = 0; turn < columns * rows; turn++) {
    const unsigned block = backwards ? columns * rows - 1 - turn : turn;
    blockIdx = {block % columns, block / columns};
    for (Fiber& fiber : fibers) fiber.finished = false;
    for (unsigned finished = 0; finished < THREADS;) {
      for (unsigned thread = 0; thread < THREADS; thread++) {
        const unsigned next = backwards ? THREADS - 1 - thread : thread;
        if (fibers[next].finished) continue;
        resume(next);
        finished += fibers[next].finished;
      }
      uniform &= finished == 0 || finished == THREADS;
      verdict = votes, votes = 0;
    }
  }
  return uniform;
}

}  // namespace blocks

static int __syncthreads_or(int mine) {
  blocks::votes |= mine;
  blocks::give_way();
  return blocks::verdict;
}
