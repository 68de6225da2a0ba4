// What operators.py knows of an operator.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include "sites.h"

namespace emulation {
using c10::IValue, torch::jit::Stack;

enum Picks { kWhole, kByIndices, kSlices, kElements };  // as `_PICKS` in operators.py

struct Traits {
  std::string name;
  std::vector<bool> written;  // by argument
  bool as_is = false, syncs = false, copies = false;
  bool strict = false;  // not even a scalar may be on the CPU
  // The positions of these arguments, or -1. If there is a `training`, it writes only while that is true.
  int indices = -1, generator = -1, dropout = -1, training = -1;
  int picks = kWhole;  // what it touches of its first argument
  int blas = 0;        // how many of cuBLAS's and cuBLASLt's workspaces it needs
  uint64_t refused = 0,
           widened = 0;    // a bit for each dtype that only the CPU has, or that is slow or absent there
  std::string stand_in{};  // the operator that computes it on the host, if not itself
  std::string rule{}, invent{};  // its keys in `RULES` and `INVENTED`, if any

  bool writes(size_t index, c10::ArrayRef<IValue> arguments) const {
    return written[index] && (training < 0 || arguments[training].toBool());
  }
};

inline bool has_dtype(uint64_t dtypes, const at::Tensor& tensor) {
  return dtypes >> int(tensor.scalar_type()) & 1;
}

template <class Change>
void change_tensors(IValue& value, const Change& change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = change(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t index = 0; index < list.size(); ++index) {
      IValue element = list.get(index);
      change_tensors(element, change);
      list.set(index, std::move(element));
    }
    value = std::move(list);
  }
}

inline void each_tensor(c10::ArrayRef<IValue> values, c10::function_ref<void(const at::Tensor&)> visit) {
  for (const IValue& value : values)
    if (value.isList())
      each_tensor(value.toListRef(), visit);
    else if (value.isTensor() && value.toTensor().defined())
      visit(value.toTensor());
}

inline thread_local bool inside_kernel = false;

// Keeps what a CPU kernel calls from autograd, autocast, Python's modes and the watch on host memory.
struct OnHost {
  c10::impl::ExcludeDispatchKeyGuard plain{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset | c10::python_ks};
  bool was_inside = std::exchange(inside_kernel, true);
  ~OnHost() { inside_kernel = was_inside; }
};

}  // namespace emulation
