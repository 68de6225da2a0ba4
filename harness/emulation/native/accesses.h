// Who has touched which bytes of a block, and whether a new access is ordered after them.
#pragma once
#include "regions.h"

namespace emulation {

constexpr size_t kHost = SIZE_MAX;  // in place of a queue

struct Access {
  size_t queue;
  uint64_t tick;
  bool writes;
  const char* op;
  Site site;
  Region region{};
  bool freed = false;  // it was to an earlier block, whose memory this one may have been given
  bool folded = false;

  size_t cost() const { return 1 + (region.pattern && !folded ? region.pattern->runs.size() / 8 : 0); }
};
using Accesses = c10::SmallVector<Access, 2>;

// What an operation learns from the blocks that it touches.
struct Findings {
  Clock needs;  // the queued work that it must follow
  std::vector<std::pair<Access, Access>> races;
};

inline bool races_wanted = true;
constexpr size_t kMostAccesses = 8192;  // of one block, before the older half is folded

// From here on, functions need `state` unless they take it.
inline bool is_known_to_host(const Access& access) { return host_clock[access.queue] >= access.tick; }

inline void keep_latest(Accesses& accesses, const Access& access) {
  if (is_known_to_host(access)) return;
  auto same = std::ranges::find(accesses, access.queue, &Access::queue);
  if (same == accesses.end())
    accesses.push_back(access);
  else if (same->tick < access.tick)
    *same = access;
}

// Makes one access of each line's old ones. It keeps all their bytes, and the time of the last.
inline void fold(Accesses& history) {
  std::map<std::tuple<size_t, bool, Site>, std::pair<Access, Spans>> lines;
  Accesses kept;
  for (size_t cost = 0; Access& past : history) {
    if (past.freed || is_unfinished(past.queue, past.tick) || cost >= kMostAccesses / 2) {
      kept.push_back(std::move(past));
      continue;
    }
    auto& [last, spans] = lines[{past.queue, past.writes, past.site}];
    std::ranges::copy(past.region.spans(), std::back_inserter(spans));
    cost += past.cost(), last = std::move(past);
  }
  history.clear();
  for (auto& [line, found] : lines) {
    found.first.region = Region(Region::Pattern{std::move(found.second), {}}), found.first.folded = true;
    history.push_back(std::move(found.first));
  }
  history.append(kept.begin(), kept.end());
}

inline void touch(Accesses& history, const Access& now, Findings& findings) {
  const Clock& clock = now.queue == kHost ? host_clock : queues[now.queue].clock;
  bool leaves_a_trace = now.queue != kHost && !now.site.by_observer;
  size_t cost = 0;
  auto is_superseded = [&](const Access& past) {
    cost += past.cost();
    if (!past.region.is_near(now.region))
      return is_known_to_host(past) && !is_unfinished(past.queue, past.tick);
    bool conflicts = now.writes || past.writes, ordered = clock[past.queue] >= past.tick;
    if (conflicts && !ordered && races_wanted && !now.site.by_observer && past.region.overlaps(now.region))
      findings.races.emplace_back(past, now);
    if (!past.freed && is_unfinished(past.queue, past.tick)) {
      if (conflicts && ordered) findings.needs.raise(past.queue, past.tick);
      return false;
    }
    if (is_known_to_host(past)) return true;
    if (!leaves_a_trace || !ordered || (past.writes && !now.writes)) return false;
    return now.region.covers(past.region);
  };
  history.erase(std::remove_if(history.begin(), history.end(), is_superseded), history.end());
  if (cost > kMostAccesses) fold(history);
  if (leaves_a_trace) history.push_back(now);
}

inline void report(const Findings& findings) {
  if (findings.races.empty()) return;
  auto stream_of = [](const Access& access) -> std::optional<Stream> {
    Lock lock(state);
    return access.queue == kHost ? std::nullopt : std::optional(queues[access.queue].stream);
  };
  py::gil_scoped_acquire gil;
  auto described = [&](const Access& access) {
    return py::make_tuple(access.op, access.writes, access.freed, stream_of(access), to_python(access.site));
  };
  for (const auto& [past, now] : findings.races) python("race")(described(past), described(now));
}

}  // namespace emulation
