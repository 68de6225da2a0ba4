// The shells that c10d needs in C++. They hand every call to nccl.py.
#pragma once
#include <c10/core/StreamGuard.h>
#include <pybind11/chrono.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "loan.h"

namespace emulation {
using Tensors = std::vector<Tensor>;
using Lists = std::vector<Tensors>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// Puts work that Python will run, such as a collective, on a stream and behind the current one.
inline Ticket enqueue(Stream stream, const std::string& name, const Tensors& reads, const Tensors& writes) {
  static auto& names = *new std::set<std::string>;
  Site site = current_site();
  make_wait(stream, clock_of(current_stream(stream.device_index())));
  Findings findings;
  Lock lock(state);
  size_t queue = queue_of(stream);
  Access access{queue, launch(queue), false, names.insert(name).first->c_str(), site};
  for (const Tensor& tensor : reads) touch(tensor, access, findings);
  access.writes = true;
  for (const Tensor& tensor : writes) touch(tensor, access, findings);
  Ticket ticket(queue);
  ticket.outcome = c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
  lock.unlock();
  report(findings);
  return ticket;
}

struct Work final : c10d::Work {
  Clock done;
  c10::intrusive_ptr<c10::ivalue::Future> outcome;
  Stream stream;
  Tensors outputs;
  Tensors stash;  // kept from the allocator until the wait
  bool is_barrier, blocks_host;
  c10::intrusive_ptr<c10::ivalue::Future> future = c10::make_intrusive<c10::ivalue::Future>(
      c10::ListType::ofTensors(), std::vector<Device>{stream.device()});

  Work(const Ticket& ticket, Stream stream, Tensors outputs, Tensors stash, bool is_barrier, bool blocks_host)
      : done(ticket.after),
        outcome(ticket.outcome),
        stream(stream),
        outputs(std::move(outputs)),
        stash(std::move(stash)),
        is_barrier(is_barrier),
        blocks_host(blocks_host) {
    c10::StreamGuard on(stream);
    future->markCompleted(
        c10::IValue(this->outputs));  // at once: whoever uses its value waits for the stream
  }
  ~Work() override {  // NCCL's watchdog would hold them until the call has finished
    for (const Tensor& tensor : stash) record_stream(tensor.storage().data_ptr(), stream);
  }
  bool isCompleted() override { return query(done); }
  bool isSuccess() const override { return true; }
  Tensors result() override { return outputs; }
  void synchronize() override {
    make_wait(current_stream(stream.device_index()), done);
    stash.clear();
    c10d::Work::synchronize();  // takes it off the list that `wait_tensor` reads
  }
  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (timeout == kNoTimeout && !blocks_host) {
      if (is_barrier) block_host(clock_of(current_stream(stream.device_index())), Sync::kStream, false);
    } else if (!block_host(done, Sync::kUntraced, false, timeout == kNoTimeout ? kForever : timeout)) {
      py::gil_scoped_acquire gil;
      python("abort_on")(stream.id());
      C10_THROW_ERROR(DistBackendError, "Work timed out in blocking wait.");
    }
    return true;
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override { return outcome; }
};

struct Nccl final : c10d::Backend {
  py::object group;

  Nccl(int rank, int size, py::object group) : Backend(rank, size), group(std::move(group)) {}
  ~Nccl() override {
    py::handle last = group.release();
    if (!Py_IsInitialized()) return;
    py::gil_scoped_acquire gil;
    last.dec_ref();
  }

  template <class Result = WorkPtr, class... Arguments>
  Result call(const char* name, const Arguments&... arguments) {
    py::gil_scoped_acquire gil;
    group.attr("description") = getGroupDesc();
    py::object result = group.attr(name)(py::cast(arguments, py::return_value_policy::copy)...);
    if constexpr (!std::is_void_v<Result>) return result.is_none() ? Result() : result.cast<Result>();
  }

  const std::string getBackendName() const override { return "nccl"; }
  bool supportsSplitting() const override { return true; }
  bool supportsCoalescing() const override { return true; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return call<uint64_t>("sequence_number"); }
  void startCoalescing() override { call<void>("start_coalescing"); }
  WorkPtr endCoalescing() override { return call("end_coalescing"); }
  void eagerConnectSingleDevice(Device device) override { call<void>("connect_eagerly", device); }
  void waitForPendingWorks() override { call<void>("flush"); }
  void shutdown() override { call<void>("shutdown"); }
  void abort() override { call<void>("abort"); }

#define FORWARD(name, A, Options) \
  WorkPtr name(A a, const c10d::Options& options) override { return call(#name, a, options); }
#define FORWARD_TWO(name, A, B, Options) \
  WorkPtr name(A a, B b, const c10d::Options& options) override { return call(#name, a, b, options); }
  FORWARD(broadcast, Tensors&, BroadcastOptions)
  FORWARD(allreduce, Tensors&, AllreduceOptions)
  FORWARD(allreduce_coalesced, Tensors&, AllreduceCoalescedOptions)
  FORWARD(reduce, Tensors&, ReduceOptions)
  FORWARD_TWO(allgather, Lists&, Tensors&, AllgatherOptions)
  FORWARD_TWO(_allgather_base, Tensor&, Tensor&, AllgatherOptions)
  FORWARD_TWO(allgather_into_tensor_coalesced, Tensors&, Tensors&, AllgatherOptions)
  FORWARD_TWO(reduce_scatter, Tensors&, Lists&, ReduceScatterOptions)
  FORWARD_TWO(_reduce_scatter_base, Tensor&, Tensor&, ReduceScatterOptions)
  FORWARD_TWO(reduce_scatter_tensor_coalesced, Tensors&, Tensors&, ReduceScatterOptions)
  FORWARD_TWO(gather, Lists&, Tensors&, GatherOptions)
  FORWARD_TWO(scatter, Tensors&, Lists&, ScatterOptions)
  FORWARD_TWO(alltoall, Tensors&, Tensors&, AllToAllOptions)
#if TORCH_VERSION_MINOR >= 14
  FORWARD_TWO(gather_into_tensor, Tensor&, Tensor&, GatherOptions)
#endif
  WorkPtr alltoall_base(Tensor& to, Tensor& from, std::vector<int64_t>& to_sizes,
                        std::vector<int64_t>& from_sizes, const c10d::AllToAllOptions& options) override {
    return call("alltoall_base", to, from, to_sizes, from_sizes, options);
  }
  WorkPtr send(Tensors& tensors, int peer, int) override { return call("send", tensors, peer); }
  WorkPtr recv(Tensors& tensors, int peer, int) override { return call("recv", tensors, peer); }
  WorkPtr barrier(const c10d::BarrierOptions& options) override { return call("barrier", options); }

  // Before these were virtual, torch set timeouts and made a split group in Python.
  void setTimeout(std::chrono::milliseconds timeout) { call<void>("set_timeout", timeout); }
  void addEphemeralTimeout(const std::chrono::milliseconds& by) { call<void>("extend_timeout", by); }
  c10::intrusive_ptr<Options> getBackendOptions() {
    return call<c10::intrusive_ptr<Options>>("copy_options");
  }
  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                    const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& options) {
    return call<c10::intrusive_ptr<Backend>>("split", store, ranks, options);
  }
};

struct NcclOptions final : c10d::Backend::Options {
  NcclOptions() : Options("nccl", std::chrono::minutes(10)) {}
};

// DDP would time its buckets with CUDA's events.
struct Timer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

}  // namespace emulation
