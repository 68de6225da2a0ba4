// Shapes only: an operator that touches a large tensor computes nothing, and its results are made up.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/ops/nonzero.h>

#include "memory.h"
#include "traits.h"

namespace emulation {

// Integers stay real for longer: they are tokens, masks, indices and pickled objects.
inline bool is_large(size_t bytes, at::ScalarType dtype) {
  return bytes > (c10::isIntegralType(dtype, true) ? kHuge : kLarge);
}

inline bool is_made_up(const Tensor& tensor) { return tensor.has_storage() && is_made_up(tensor.storage()); }

inline bool is_large(const Tensor& tensor) {
  size_t bytes = tensor.numel() * tensor.itemsize();
  bool quantized = tensor.scalar_type() == at::kByte || tensor.scalar_type() == at::kChar;
  return is_large(bytes, tensor.scalar_type()) || (bytes > kLarge && quantized && is_made_up(tensor));
}

inline void set_made_up(const Tensor& tensor, bool is) {
  if (!tensor.has_storage()) return;
  const Storage& storage = tensor.storage();
  if (storage.data_ptr().get_deleter() != &free_host && !block_of(storage)) return;  // its end is not seen
  Lock lock(host_state);
  if (is)
    made_up.insert(storage.data());
  else if (tensor.nbytes() == storage.nbytes())
    made_up.erase(storage.data());
}

// What an operator's Meta kernel gives. A result that is an argument has that argument's number.
struct Shapes {
  Stack results;
  std::vector<int> arguments{};
  bool large = false;
};

inline void describe(const IValue& value, bool with_floats, std::string& key) {
  auto add = [&](auto number) { key.append(reinterpret_cast<const char*>(&number), sizeof number); };
  key += '|';
  if (value.isTensor() && value.toTensor().defined()) {
    const Tensor& tensor = value.toTensor();
    add(tensor.scalar_type()), add(tensor.dim()), add(tensor.unsafeGetTensorImpl()->is_wrapped_number());
    for (int64_t axis = 0; axis < tensor.dim(); ++axis) add(tensor.size(axis)), add(tensor.stride(axis));
  } else if (value.isList()) {
    add(value.toListRef().size());
    for (const IValue& each : value.toListRef()) describe(each, with_floats, key);
  } else if (value.isInt() || value.isBool()) {
    add(value.isInt()), add(value.isInt() ? value.toInt() : value.toBool());
  } else if (value.isDouble()) {
    add(with_floats ? value.toDouble() : 0);
  } else if (value.isString()) {
    key += value.toStringRef();
  }
}

// None if the shapes depend on values, or if the call is wrong, which the CPU's kernel will then say.
inline std::optional<Shapes> run_meta(const c10::OperatorHandle& op, Stack trial) try {
  std::vector<Tensor> given;
  for (IValue& value : trial) {
    if (value.isDevice()) value = Device(at::kMeta);
    if (value.isGenerator()) value = IValue();
    change_tensors(value, [&](const Tensor& real) {
      if (real.unsafeGetTensorImpl()->is_wrapped_number()) return given.emplace_back(real);
      return given.emplace_back(
          at::detail::empty_strided_meta(real.sizes(), real.strides(), real.scalar_type()));
    });
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &trial);
  Shapes shapes{trial};
  each_tensor(trial, [&](const Tensor& result) {
    auto same = std::ranges::find_if(given, [&](const Tensor& each) { return each.is_same(result); });
    shapes.arguments.push_back(same == given.end() ? -1 : same - given.begin());
    shapes.large |= is_large(result.numel() * result.itemsize(), result.scalar_type());
  });
  return shapes;
} catch (const std::exception&) { return std::nullopt; }

// Every layer repeats the same few calls, and most Meta kernels are slow Python.
inline const std::optional<Shapes>& shapes_of(const c10::OperatorHandle& op, const Traits& traits,
                                              c10::ArrayRef<IValue> arguments) {
  static auto& known = *new std::unordered_map<std::string, std::optional<Shapes>>;
  std::string key = op.operator_name().name + op.operator_name().overload_name;
  for (const IValue& value : arguments) describe(value, !traits.written[0], key);
  if (Lock lock(host_state); known.contains(key)) return known.at(key);
  auto shapes = run_meta(op, arguments.vec());
  if (!shapes && !traits.stand_in.empty())
    shapes = run_meta(c10::Dispatcher::singleton().findSchemaOrThrow(traits.stand_in.c_str(), ""),
                      arguments.vec());
  Lock lock(host_state);
  return known.try_emplace(key, shapes).first->second;
}

// A mask is real, so the shape of what it picks can be known.
inline IValue without_masks(const IValue& indices) {
  c10::List<std::optional<Tensor>> plain;
  for (const IValue& index : indices.toListRef())
    if (index.isNone() || !index.toTensor().defined())
      plain.push_back(std::nullopt);
    else if (index.toTensor().itemsize() > 1)
      plain.push_back(index.toTensor());
    else
      for (const Tensor& axis : at::nonzero(index.toTensor()).unbind(1)) plain.push_back(axis);
  return plain;
}

// Ones keep a loss finite and a norm above zero. Large blocks are zeros already.
inline const Tensor& invented(const Tensor& tensor) {
  if (!HostMemory::maps(tensor.nbytes())) tensor.fill_(int(tensor.is_floating_point()));
  return tensor;
}

// The results of an operator that need not be computed.
inline std::optional<Stack> skip(const c10::OperatorHandle& op, const Traits& traits, Stack arguments) {
  if (arguments.empty()) return std::nullopt;
  bool large = false;
  each_tensor(arguments, [&](const Tensor& tensor) { large |= is_large(tensor); });
  size_t returns = op.schema().returns().size();
  bool in_place = traits.written[0] && returns <= 1;
  if (in_place && !large) return std::nullopt;
  if (in_place && (!returns || traits.copies || traits.indices >= 0 || traits.generator >= 0))
    return returns ? Stack{arguments[0]} : Stack{};
  if (large && traits.name == "equal") return Stack{true};
  if (traits.indices >= 0) arguments[traits.indices] = without_masks(arguments[traits.indices]);
  const auto& shapes = shapes_of(op, traits, arguments);
  if (!shapes || !(large || shapes->large)) return std::nullopt;

  std::vector<Tensor> given;
  each_tensor(arguments, [&](const Tensor& tensor) { given.push_back(tensor); });
  Stack results = shapes->results;
  auto number = shapes->arguments.begin();
  for (IValue& value : results)
    change_tensors(value, [&](const Tensor& meta) -> Tensor {
      int same = *number++;
      if (same < 0)
        return invented(at::detail::empty_strided_cpu(meta.sizes(), meta.strides(), meta.scalar_type()));
      return in_place ? given[same] : invented(given[same].resize_(meta.sizes()));
    });
  return results;
}

}  // namespace emulation
