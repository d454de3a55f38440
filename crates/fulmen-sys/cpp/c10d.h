// Declarations for src/c10d/ffi.rs, which documents them.
#pragma once

#include <memory>

#include "rust/cxx.h"

namespace at {
class Tensor;
}

namespace c10d {
class Backend;
class Store;
class Work;
}  // namespace c10d

namespace fulmen {

using Tensor = at::Tensor;

// Defined by the bridges.
struct GradientMap;
struct Observer;
struct TensorPtr;

// Shared-ownership handles, so that the bridge does not include c10d's headers.
struct Store {
  std::shared_ptr<c10d::Store> inner;
};

struct Backend {
  std::shared_ptr<c10d::Backend> inner;
};

struct Work {
  std::shared_ptr<c10d::Work> inner;
  bool is_cuda;
};

struct HookRegistration {
  virtual ~HookRegistration() = default;
};

std::unique_ptr<Store> open_store(rust::Str host, uint16_t port, int32_t listener, uint64_t timeout_ms);
std::unique_ptr<Store> create_prefix_store(const Store& store, rust::Str prefix);
void store_set(const Store& store, rust::Str key, rust::Str value);
void store_set_if_absent(const Store& store, rust::Str key, rust::Str value);
rust::String store_get(const Store& store, rust::Str key);
int64_t store_add(const Store& store, rust::Str key, int64_t amount);

std::unique_ptr<Backend> connect_gloo(const Store& store, int32_t rank, int32_t size, rust::Str address,
                                      uint64_t timeout_ms);
std::unique_ptr<Backend> connect_nccl(const Store& store, int32_t rank, int32_t size, size_t gpu_index,
                                      bool use_loopback, uint64_t timeout_ms);
void shut_down_backend(const Backend& backend);
void abort_backend(const Backend& backend);
std::unique_ptr<Work> all_reduce(const Backend& backend, const Tensor& tensor);
std::unique_ptr<Work> broadcast(const Backend& backend, const Tensor& tensor, int64_t root);
std::unique_ptr<Work> all_gather(const Backend& backend, const Tensor& output, const Tensor& input);
bool is_completed(const Work& work);
bool wait_for(const Work& work, uint64_t timeout_ms);

std::unique_ptr<HookRegistration> register_gradient_observer(rust::Slice<const TensorPtr> leaves,
                                                             const Observer& observer);
void map_gradient(const Tensor& tensor, rust::Box<GradientMap> map);

}  // namespace fulmen
