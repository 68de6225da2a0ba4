// The bytes of a block that an access covers.
#pragma once
#include "order.h"

namespace emulation {
using at::Tensor;
using Spans = std::vector<std::pair<size_t, size_t>>;

inline Spans merged(Spans spans) {
  std::ranges::sort(spans);
  Spans result;
  for (auto [begin, end] : spans)
    if (!result.empty() && begin <= result.back().second)
      result.back().second = std::max(result.back().second, end);
    else
      result.emplace_back(begin, end);
  return result;
}

struct Region {
  struct Pattern {
    Spans runs;  // each from its first byte to past its last
    Spans axes;  // the size and the stride in bytes of each axis along which the runs repeat
    bool operator==(const Pattern&) const = default;
  };
  size_t begin = 0, end = SIZE_MAX;
  std::shared_ptr<const Pattern> pattern;  // unless it has no gaps

  Region() = default;
  explicit Region(Pattern given) { adopt(std::move(given)); }
  Region(const Tensor& tensor, size_t start) : begin(start), end(start + tensor.nbytes()) {
    if (!tensor.is_non_overlapping_and_dense()) *this = Region(tensor, tensor.sizes(), {int64_t(0)}, start);
  }
  // A slice of these sizes at each of the offsets, which count elements from `start`.
  Region(const Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef offsets, size_t start) {
    Pattern found;
    size_t run = tensor.itemsize();
    for (int64_t axis = tensor.dim() - 1; axis >= 0; --axis) {
      size_t stride = tensor.stride(axis) * tensor.itemsize();
      if (stride == run)
        run *= sizes[axis];
      else if (stride && sizes[axis] > 1)
        found.axes.emplace_back(sizes[axis], stride);
    }
    for (int64_t offset : offsets)
      found.runs.emplace_back(start + offset * tensor.itemsize(), start + offset * tensor.itemsize() + run);
    adopt(std::move(found));
  }

  void adopt(Pattern given) {
    given.runs = merged(std::move(given.runs));
    begin = given.runs.front().first, end = given.runs.back().second;
    for (auto [size, stride] : given.axes) end += (size - 1) * stride;
    if (given.runs.size() > 1 || !given.axes.empty()) pattern = std::make_shared<Pattern>(std::move(given));
  }

  Spans spans() const {
    if (!pattern) return {{begin, end}};
    Spans all = pattern->runs;
    for (auto [size, stride] : pattern->axes)
      for (size_t count = all.size(), index = 0; index < count * (size - 1); ++index)
        all.emplace_back(all[index].first + stride, all[index].second + stride);
    return merged(std::move(all));
  }
  bool is_near(const Region& other) const { return begin < other.end && other.begin < end; }
  bool overlaps(const Region& other) const {
    if (!is_near(other) || covers(other) || other.covers(*this)) return is_near(other);
    Spans mine = spans(), theirs = other.spans();
    for (auto a = mine.begin(), b = theirs.begin(); a != mine.end() && b != theirs.end();) {
      if (a->first < b->second && b->first < a->second) return true;
      ++(a->second <= b->first ? a : b);
    }
    return false;
  }
  bool covers(const Region& other) const {
    if (pattern) return other.pattern && *pattern == *other.pattern;
    return begin <= other.begin && other.end <= end;
  }
};

inline size_t first_byte(const Tensor& tensor) { return tensor.storage_offset() * tensor.itemsize(); }

}  // namespace emulation
