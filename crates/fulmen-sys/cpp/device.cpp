// Autocast, asynchronous uploads and CUDA graphs, without including or linking CUDA.
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/stack.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>

#include <map>

#include "cuda_symbols.h"
#include "fulmen-sys/src/device/ffi.rs.h"
#include "fulmen-sys/src/ffi.rs.h"

// From ATen/autocast_mode.h, which includes all of ATen.
namespace at::autocast {
bool is_autocast_enabled(DeviceType device);
void set_autocast_enabled(DeviceType device, bool enabled);
ScalarType get_autocast_dtype(DeviceType device);
void set_autocast_dtype(DeviceType device, ScalarType type);
bool is_autocast_cache_enabled();
void set_autocast_cache_enabled(bool enabled);
}  // namespace at::autocast

namespace fulmen {
namespace {

c10::Device cuda_device(size_t index) { return {c10::kCUDA, c10::DeviceIndex(index)}; }

c10::Stream get_current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// One stream per thread and device, because the caching allocator has a pool per stream.
c10::Stream get_side_stream(c10::Device device) {
  thread_local std::map<c10::DeviceIndex, c10::Stream> streams;
  const auto pooled = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
  return streams.try_emplace(device.index(), pooled).first->second;
}

void wait_for_stream(c10::Stream waiter, c10::Stream producer) {
  c10::Event event(producer.device_type());
  event.record(producer);
  event.block(waiter);
}

// Calls a method of at::cuda::CUDAGraph by its mangled name.
template <typename... Arguments>
void call_graph_method(const char* symbol, void* graph, Arguments... arguments) {
  void* const method = find_cuda_symbol(symbol);
  TORCH_CHECK(method, "this libtorch has no CUDA graphs: ", symbol, " is missing");
  reinterpret_cast<void (*)(void*, Arguments...)>(method)(graph, arguments...);
}

}  // namespace

Modes modes() noexcept {
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  const bool autocast = !keys.excluded_.has(c10::DispatchKey::AutocastCPU);
  return {c10::GradMode::is_enabled(), !c10::default_included_set.has_all(keys.included_), autocast,
          autocast && at::autocast::get_autocast_dtype(at::kCPU) == at::kBFloat16};
}

void swap_autocast(AutocastState& state) {
  using namespace at::autocast;
  const auto device = c10::DeviceType(state.device_type);
  const AutocastState previous{state.device_type, is_autocast_enabled(device),
                               int8_t(get_autocast_dtype(device)), is_autocast_cache_enabled()};
  set_autocast_enabled(device, state.enabled);
  set_autocast_dtype(device, at::ScalarType(state.scalar_type));
  set_autocast_cache_enabled(state.cache_enabled);
  state = previous;
}

void set_deterministic(bool enabled) {
  auto& context = at::globalContext();
  context.setBenchmarkCuDNN(false);
  context.setDeterministicCuDNN(enabled);
  context.setDeterministicAlgorithms(enabled, false);
  context.setDeterministicFillUninitializedMemory(false);
}

void set_current_gpu(size_t index) {
  c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(cuda_device(index));
  // NCCL uses the caching allocator before the first tensor is created.
  at::globalContext().lazyInitDevice(c10::kCUDA);
}

Tensor* compute_norms(Tensors tensors) {
  const auto list = to_vector(tensors);
  const auto type = c10::promoteTypes(list.at(0).scalar_type(), at::kFloat);
  return new Tensor(at::stack(at::_foreach_norm(list, 2, type)));
}

void scale_all(Tensors tensors, const Tensor& factor) { at::_foreach_mul_(to_vector(tensors), factor); }

Tensor* upload(const Tensor& tensor, size_t index, bool use_side_stream) {
  const auto device = cuda_device(index);
  // Pinning allocates in the context of the current device, which is per thread.
  const c10::DeviceGuard device_guard(device);
  const auto copy = [&] { return tensor.pin_memory().to(device, tensor.scalar_type(), true); };
  if (!use_side_stream) {
    return new Tensor(copy());
  }
  const auto main = get_current_stream(device), side = get_side_stream(device);
  const c10::StreamGuard guard(side);
  auto moved = copy();
  wait_for_stream(main, side);
  moved.record_stream(main);
  return new Tensor(std::move(moved));
}

struct Graph::State {
  // The object is a few hundred bytes in every supported version.
  alignas(std::max_align_t) std::byte graph[16384];
  c10::OptionalStreamGuard capture_guard;
};

// Capture is not allowed on the default stream.
Graph::Graph(size_t device) : state(std::make_unique<State>()) {
  call_graph_method("_ZN2at4cuda9CUDAGraphC1Eb", state->graph, false);
  wait_for_stream(get_side_stream(cuda_device(device)), get_current_stream(cuda_device(device)));
  state->capture_guard.reset_stream(get_side_stream(cuda_device(device)));
  constexpr int thread_local_capture_mode = 1;
  call_graph_method("_ZN2at4cuda9CUDAGraph13capture_beginESt4pairIyyE21cudaStreamCaptureMode",
                    state->graph, std::pair(0ULL, 0ULL), thread_local_capture_mode);
}

Graph::~Graph() { call_graph_method("_ZN2at4cuda9CUDAGraphD1Ev", state->graph); }

void Graph::end_capture() {
  const auto main = *state->capture_guard.original_stream();
  const auto side = *state->capture_guard.current_stream();
  try {
    call_graph_method("_ZN2at4cuda9CUDAGraph11capture_endEv", state->graph);
  } catch (...) {
    state->capture_guard.reset();
    throw;
  }
  state->capture_guard.reset();
  wait_for_stream(main, side);
}

void Graph::replay() { call_graph_method("_ZN2at4cuda9CUDAGraph6replayEv", state->graph); }

std::unique_ptr<Graph> begin_capture(size_t device) { return std::make_unique<Graph>(device); }

}  // namespace fulmen
