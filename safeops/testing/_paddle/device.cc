// A Paddle custom device whose memory is the host's. It has no kernels, so Paddle computes each op on the CPU,
// but places and copies are real. Once it has faulted, every copy to the host and every wait for it fails.
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "paddle/phi/backends/device_ext.h"

extern "C" {
int safeops_faulted = 0;  // set from Python
}

namespace {

constexpr size_t kMemory = size_t{1} << 31;

template <class... Arguments>
C_Status Accept(Arguments...) {
  return C_SUCCESS;
}

C_Status Wait(C_Device) {
  return safeops_faulted ? C_FAILED : C_SUCCESS;
}

// Paddle only needs a stream or an event not to be null.
template <class Handle>
C_Status Create(C_Device, Handle* handle) {
  static char token;
  *handle = reinterpret_cast<Handle>(&token);
  return C_SUCCESS;
}

template <size_t kValue>
C_Status Answer(size_t* answer) {
  *answer = kValue;
  return C_SUCCESS;
}

C_Status Allocate(C_Device, void** memory, size_t size) {
  *memory = std::malloc(size);
  return *memory ? C_SUCCESS : C_FAILED;
}

C_Status Release(C_Device, void* memory, size_t) {
  std::free(memory);
  return C_SUCCESS;
}

C_Status Copy(C_Device, void* target, const void* source, size_t size) {
  std::memmove(target, source, size);
  return C_SUCCESS;
}

C_Status Read(C_Device device, void* target, const void* source, size_t size) {
  return safeops_faulted ? C_FAILED : Copy(device, target, source, size);
}

template <auto kCopy>
C_Status OnStream(C_Device device, C_Stream, void* target, const void* source, size_t size) {
  return kCopy(device, target, source, size);
}

}  // namespace

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>(SAFEOPS_DEVICE);
  params->sub_device_type = const_cast<char*>("simulated");

  C_DeviceInterface& device = *params->interface;
  device = C_DeviceInterface{};
  device.size = sizeof device;

  device.get_device_count = Answer<1>;
  device.get_device_list = Answer<0>;
  device.get_device = [](C_Device current) {
    current->id = 0;
    return C_SUCCESS;
  };
  device.init_device = device.set_device = device.deinit_device = Accept;

  device.create_stream = Create;
  device.create_event = Create;
  device.destroy_stream = Accept;
  device.destroy_event = Accept;
  device.record_event = device.stream_wait_event = Accept;
  device.synchronize_device = Wait;
  // Paddle 2.6 waits for these in destructors, where a failure would abort the process.
  device.synchronize_stream = Accept;
  device.synchronize_event = Accept;

  device.device_memory_allocate = device.host_memory_allocate = Allocate;
  device.device_memory_deallocate = device.host_memory_deallocate = Release;
  device.device_min_chunk_size = [](C_Device, size_t* size) { return Answer<512>(size); };
  device.device_memory_stats = [](C_Device, size_t* total, size_t* unused) {
    *total = *unused = kMemory;
    return C_SUCCESS;
  };

  device.memory_copy_h2d = device.memory_copy_d2d = Copy;
  device.memory_copy_d2h = Read;
  device.async_memory_copy_h2d = device.async_memory_copy_d2d = OnStream<Copy>;
  device.async_memory_copy_d2h = OnStream<Read>;
}
