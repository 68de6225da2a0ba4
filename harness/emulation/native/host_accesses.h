// Sees what CPU operators do to pinned memory, but only while a copy to or from it may be in flight.
#pragma once
#include <ATen/record_function.h>

#include "memory.h"

namespace emulation {

// What operators.py knows of an operator.
struct Traits {
  std::string name;
  std::vector<bool> written;  // by argument
  bool as_is, syncs, copies;
  // The positions of these arguments, or -1. If there is a `training`, it writes only while that is true.
  int indices, generator, dropout, training;
};

inline auto& host_operators = *new std::unordered_map<c10::OperatorName, Traits>;
inline auto& copies_in_flight = *new Clock;
inline thread_local bool inside_kernel = false;
inline at::CallbackHandle host_watch = 0;
inline bool watching_host = false;

inline void touch_from_host(const Tensor& tensor, bool writes, const char* op) {
  if (!tensor.is_cpu() || !tensor.has_storage() || !block_of(tensor.storage())) return;
  Findings findings;
  Access access{kHost, 0, writes, op, current_site()};
  {
    Lock lock(state);
    touch(tensor, access, findings);
  }
  report(findings);
}

inline bool host_is_watched() {
  Lock lock(state);
  for (size_t queue = 0; queue < copies_in_flight.ticks.size(); ++queue)
    if (host_clock[queue] < copies_in_flight[queue]) return true;
  if (std::exchange(watching_host, false)) at::disableCallback(host_watch);
  return false;
}

inline std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  auto name = inside_kernel || !host_is_watched() ? std::nullopt : call.operator_name();
  auto known = name ? host_operators.find(*name) : host_operators.end();
  if (known == host_operators.end()) return nullptr;
  std::vector<std::pair<Tensor, bool>> uses;
  for (size_t index = 0; index < call.inputs().size(); ++index) {
    const c10::IValue& value = call.inputs()[index];
    if (value.isTensor()) uses.emplace_back(value.toTensor(), known->second.written[index]);
    for (const Tensor& tensor : value.isTensorList() ? value.toTensorVector() : std::vector<Tensor>())
      uses.emplace_back(tensor, known->second.written[index]);
  }
  if (std::ranges::none_of(uses, [](const auto& use) { return use.first.defined() && use.first.is_cuda(); }))
    for (const auto& [tensor, writes] : uses)
      if (tensor.defined()) touch_from_host(tensor, writes, known->second.name.c_str());
  return nullptr;
}

// Needs `state`.
inline void watch_host_until(size_t queue, uint64_t tick, const Tensor& to, const Tensor& from) {
  const Tensor& host = to.is_cuda() ? from : to;
  if (!races_wanted || !host.is_cpu() || !block_of(host.storage())) return;
  copies_in_flight.raise(queue, tick);
  if (std::exchange(watching_host, true)) return;
  if (host_watch) return at::reenableCallback(host_watch);
  host_watch = at::addGlobalCallback(
      at::RecordFunctionCallback(before_operator).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

}  // namespace emulation
