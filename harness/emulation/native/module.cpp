// The Python module. It is the only file that is compiled, because torch's headers are most of the cost.
#include <ATen/native/transformers/attention.h>
#include <torch/version.h>

#include "kernel.h"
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

void install(const std::vector<std::tuple<std::string, std::string, Traits>>& operators) {
  struct Quiet final : c10::WarningHandler {  // replacing torch's own kernels is the point
    void process(const c10::Warning&) override {}
  } quiet;
  c10::WarningUtils::WarningHandlerGuard handler(&quiet);
  take_cuda_slots();
  c10d::TimerRegistry()->Register(
      kCUDA, [](Device) { return std::make_unique<Timer>(); }, c10::REGISTRY_PREFERRED);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  for (const auto& [name, overload, traits] : operators) register_kernel(name, overload, traits);
  auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, "emulated GPU", 0);
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("record_stream", TORCH_FN(record_tensor));
  pthread_atfork([] { state.lock(); }, [] { state.unlock(); }, [] { state.unlock(); });
}

void bind_device(py::module_& module) {
  using Released = py::call_guard<py::gil_scoped_release>;
  py::class_<Traits>(module, "Traits")
      .def(py::init<std::string, std::vector<bool>, bool, bool, bool, int, int, int, int>());
  py::class_<Usage>(module, "Usage")
      .def_readonly("now", &Usage::now)
      .def_readonly("highest", &Usage::highest)
      .def_readwrite("peak", &Usage::peak)
      .def_readwrite("limit", &Usage::limit);
  module.def("install", &install);
  module.def("configure", [](int devices, bool races) { device_count = devices, races_wanted = races; });
  module.def("set_patience", [](double seconds) { patience = Seconds(seconds); });
  module.def("spoil_by_forking", [] { in_bad_fork = true; });
  module.def("device_count", [] { return device_count; });
  module.def("current_device", [] { return int(active_device); });
  module.def("set_device", [](int device) { guard.setDevice(Device(kCUDA, device)); });
  module.def("current_stream", [](int device) { return guard.getStream(Device(kCUDA, device)).id(); });
  module.def("set_stream",
             [](int device, int64_t id) { active_device = device, active_streams[device] = id; });
  module.def("synchronize", [] { guard.synchronizeDevice(active_device); }, Released());
  module.def("default_generator", [](int device) { return default_generator(device); });
  module.def(
      "usage", [](int device) { return &usage[index_of(Device(kCUDA, device))]; },
      py::return_value_policy::reference);
  module.def("kernel_seed", [] { return kernel_seed; });
  module.def("site", [] { return to_python(current_site()); });
  module.def("start_backward", [] { backward_site = current_site(); });
  module.def("read_on_host",
             [](const Tensor& tensor) { touch_from_host(tensor, false, "tolist, numpy or pickling"); });
  module.def("resize", [](const Storage& storage, size_t bytes) {
    c10::DeviceGuard on(storage.device());
    Storage old({}, storage.nbytes(), storage.set_data_ptr(device_memory.allocate(bytes)), nullptr, false);
    storage.set_nbytes(bytes);
    return old;
  });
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
  py::class_<Nccl, c10d::Backend, c10::intrusive_ptr<Nccl>>(module, "ProcessGroupNCCL")
      .def(py::init([](py::object store, int rank, int size, py::object options) {
             return c10::make_intrusive<Nccl>(rank, size, python("make_group")(store, rank, size, options));
           }),
           py::arg("store"), py::arg("rank"), py::arg("size"), py::arg("options") = py::none())
      .def_readonly("_group", &Nccl::group);
  module.def("is_dense", [](const Tensor& t) { return t.is_non_overlapping_and_dense(); });
  module.def("is_contiguous", [](const Tensor& t) { return t.is_contiguous(t.suggest_memory_format()); });
  module.def("new_stream", [](int device) { return new_stream(device); });
  module.def("wait", [](Work& work) { work.wait(kNoTimeout); });  // past any tap on Work.wait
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
  bind_device(module);
  bind_nccl(module);
}
