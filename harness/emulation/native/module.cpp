// The Python module. It is the only file that is compiled, because torch's headers are most of the cost.
#include <ATen/native/transformers/attention.h>
#include <torch/version.h>

#include "kernel.h"
#include "memory_module.h"
#include "nccl.h"

using namespace emulation;

// A CUDA extension that is loaded later finds these before the runtime's, so it cannot launch unnoticed.
#define REFUSE_LAUNCH(name)                                      \
  extern "C" C10_EXPORT int name() {                             \
    py::gil_scoped_acquire gil;                                  \
    return python("refuse")("A custom CUDA kernel").cast<int>(); \
  }
REFUSE_LAUNCH(__cudaPushCallConfiguration)
REFUSE_LAUNCH(cudaLaunchKernel)
REFUSE_LAUNCH(cudaLaunchKernelExC)

namespace {

int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const std::optional<Tensor>& mask, double, bool causal, std::optional<double>,
                         bool) {
  py::gil_scoped_acquire gil;
  return python("choose_attention")(query, key, value, mask, causal).cast<int64_t>();
}

template <class Make>
Tensor allocate(std::optional<Device> device, std::optional<bool> pinned, const Make& make) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  TORCH_CHECK(!in_bad_fork, "Cannot re-initialize CUDA in forked subprocess");
  c10::DeviceGuard on(device.value_or(kCUDA));
  return make(&device_memory, c10::DispatchKeySet(c10::DispatchKey::CUDA));
}

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool> pinned,
             std::optional<at::MemoryFormat> format) {
  return allocate(device, pinned, [&](auto* memory, auto keys) {
    return at::detail::empty_generic(size, memory, keys, c10::dtype_or_default(dtype), format);
  });
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool> pinned) {
  return allocate(device, pinned, [&](auto* memory, auto keys) {
    return at::detail::empty_strided_generic(size, stride, memory, keys, c10::dtype_or_default(dtype));
  });
}

void record_tensor(Tensor& tensor, Stream stream) { record_stream(tensor.storage().data_ptr(), stream); }

using Operators = std::vector<std::tuple<std::string, std::string, Traits>>;

void install(const Operators& operators, const Operators& collectives) {
  struct Quiet final : c10::WarningHandler {  // replacing torch's own kernels is the point
    void process(const c10::Warning&) override {}
  } quiet;
  c10::WarningUtils::WarningHandlerGuard handler(&quiet);
  take_cuda_slots();
  c10d::TimerRegistry()->Register(
      kCUDA, [](Device) { return std::make_unique<Timer>(); }, c10::REGISTRY_PREFERRED);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  for (const auto& [name, overload, traits] : operators) {
    register_kernel<Kernel>({name, overload}, c10::DispatchKey::CUDA, traits);
    if (!traits.as_is) host_operators[{name, overload}] = traits;
  }
  for (const auto& [name, overload, traits] : collectives) host_operators[{name, overload}] = traits;
  after_sync = [] { check_uploads(); };
  auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, "emulated GPU", 0);
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("record_stream", TORCH_FN(record_tensor));
  auto unlock = [] { host_state.unlock(), state.unlock(); };
  pthread_atfork([] { state.lock(), host_state.lock(); }, unlock, unlock);
}

void set_shapes_only(bool wanted) {
  static bool registered = false;
  shapes_only = wanted;
  if (!wanted || std::exchange(registered, true)) return;
  for (const auto& [name, traits] : host_operators)
    if (name.name.starts_with("aten::") &&
        !c10::Dispatcher::singleton().findOp(name)->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect))
      register_kernel<HostKernel>(name, c10::DispatchKey::BackendSelect, traits);
}

void bind_traits(py::module_& module) {
  py::class_<Traits> traits(module, "Traits");
  traits.def(py::init<std::string, std::vector<bool>>());
#define FIELD(name) def_readwrite(#name, &Traits::name)
  traits.FIELD(as_is).FIELD(syncs).FIELD(copies).FIELD(strict).FIELD(indices).FIELD(generator).FIELD(dropout);
  traits.FIELD(training).FIELD(picks).FIELD(blas).FIELD(refused).FIELD(widened).FIELD(stand_in).FIELD(rule);
  traits.FIELD(invent);
  module.def("dtype_bit", [](at::ScalarType dtype) { return uint64_t(1) << int(dtype); });
}

