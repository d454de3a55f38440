// Declarations for src/ffi.rs, which documents them.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/TensorBase.h>

#include "rust/cxx.h"

namespace torch::autograd {
struct Node;
}

namespace fulmen {

using Tensor = at::Tensor;
using Generator = at::Generator;

// Defined by the bridge.
struct AdamStep;
struct Backward;
struct Edge;
struct Hook;
struct Job;
struct Layout;
struct Modes;
struct SgdStep;
struct TensorPtr;

// Keeps a node of the autograd graph alive, whichever smart pointer libtorch uses for that.
struct Node {
  std::shared_ptr<torch::autograd::Node> node;
};

using Sizes = rust::Slice<const int64_t>;
using Tensors = rust::Slice<const TensorPtr>;

// tensor.cpp
std::vector<Tensor> to_vector(Tensors tensors);
Layout layout(const Tensor& tensor) noexcept;
Tensor* empty(Sizes sizes, Sizes strides, int8_t scalar_type);
void bump_version(const Tensor& tensor);
void fused_adam(Tensors params, Tensors grads, Tensors exp_avgs, Tensors exp_avg_sqs,
                Tensors max_exp_avg_sqs, Tensors steps, const AdamStep& step);
void fused_sgd(Tensors params, Tensors grads, Tensors momentum_buffers, const SgdStep& step);

// runtime.cpp
Modes modes() noexcept;
size_t thread_count() noexcept;
void run_parallel(size_t workers, const Job& job) noexcept;
rust::String libtorch_version();
rust::String cpu_capability();
size_t libtorch_address() noexcept;
bool cuda_is_registered();
size_t cuda_device_count();
std::unique_ptr<Generator> seeded_generator(uint64_t seed);
std::unique_ptr<Generator> filled_generator(uint64_t seed, rust::Slice<const uint32_t> state);
void swap_cuda_stream(size_t device, uint64_t& seed, uint64_t& offset);

// autograd.cpp
void backward(const Tensor& root, const Tensor& root_grad, Tensors inputs, bool retain_graph);
void differentiate(const Tensor& output, const Tensor& output_grad, Tensors inputs,
                   rust::Slice<TensorPtr> grads);
Tensor* grad(const Tensor& tensor);
void set_grad(const Tensor& tensor, const Tensor* grad);
void record(rust::Box<Backward> backward, Tensors inputs, Tensors saved, const Tensor& output);
Tensor* view_base(const Tensor& tensor);
int64_t version(const Tensor& tensor);
uint64_t next_sequence_nr() noexcept;
Edge gradient_edge(const Tensor& tensor);
size_t node_id(const Node& node) noexcept;
uint64_t node_sequence_nr(const Node& node) noexcept;
size_t edge_count(const Node& node) noexcept;
Edge next_edge(const Node& node, size_t index);
size_t add_hook(const Node& node, bool after, size_t index, rust::Box<Hook> hook);
void remove_hook(const Node& node, size_t key) noexcept;

}  // namespace fulmen
