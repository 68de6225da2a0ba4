// Host memory under a cuda label, and pinned memory: what is allocated, and what a new block may inherit.
#pragma once
#include <c10/core/CPUAllocator.h>

#include "accesses.h"

namespace emulation {
using c10::Storage;

inline thread_local DeviceIndex active_device = 0;
inline thread_local c10::StreamId active_streams[kMaxDevices];
inline Stream current_stream(DeviceIndex device) {
  return Stream(Stream::UNSAFE, Device(kCUDA, device), active_streams[device]);
}

struct Block {
  Storage host;  // the same memory, for CPU kernels. Queued work may keep it past this block's end.
  int64_t bytes = 0;
  DeviceIndex device = -1;  // none, if pinned
  size_t home = 0;          // the caching allocator hands a freed block straight back to this queue
  Site site{};
  c10::SmallVector<size_t, 2> recorded{};  // by record_stream
  Accesses history{};
  Block *previous = this, *next = this;
};

struct Usage {
  int64_t now = 0, peak = 0, highest = 0;  // the program may reset `peak`
  int64_t limit = INT64_MAX;
};
inline Usage usage[kMaxDevices];
inline auto& live_blocks = *new Block;  // the head of a ring
inline auto& pinned_blocks = *new std::map<const char*, size_t>;
// By home: accesses to freed blocks, with their sizes. For one queue, later ones are of smaller blocks.
inline auto& freed_accesses = *new std::deque<std::vector<std::pair<int64_t, Access>>>;

inline void remember_freed(const Block& block, Access access) {
  access.freed = true, access.region = {};
  auto& freed = freed_accesses[block.home];
  auto beats = [&](int64_t size, const Access& one, int64_t other_size, const Access& other) {
    return one.queue == other.queue && one.tick >= other.tick && size >= other_size;
  };
  for (const auto& [size, known] : freed)
    if (beats(size, known, block.bytes, access)) return;
  std::erase_if(freed,
                [&](const auto& known) { return beats(block.bytes, access, known.first, known.second); });
  freed.emplace_back(block.bytes, std::move(access));
}

inline void inherit_freed(Block& block) {
  if (freed_accesses.size() <= block.home) freed_accesses.resize(block.home + 1);
  std::erase_if(freed_accesses[block.home], [&](const auto& known) {
    const auto& [size, access] = known;
    if (host_clock[access.queue] >= access.tick) return true;
    if (size < block.bytes || !block.bytes) return false;
    auto same = std::ranges::find(block.history, access.queue, &Access::queue);
    if (same == block.history.end())
      block.history.push_back(access);
    else if (same->tick < access.tick)
      *same = access;
    return false;
  });
}

inline void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  Lock lock(state);
  if (block->device < 0) {  // torch's host allocator waits for the copies before it reuses one
    pinned_blocks.erase(static_cast<const char*>(block->host.data()));
    return;
  }
  usage[block->device].now -= block->bytes;
  block->previous->next = block->next, block->next->previous = block->previous;
  for (const Access& access : block->history)
    if (!access.freed && std::ranges::find(block->recorded, access.queue) == block->recorded.end())
      remember_freed(*block, access);
}

inline Block* block_of(const Storage& storage) { return storage.data_ptr().cast_context<Block>(&release); }
inline int64_t rounded(size_t bytes) { return (bytes + 511) / 512 * 512; }  // as torch's allocator does

inline void require_room(DeviceIndex device, size_t bytes) {
  std::vector<std::pair<Site, int64_t>> holders;
  {
    Lock lock(state);
    if (rounded(bytes) <= usage[device].limit - usage[device].now) return;
    for (Block* block = live_blocks.next; block != &live_blocks; block = block->next)
      if (block->device == device) holders.emplace_back(block->site, block->bytes);
  }
  py::gil_scoped_acquire gil;
  py::list held;
  for (const auto& [site, size] : holders) held.append(py::make_tuple(to_python(site), size));
  auto words = python("out_of_memory")(int(device), bytes, to_python(current_site()), held);
  C10_THROW_ERROR(OutOfMemoryError, words.cast<std::string>());
}

inline at::DataPtr adopt(Storage host, DeviceIndex device, const Site& site) {
  int64_t bytes = rounded(host.nbytes());
  void* data = host.mutable_data();
  auto* block = new Block{.host = std::move(host), .bytes = bytes, .device = device, .site = site};
  Lock lock(state);
  block->home = queue_of(current_stream(device));
  inherit_freed(*block);
  block->previous = &live_blocks, block->next = live_blocks.next;
  live_blocks.next = block->next->previous = block;
  Usage& used = usage[device];
  used.now += bytes, used.peak = std::max(used.peak, used.now),
                     used.highest = std::max(used.highest, used.now);
  return {data, block, &release, Device(kCUDA, device)};
}

inline Storage host_storage(size_t bytes) { return Storage({}, bytes, c10::GetCPUAllocator(), true); }

struct HostBacked : c10::Allocator {
  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
};
struct DeviceMemory final : HostBacked {
  at::DataPtr allocate(size_t bytes) override {
    require_room(active_device, bytes);
    return adopt(host_storage(bytes), active_device, current_site());
  }
};
struct PinnedMemory final : HostBacked {
  at::DataPtr allocate(size_t bytes) override {
    auto* block = new Block{.host = host_storage(std::max<size_t>(bytes, 1))};
    Lock lock(state);
    pinned_blocks[static_cast<const char*>(block->host.data())] = block->host.nbytes();
    return {block->host.mutable_data(), block, &release, at::kCPU};
  }
};
inline auto& device_memory = *new DeviceMemory;
inline auto& pinned_memory = *new PinnedMemory;

// FSDP2's offload trains wrongly unless this is truthful.
inline bool is_pinned(const void* pointer) {
  Lock lock(state);
  const auto* data = static_cast<const char*>(pointer);
  auto after = pinned_blocks.upper_bound(data);
  return after != pinned_blocks.begin() && data < std::prev(after)->first + std::prev(after)->second;
}

inline void record_stream(const at::DataPtr& data, Stream stream) {
  Lock lock(state);
  Block* block = data.cast_context<Block>(&release);
  if (block && std::ranges::find(block->recorded, queue_of(stream)) == block->recorded.end())
    block->recorded.push_back(queue_of(stream));
}

// Needs `state`.
inline void touch(const Tensor& tensor, Access access, Findings& findings) {
  if (Block* block = tensor.numel() && tensor.has_storage() ? block_of(tensor.storage()) : nullptr)
    access.region = Region(tensor), touch(block->history, access, findings);
}

}  // namespace emulation
