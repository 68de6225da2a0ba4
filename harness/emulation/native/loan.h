// Lends device tensors to a CPU kernel as host tensors over the same memory, and labels its results.
#pragma once
#include "memory.h"
#include "traits.h"

namespace emulation {

inline Tensor tensor_over(Storage storage, const Tensor& like, c10::DispatchKey backend) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(backend),
                                                           like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  if (like.is_conj() || like.is_neg()) tensor._set_conj(like.is_conj()), tensor._set_neg(like.is_neg());
  return tensor;
}

inline Tensor on_host(const Tensor& tensor) {
  const Storage& storage = tensor.storage();
  TORCH_CHECK(!tensor.numel() || Region(tensor, first_byte(tensor)).end <= storage.nbytes(),
              "CUDA error: an illegal memory access was encountered: a tensor of shape ", tensor.sizes(),
              " has a storage of ", storage.nbytes(), " bytes");
  if (Block* block = block_of(storage)) return tensor_over(block->host, tensor, c10::DispatchKey::CPU);
  Storage borrowed({}, storage.nbytes(), at::DataPtr(storage.mutable_data(), at::kCPU), nullptr, false);
  return tensor_over(std::move(borrowed), tensor, c10::DispatchKey::CPU);
}

struct Loan {
  struct Item {
    Tensor own, lent;  // the same, for a host tensor
    bool written;
  };
  c10::SmallVector<Item, 4> items;

  Tensor lend(const Tensor& tensor, bool written) {
    for (Item& item : items)
      if (item.own.is_same(tensor)) return item.written |= written, item.lent;
    return items.emplace_back(tensor, tensor.is_cuda() ? on_host(tensor) : tensor, written).lent;
  }

  // The kernel may have resized what it wrote to.
  void settle(const Site& site) {
    for (const auto& [own, lent, written] : items) {
      if (!written || !own.is_cuda()) continue;
      if (lent.storage().data() != own.storage().data()) {
        own.storage().set_data_ptr_noswap(adopt(lent.storage(), own.get_device(), site));
        own.storage().set_nbytes(lent.storage().nbytes());
      }
      if (own.sizes() != lent.sizes() || own.strides() != lent.strides())
        own.unsafeGetTensorImpl()->set_sizes_and_strides(lent.sizes(), lent.strides(), lent.storage_offset());
      if (own.is_conj() != lent.is_conj()) own._set_conj(lent.is_conj());
    }
  }

  // Gives a result back as a device tensor. A new one joins the items, as written.
  Tensor take(const Tensor& result, DeviceIndex device, const Site& site) {
    for (const Item& item : items)
      if (item.lent.is_same(result)) return item.own;
    if (result.layout() != at::kStrided || result.is_nested()) {
      py::gil_scoped_acquire gil;
      python("refuse")("An operator whose result is not dense");
    }
    for (const Item& item : items)
      if (item.own.is_cuda() && item.lent.is_alias_of(result))
        return tensor_over(item.own.storage(), result, c10::DispatchKey::CUDA);
    Storage storage({}, result.storage().nbytes(), adopt(result.storage(), device, site), &device_memory,
                    true);
    return items.emplace_back(tensor_over(std::move(storage), result, c10::DispatchKey::CUDA), result, true)
        .own;
  }
};

}  // namespace emulation
