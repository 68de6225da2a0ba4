// Host memory under a cuda label, and pinned memory: what is allocated, and what a new block may inherit.
#pragma once
#include <c10/core/GradMode.h>

#include "allocator.h"
#include "host_memory.h"

namespace emulation {

inline thread_local DeviceIndex active_device = 0;
inline thread_local c10::StreamId active_streams[kMaxDevices];
inline thread_local int64_t active_pool = 0;
inline Stream current_stream(DeviceIndex device) {
  return Stream(Stream::UNSAFE, Device(kCUDA, device), active_streams[device]);
}

enum Use { kWeights, kGradients, kOptimizer, kActivations, kOther, kUses };  // as `USES` in usage.py

struct Block {
  Storage host{};  // the same memory, for CPU kernels. Queued work may keep it past this block's end.
  int64_t bytes = 0;
  DeviceIndex device = -1;  // none, if pinned
  size_t home = 0;          // the caching allocator hands a freed block straight back to this queue
  Chunk* chunk = nullptr;   // none if it is empty, or an observer's
  Site site{};
  uint64_t serial = 0;
  uint64_t first_serial = 0;  // of the block that it has grown from, by `cat` on one line
  int64_t parts = 1;          // how many it has grown by
  Use use = kOther;
  bool exposed = false;                    // pinned, and code that we cannot see has its address
  c10::SmallVector<size_t, 2> recorded{};  // by record_stream
  Accesses history{};
  Block *previous = this, *next = this;
};

constexpr int64_t kFewNumbers = 64;  // bytes: a step's metrics, but not even a toy model's activations

// `kept = cat([kept, more])` piles up as a list does, though no block lasts.
inline void note_growth(const Block* from, Block* to) {
  if (!from || !to || from->site.user != to->site.user) return;
  to->first_serial = std::min(to->first_serial, from->first_serial);
  to->parts = std::max(to->parts, from->parts + (to->bytes > from->bytes + kFewNumbers));
}

// The moment at which most was allocated. A block's use is known late, so it is counted when it ends.
struct Peak {
  int64_t bytes = 0, step = 0, ended[kUses] = {};
  uint64_t serial = 0;
  Site site{};
};
inline Peak peaks[kMaxDevices];
inline bool has_context[kMaxDevices];
inline int64_t current_step = 1;
inline uint64_t blocks_made = 0;
inline auto& live_blocks = *new Block;  // the head of a ring
inline auto& pinned_blocks = *new std::map<const char*, Block*>;

// At another size the same program may be given any freed block that is large enough, so each counts.
// By home: accesses to freed blocks, with their sizes. For one queue, later ones are of smaller blocks.
inline auto& freed_accesses = *new std::deque<std::vector<std::pair<int64_t, Access>>>;

inline void remember_freed(const Block& block, Access access) {
  access.freed = true, access.region = {};
  keep_latest(block.chunk->freed, access);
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
  for (const Access& access : std::exchange(block.chunk->freed, {})) keep_latest(block.history, access);
  std::erase_if(freed_accesses[block.home], [&](const auto& known) {
    if (known.first >= block.bytes) keep_latest(block.history, known.second);
    return is_known_to_host(known.second);
  });
}

inline void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  Lock lock(state);
  // torch's host allocator waits for the copies before it reuses a pinned block.
  if (block->device < 0) pinned_blocks.erase(static_cast<const char*>(block->host.data()));
  if (!block->chunk) return;
  block->previous->next = block->next, block->next->previous = block->previous;
  if (Peak& peak = peaks[block->device]; block->serial <= peak.serial)
    peak.ended[block->use] += block->chunk->size;
  for (const Access& access : block->history)
    if (!access.freed && std::ranges::find(block->recorded, access.queue) == block->recorded.end())
      remember_freed(*block, access);
  Clock needed;
  for (size_t queue : block->recorded)
    if (queue != block->home) needed.raise(queue, queues[queue].clock[queue]);
  Allocator& allocator = allocator_of(block->device);
  allocator.site = block->site, allocator.free(*block->chunk, needed);
}

inline Block* block_of(const Storage& storage) { return storage.data_ptr().cast_context<Block>(&release); }

inline std::atomic<std::chrono::steady_clock::time_point> paused_until;  // see `paused` in memory.py

inline void wait_while_paused() {
  auto is_paused = [] { return std::chrono::steady_clock::now() < paused_until.load(); };
  if (!is_paused()) return;
  std::optional<py::gil_scoped_release> without_gil;
  if (PyGILState_Check()) without_gil.emplace();
  while (is_paused()) std::this_thread::sleep_for(std::chrono::microseconds(200));
}

using Reservation = std::unique_ptr<Block, void (*)(void*)>;

