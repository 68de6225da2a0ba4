// The order between streams and the host, as vector clocks, and the waits for work that is still queued.
//
// A kernel runs at once on the thread that launches it. Only collectives, and kernels that need a late
// one's result, are queued: threads in Python run them, and until then their ticks are `unfinished`.
#pragma once
#include <c10/core/impl/GPUTrace.h>

#include <condition_variable>
#include <deque>
#include <thread>

#include "sites.h"

namespace emulation {
using c10::Device, c10::DeviceIndex, c10::kCUDA, c10::Stream;
using Lock = std::unique_lock<std::mutex>;
using Seconds = std::chrono::duration<double>;

constexpr int kMaxDevices = 128;
constexpr Seconds kForever{1e9};
constexpr size_t kMostQueued = 1024;  // about as many launches as CUDA holds

// Leaked on purpose, like all state here: threads and tensors outlive static destructors.
inline auto& state = *new std::mutex;
inline auto& progress = *new std::condition_variable;

struct Clock {
  c10::SmallVector<uint64_t, 8> ticks;  // by queue
  uint64_t operator[](size_t queue) const { return queue < ticks.size() ? ticks[queue] : 0; }
  void raise(size_t queue, uint64_t tick) {
    if (ticks.size() <= queue) ticks.resize(queue + 1);
    ticks[queue] = std::max(ticks[queue], tick);
  }
  bool includes(const Clock& other) const {
    for (size_t queue = 0; queue < other.ticks.size(); ++queue)
      if ((*this)[queue] < other[queue]) return false;
    return true;
  }
  void join(const Clock& other) {
    for (size_t queue = 0; queue < other.ticks.size(); ++queue) raise(queue, other.ticks[queue]);
  }
};

// What lies behind a stream.
struct Queue {
  Stream stream;
  Clock clock;
  std::deque<uint64_t> unfinished;
};

inline auto& queues = *new std::deque<Queue>;
inline auto& host_clock = *new Clock;
inline auto& device_error = *new std::string;  // from queued work; the next wait raises it
inline size_t unfinished_count = 0;
inline uint64_t launches = 0;
inline bool tells_of_syncs = false;  // torch's sync debug mode
inline void (*after_sync)() = nullptr;

// The CUDA graph that is being captured. A stream joins it by waiting for work that is in it.
struct Capture {
  size_t queue = 0;
  uint64_t from = 0;  // no capture, if 0
  int64_t pool = 0;
  bool holds(const Clock& clock) const { return from && clock[queue] >= from; }
};
inline Capture capture;

inline Stream new_stream(DeviceIndex device) {
  Lock lock(state);
  return queues.emplace_back(Stream(Stream::UNSAFE, Device(kCUDA, device), queues.size() + 1)).stream;
}

// From here on, functions need `state` unless they take it.
inline size_t queue_of(Stream stream) {
  if (stream.id()) return stream.id() - 1;
  static size_t defaults[kMaxDevices];  // each plus 1
  size_t& found = defaults[stream.device_index()];
  if (!found) queues.emplace_back(stream), found = queues.size();
  return found - 1;
}

inline bool is_captured(size_t queue) { return capture.holds(queues[queue].clock); }

// Whether a GPU of any speed has come so far: the host has waited, or cannot have run further ahead.
inline bool must_be_done(const Clock& clock, uint64_t launches_then) {
  return host_clock.includes(clock) || launches - launches_then >= kMostQueued;
}

inline uint64_t launch(size_t queue) {
  ++launches;
  Clock& clock = queues[queue].clock;
  clock.join(host_clock);
  clock.raise(queue, clock[queue] + 1);
  return clock[queue];
}

inline bool is_unfinished(size_t queue, uint64_t tick) {
  const auto& ticks = queues[queue].unfinished;
  return !ticks.empty() && std::binary_search(ticks.begin(), ticks.end(), tick);
}

inline bool has_finished(const Clock& clock) {
  for (size_t queue = 0; unfinished_count && queue < clock.ticks.size(); ++queue)
    if (!queues[queue].unfinished.empty() && queues[queue].unfinished.front() <= clock[queue]) return false;
  return true;
}

inline bool wait_until_finished(const Clock& clock, Seconds limit) {
  std::optional<py::gil_scoped_release> without_gil;
  if (PyGILState_Check()) without_gil.emplace();
  Lock lock(state);
  return progress.wait_for(lock, limit, [&] { return has_finished(clock); });
}

// NCCL spins while it waits for its peers, so CPU use says nothing of a rank's progress. This has the same
// look, but takes only the time that no other thread wants.
inline std::jthread spinner() {
  return std::jthread([](std::stop_token stop) {
#ifdef SCHED_IDLE
    sched_param priority{};
    sched_setscheduler(0, SCHED_IDLE, &priority);
#endif
    while (!stop.stop_requested()) std::this_thread::yield();
  });
}
inline void dismiss(std::jthread& thread) {
  thread.request_stop();
  thread.detach();  // on a busy machine it may not get to run for a long time
}

// The host learns that everything before this clock is done, unless it is only the harness that looks.
inline void learn(const Clock& clock, bool by_observer) {
  Lock lock(state);
  if (!device_error.empty()) C10_THROW_ERROR(DistBackendError, device_error);
  if (by_observer) return;
  host_clock.join(clock);
  lock.unlock();
  after_sync();
}

inline void refuse_in_capture(const Clock& clock) {
  Lock lock(state);
  TORCH_CHECK(!capture.holds(clock), "CUDA error: operation not permitted when stream is capturing. ",
              "A real GPU would refuse to wait inside a CUDA graph too.");
}

// A GPU may be slow, so work is unfinished the first time that the program asks. One that ignores the
// answer has then waited for nothing.
inline bool query(const Clock& clock) {
  static auto& asked = *new Clock;
  bool by_observer = current_site().by_observer;
  if (!by_observer) refuse_in_capture(clock);
  if (Lock lock(state); !by_observer && (asked.join(host_clock), !asked.includes(clock)))
    return asked.join(clock), false;
  if (Lock lock(state); !has_finished(clock) || !device_error.empty()) return false;
  learn(clock, by_observer);
  return true;
}

enum class Sync { kStream, kEvent, kDevice, kUntraced };

inline bool block_host(const Clock& clock, Sync kind, bool by_observer, Seconds limit = kForever) {
  if (!by_observer) refuse_in_capture(clock);
  if (tells_of_syncs && kind == Sync::kStream && !by_observer) {
    py::gil_scoped_acquire gil;
    python("synchronized")();
  }
  bool blocks = (Lock(state), !has_finished(clock));
  if (const auto* trace = c10::impl::GPUTrace::get_trace();
      trace && (blocks || !by_observer)) {  // as on CUDA
    if (kind == Sync::kStream) (*trace)->trace_gpu_stream_synchronization(kCUDA, 0);
    if (kind == Sync::kEvent) (*trace)->trace_gpu_event_synchronization(kCUDA, 0);
    if (kind == Sync::kDevice) (*trace)->trace_gpu_device_synchronization(kCUDA);
  }
  if (blocks) {
    if (!wait_until_finished(clock, std::min(limit, Seconds(0.1)))) {
      auto spinning = spinner();
      bool finished = wait_until_finished(clock, limit - Seconds(0.1));
      dismiss(spinning);
      if (!finished) return false;
    }
  }
  learn(clock, by_observer);
  return true;
}

inline Clock clock_of(Stream stream) {
  Lock lock(state);
  return queues[queue_of(stream)].clock;
}

inline void make_wait(Stream stream, const Clock& clock) {
  Lock lock(state);
  queues[queue_of(stream)].clock.join(clock);
}

// A piece of queued work.
struct Ticket {
  size_t queue;
  Clock before, after;
  c10::intrusive_ptr<c10::ivalue::Future> outcome{};  // of a collective: c10d's SUCCESS or COMM_ERROR

  explicit Ticket(size_t queue) : queue(queue), before(queues[queue].clock), after(before) {
    --before.ticks[queue];
    queues[queue].unfinished.push_back(after[queue]), ++unfinished_count;
  }
  void finish(const std::string& error) const {
    Lock lock(state);
    if (!is_unfinished(queue, after[queue])) return;  // it was aborted
    std::erase(queues[queue].unfinished, after[queue]), --unfinished_count;
    if (device_error.empty()) device_error = error;
    progress.notify_all();
    lock.unlock();
    if (outcome) outcome->markCompleted(error.empty() ? 0 : 2);
  }
};

}  // namespace emulation
