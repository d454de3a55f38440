// libtorch's c10d: its key-value store, its Gloo and NCCL backends, and the autograd hooks that
// start a collective during a backward pass.
#include <chrono>
#include <string>
#include <vector>

// The wheel ships ProcessGroupGloo.hpp without Gloo's headers, which build.rs replaces with empty
// stubs. The class holds these types only through pointers.
namespace gloo {
class Context {
 public:
  void setTimeout(std::chrono::milliseconds);
};
namespace transport {
class Device;
class UnboundBuffer;
}  // namespace transport
namespace rendezvous {
struct Store {
  virtual ~Store();
  virtual void set(const std::string&, const std::vector<char>&) = 0;
  virtual std::vector<char> get(const std::string&) = 0;
  virtual void wait(const std::vector<std::string>&) = 0;
  virtual void wait(const std::vector<std::string>&, const std::chrono::milliseconds&) = 0;
};
}  // namespace rendezvous
}  // namespace gloo

#define USE_C10D_GLOO
#include <torch/csrc/autograd/function.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "fulmen-sys/src/c10d/ffi.rs.h"
#include "nccl_backend.h"

namespace fulmen {
namespace {

namespace autograd = torch::autograd;
using std::chrono::milliseconds;

template <class T>
std::shared_ptr<T> to_shared(c10::intrusive_ptr<T> pointer) {
  return {pointer.get(), [pointer](T*) {}};
}

c10::intrusive_ptr<c10d::Store> to_intrusive(const Store& store) {
  return c10::intrusive_ptr<c10d::Store>::reclaim_copy(store.inner.get());
}

std::vector<uint8_t> to_bytes(rust::Str text) { return {text.begin(), text.end()}; }

std::unique_ptr<Work> wrap_work(c10::intrusive_ptr<c10d::Work> work, const Tensor& tensor) {
  return std::make_unique<Work>(to_shared(std::move(work)), tensor.is_cuda());
}

struct AccumulatorHook final : autograd::FunctionPostHook {
  AccumulatorHook(const Observer& observer, size_t index) : observer(observer), index(index) {}

  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list&) override {
    observer.notify(index);
    return outputs;
  }

  const Observer& observer;
  size_t index;
};

struct AccumulatorHooks final : HookRegistration {
  ~AccumulatorHooks() override {
    for (const auto& [node, key] : hooks) {
      node->del_post_hook(key);
    }
  }

  std::vector<std::pair<decltype(autograd::Edge::function), uintptr_t>> hooks;
};

}  // namespace

std::unique_ptr<Store> open_store(rust::Str host, uint16_t port, int32_t listener, uint64_t timeout_ms) {
  c10d::TCPStoreOptions options;
  options.port = port;
  options.waitWorkers = false;
  options.timeout = milliseconds(timeout_ms);
  if (listener >= 0) {
    options.isServer = true;
    options.masterListenFd = listener;
  }
  const auto store = c10::make_intrusive<c10d::TCPStore>(std::string(host), options);
  return std::make_unique<Store>(to_shared<c10d::Store>(store));
}

std::unique_ptr<Store> create_prefix_store(const Store& store, rust::Str prefix) {
  const auto prefixed = c10::make_intrusive<c10d::PrefixStore>(std::string(prefix), to_intrusive(store));
  return std::make_unique<Store>(to_shared<c10d::Store>(prefixed));
}

void store_set(const Store& store, rust::Str key, rust::Str value) {
  store.inner->set(std::string(key), to_bytes(value));
}

void store_set_if_absent(const Store& store, rust::Str key, rust::Str value) {
  store.inner->compareSet(std::string(key), std::vector<uint8_t>(), to_bytes(value));
}

rust::String store_get(const Store& store, rust::Str key) {
  if (!store.inner->check({std::string(key)})) {
    return {};
  }
  const auto value = store.inner->get(std::string(key));
  return rust::String::lossy(std::string(value.begin(), value.end()));
}

int64_t store_add(const Store& store, rust::Str key, int64_t amount) {
  return store.inner->add(std::string(key), amount);
}

std::unique_ptr<Backend> connect_gloo(const Store& store, int32_t rank, int32_t size, rust::Str address,
                                      uint64_t timeout_ms) {
  using Gloo = c10d::ProcessGroupGloo;
  auto options = Gloo::Options::create(milliseconds(timeout_ms));
  options->threads = 1;
  if (address.empty()) {
    options->devices = Gloo::Options::create_default()->devices;
  } else {
    options->devices.push_back(Gloo::createDeviceForHostname(std::string(address)));
  }
  const auto backend = c10::make_intrusive<Gloo>(to_intrusive(store), rank, size, options);
  return std::make_unique<Backend>(to_shared<c10d::Backend>(backend));
}

std::unique_ptr<Backend> connect_nccl(const Store& store, int32_t rank, int32_t size, size_t gpu_index,
                                      bool use_loopback, uint64_t timeout_ms) {
  if (use_loopback) {
    setenv("NCCL_SOCKET_IFNAME", "lo", false);
  }
  const c10::Device device(c10::kCUDA, c10::DeviceIndex(gpu_index));
  return std::make_unique<Backend>(
      to_shared(connect_nccl_backend(to_intrusive(store), rank, size, device, milliseconds(timeout_ms))));
}

void shut_down_backend(const Backend& backend) { backend.inner->shutdown(); }

void abort_backend(const Backend& backend) { backend.inner->abort(); }

std::unique_ptr<Work> all_reduce(const Backend& backend, const Tensor& tensor) {
  std::vector<Tensor> tensors{tensor};
  return wrap_work(backend.inner->allreduce(tensors), tensor);
}

std::unique_ptr<Work> broadcast(const Backend& backend, const Tensor& tensor, int64_t root) {
  std::vector<Tensor> tensors{tensor};
  c10d::BroadcastOptions options;
  options.rootRank = root;
  return wrap_work(backend.inner->broadcast(tensors, options), tensor);
}

std::unique_ptr<Work> all_gather(const Backend& backend, const Tensor& output, const Tensor& input) {
  std::vector<std::vector<Tensor>> outputs{output.unbind()};
  std::vector<Tensor> inputs{input};
  return wrap_work(backend.inner->allgather(outputs, inputs), input);
}

bool is_completed(const Work& work) { return work.inner->isCompleted(); }

bool wait_for(const Work& work, uint64_t timeout_ms) {
  if (!work.is_cuda) {
    try {
      return work.inner->wait(milliseconds(timeout_ms));
    } catch (const std::exception&) {
      if (!work.inner->isCompleted()) {
        return false;
      }
    }
  }
  return work.inner->wait();
}

std::unique_ptr<HookRegistration> register_gradient_observer(rust::Slice<const TensorPtr> leaves,
                                                             const Observer& observer) {
  auto registration = std::make_unique<AccumulatorHooks>();
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (const auto node = autograd::impl::grad_accumulator(*leaves[i].tensor)) {
      const auto key = node->add_post_hook(std::make_unique<AccumulatorHook>(observer, i));
      registration->hooks.emplace_back(node, key);
    }
  }
  return registration;
}

void map_gradient(const Tensor& tensor, rust::Box<GradientMap> map) {
  const auto owner = std::make_shared<rust::Box<GradientMap>>(std::move(map));
  tensor.register_hook([owner](const Tensor& grad) -> Tensor {
    return grad.defined() ? *std::unique_ptr<Tensor>((*owner)->apply(grad)) : grad;
  });
}

}  // namespace fulmen
