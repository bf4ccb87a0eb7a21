// One GPU: launching the kernel, and the fault records that it writes to. Nothing here knows torch or Python.
//
// CUDA refuses waits, queries and allocations while a stream is captured, so callers ask `Stream::capturing` first.
// Nothing here waits for the whole context, which would spoil another thread's capture and drain unrelated streams.
#pragma once

#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "device.h"

namespace safeops {

// libcuda's functions, in the order of ENTRY_POINTS in cuda.py, and torch's for the current stream.
struct Driver {
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);
  int (*wait_for_stream)(void*);
  int (*is_capturing)(void*, int*);
  int (*get_context)(void**);
  int (*set_context)(void*);
  int (*exchange_capture_mode)(int*);
  int (*new_event)(void**, unsigned);
  int (*record_event)(void*, void*);
  int (*query_event)(void*);
  int (*wait_for_event)(void*);
  int (*order_after_event)(void*, void*, unsigned);
  int (*allocate)(void**, size_t);
  int (*allocate_on_host)(void**, size_t, unsigned);
  int (*fill)(void*, unsigned, size_t, void*);
  int (*current_stream)(int, void**);
};

struct DriverError {
  int code;
};

inline void ok(int code) {
  if (code) throw DriverError{code};
}

// By default, a capture on any thread forbids waits, queries and allocations on all the others. This lifts the ban for
// the calling thread, whose own stream is not being captured.
class BesideCaptures {
 public:
  explicit BesideCaptures(const Driver& driver) : driver_(driver) { ok(driver_.exchange_capture_mode(&mode_)); }
  ~BesideCaptures() { driver_.exchange_capture_mode(&mode_); }
  BesideCaptures(const BesideCaptures&) = delete;

 private:
  const Driver& driver_;
  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
};

// The first fault and the first suspect of one owner. It lives in the driver's memory, since a tensor made during
// a capture's warm-up could land in the graph's own pool.
struct Record {
  int* claimed;
  Fault* faults;
  struct Mark {
    void *stream, *event;
  };
  std::vector<Mark> marks;  // an event behind the last check on each stream
  size_t marked = 0;        // how many of those are in use
  bool finished = true;     // they have all been seen to pass
  bool needs_fill = true;   // `claimed` must be zeroed before the next launch
  bool filling = false;     // that fill is queued ahead of the first mark, and other streams must not overtake it
  bool read[2] = {};        // which faults the host has copied out

  bool has_fault(bool suspect) const { return static_cast<volatile Fault*>(faults)[suspect].ready; }
};

class Gpu : public Device {
 public:
  Gpu(const Driver& driver, int index, void* context, void* kernel)
      : driver(driver), index_(index), context_(context), kernel_(kernel) {}

  // Makes the device's context current for as long as it lives, and knows the stream that torch is using.
  class Stream {
   public:
    explicit Stream(Gpu& device) : driver_(device.driver) {
      ok(driver_.get_context(&before_));
      switched_ = before_ != device.context_;
      if (switched_) ok(driver_.set_context(device.context_));
      capturing = driver_.current_stream(device.index_, &handle) || driver_.is_capturing(handle, &status_) || status_;
    }
    ~Stream() {
      if (switched_) driver_.set_context(before_);  // even a null one, or "cuda" would now mean this GPU on a new thread
    }
    Stream(const Stream&) = delete;

    void* handle = nullptr;
    bool capturing;

   private:
    const Driver& driver_;
    void* before_ = nullptr;
    bool switched_;
    int status_ = 0;
  };

  // Only write the replacements.
  void disarm(const Stream& stream, const Bound* bounds, size_t count) { launch(stream, bounds, count, nullptr, false, {}); }

  // Wait for the answer. `fault` is not ready if the bounds hold.
  void check_now(const Stream& stream, const Bound* bounds, size_t count, Fault& fault, const Cancel& cancel = {}) {
    std::unique_lock<std::mutex> lock(mutex_);
    Record* record = spare_record();
    lock.unlock();
    fill_if_needed(stream, *record);
    launch(stream, bounds, count, record, false, cancel);
    wait_for(stream);
    fault = record->faults[0];
    record->read[0] = fault.ready;
    recycle(stream, record);
  }