// Device memory with no data behind it yet.
inline Reservation reserve(size_t bytes, DeviceIndex device, const Site& site) {
  Reservation block(new Block{.bytes = round_up(bytes, kSmallest), .device = device, .site = site}, &release);
  if (!bytes || site.by_observer) return block;
  if (!std::exchange(has_context[device], true)) {
    py::gil_scoped_acquire gil;
    python("first_use")(int(device), to_python(site));
  }
  wait_while_paused();
  Lock lock(state);
  Allocator& allocator = allocator_of(device);
  block->home = queue_of(current_stream(device)), allocator.site = site;
  block->chunk =
      allocator.allocate(bytes, block->home, is_captured(block->home) ? capture.pool : active_pool);
  if (!block->chunk) {
    lock.unlock();
    py::gil_scoped_acquire gil;
    auto words = python("out_of_memory")(int(device), bytes, to_python(site));
    C10_THROW_ERROR(OutOfMemoryError, words.cast<std::string>());
  }
  block->first_serial = block->serial = ++blocks_made;
  block->use = c10::GradMode::is_enabled() ? kActivations : kOther;
  inherit_freed(*block);
  block->previous = &live_blocks, block->next = live_blocks.next;
  live_blocks.next = block->next->previous = block.get();
  if (int64_t now = allocator.now(Allocator::kAllocated); now > peaks[device].bytes)
    peaks[device] = {now, current_step, {}, block->serial, site};
  return block;
}

inline at::DataPtr with_data(Reservation block, Storage host) {
  block->host = std::move(host);
  Block* kept = block.release();
  return {kept->host.mutable_data(), kept, &release,
          kept->device < 0 ? at::kCPU : Device(kCUDA, kept->device)};
}

inline at::DataPtr adopt(const Storage& host, DeviceIndex device, const Site& site) {
  return with_data(reserve(host.nbytes(), device, site), host);
}

inline at::DataPtr pin(Storage host) {
  Reservation block(new Block{.bytes = int64_t(host.nbytes())}, &release);
  Lock lock(state);
  pinned_blocks[static_cast<const char*>(host.data())] = block.get();
  return with_data(std::move(block), std::move(host));
}

struct DeviceMemory final : HostBacked {
  at::DataPtr allocate(size_t bytes) override {
    Reservation block = reserve(bytes, active_device, current_site());
    ForDevice for_device;
    return with_data(std::move(block), host_storage(bytes));
  }
};
struct PinnedMemory final : HostBacked {
  at::DataPtr allocate(size_t bytes) override { return pin(host_storage(std::max<size_t>(bytes, 1))); }
};
inline auto& device_memory = *new DeviceMemory;
inline auto& pinned_memory = *new PinnedMemory;

// Needs `state`. By address, since NumPy and cudaHostRegister give pinned memory other storages.
inline Block* pinned_at(const void* pointer) {
  const auto* data = static_cast<const char*>(pointer);
  auto after = pinned_blocks.upper_bound(data);
  if (after == pinned_blocks.begin()) return nullptr;
  auto [start, block] = *std::prev(after);
  return data < start + block->bytes ? block : nullptr;
}

// FSDP2's offload trains wrongly unless this is truthful.
inline bool is_pinned(const void* pointer) {
  Lock lock(state);
  return pinned_at(pointer);
}

inline const char* address_of(const Tensor& tensor) {
  return static_cast<const char*>(tensor.storage().data()) + first_byte(tensor);
}

// Needs `state`.
inline Block* block_under(const Tensor& tensor) {
  if (!tensor.has_storage() || tensor.is_nested() || !tensor.numel()) return nullptr;
  if (Block* block = block_of(tensor.storage())) return block;
  return tensor.is_cpu() && tensor.storage().device().is_cpu() && !pinned_blocks.empty() &&
                 !tensor.unsafeGetTensorImpl()->is_python_dispatch()
             ? pinned_at(address_of(tensor))
             : nullptr;
}

inline void record_stream(const at::DataPtr& data, Stream stream) {
  Lock lock(state);
  Block* block = data.cast_context<Block>(&release);
  if (block && std::ranges::find(block->recorded, queue_of(stream)) == block->recorded.end())
    block->recorded.push_back(queue_of(stream));
}

// Needs `state`. It touches the whole tensor, unless a `part` is given.
inline void touch(const Tensor& tensor, Access access, Findings& findings, const Region* part = nullptr) {
  if (Block* block = block_under(tensor)) {
    size_t start = address_of(tensor) - static_cast<const char*>(block->host.data());
    access.region = part ? *part : Region(tensor, start), touch(block->history, access, findings);
  }
}

}  // namespace emulation
