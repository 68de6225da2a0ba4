// The one kernel behind every CUDA operator. operators.py chooses its traits for each.
#pragma once
#include <pybind11/functional.h>

#include "compute.h"
#include "device.h"
#include "host_accesses.h"
#include "loan.h"
#include "picks.h"
#include "workspaces.h"

namespace emulation {

inline bool in_bad_fork = false;
inline Seconds patience{0.3};  // of a kernel for a collective's result, before the host runs on without it
constexpr const char* kGpuRefuses = " A real GPU would refuse it too.";

struct Launch {
  const c10::OperatorHandle& op;
  const Traits& traits;
  Stack& stack;
  size_t first = stack.size() - traits.written.size();
  Site site = current_site();
  Loan loan{};
  DeviceIndex device = -1;
  bool syncs = traits.syncs;
  std::vector<size_t> temporaries{};
  std::optional<at::Generator> generator{};
  uint64_t seed = 0;
  Tensor staged{};  // pageable memory, which the program may refill as soon as the call returns
  Tensor pinned{};  // the host's side of a copy that the device makes in its own time

  c10::ArrayRef<IValue> arguments() const { return c10::ArrayRef(stack).slice(first); }

  void run() {
    TORCH_CHECK(!in_bad_fork, "Cannot re-initialize CUDA in forked subprocess. To use CUDA with ",
                "multiprocessing, you must use the 'spawn' start method");
    if (!traits.rule.empty() && !site.by_observer) apply_rule();
    lend_arguments();
    std::optional<Stream> other = traits.copies ? plan_copy() : std::nullopt;
    Stream stream = current_stream(device);
    if (other) make_wait(stream, clock_of(*other));
    if (syncs) block_host(clock_of(stream), Sync::kStream, site.by_observer);
    std::optional<Region> part =
        traits.picks && has_its_indices() ? picked(traits, arguments()) : std::nullopt;

    Findings findings;
    Lock lock(state);
    size_t queue = queue_of(stream);
    Access access{queue, launch(queue), false, traits.name.c_str(), site};
    for (const auto& item : loan.items) {
      access.writes = item.written;
      if (item.own.is_cuda() || item.own.is_same(pinned))
        touch(item.own, access, findings, part && &item == &loan.items[0] ? &*part : nullptr);
    }
    if (pinned.defined() && !syncs) watch_host_until(access, pinned, !pinned.is_same(loan.items[0].own));
    std::optional<Ticket> ticket;
    if (!has_finished(findings.needs)) ticket.emplace(queue);
    bool captured = is_captured(queue) && !site.by_observer;
    lock.unlock();
    if (other) make_wait(*other, clock_of(stream));

    auto finish = c10::make_scope_exit([&] {
      if (ticket) ticket->finish("");
    });
    report(findings);
    if (generator && !captured) seed = draw_seed(*generator);
    std::optional<Rerun> node;
    if (captured) {
      wait_until_finished(findings.needs, kForever);
      node = {op, &traits, arguments().vec()}, tell_graph(std::nullopt);
    }
    if (ticket && defer(*ticket, findings.needs))
      ticket.reset();
    else
      compute_now();
    if (node) node->results = arguments().vec();
    take_results(access);
    if (node) tell_graph(node);
    if (traits.blas && !site.by_observer) use_workspaces(traits.blas, stream, site);
    std::vector<Reservation> held;
    for (size_t bytes : temporaries) held.push_back(reserve(bytes, device, site));
    if (syncs) learn(clock_of(stream), site.by_observer);
  }

  void apply_rule() {
    OnHost on_host;
    py::gil_scoped_acquire gil;
    auto effects = python("apply_rule")(traits.rule, to_python(arguments()));
    std::tie(syncs, temporaries) = effects.cast<std::pair<bool, std::vector<size_t>>>();
  }

  void lend_arguments() {
    std::optional<Device> stray;
    for (size_t index = 0; index < traits.written.size(); ++index) {
      IValue& value = stack[first + index];
      bool written = traits.writes(index, arguments()), is_index = int(index) == traits.indices;
      if (value.isDevice() && value.toDevice().is_cuda())
        device = index_of(value.toDevice()), value = Device(at::kCPU);
      change_tensors(value, [&](const Tensor& tensor) {
        if (tensor.is_cuda() && device < 0) device = tensor.get_device();
        if (tensor.is_cuda() ? tensor.get_device() != device
                             : !is_index && (tensor.dim() || written || traits.strict))
          stray = tensor.device();
        return loan.lend(tensor, written);
      });
    }
    if (device < 0) device = active_device;
    TORCH_CHECK(traits.copies || !stray, "Expected all tensors to be on the same device, but found at least ",
                "two devices, ", Device(kCUDA, device), " and ", *stray, "! (in ", traits.name, ")",
                kGpuRefuses);
    if (const Tensor* self = traits.refused ? &loan.items[0].own : nullptr; self && self->numel())
      TORCH_CHECK_NOT_IMPLEMENTED(!has_dtype(traits.refused, *self), '"', traits.name,
                                  "_cuda\" not implemented for '", self->scalar_type(), "'.", kGpuRefuses);
    if (traits.generator >= 0 && !arguments()[traits.generator].isNone())
      generator = arguments()[traits.generator].toGenerator();
    else if (traits.generator >= 0 || (traits.dropout >= 0 && arguments()[traits.dropout].toDouble() > 0))
      generator = default_generator(device);
  }

  // With one stream, or with indices that are still to come, the whole tensor will do.
  bool has_its_indices() const {
    Lock lock(state);
    if (queues.size() < 2 || !races_wanted || !loan.items[0].own.is_cuda()) return false;
    for (const auto& item : loan.items)
      if (Block* block = item.own.is_floating_point() ? nullptr : block_under(item.own))
        for (const Access& past : block->history)
          if (past.writes && is_unfinished(past.queue, past.tick)) return false;
    return true;
  }

