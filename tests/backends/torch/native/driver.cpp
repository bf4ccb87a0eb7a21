// A stand-in for libcuda with two devices, declared by NVIDIA's own header and following its documented rules.
//
// Each stream is a queue, and nothing in it happens until the host waits for it: no fill, no claim of a record, no write
// to host memory and no event. The simulated device runs its own ops at once, so a kernel reads its values and writes
// its stand-ins as it is launched, which is where stream order puts them among those ops.
//
// The rules for captures are those under cuThreadExchangeStreamCaptureMode in cuda.h, and under "Prohibited and
// Unhandled Operations" in the CUDA programming guide.
#include <cuda.h>

#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "blocks.h"

struct Capture {
  CUstreamCaptureMode mode;
  std::thread::id thread;
};
struct CUstream_st {
  CUcontext context;
  std::deque<std::function<void()>> queue;
  std::optional<Capture> capture;

  void run_one() {
    const auto work = std::move(queue.front());
    queue.pop_front();
    work();
  }
};
struct CUfunc_st {
  CUcontext context;
};
struct CUctx_st {
  CUstream_st legacy{this};
  CUfunc_st kernel{this};
  std::vector<CUstream> streams{&legacy};
};
struct CUevent_st {
  CUcontext context;
  CUstream stream = nullptr;
  long recorded = 0, passed = 0;
  bool captured = false;  // it was last recorded during a capture
};

// For the tests to read and set.
struct Panel {
  long launches, refusals;
  long spoil;               // the kernel finds nothing
  int (*on_wait)();         // the simulated device's sync; not 0 if that has faulted
  void (*on_capture)(long);  // gives a captured launch its place in the graph; `run_captured` takes the number
} panel;

static std::recursive_mutex mutex;
static CUctx_st contexts[2];
static thread_local CUstreamCaptureMode own_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
static thread_local CUcontext current;
static thread_local CUstream current_streams[2];

#define LOCK std::lock_guard<std::recursive_mutex> lock(mutex)
#define REQUIRE(condition, error) \
  if (!(condition)) return panel.refusals++, error
#define IN_CONTEXT \
  LOCK;            \
  REQUIRE(current, CUDA_ERROR_INVALID_CONTEXT)
#define POTENTIALLY_UNSAFE REQUIRE(!forbids_unsafe_calls(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)

static bool forbids_unsafe_calls() {
  for (const CUctx_st& context : contexts)
    for (CUstream stream : context.streams) {
      if (!stream->capture || stream->capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
      if (own_mode != CU_STREAM_CAPTURE_MODE_RELAXED && stream->capture->thread == std::this_thread::get_id()) return true;
      if (own_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && stream->capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL) return true;
    }
  return false;
}

static CUstream resolved(CUstream stream) { return stream ? stream : &current->legacy; }

static void drain(CUstream stream) {
  while (!stream->queue.empty()) stream->run_one();
}

// The callback takes the GIL, so the lock is not held meanwhile.
template <typename Work>
static CUresult wait(const Work& work) {
  {
    IN_CONTEXT;
    POTENTIALLY_UNSAFE;
    if (const CUresult error = work()) return error;
  }
  return panel.on_wait && panel.on_wait() ? CUDA_ERROR_ASSERT : CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  REQUIRE(ordinal == 0 || ordinal == 1, CUDA_ERROR_INVALID_DEVICE);
  return *device = ordinal, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const bool major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  REQUIRE(major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, CUDA_ERROR_INVALID_VALUE);
  return *value = major ? 9 : 0, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return *context = &contexts[device], CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) { return std::swap(*mode, own_mode), CUDA_SUCCESS; }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  IN_CONTEXT;
  POTENTIALLY_UNSAFE;
  REQUIRE(!std::memcmp(image, "\177ELF", 4), CUDA_ERROR_INVALID_IMAGE);
  return *module = reinterpret_cast<CUmodule>(current), CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  REQUIRE(!std::strcmp(name, "check"), CUDA_ERROR_NOT_FOUND);
  return *function = &reinterpret_cast<CUcontext>(module)->kernel, CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned) {
  IN_CONTEXT;
  POTENTIALLY_UNSAFE;
  return *memory = std::memset(std::malloc(bytes), 0x5a, bytes), CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* memory, size_t bytes) { return cuMemHostAlloc(reinterpret_cast<void**>(memory), bytes, 0); }

CUresult cuMemsetD32Async(CUdeviceptr memory, unsigned value, size_t count, CUstream stream) {
  IN_CONTEXT;
  REQUIRE(!resolved(stream)->capture, CUDA_ERROR_NOT_SUPPORTED);  // CUDA would capture it, which is not modelled
  resolved(stream)->queue.push_back([=] { std::fill_n(reinterpret_cast<unsigned*>(memory), count, value); });
  return CUDA_SUCCESS;
}

