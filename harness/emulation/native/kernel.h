// The one kernel behind every CUDA operator. operators.py chooses its traits for each.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/functional.h>

#include <span>

#include "device.h"
#include "host_accesses.h"
#include "loan.h"

namespace emulation {
using c10::IValue, torch::jit::Stack;

inline bool in_bad_fork = false;
inline thread_local uint64_t kernel_seed = 0;  // for attention's dropout, which takes no generator
inline Seconds patience{0.3};  // of a kernel for a collective's result, before the host runs on without it
constexpr size_t kMostQueued = 1024;  // about as many launches as CUDA holds

// Keeps what a CPU kernel calls from autograd, autocast, Python's modes and the watch on host memory.
struct OnHost {
  c10::impl::ExcludeDispatchKeyGuard plain{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset | c10::python_ks};
  bool was_inside = std::exchange(inside_kernel, true);
  ~OnHost() { inside_kernel = was_inside; }
};

inline void call_cpu_kernel(const c10::OperatorHandle& op, Stack& stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

struct Launch {
  const c10::OperatorHandle& op;
  const Traits& traits;
  Stack& stack;
  size_t first = stack.size() - traits.written.size();
  Site site = current_site();
  Loan loan{};
  DeviceIndex device = -1;
  bool syncs = traits.syncs;
  uint64_t seed = 0;
  Tensor staged{};  // pageable memory, which the program may refill as soon as the call returns

  void run() {
    TORCH_CHECK(!in_bad_fork, "Cannot re-initialize CUDA in forked subprocess. To use CUDA with ",
                "multiprocessing, you must use the 'spawn' start method");
    lend_arguments();
    std::optional<Stream> other = traits.copies ? plan_copy() : std::nullopt;
    Stream stream = current_stream(device);
    if (other) make_wait(stream, clock_of(*other));
    if (syncs) block_host(clock_of(stream), Sync::kStream, site.by_observer);

    Findings findings;
    Lock lock(state);
    size_t queue = queue_of(stream);
    Access access{queue, launch(queue), false, traits.name.c_str(), site};
    for (const auto& item : loan.items) access.writes = item.written, touch(item.own, access, findings);
    if (traits.copies && !syncs)
      watch_host_until(queue, access.tick, loan.items[0].own, loan.items.back().own);
    std::optional<Ticket> ticket;
    if (!has_finished(findings.needs)) ticket.emplace(queue);
    lock.unlock();
    if (other) make_wait(*other, clock_of(stream));

    auto finish = c10::make_scope_exit([&] {
      if (ticket) ticket->finish("");
    });
    report(findings);
    if (ticket && defer(*ticket, findings.needs))
      ticket.reset();
    else
      compute();
    take_results(access);
    if (syncs) learn(clock_of(stream), site.by_observer);
  }

  void lend_arguments() {
    std::optional<Device> stray;
    for (size_t index = 0; index < traits.written.size(); ++index) {
      IValue& value = stack[first + index];
      bool written =
               traits.written[index] && (traits.training < 0 || stack[first + traits.training].toBool()),
           is_index = int(index) == traits.indices;
      if (value.isDevice() && value.toDevice().is_cuda())
        device = index_of(value.toDevice()), value = Device(at::kCPU);
      change_tensors(value, [&](const Tensor& tensor) {
        if (tensor.is_cuda() && device < 0) device = tensor.get_device();
        // CUDA copies such an index, or counts its trues, and waits for that.
        if (is_index) syncs |= !tensor.is_cuda() || tensor.itemsize() == 1;
        if (tensor.is_cuda() ? tensor.get_device() != device : !is_index && (tensor.dim() || written))
          stray = tensor.device();
        return loan.lend(tensor, written);
      });
    }
    if (device < 0) device = active_device;
    TORCH_CHECK(traits.copies || !stray, "Expected all tensors to be on the same device, but found at least ",
                "two devices, ", Device(kCUDA, device), " and ", *stray, "! (in ", traits.name, ")");
    if (traits.generator >= 0) {
      const IValue& given = stack[first + traits.generator];
      seed = draw_seed(given.isNone() ? default_generator(device) : given.toGenerator());
    } else if (traits.dropout >= 0 && stack[first + traits.dropout].toDouble() > 0) {
      seed = draw_seed(default_generator(device));
    }
  }

  // A copy between GPUs runs on the source's stream, fenced both ways with the one that this returns.
  std::optional<Stream> plan_copy() {
    const Tensor &to = loan.items[0].own, &from = loan.items.back().own;
    if (to.is_cuda() && from.is_cuda()) {
      device = from.get_device();
      return to.get_device() == device ? std::nullopt : std::optional(current_stream(to.get_device()));
    }
    const Tensor& host = to.is_cuda() ? from : to;
    bool pinned = host.has_storage() && block_of(host.storage());
    syncs = to.numel() && (!stack.back().toBool() || (!pinned && from.is_cuda()));
    if (!pinned && to.is_cuda()) staged = from;
    return std::nullopt;
  }

  void give_generator(Stack& arguments, size_t start) const {
    if (traits.generator >= 0) arguments[start + traits.generator] = at::detail::createCPUGenerator(seed);
    kernel_seed = seed;
  }

  void compute() {
    OnHost on_host;
    give_generator(stack, first);
    call_cpu_kernel(op, stack);
  }

  // Either queues the kernel and leaves blank results on the stack, or waits until it can run here.
  bool defer(const Ticket& ticket, const Clock& needs) {
    static std::atomic<size_t> deferred = 0;
    if (wait_until_finished(needs, deferred ? Seconds(0) : patience)) return false;
    std::optional<Stack> blanks = deferred < kMostQueued && !site.by_observer ? rehearse() : std::nullopt;
    if (!blanks) return !block_host(needs, Sync::kStream, /*by_observer=*/true);

    Stack arguments(stack.begin() + first, stack.end());
    if (staged.defined()) arguments[1] = (OnHost(), staged.clone());
    give_generator(arguments, 0);
    std::function<void()> later = [op = op, arguments, blanks = *blanks, seed = seed]() mutable {
      kernel_seed = seed;
      auto done = c10::make_scope_exit([] { --deferred; });
      OnHost on_host;
      call_cpu_kernel(op, arguments);
      std::vector<Tensor> results;
      for (IValue& value : arguments)
        change_tensors(value, [&](const Tensor& t) { return results.emplace_back(t); });
      auto result = results.begin();
      for (IValue& value : blanks) change_tensors(value, [&](const Tensor& t) { return t.copy_(*result++); });
    };
    stack.resize(first);
    stack.insert(stack.end(), blanks->begin(), blanks->end());
    ++deferred;
    py::gil_scoped_acquire gil;
    python("run_later")(ticket, py::cpp_function(later, py::call_guard<py::gil_scoped_release>()));
    return true;
  }

  // Learns the shapes of the results from a run on zeros. There are none if that cannot tell them.
  std::optional<Stack> rehearse() try {
    OnHost on_host;
    std::vector<std::pair<Tensor, Tensor>> doubles;
    Stack trial(stack.begin() + first, stack.end());
    for (IValue& value : trial)
      change_tensors(value, [&](const Tensor& lent) {
        Tensor stand_in = tensor_over(host_storage(lent.storage().nbytes()), lent, c10::DispatchKey::CPU);
        std::memset(stand_in.storage().mutable_data(), 0, stand_in.storage().nbytes());
        return doubles.emplace_back(lent, stand_in).second;
      });
    give_generator(trial, 0);
    call_cpu_kernel(op, trial);
    for (const auto& [lent, stand_in] : doubles)
      if (lent.sizes() != stand_in.sizes()) return std::nullopt;
    bool plain = true;
    for (IValue& value : trial) {
      plain &= value.isTensor() || value.isTensorList() || value.isNone() || value.isInt();
      change_tensors(value, [&](const Tensor& result) {
        for (const auto& [lent, stand_in] : doubles) {
          if (result.is_same(stand_in)) return lent;
          plain &= !result.is_alias_of(stand_in);
        }
        return result;
      });
    }
    return plain ? std::optional(trial) : std::nullopt;
  } catch (const std::exception&) { return std::nullopt; }

  void take_results(Access access) {
    loan.settle(site);
    size_t arguments = loan.items.size();
    for (size_t index = first; index < stack.size(); ++index)
      change_tensors(stack[index], [&](const Tensor& result) { return loan.take(result, device, site); });
    Findings findings;
    access.writes = true;
    for (Lock lock(state);
         const auto& item : std::span(loan.items.data(), loan.items.size()).subspan(arguments))
      touch(item.own, access, findings);
    report(findings);
  }
};

struct Kernel final : c10::OperatorKernel {
  Traits traits;
  explicit Kernel(Traits traits) : traits(std::move(traits)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    if (!traits.as_is) return Launch{op, traits, *stack}.run();
    const IValue& self = (*stack)[stack->size() - traits.written.size()];
    c10::OptionalDeviceGuard on(self.isTensor() ? std::optional(self.toTensor().device()) : std::nullopt);
    call_cpu_kernel(op, *stack);
  }
};

inline void register_kernel(const std::string& name, const std::string& overload, Traits traits) {
  static auto& handles = *new std::vector<c10::RegistrationHandleRAII>;
  if (!traits.as_is) host_operators[{name, overload}] = traits;
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(std::move(traits)));
  handles.push_back(c10::Dispatcher::singleton().registerImpl(
      {name, overload}, c10::DispatchKey::CUDA, std::move(kernel), std::nullopt, nullptr, "emulated GPU"));
}

}  // namespace emulation