  // Leave the answer in the owner's record. True if that record is new.
  bool check_later(const Stream& stream, const Bound* bounds, size_t count, i64 owner, bool suspect, const Cancel& cancel = {}) {
    std::lock_guard<std::mutex> lock(mutex_);  // so that no sync point comes between a launch and its event
    const bool is_new = !open_.count(owner);
    if (is_new) open_.emplace(owner, spare_record()), waiting++;
    Record& record = *open_[owner];
    if (record.filling && record.marked && record.marks[0].stream != stream.handle)
      ok(driver.order_after_event(stream.handle, record.marks[0].event, 0));
    fill_if_needed(stream, record);
    launch(stream, bounds, count, &record, suspect, cancel);
    mark(stream, record);
    return is_new;
  }

  // Call it before a capture begins, with 1, and after its end, with -1.
  void count_capture(const Stream& stream, int change) {
    std::lock_guard<std::mutex> lock(mutex_);
    if (!replays_) fill_now(stream, *(replays_ = spare_record()));
    captures += change;
  }

  // A captured launch keeps its arguments, so all graphs write to one record, which is never anyone else's.
  void check_in_graph(const Stream& stream, const Bound* bounds, size_t count, bool suspect, const Cancel& cancel = {}) {
    launch(stream, bounds, count, replays_, suspect, cancel);
  }

  // A graph has just been launched on the stream. Its record now belongs to the owner REPLAYS.
  void note_replay(const Stream& stream) {
    std::lock_guard<std::mutex> lock(mutex_);
    waiting += open_.emplace(REPLAYS, replays_).second;
    mark(stream, *replays_);
  }

  bool has_record(i64 owner) override {
    std::lock_guard<std::mutex> lock(mutex_);
    return open_.count(owner);
  }

  // Whether a fault has already arrived, in the owner's record or in that of the graphs. It only reads host memory.
  bool shows_fault(i64 owner) {
    std::lock_guard<std::mutex> lock(mutex_);
    const auto found = open_.find(owner);
    const Record* record = owner == REPLAYS ? replays_ : found == open_.end() ? nullptr : found->second;
    return record && record->has_fault(false);
  }

  // It does not wait for the work that has been queued since the checks.
  void* collect(i64 owner, Fault* faults) override {
    const Stream stream(*this);
    std::unique_lock<std::mutex> lock(mutex_);
    auto found = open_.extract(owner);
    if (!found) return nullptr;
    Record* record = found.mapped();
    collected_.push_back(record);
    lock.unlock();
    const BesideCaptures allowed(driver);
    for (size_t at = 0; at < record->marked; at++) ok(driver.wait_for_event(record->marks[at].event));
    for (bool suspect : {false, true})
      if ((record->read[suspect] = record->has_fault(suspect))) faults[suspect] = record->faults[suspect];
    return record;
  }

  void recycle(void* record) override { recycle(Stream(*this), static_cast<Record*>(record)); }

  void recycle(const Stream& stream, Record* record) {
    for (bool suspect : {false, true}) {
      if (!std::exchange(record->read[suspect], false)) continue;
      record->faults[suspect] = {};
      record->needs_fill = true;
    }
    if (record == replays_ && record->needs_fill) fill_now(stream, *record);
    record->marked = 0;
    record->finished = true;
    record->filling = false;
    std::lock_guard<std::mutex> lock(mutex_);
    if (const auto found = std::find(collected_.begin(), collected_.end(), record); found != collected_.end())
      collected_.erase(found), waiting--;
    if (record != replays_) spare_.push_back(record);
  }

