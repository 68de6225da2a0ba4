// Fills torch's slots for CUDA: devices, streams, events and random generators.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include "memory.h"

namespace emulation {

inline int device_count = 0;

inline DeviceIndex index_of(Device device) {
  TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal: there is no ", device,
              " among ", device_count, " emulated GPUs");
  return device.has_index() ? device.index() : active_device;
}

// CUDA's streams come from pools too, of 32. That keeps the clocks short.
struct StreamPool {
  static constexpr size_t kSize = 64;
  std::mutex mutex;
  std::map<DeviceIndex, std::deque<Stream>> streams;

  Stream next(DeviceIndex device) {
    std::lock_guard lock(mutex);
    auto& pool = streams[device];
    pool.push_back(pool.size() < kSize ? new_stream(device) : pool.front());
    if (pool.size() > kSize) pool.pop_front();
    return pool.back();
  }
};
inline auto &program_streams = *new StreamPool, &callback_streams = *new StreamPool;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  struct Event {
    Clock clock;
    uint64_t launches = 0;
    std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
  };
  static Event read(void* event) {
    Lock lock(state);
    return event ? *static_cast<Event*>(event) : Event{};
  }

  c10::DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {kCUDA, active_device}; }
  void setDevice(Device device) const override { active_device = index_of(device); }
  Device exchangeDevice(Device device) const override {
    return {kCUDA, std::exchange(active_device, index_of(device))};
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) active_device = device.index();
  }

  Stream getStream(Device device) const override { return current_stream(index_of(device)); }
  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::DEFAULT, Device(kCUDA, index_of(device)));
  }
  Stream getNewStream(Device device, int) const override {
    Stream stream = program_streams.next(index_of(device));
    py::gil_scoped_acquire gil;
    python("stream_made")(stream, to_python(current_site()));
    return stream;
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return callback_streams.next(index_of(device));
  }
  Stream exchangeStream(Stream stream) const override {
    auto old = std::exchange(active_streams[stream.device_index()], stream.id());
    return Stream(Stream::UNSAFE, stream.device(), old);
  }
  bool queryStream(const Stream& stream) const override { return query(clock_of(stream)); }
  void synchronizeStream(const Stream& stream) const override {
    block_host(clock_of(stream), Sync::kStream, current_site().by_observer);
  }
  void synchronizeDevice(DeviceIndex device) const override {
    Clock all;
    DeviceIndex index = index_of(Device(kCUDA, device));
    for (Lock lock(state); const Queue& queue : queues)
      if (queue.stream.device_index() == index) all.join(queue.clock);
    block_host(all, Sync::kDevice, current_site().by_observer);
  }
  void recordDataPtrOnStream(const at::DataPtr& data, const Stream& stream) const override {
    record_stream(data, stream);
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    Lock lock(state);
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {queues[queue_of(stream)].clock, launches};
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void* event, const Stream& stream) const override { make_wait(stream, read(event).clock); }
  bool queryEvent(void* event) const override { return query(read(event).clock); }
  void synchronizeEvent(void* event) const override {
    block_host(read(event).clock, Sync::kEvent, current_site().by_observer);
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    for (const Event& event : {read(start), read(end)}) {
      Lock lock(state);
      TORCH_CHECK(must_be_done(event.clock, event.launches),
                  "Both events must be completed before calculating ",
                  "elapsed time. A real GPU would refuse it too, unless it happened to be done.");
    }
    return Seconds(read(end).time - read(start).time).count() * 1000;
  }
#if TORCH_VERSION_MINOR >= 12
  bool isStreamCapturing(const Stream& stream) const { return capture.holds(clock_of(stream)); }
  void* getStreamNativeHandle(const Stream stream) const { return reinterpret_cast<void*>(stream.id()); }
#endif
};
inline auto& guard = *new Guard;

// A seed and an offset, as CUDA has. DTensor depends on that form.
struct Generator final : c10::GeneratorImpl {
  uint64_t words[2] = {c10::default_rng_seed_val, 0};

  explicit Generator(DeviceIndex device)
      : GeneratorImpl(Device(kCUDA, device), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { words[0] = seed, words[1] = 0; }
  uint64_t current_seed() const override { return words[0]; }
  uint64_t seed() override {
    return set_current_seed(c10::detail::getNonDeterministicRandom(true)), words[0];
  }
  void set_offset(uint64_t offset) override { words[1] = offset; }
  uint64_t get_offset() const override { return words[1]; }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof words, "RNG state is wrong size");
    std::memcpy(words, bytes.data(), sizeof words);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    Tensor bytes = at::detail::empty_cpu({sizeof words}, at::kByte);
    std::memcpy(bytes.data_ptr(), words, sizeof words);
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    std::memcpy(copy->words, words, sizeof words);
    return copy;
  }
};

inline const at::Generator& default_generator(DeviceIndex device) {
  static auto& made = *new std::map<DeviceIndex, at::Generator>;
  Lock lock(state);
  if (!made.contains(device)) made.emplace(device, at::make_generator<Generator>(device));
  return made.at(device);
}

// The seed for one kernel's own CPU generator.
inline uint64_t draw_seed(at::Generator source) {
  TORCH_CHECK(source.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
              source.device().type(), "'");
  std::lock_guard lock(source.mutex());
  source.set_offset(source.get_offset() + 4);
  return c10::twang_mix64(c10::twang_mix64(source.current_seed()) + source.get_offset());
}

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return active_device; }
  const at::Generator& getDefaultGenerator(DeviceIndex device) const override {
    return default_generator(device < 0 ? active_device : device);
  }
  at::Generator getNewGenerator(DeviceIndex device) const override {
    return at::make_generator<Generator>(device);
  }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  at::Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
};

inline void take_cuda_slots() {
  c10::impl::device_guard_impl_registry[size_t(kCUDA)].store(&guard);
  c10::SetAllocator(kCUDA, &device_memory, UINT8_MAX);
  c10::SetCPUAllocator(&host_memory, 1);
  // torch has no setter for its hooks, so the object is overwritten. The self-test shows whether that took.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

}  // namespace emulation