struct Node {
  Launch launch;  // a graph keeps a copy of the parameters
  unsigned columns, rows;
};
static std::vector<Node> captured;

// The kernel runs on a record of its own. What it did there happens to the real one when the stream gets that far.
static bool run(Node node, CUstream stream) {
  Fault written{};
  int won = 0;
  Fault* host = const_cast<Fault*>(std::exchange(node.launch.fault, node.launch.fault ? &written : nullptr));
  int* claimed = std::exchange(node.launch.claimed, &won);
  if (!blocks::run(node.launch, node.columns, node.rows)) return false;
  stream->queue.push_back([=] {
    if (won && atomicCAS(claimed, 0, 1) == 0) *host = written;
  });
  return true;
}

CUresult cuLaunchKernel(CUfunction function, unsigned columns, unsigned rows, unsigned layers, unsigned threads, unsigned,
                        unsigned, unsigned, CUstream stream, void** parameters, void**) {
  static_assert(sizeof(Launch) <= 4096, "the limit on a kernel's parameters");
  IN_CONTEXT;
  stream = resolved(stream);
  REQUIRE(function->context == current && stream->context == current, CUDA_ERROR_INVALID_HANDLE);
  REQUIRE(columns && rows && layers == 1 && threads == THREADS, CUDA_ERROR_INVALID_VALUE);
  panel.launches++;
  if (panel.spoil) return CUDA_SUCCESS;
  Node node{*static_cast<Launch*>(parameters[0]), columns, rows};
  if (stream->capture) {
    captured.push_back(node);
    panel.on_capture(captured.size() - 1);
    node.launch.fault = nullptr;  // the simulated ops behind it run even now, and need its stand-ins
  }
  REQUIRE(run(node, stream), CUDA_ERROR_LAUNCH_FAILED);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  IN_CONTEXT;
  return *status = resolved(stream)->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  return wait([&] {
    REQUIRE(!resolved(stream)->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return drain(resolved(stream)), CUDA_SUCCESS;
  });
}

CUresult cuCtxSynchronize() {
  return wait([] {
    for (CUstream stream : current->streams) REQUIRE(!stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return std::for_each(current->streams.begin(), current->streams.end(), drain), CUDA_SUCCESS;
  });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  IN_CONTEXT;
  return *event = new CUevent_st{current}, CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  IN_CONTEXT;
  stream = resolved(stream);
  REQUIRE(event->context == stream->context, CUDA_ERROR_INVALID_HANDLE);
  if ((event->captured = stream->capture.has_value())) return CUDA_SUCCESS;
  event->stream = stream;
  stream->queue.push_back([event, number = ++event->recorded] { event->passed = std::max(event->passed, number); });
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  IN_CONTEXT;
  REQUIRE(!resolved(stream)->capture && !event->captured, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  resolved(stream)->queue.push_back([event, then = *event] {
    while (event->passed < then.recorded) then.stream->run_one();
  });
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  LOCK;
  POTENTIALLY_UNSAFE;
  REQUIRE(!event->captured, CUDA_ERROR_CAPTURED_EVENT);
  return event->passed < event->recorded ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
  return wait([&] {
    REQUIRE(!event->captured, CUDA_ERROR_CAPTURED_EVENT);
    while (event->passed < event->recorded) event->stream->run_one();
    return CUDA_SUCCESS;
  });
}

extern "C" {

// torch's part.
int aoti_torch_get_current_cuda_stream(int device, void** stream) { return *stream = current_streams[device], 0; }

// The tests' part. The streams are those of the calling thread.

void use_new_stream(int device) {
  LOCK;
  contexts[device].streams.push_back(current_streams[device] = new CUstream_st{&contexts[device]});
}

void use_default_stream(int device) { current_streams[device] = nullptr; }

static CUstream own_stream() { return current_streams[0] ? current_streams[0] : &contexts[0].legacy; }

void begin_capture(CUstreamCaptureMode mode) {
  LOCK;
  own_stream()->capture = Capture{mode, std::this_thread::get_id()};
}

void end_capture() {
  LOCK;
  own_stream()->capture.reset();
}

bool run_captured(long number) {
  LOCK;
  return run(captured.at(number), own_stream());
}

void queue_other_work() {
  LOCK;
  own_stream()->queue.push_back([] {});
}

bool has_work() {
  LOCK;
  return !own_stream()->queue.empty();
}

void finish() {
  LOCK;
  drain(own_stream());
}
}
