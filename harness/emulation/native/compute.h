// Computes an operator on host tensors, as CUDA would or on shapes alone.
#pragma once
#include <ATen/MemoryOverlap.h>
#include <c10/util/ScopeExit.h>

#include "shapes.h"

namespace emulation {

inline thread_local uint64_t kernel_seed = 0;  // for attention's dropout, which takes no generator

inline void call_cpu_kernel(const c10::OperatorHandle& op, Stack& stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

// Computes in a wider dtype and rounds once, as tensor cores do.
inline void call_widened(const c10::OperatorHandle& op, const Traits& traits, Stack& stack, size_t first,
                         at::ScalarType narrow) {
  at::ScalarType wide = narrow == at::kBool           ? at::kByte
                        : c10::isComplexType(narrow)  ? at::kComplexFloat
                        : c10::isFloatingType(narrow) ? at::kFloat
                                                      : at::kDouble;
  std::vector<std::pair<Tensor, Tensor>> written;
  for (size_t index = first; index < stack.size(); ++index)
    change_tensors(stack[index], [&](const Tensor& tensor) {
      if (tensor.scalar_type() != narrow) return tensor;
      return traits.written[index - first] ? written.emplace_back(tensor, tensor.to(wide)).second
                                           : tensor.to(wide);
    });
  call_cpu_kernel(op, stack);
  for (size_t index = first; index < stack.size(); ++index)
    change_tensors(stack[index], [&](const Tensor& result) -> Tensor {
      for (const auto& [tensor, widened] : written)
        if (widened.is_same(result)) return tensor.resize_(result.sizes()).copy_(result);
      if (result.scalar_type() == wide) return result.to(narrow);
      if (narrow == at::kHalf && result.is_complex()) return result.to(at::kComplexHalf);
      return narrow == at::kComplexHalf && result.is_floating_point() ? result.to(at::kHalf) : result;
    });
}

inline void call_for_cuda(const c10::OperatorHandle& op, const Traits& traits, Stack& stack, size_t first) {
  if (!traits.stand_in.empty())
    return call_cpu_kernel(c10::Dispatcher::singleton().findSchemaOrThrow(traits.stand_in.c_str(), ""),
                           stack);
  if (traits.name.starts_with("_fft_") &&  // torch 2.7's MKL refuses an expanded input, and cuFFT takes it
      at::has_internal_overlap(stack[first].toTensor()) == at::MemOverlap::Yes)
    stack[first] = stack[first].toTensor().contiguous();
  if (!traits.widened || !stack[first].isTensor() || !has_dtype(traits.widened, stack[first].toTensor()))
    return call_cpu_kernel(op, stack);
  at::ScalarType narrow = stack[first].toTensor().scalar_type();
  bool mixed = false;  // which the CPU's kernel must get to refuse
  each_tensor(c10::ArrayRef(stack).slice(first), [&](const Tensor& tensor) {
    mixed |= tensor.dim() && tensor.is_floating_point() && tensor.scalar_type() != narrow;
  });
  mixed ? call_cpu_kernel(op, stack) : call_widened(op, traits, stack, first, narrow);
}

// Follows made-up values through an operator, whether it is skipped or computed.
inline void call_on_shapes(const c10::OperatorHandle& op, const Traits& traits, Stack& stack, size_t first,
                           c10::function_ref<void()> compute) {
  Stack arguments(stack.begin() + first, stack.end());
  bool overwrites = traits.copies || traits.name == "fill_" || traits.name == "zero_", unreal = false;
  each_tensor(c10::ArrayRef(arguments).slice(overwrites), [&](const Tensor& t) { unreal |= is_made_up(t); });
  std::optional<Stack> results = skip(op, traits, arguments);
  if (results)
    stack.resize(first), stack.insert(stack.end(), results->begin(), results->end());
  else
    compute();
  if (!unreal && !results) return overwrites ? set_made_up(arguments[0].toTensor(), false) : void();

  auto returned = c10::ArrayRef(stack).slice(first);
  each_tensor(returned, [&](const Tensor& result) {
    set_made_up(result, true);
    // Zeros divide by zeros, and a NaN would send the program down a path that its real run never takes.
    if (!results && result.is_floating_point() && result.itemsize() > 1 && !traits.copies)
      result.nan_to_num_(1, INFINITY, -INFINITY);
  });
  for (size_t index = 0; index < arguments.size(); ++index)
    if (traits.written[index]) each_tensor(arguments[index], [](const Tensor& t) { set_made_up(t, true); });
  if (traits.invent.empty()) return;
  py::gil_scoped_acquire gil;
  python("invent")(traits.invent, to_python(arguments), to_python(returned), results.has_value());
}

inline void compute(const c10::OperatorHandle& op, const Traits& traits, Stack& stack, size_t first,
                    uint64_t seed) {
  OnHost on_host;
  ForDevice for_device;
  if (traits.generator >= 0) stack[first + traits.generator] = at::detail::createCPUGenerator(seed);
  kernel_seed = seed;
  auto call = [&] { call_for_cuda(op, traits, stack, first); };
  shapes_only ? call_on_shapes(op, traits, stack, first, call) : call();
}

// A kernel that runs after its launch has returned, into the results that the program was given then.
struct Rerun {
  c10::OperatorHandle op;
  const Traits* traits;
  Stack arguments, results{};

  void operator()(uint64_t seed) const {
    Stack stack = arguments;
    compute(op, *traits, stack, 0, seed);
    OnHost on_host;
    std::vector<Tensor> found;
    each_tensor(stack, [&](const Tensor& tensor) { found.push_back(tensor); });
    auto next = found.begin();
    each_tensor(results, [&](const Tensor& result) {
      const Tensor& value = *next++;
      if (is_made_up(value)) set_made_up(result, true);
      if (!value.is_same(result) && !(shapes_only && is_large(value))) result.copy_(value);
    });
  }
};

// With shapes only, this stands before the CPU's kernels, so that a model built on the host costs nothing.
struct HostKernel final : c10::OperatorKernel {
  const Traits& traits;
  explicit HostKernel(const Traits& traits) : traits(traits) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
    auto call = [&] { op.redispatchBoxed(keys, stack); };
    if (!shapes_only || inside_kernel || keys.highestPriorityTypeId() != c10::DispatchKey::CPU) return call();
    OnHost on_host;
    call_on_shapes(op, traits, *stack, stack->size() - traits.written.size(), call);
  }
};

}  // namespace emulation
