// cuBLAS's workspaces. torch takes them from its allocator, for each handle and stream, and keeps them.
#pragma once
#include "memory.h"

namespace emulation {

inline size_t workspace_sizes[2] = {};  // cuBLAS's and cuBLASLt's
inline auto& workspaces = *new std::map<std::tuple<int, size_t, int>, Reservation>;

// A thread takes a handle from a pool, and gives it back when it ends.
struct BlasHandle {
  static inline auto& taken = *new std::set<int>;
  int number = 0;
  BlasHandle() {
    for (Lock lock(state); !taken.insert(number).second;) ++number;
  }
  ~BlasHandle() {
    Lock lock(state);
    taken.erase(number);
  }
};

inline void use_workspaces(int count, Stream stream, const Site& site) {
  thread_local BlasHandle handle;
  for (int kind = 0; kind < count; ++kind) {
    Lock lock(state);
    std::tuple key(handle.number, queue_of(stream), kind);
    if (workspaces.contains(key)) continue;
    lock.unlock();
    Reservation workspace = reserve(workspace_sizes[kind], stream.device_index(), site);
    lock.lock();
    workspace->use = kOther, workspaces.emplace(key, std::move(workspace));
  }
}

inline void clear_workspaces() {
  std::remove_reference_t<decltype(workspaces)> ended;  // their release takes `state`
  Lock lock(state);
  ended.swap(workspaces);
}

}  // namespace emulation
