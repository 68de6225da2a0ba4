// Who has touched which bytes of a block, and whether a new access is ordered after them.
#pragma once
#include "order.h"

namespace emulation {
using at::Tensor;

// The bytes of a block that a tensor covers.
struct Region {
  size_t begin = 0, end = SIZE_MAX;
  // Unless it is dense: the size and the stride of each axis, in bytes, and last those of an element.
  std::shared_ptr<const std::vector<std::pair<size_t, size_t>>> axes;

  Region() = default;
  explicit Region(const Tensor& t) : begin(t.storage_offset() * t.itemsize()), end(begin + t.nbytes()) {
    if (t.is_non_overlapping_and_dense()) return;
    std::vector<std::pair<size_t, size_t>> found;
    end = begin + t.itemsize();
    for (int64_t axis = 0; axis < t.dim(); ++axis) {
      if (t.stride(axis)) found.emplace_back(t.size(axis), t.stride(axis) * t.itemsize());
      end += (t.size(axis) - 1) * t.stride(axis) * t.itemsize();
    }
    found.emplace_back(t.itemsize(), 1);
    axes = std::make_shared<decltype(found)>(std::move(found));
  }

  template <class Test>
  bool any_byte(const Test& test, size_t axis, size_t at) const {
    if (axis == axes->size()) return test(at);
    for (size_t index = 0; index < (*axes)[axis].first; ++index)
      if (any_byte(test, axis + 1, at + index * (*axes)[axis].second)) return true;
    return false;
  }
  bool is_near(const Region& other) const { return begin < other.end && other.begin < end; }
  bool overlaps(const Region& other) const {
    if (!axes) return other.axes ? other.overlaps(*this) : is_near(other);
    std::vector<bool> theirs(other.axes ? other.end - other.begin : 0);
    if (other.axes) other.any_byte([&](size_t at) { return theirs[at] = true, false; }, 0, 0);
    auto is_theirs = [&](size_t at) {
      return other.begin <= at && at < other.end && (!other.axes || theirs[at - other.begin]);
    };
    return any_byte(is_theirs, 0, begin);
  }
  bool covers(const Region& other) const {
    if (axes) return other.axes && begin == other.begin && *axes == *other.axes;
    return begin <= other.begin && other.end <= end;
  }
};

constexpr size_t kHost = SIZE_MAX;  // in place of a queue

struct Access {
  size_t queue;
  uint64_t tick;
  bool writes;
  const char* op;
  Site site;
  Region region{};
  bool freed = false;  // it was to an earlier block, whose memory this one may have been given
};
using Accesses = c10::SmallVector<Access, 2>;

// What an operation learns from the blocks that it touches.
struct Findings {
  Clock needs;  // the queued work that it must follow
  std::vector<std::pair<Access, Access>> races;
};

inline bool races_wanted = true;
constexpr size_t kMostAccesses = 512;  // of one block, between two of the host's waits

// Needs `state`.
inline void touch(Accesses& history, const Access& now, Findings& findings) {
  const Clock& clock = now.queue == kHost ? host_clock : queues[now.queue].clock;
  bool leaves_a_trace = now.queue != kHost && !now.site.by_observer;
  bool too_many = history.size() >= kMostAccesses;
  auto is_superseded = [&](const Access& past) {
    bool near = past.region.is_near(now.region), conflicts = near && (now.writes || past.writes);
    bool ordered = clock[past.queue] >= past.tick;
    if (conflicts && !ordered && races_wanted && !now.site.by_observer && past.region.overlaps(now.region))
      findings.races.emplace_back(past, now);
    if (!past.freed && is_unfinished(past.queue, past.tick)) {
      if (conflicts && ordered) findings.needs.raise(past.queue, past.tick);
      return false;
    }
    if (host_clock[past.queue] >= past.tick || std::exchange(too_many, false)) return true;
    if (!leaves_a_trace || !ordered || (past.writes && !now.writes)) return false;
    return now.region.covers(past.region);
  };
  history.erase(std::remove_if(history.begin(), history.end(), is_superseded), history.end());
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
