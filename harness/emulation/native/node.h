// What each process of a node holds on its GPUs, in a file that they all map.
#pragma once
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>

#include <span>

#include "order.h"

namespace emulation {

struct Tenant {
  std::atomic<int> pid;
  std::atomic<int64_t> bytes[kMaxDevices];  // by the node's numbering of its GPUs
  bool is_alive() const { return pid && kill(pid, 0) == 0; }
};
constexpr size_t kMostTenants = 512;

inline Tenant alone;
inline Tenant* tenant = &alone;
inline std::span<Tenant> tenants;
inline int physical[kMaxDevices];  // of each device that CUDA_VISIBLE_DEVICES leaves
inline int64_t capacity = INT64_MAX;

inline void join_node(const std::string& path) {
  int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  size_t size = kMostTenants * sizeof(Tenant);
  TORCH_CHECK(file >= 0 && ftruncate(file, size) == 0, "cannot make ", path, ": ", strerror(errno));
  void* table = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  TORCH_CHECK(table != MAP_FAILED, "cannot map ", path, ": ", strerror(errno));
  tenants = {static_cast<Tenant*>(table), kMostTenants};
  for (Tenant& each : tenants)
    if (int last = each.pid;
        (!last || kill(abs(last), 0)) && each.pid.compare_exchange_strong(last, -getpid())) {
      for (auto& bytes : each.bytes) bytes = 0;
      each.pid = getpid(), tenant = &each;
      return;
    }
}

inline int64_t held_by_others(DeviceIndex device) {
  int64_t total = 0;
  for (const Tenant& each : tenants)
    if (each.pid > 0 && &each != tenant && each.bytes[physical[device]] && each.is_alive())
      total += each.bytes[physical[device]];
  return total;
}

inline std::atomic<int64_t>& held(DeviceIndex device) { return tenant->bytes[physical[device]]; }
inline int64_t free_bytes(DeviceIndex device) { return capacity - held(device) - held_by_others(device); }

// cudaMalloc. It takes before it looks, so that two processes cannot both get the last bytes.
inline bool claim(DeviceIndex device, int64_t bytes) {
  held(device) += bytes;
  if (free_bytes(device) >= 0) return true;
  held(device) -= bytes;
  return false;
}

}  // namespace emulation
