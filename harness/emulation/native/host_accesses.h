// Sees what the host does to pinned memory, but only while a copy to or from it may be in flight.
#pragma once
#include <ATen/record_function.h>

#include "memory.h"
#include "traits.h"

namespace emulation {

inline auto& host_operators = *new std::unordered_map<c10::OperatorName, Traits>;
inline auto& copies_in_flight = *new Clock;
inline at::CallbackHandle host_watch = 0;
inline bool watching_host = false;

// Native code can refill exposed memory with no call that we see. That shows as a change of its digest.
struct Upload {
  Tensor source;
  Access access;
  size_t digest;
};
inline auto& uploads = *new std::deque<Upload>;
constexpr size_t kMostUploads = 8;  // each is read again at every copy and wait

inline size_t digest_of(const Tensor& dense) {
  return std::hash<std::string_view>()({address_of(dense), dense.nbytes()});
}

// Reports the sources that have changed, and forgets those that the host or `overwritten` may now change.
inline void check_uploads(const Tensor* overwritten = nullptr, bool by_host = false) {
  if (Lock lock(state); uploads.empty()) return;
  Findings findings;
  Access write{kHost, 0, true, "NumPy or other native code, before this line", current_site()};
  std::vector<Tensor> ended;  // their release takes `state`
  Lock lock(state);
  std::erase_if(uploads, [&](const Upload& upload) {
    bool changed = !by_host && digest_of(upload.source) != upload.digest;
    if (changed) findings.races.emplace_back(upload.access, write);
    bool ends = changed || is_known_to_host(upload.access) ||
                (overwritten && block_under(*overwritten) == block_under(upload.source));
    return ends && (ended.push_back(upload.source), true);
  });
  lock.unlock();
  report(findings);
}

inline void touch_from_host(const Tensor& tensor, bool writes, const char* op) {
  if (Lock lock(state); !tensor.is_cpu() || !block_under(tensor)) return;
  if (writes) check_uploads(&tensor, true);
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
  if (!host_clock.includes(copies_in_flight)) return true;
  if (std::exchange(watching_host, false)) at::disableCallback(host_watch);
  return false;
}

inline std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  auto name = inside_kernel || !host_is_watched() ? std::nullopt : call.operator_name();
  auto known = name ? host_operators.find(*name) : host_operators.end();
  if (known == host_operators.end()) return nullptr;
  bool on_device = false;
  each_tensor(call.inputs(), [&](const Tensor& tensor) { on_device |= tensor.is_cuda(); });
  const Traits& traits = known->second;
  for (size_t index = 0; !on_device && index < call.inputs().size(); ++index)
    each_tensor(call.inputs()[index], [&](const Tensor& tensor) {
      touch_from_host(tensor, traits.written[index], traits.name.c_str());
    });
  return nullptr;
}

// Needs `state`. `host` is the pinned side of a copy that does not wait.
inline void watch_host_until(Access copy, const Tensor& host, bool is_source) {
  Block* block = block_under(host);
  if (!races_wanted || !block || copy.site.by_observer) return;
  copies_in_flight.raise(copy.queue, copy.tick);
  copy.writes = false;
  bool is_settled = std::ranges::none_of(
      block->history, [](const Access& past) { return past.writes && is_unfinished(past.queue, past.tick); });
  if (is_source && block->exposed && is_settled && uploads.size() < kMostUploads && !shapes_only)
    uploads.push_back({host, copy, digest_of(host)});
  if (std::exchange(watching_host, true)) return;
  if (host_watch) return at::reenableCallback(host_watch);
  host_watch = at::addGlobalCallback(
      at::RecordFunctionCallback(before_operator).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

}  // namespace emulation
