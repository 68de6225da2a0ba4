// What Python sees of memory.
#pragma once
#include <ATen/Context.h>

#include "host_accesses.h"
#include "shapes.h"
#include "workspaces.h"

namespace emulation {

// Makes Python's objects only after `state` is released, since a collection may free a tensor.
template <class Read>
auto locked(const Read& read) {
  Lock lock(state);
  return read();
}

// Needs `state`.
inline std::vector<Block*> blocks_alive() {
  std::vector<Block*> found;
  for (Block* block = live_blocks.next; block != &live_blocks; block = block->next) found.push_back(block);
  return found;
}

inline py::list blocks_on(int device) {
  std::vector<std::tuple<Site, int64_t, int64_t, int, uint64_t>> found;
  for (Lock lock(state); Block* block : blocks_alive())
    if (block->device == device)
      found.emplace_back(block->site, block->chunk->at, block->chunk->size, block->use, block->serial);
  py::list blocks;
  for (auto& [site, at, size, use, serial] : found)
    blocks.append(py::make_tuple(to_python(site), at, size, use, serial));
  return blocks;
}

// By site, the count and the bytes of the blocks up to that serial. And the latest serial.
inline py::tuple holders(uint64_t serial) {
  std::map<Site, std::pair<int64_t, int64_t>> found;
  for (Lock lock(state); Block* block : blocks_alive())
    if (block->first_serial <= serial && block->chunk->requested > kFewNumbers)
      found[block->site].first += block->parts, found[block->site].second += block->chunk->size;
  py::list sites;
  for (auto& [site, held] : found) sites.append(py::make_tuple(to_python(site), held.first, held.second));
  return py::make_tuple(sites, blocks_made);
}

inline auto chunks_on(int device) {
  Lock lock(state);
  std::vector<std::tuple<int64_t, int64_t, int64_t, int, int64_t, bool, bool, int64_t>> found;
  for (const auto& [key, pool] : allocator_of(device).pools)
    for (const auto& [at, chunk] : pool.chunks)
      found.emplace_back(at, chunk.size, chunk.requested, chunk.state, queues[pool.queue].stream.id(),
                         pool.small, pool.expandable, pool.id);
  return found;
}

inline py::tuple peak_of(int device) {
  Peak peak = locked([&] {
    Peak found = peaks[device];
    for (Block* block : blocks_alive())
      if (block->device == device && block->serial <= found.serial)
        found.ended[block->use] += block->chunk->size;
    return found;
  });
  return py::make_tuple(peak.bytes, peak.step, to_python(peak.site),
                        std::vector(peak.ended, peak.ended + kUses));
}

inline py::list trace_of(int device) {
  py::list events;
  for (const auto& event : locked([&] { return allocator_of(device).trace; })) {
    int64_t stream = locked([&] { return queues[event.queue].stream.id(); });
    events.append(py::make_tuple(event.action, event.at, event.size, stream, to_python(event.site)));
  }
  return events;
}

inline void bind_allocator(py::module_& module) {
  py::class_<Stat>(module, "Stat")
      .def_readonly("current", &Stat::current)
      .def_readonly("highest", &Stat::highest)
      .def_readwrite("peak", &Stat::peak)
      .def_readwrite("allocated", &Stat::allocated)
      .def_readwrite("freed", &Stat::freed);
  py::class_<Allocator>(module, "Allocator")
      .def(
          "stat", [](Allocator& self, int kind, int pools) { return &self.stats[kind][pools]; },
          py::return_value_policy::reference)
      .def("empty_cache", [](Allocator& self) { locked([&] { self.empty_cache(); }); })
      .def("use_pool",
           [](Allocator& self, int64_t id, int change) { locked([&] { self.pool_users[id] += change; }); })
      .def("record",
           [](Allocator& self, size_t length, bool clear) {
             Lock lock(state);
             self.trace_length = length;
             if (clear) self.trace.clear();
           })
      .def("splinters",
           [](Allocator& self) {  // the count and the bytes of split free chunks, small and large
             std::array<std::array<int64_t, 2>, 2> found{};
             for (Lock lock(state); auto& [key, pool] : self.pools)
               for (auto [size, at] : pool.cached)
                 if (!pool.expandable && pool.is_split(pool.chunks.at(at)))
                   ++found[0][!pool.small], found[1][!pool.small] += size;
             return found;
           })
      .def_readwrite("limit", &Allocator::limit)
      .def_readwrite("retries", &Allocator::retries)
      .def_readwrite("ooms", &Allocator::ooms);
  module.def(
      "allocator",
      [](int device) { return wait_while_paused(), locked([&] { return &allocator_of(device); }); },
      py::return_value_policy::reference);
  module.def("pause_allocator", [](double seconds) {
    using namespace std::chrono;
    paused_until = steady_clock::now() + duration_cast<steady_clock::duration>(Seconds(seconds));
  });
  module.def("set_allocator", [](bool expandable, int64_t large_segment, int64_t max_split,
                                 int64_t max_rounding, double collect_above, std::vector<int64_t> divisions) {
    Lock lock(state);
    settings = {expandable, large_segment, max_split, max_rounding, collect_above, divisions};
  });
  module.def("blocks", &blocks_on), module.def("chunks", &chunks_on), module.def("holders", &holders);
  module.def("peak", &peak_of), module.def("trace", &trace_of);
  module.def("blocks_made", [] { return blocks_made; });
  module.def("serial_of", [](const Tensor& tensor) {
    Lock lock(state);
    Block* block = block_under(tensor);
    return block ? block->serial : 0;
  });
  module.def("set_pool", [](int64_t id) { return std::exchange(active_pool, id); });
  module.def("set_step", [](int64_t step) { current_step = step; });
  module.def("set_workspaces",
             [](size_t blas, size_t light) { workspace_sizes[0] = blas, workspace_sizes[1] = light; });
  module.def("clear_workspaces", &clear_workspaces);
  module.def("label", [](const std::vector<Tensor>& tensors, int use) {
    Lock lock(state);
    for (const Tensor& tensor : tensors)
      if (Block* block = block_under(tensor)) block->use = Use(use);
  });
}

inline void bind_memory(py::module_& module) {
  bind_allocator(module);
  module.def("host_peak", [] { return host_peak; });
  module.def("join_node", &join_node);
  module.def("set_capacity", [](int64_t bytes) { capacity = bytes; });
  module.def("hold", [](int device, int64_t bytes) { return held(device) += bytes; });
  module.def("held_by_others", [](int device) { return held_by_others(device); });
  module.def("resize", [](const Storage& storage, size_t bytes) {
    c10::DeviceGuard on(storage.device());
    Storage old({}, storage.nbytes(), storage.set_data_ptr(device_memory.allocate(bytes)), nullptr, false);
    storage.set_nbytes(bytes);
    return old;
  });
  module.def("register_host", [](uintptr_t start, size_t bytes) {
    at::globalContext().lazyInitDevice(kCUDA);  // until then torch takes nothing to be pinned
    at::DataPtr data(reinterpret_cast<void*>(start), at::kCPU);
    at::DataPtr pinned = pin(Storage({}, bytes, std::move(data), nullptr, false));
    pinned.cast_context<Block>(&release)->exposed = true;
    return Storage({}, bytes, std::move(pinned), nullptr, false);  // it is pinned while this lasts
  });
  module.def("expose", [](const Tensor& tensor) {
    Lock lock(state);
    Block* block = tensor.is_cpu() ? block_under(tensor) : nullptr;
    return block && (block->exposed = true);
  });
  module.def("touch_from_host", [](const Tensor& tensor, bool writes, const std::string& op) {
    touch_from_host(tensor, writes, op.c_str());
  });
  module.def("is_large",
             [](size_t bytes, at::ScalarType dtype) { return shapes_only && is_large(bytes, dtype); });
  module.def("is_made_up", [](const Storage& storage) { return is_made_up(storage); });
  module.def("make_up", [](const Tensor& tensor) { set_made_up(tensor, true); });
}

}  // namespace emulation