  // A copy between GPUs runs on the source's stream, fenced both ways with the one that this returns.
  std::optional<Stream> plan_copy() {
    const Tensor &to = loan.items[0].own, &from = loan.items.back().own;
    if (to.is_cuda() && from.is_cuda()) {
      device = from.get_device();
      return to.get_device() == device ? std::nullopt : std::optional(current_stream(to.get_device()));
    }
    // As copy_requires_temporaries has it: all but a plain copy of bytes goes through pageable memory.
    const Tensor& host = to.is_cuda() ? from : to;
    bool alike =
        to.sizes() == from.sizes() && to.strides() == from.strides() && to.is_non_overlapping_and_dense();
    bool direct =
        (alike && to.dtype() == from.dtype()) || (host.is_contiguous() && host.numel() == to.numel());
    syncs = to.numel() && !stack.back().toBool();
    if (direct && host.has_storage() && is_pinned(address_of(host)))
      pinned = host, check_uploads(from.is_cuda() ? &to : nullptr);
    else if (to.is_cuda())
      staged = from, touch_from_host(from, false, "copy_");
    else
      syncs = to.numel(), learn_and_write(to);
    return std::nullopt;
  }

  void learn_and_write(const Tensor& host) const {
    if (!host.numel() || !is_pinned(address_of(host))) return;
    block_host(clock_of(current_stream(device)), Sync::kUntraced, site.by_observer);
    touch_from_host(host, true, "copy_");
  }

  // Once before a captured kernel runs, so that what it writes can be put back, and once with its results.
  void tell_graph(const std::optional<Rerun>& node) const {
    std::vector<std::pair<Tensor, bool>> uses;
    for (const auto& item : loan.items) uses.emplace_back(item.own, item.written);
    py::gil_scoped_acquire gil;
    if (node)
      python("capture_kernel")(*node, generator, uses);
    else
      python("before_captured_kernel")(uses);
  }

  void compute_now() {
    if (site.by_observer || traits.copies || traits.written.empty() || traits.written[0])
      return compute(op, traits, stack, first, seed);
    c10::SmallVector<IValue, 6> given(arguments().begin(), arguments().end());
    std::function<void(size_t)> check = [this, &given](size_t bytes) { require_room(given, bytes); };
    auto restore = c10::make_scope_exit([outer = before_huge_allocation] { before_huge_allocation = outer; });
    before_huge_allocation = &check;
    compute(op, traits, stack, first, seed);
  }

  // The bytes may be a temporary that only the CPU needs, so the Meta kernel has the last word.
  void require_room(c10::ArrayRef<IValue> given, size_t bytes) const {
    if (Lock lock(state); int64_t(bytes) <= free_bytes(device)) return;
    std::vector<Reservation> held;
    if (auto shapes = run_meta(op, given.vec()))
      each_tensor(shapes->results, [&, same = shapes->arguments.begin()](const Tensor& result) mutable {
        if (*same++ < 0) held.push_back(reserve(result.nbytes(), device, site));
      });
  }

  // Either queues the kernel and leaves blank results on the stack, or waits until it can run here.
  bool defer(const Ticket& ticket, const Clock& needs) {
    static std::atomic<size_t> deferred = 0;
    if (wait_until_finished(needs, deferred ? Seconds(0) : patience)) return false;
    std::optional<Stack> blanks = deferred < kMostQueued && !site.by_observer ? rehearse() : std::nullopt;
    if (!blanks) return !block_host(needs, Sync::kStream, /*by_observer=*/true);

    Rerun rerun{op, &traits, arguments().vec(), *blanks};
    if (staged.defined() && !(shapes_only && is_large(staged)))
      rerun.arguments[1] = (OnHost(), staged.clone());
    std::function<void()> later = [rerun, seed = seed] {
      auto done = c10::make_scope_exit([] { --deferred; });
      rerun(seed);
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
    ForDevice for_device;
    std::vector<std::pair<Tensor, Tensor>> doubles;
    Stack trial = arguments().vec();
    for (IValue& value : trial)
      change_tensors(value, [&](const Tensor& lent) {
        if (lent.unsafeGetTensorImpl()->is_wrapped_number()) return lent;
        Storage zeros = host_storage(lent.storage().nbytes());
        if (!HostMemory::maps(zeros.nbytes())) std::memset(zeros.mutable_data(), 0, zeros.nbytes());
        Tensor stand_in = tensor_over(std::move(zeros), lent, c10::DispatchKey::CPU);
        if (is_made_up(lent)) set_made_up(stand_in, true);
        return doubles.emplace_back(lent, stand_in).second;
      });
    compute(op, traits, trial, 0, seed);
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
    size_t given = loan.items.size();
    for (size_t index = first; index < stack.size(); ++index)
      change_tensors(stack[index], [&](const Tensor& result) { return loan.take(result, device, site); });
    Findings findings;
    access.writes = true;
    for (Lock lock(state);
         const auto& item : std::span(loan.items.data(), loan.items.size()).subspan(given)) {
      touch(item.own, access, findings);
      for (size_t index = 0; index < given && traits.name == "cat"; ++index)
        note_growth(block_under(loan.items[index].own), block_under(item.own));
    }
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

template <class Functor>
void register_kernel(const c10::OperatorName& name, c10::DispatchKey key, const Traits& traits) {
  static auto& handles = *new std::vector<c10::RegistrationHandleRAII>;
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Functor>(traits));
  handles.push_back(c10::Dispatcher::singleton().registerImpl(name, key, std::move(kernel), std::nullopt,
                                                              nullptr, "emulated GPU"));
}

}  // namespace emulation
