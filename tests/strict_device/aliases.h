// Shows a call's tensors to a CPU kernel as the host's, and its results as the device's.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "backend.h"

namespace strict {

class Aliases {
 public:
  explicit Aliases(c10::Device device) : device_(device) {}

  c10::Storage on_host(const c10::Storage& storage) {
    for (const auto& [given, shown] : storages_) {
      if (given.is_alias_of(storage)) {
        return shown;
      }
    }
    return storages_.emplace_back(storage, Memory::behind(storage)).second;
  }

  at::Tensor on_host(const at::Tensor& tensor) {
    for (const Pair& pair : pairs_) {
      if (pair.given.is_same(tensor)) {
        return pair.shown;
      }
    }
    const bool is_ours = tensor.device().type() == kType;
    pairs_.push_back({tensor, is_ours
                                  ? alias(tensor, on_host(tensor.storage()), c10::DispatchKey::CPU)
                                  : tensor});
    return pairs_.back().shown;
  }

  // An argument that the kernel returns comes back as it was given.
  at::Tensor on_device(const at::Tensor& result) {
    for (const Pair& pair : pairs_) {
      if (pair.shown.is_same(result)) {
        return pair.given;
      }
    }
    return alias(result, on_device(result.storage()), c10::DispatchKey::PrivateUse1);
  }

  // resize_, set_ and out= change the memory or the layout of an argument.
  void copy_changes_back() {
    for (const auto& [storage, now] : storages_) {
      if (now.data() != storage.data()) {
        storage.set_data_ptr_noswap(Memory::renamed(now, storage.device()));
        storage.set_nbytes(now.nbytes());
      }
    }
    for (const auto& [given, shown] : pairs_) {
      if (given.is_same(shown)) {
        continue;
      }
      if (!on_host(given.storage()).is_alias_of(shown.storage())) {
        given.unsafeGetTensorImpl()->set_storage_keep_dtype(on_device(shown.storage()));
      }
      if (given.sizes() != shown.sizes() || given.strides() != shown.strides() ||
          given.storage_offset() != shown.storage_offset()) {
        lay_out(given, shown);
      }
    }
  }

 private:
  struct Pair {
    at::Tensor given;
    at::Tensor shown;
  };

  static void lay_out(const at::Tensor& tensor, const at::Tensor& like) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                        like.storage_offset());
  }

  static at::Tensor alias(const at::Tensor& like, c10::Storage storage, c10::DispatchKey key) {
    const c10::DispatchKeySet lazy{c10::DispatchKey::Conjugate, c10::DispatchKey::Negative,
                                   c10::DispatchKey::ZeroTensor};
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(key) | (like.key_set() & lazy), like.dtype());
    lay_out(tensor, like);
    return tensor;
  }

  c10::Storage on_device(const c10::Storage& of_host) {
    for (const auto& [given, shown] : storages_) {
      if (shown.is_alias_of(of_host)) {
        return given;
      }
    }
    const c10::Storage made(c10::Storage::use_byte_size_t(), of_host.nbytes(),
                            Memory::renamed(of_host, device_), &memory, /*resizable=*/true);
    return storages_.emplace_back(made, of_host).first;
  }

  c10::Device device_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;  // as given, and as shown
  std::vector<Pair> pairs_;
};

}  // namespace strict