void bind_device(py::module_& module) {
  using Released = py::call_guard<py::gil_scoped_release>;
  module.def("install", &install);
  module.def("set_devices", [](const std::vector<int>& visible) {
    device_count = visible.size(), std::ranges::copy(visible, physical);
  });
  module.def("set_races", [](bool wanted) { races_wanted = wanted; });
  module.def("set_shapes_only", &set_shapes_only);
  module.def("set_patience", [](double seconds) { patience = Seconds(seconds); });
  module.def("tell_of_syncs", [](bool wanted) { tells_of_syncs = wanted; });
  module.def("spoil_by_forking", [] { in_bad_fork = true; });
  module.def("current_device", [] { return int(active_device); });
  module.def("set_device", [](int device) { guard.setDevice(Device(kCUDA, device)); });
  module.def("current_stream", [](int device) { return guard.getStream(Device(kCUDA, device)).id(); });
  module.def("set_stream",
             [](int device, int64_t id) { active_device = device, active_streams[device] = id; });
  module.def("synchronize", [] { guard.synchronizeDevice(active_device); }, Released());
  module.def(
      "catch_up", [](Stream stream) { block_host(clock_of(stream), Sync::kStream, true); }, Released());
  module.def("is_idle", [](Stream stream) {
    Clock clock = clock_of(stream);
    Lock lock(state);
    return has_finished(clock);
  });
  module.def("sleep", [] { locked([] { launch(queue_of(current_stream(active_device))); }); });
  module.def("default_generator", [](int device) { return default_generator(device); });
  module.def("draw_seed", &draw_seed);
  module.def("kernel_seed", [] { return kernel_seed; });
  module.def("site", [] { return to_python(current_site()); });
  module.def("is_observer", [] { return current_site().by_observer; });
  module.def("start_backward", [] { backward_site = current_site(); });
  module.def("set_inside_kernel", [](bool inside) { return std::exchange(inside_kernel, inside); });
}

void bind_graphs(py::module_& module) {
  py::class_<Rerun>(module, "Rerun")
      .def("__call__", &Rerun::operator(), py::call_guard<py::gil_scoped_release>());
  module.def("begin_capture", [](Stream stream, int64_t pool) {
    Lock lock(state);
    capture = {queue_of(stream), launch(queue_of(stream)), pool};
  });
  module.def("end_capture", [] {  // false if a stream has left the origin and not joined it again
    Lock lock(state);
    Capture ended = std::exchange(capture, {});
    for (size_t queue = 0; queue < queues.size(); ++queue)
      if (ended.holds(queues[queue].clock) && queues[ended.queue].clock[queue] < queues[queue].clock[queue])
        return false;
    return true;
  });
  module.def("is_captured", [](Stream stream) { return capture.holds(clock_of(stream)); });
}

void bind_nccl(py::module_& module) {
  using Released = py::call_guard<py::gil_scoped_release>;
  py::class_<Ticket>(module, "Ticket")
      .def_readonly("queue", &Ticket::queue)
      .def("wait_for_turn", [](const Ticket& ticket) { wait_until_finished(ticket.before, kForever); })
      .def("finish", &Ticket::finish)
      .def("has_finished",
           [](const Ticket& ticket) {
             Lock lock(state);
             return !is_unfinished(ticket.queue, ticket.after[ticket.queue]);
           })
      .def("block_host", [](const Ticket& ticket) { block_host(ticket.after, Sync::kUntraced, false); })
      .def("is_known_to_host", [](const Ticket& ticket) {
        Lock lock(state);
        return host_clock[ticket.queue] >= ticket.after[ticket.queue];
      });
  py::class_<std::jthread>(module, "Spinner").def(py::init(&spinner)).def("dismiss", &dismiss);
  py::class_<Work, c10d::Work, c10::intrusive_ptr<Work>>(module, "Work")
      .def(py::init<const Ticket&, Stream, Tensors, Tensors, bool, bool>());
  py::class_<NcclOptions, c10d::Backend::Options, c10::intrusive_ptr<NcclOptions>>(module, "Options")
      .def(py::init());
  auto make = [](py::object store, int rank, int size, py::object options) {
    return c10::make_intrusive<Nccl>(rank, size, python("make_group")(store, rank, size, options));
  };
  py::class_<Nccl, c10d::Backend, c10::intrusive_ptr<Nccl>>(module, "ProcessGroupNCCL")
      .def(py::init(make), py::arg("store"), py::arg("rank"), py::arg("size"),
           py::arg("options") = py::none())
      .def(py::init(make), py::arg("store"), py::arg("rank"), py::arg("size"), py::arg("timeout"))
      .def_readonly("group", &Nccl::group);
  module.def("is_dense", [](const Tensor& t) { return t.is_non_overlapping_and_dense(); });
  module.def("is_contiguous", [](const Tensor& t) { return t.is_contiguous(t.suggest_memory_format()); });
  module.def("new_stream", [](int device) { return new_stream(device); });
  module.def("wait", [](Work& work) { work.wait(kNoTimeout); });  // past any tap on Work.wait
  auto wait_until_sole_owner = [](c10d::Work& work) {
    while (c10::raw::intrusive_ptr::use_count(&work) > 1)
      std::this_thread::sleep_for(std::chrono::microseconds(1));
  };
  module.def("wait_until_sole_owner", wait_until_sole_owner, Released());
  module.def("follow", [](Stream stream, Stream leader) { make_wait(stream, clock_of(leader)); });
  module.def("enqueue", &enqueue, Released());
  module.def("on_host", [](const Tensor& tensor) { return c10::InferenceMode(false), on_host(tensor); });
  module.def("forget_error", [] {
    Lock lock(state);
    device_error.clear();
  });
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  bind_traits(module);
  bind_device(module);
  bind_memory(module);
  bind_graphs(module);
  bind_nccl(module);
}