  // Whether every check that waits has finished and found nothing. This never waits.
  bool is_clean() {
    const BesideCaptures allowed(driver);
    std::lock_guard<std::mutex> lock(mutex_);
    for (auto& [owner, record] : open_) {
      for (size_t at = 0; !record->finished && at < record->marked; at++)
        if (driver.query_event(record->marks[at].event)) return false;
      record->finished = true;
      if (record->has_fault(false)) return false;
    }
    return collected_.empty();
  }

  // Portable and mapped: one address serves the host and every device.
  void* host_memory(size_t bytes) {
    const BesideCaptures allowed(driver);
    void* memory;
    ok(driver.allocate_on_host(&memory, bytes, 3));
    return memory;
  }

  const Driver driver;
  std::atomic<int> captures{0};  // those under way whose replays Python will report

 private:
  static constexpr i64 REPLAYS = -1;
  static constexpr unsigned WITHOUT_TIMING = 2;
  static constexpr i64 MOST_BLOCKS = 1024;
  static constexpr size_t RECORDS_AT_A_TIME = 64;

  void launch(const Stream& stream, const Bound* bounds, size_t count, Record* record, bool suspect, const Cancel& cancel) {
    for (size_t start = 0; start < count; start += BOUNDS) {
      Launch call;
      call.claimed = record ? record->claimed + suspect : nullptr;
      call.fault = record ? record->faults + suspect : nullptr;
      call.cancel = cancel;
      call.bounds = std::min<size_t>(count - start, BOUNDS);
      i64 longest = 0;
      for (i64 number = 0; number < call.bounds; number++) {
        call.bound[number] = bounds[start + number];
        longest = std::max(longest, call.bound[number].count);
      }
      void* parameters[] = {&call};
      const unsigned blocks = std::min((longest + THREADS - 1) / THREADS, MOST_BLOCKS);
      const unsigned rows = call.bounds + (cancel.valid != nullptr);
      ok(driver.launch(kernel_, blocks, rows, 1, THREADS, 1, 1, 0, stream.handle, parameters, nullptr));
    }
  }

  void mark(const Stream& stream, Record& record) {
    size_t at = 0;
    while (at < record.marked && record.marks[at].stream != stream.handle) at++;
    if (at == record.marks.size()) {
      void* event;
      ok(driver.new_event(&event, WITHOUT_TIMING));
      record.marks.push_back({nullptr, event});
    }
    record.marked = std::max(record.marked, at + 1);
    record.marks[at].stream = stream.handle;
    record.finished = false;
    ok(driver.record_event(record.marks[at].event, stream.handle));
  }

  void wait_for(const Stream& stream) {
    const BesideCaptures allowed(driver);
    ok(driver.wait_for_stream(stream.handle));
  }

  void fill_if_needed(const Stream& stream, Record& record) {
    if (!record.needs_fill) return;
    ok(driver.fill(record.claimed, 0, 2, stream.handle));
    record.needs_fill = false;
    record.filling = true;
  }

  // For the graphs' record. A graph may be launched on any stream, with no call of ours before it.
  void fill_now(const Stream& stream, Record& record) {
    fill_if_needed(stream, record);
    wait_for(stream);
  }

  Record* spare_record() {
    if (spare_.empty()) {
      const size_t count = 2 * RECORDS_AT_A_TIME;
      const BesideCaptures allowed(driver);
      void* claimed;
      ok(driver.allocate(&claimed, count * sizeof(int)));
      Fault* faults = static_cast<Fault*>(host_memory(count * sizeof(Fault)));
      std::memset(faults, 0, count * sizeof(Fault));
      for (size_t at = 0; at < count; at += 2) spare_.push_back(new Record{static_cast<int*>(claimed) + at, faults + at});
    }
    Record* record = spare_.back();
    spare_.pop_back();
    return record;
  }

  const int index_;
  void *const context_, *const kernel_;
  std::mutex mutex_;
  std::map<i64, Record*> open_;
  Record* replays_ = nullptr;
  std::vector<Record*> collected_, spare_;  // records are never freed
};

}  // namespace safeops
