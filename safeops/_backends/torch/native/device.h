// An accelerator, as a sync point sees it. gpu.h checks with our CUDA kernel, and aten.h with torch's own ops.
#pragma once

#include <atomic>

#include "bounds.h"

namespace safeops {

// An owner is the number of a ledger. Devices are never freed, since the driver may be gone by exit.
class Device {
 public:
  virtual bool has_record(i64 owner) = 0;

  // Wait for the owner's checks, and copy out its first fault and its first suspect. Returns its record, or null.
  virtual void* collect(i64 owner, Fault* faults) = 0;

  // Python now knows of the record's faults.
  virtual void recycle(void* record) = 0;

  std::atomic<int> waiting{0};  // the records that have been opened and not yet recycled
};

}  // namespace safeops
