// The part of a tensor that an indexing operator touches, so that two slots of one cache are no race.
#pragma once
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include "memory.h"
#include "traits.h"

namespace emulation {

constexpr int64_t kMostPicks = 1 << 16;  // beyond that it counts as the whole tensor

// The arguments are host tensors. None if it touches all, or if the call is wrong.
inline std::optional<Region> picked(const Traits& traits, c10::ArrayRef<IValue> arguments) try {
  OnHost on_host;
  const Tensor& self = arguments[0].toTensor();
  if (!self.dim() || !self.numel()) return std::nullopt;
  std::vector<int64_t> sizes = self.sizes().vec();
  std::vector<std::pair<int64_t, Tensor>> indices;
  if (traits.picks == kByIndices) {
    for (int64_t axis = 0; const IValue& index : arguments[1].toListRef()) {
      if (index.isTensor() && index.toTensor().defined()) indices.emplace_back(axis, index.toTensor());
      ++axis;
    }
  } else {
    int64_t along = c10::maybe_wrap_dim(arguments[1].toInt(), self.dim());
    const Tensor& index = arguments[2].toTensor();
    indices.emplace_back(along, index);
    for (int64_t axis = 0; traits.picks == kElements && axis < index.dim(); ++axis) {
      std::vector<int64_t> shape(index.dim() - axis, 1);
      shape[0] = index.size(axis);
      if (axis != along) indices.emplace_back(axis, at::arange(shape[0]).view(shape));
    }
  }
  Tensor offsets = at::zeros({}, at::kLong);
  for (const auto& [axis, index] : indices) {
    if (index.itemsize() == 1 || !index.numel() || index.numel() > kMostPicks) return std::nullopt;
    offsets = offsets.add(index.to(at::kLong).remainder(self.size(axis)), self.stride(axis)), sizes[axis] = 1;
    if (offsets.numel() > kMostPicks) return std::nullopt;
  }
  offsets = offsets.contiguous();
  return Region(self, sizes, {offsets.const_data_ptr<int64_t>(), size_t(offsets.numel())}, first_byte(self));
} catch (const c10::Error&) { return std::nullopt; }

}  // namespace emulation
