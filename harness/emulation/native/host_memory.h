// The host's allocator. Large blocks are pages that read as zeros, and cost nothing until they are written.
#pragma once
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include "regions.h"

namespace emulation {
using c10::Storage;

inline bool shapes_only = false;
constexpr size_t kLarge = 256 << 10, kHuge = 64 << 20;

inline auto& host_state = *new std::mutex;
inline auto& mapped = *new std::map<void*, std::pair<size_t, bool>>;  // its size, and whether it is a GPU's
inline int64_t host_bytes = 0, host_peak = 0;                         // of the others
inline auto& made_up = *new ska::flat_hash_set<const void*>;          // by the start of their storage
// While a kernel runs: raises the OOM that a GPU would, before the result is computed.
inline thread_local const std::function<void(size_t)>* before_huge_allocation = nullptr;

struct ForDevice {
  static inline thread_local bool now = false;
  bool before = std::exchange(now, true);
  ~ForDevice() { now = before; }
};

inline void free_host(void* data) {
  if (shapes_only || uintptr_t(data) % 4096 == 0) {
    Lock lock(host_state);
    made_up.erase(data);
    if (auto found = mapped.extract(data)) {
      auto [bytes, for_device] = found.mapped();
      if (!for_device) host_bytes -= bytes;
      return void(munmap(data, bytes));
    }
  }
  c10::GetDefaultCPUAllocator()->raw_deallocate(data);
}

struct HostBacked : c10::Allocator {
  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
};

struct HostMemory final : HostBacked {
  static bool maps(size_t bytes) { return bytes > (shapes_only ? kLarge : kHuge); }
  at::DataPtr allocate(size_t bytes) override {
    if (bytes > kHuge && before_huge_allocation) (*before_huge_allocation)(bytes);
    void* data = maps(bytes) ? map(bytes) : c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    return {data, data, &free_host, at::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &free_host; }

  static void* map(size_t bytes) {
    void* data =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK(data != MAP_FAILED, "DefaultCPUAllocator: can't allocate memory: you tried to allocate ",
                bytes, " bytes.");
#ifdef MADV_NOHUGEPAGE
    madvise(data, bytes, shapes_only ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
#endif
    Lock lock(host_state);
    if (!ForDevice::now) host_peak = std::max(host_peak, host_bytes += bytes);
    return mapped[data] = {bytes, ForDevice::now}, data;
  }
};
inline auto& host_memory = *new HostMemory;

inline Storage host_storage(size_t bytes) { return Storage({}, bytes, &host_memory, true); }

inline bool is_made_up(const Storage& storage) {
  if (!shapes_only || !storage) return false;
  Lock lock(host_state);
  return made_up.count(storage.data());
}

}  // namespace emulation
