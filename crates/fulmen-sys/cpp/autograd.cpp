// The autograd graph: running it, reading it, and adding nodes and hooks that Rust implements.
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "fulmen-sys/src/ffi.rs.h"

namespace fulmen {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;

// A std::shared_ptr up to libtorch 2.11 at least, a c10::intrusive_ptr in 2.16.
using NodePtr = decltype(autograd::Edge::function);

template <class T, class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) {
    return c10::make_intrusive<T>(std::forward<Arguments>(arguments)...);
  } else {
    return std::shared_ptr<T>(new T(std::forward<Arguments>(arguments)...),
                              [](auto* node) { deleteNode(node); });
  }
}

Edge to_edge(const autograd::Edge& edge) {
  if (!edge.is_valid()) {
    return {};
  }
  const auto owner = std::make_shared<NodePtr>(edge.function);
  return {std::make_shared<Node>(Node{{owner, owner->get()}}), edge.input_nr};
}

Tensor* box_if_defined(const Tensor& tensor) { return tensor.defined() ? new Tensor(tensor) : nullptr; }

struct RustNode final : autograd::Node {
  explicit RustNode(rust::Box<Backward> backward) : backward(std::move(backward)) {}

  std::string name() const override { return std::string(backward->name()); }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& variable : saved) {
      variable.reset_data();
    }
  }

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    variable_list results(num_outputs());
    if (!grads[0].defined()) {
      return results;
    }
    c10::SmallVector<Tensor, 8> tensors;
    c10::SmallVector<TensorPtr, 8> pointers;
    for (const auto& variable : saved) {
      tensors.push_back(variable.unpack(getptr()));
    }
    for (auto& tensor : tensors) {
      pointers.push_back({tensor.defined() ? &tensor : nullptr});
    }
    c10::SmallVector<bool, 8> needed;
    for (size_t i = 0; i < results.size(); ++i) {
      needed.push_back(task_should_compute_output(i));
    }
    c10::SmallVector<TensorPtr, 8> computed(results.size(), TensorPtr{});
    backward->apply(grads[0], {pointers.data(), pointers.size()}, {needed.data(), needed.size()},
                    {computed.data(), computed.size()});
    for (size_t i = 0; i < results.size(); ++i) {
      if (const std::unique_ptr<Tensor> grad{computed[i].tensor}) {
        results[i] = std::move(*grad);
      }
    }
    return results;
  }

  rust::Box<Backward> backward;
  std::vector<autograd::SavedVariable> saved;
};

// Passes one of a node's input or output gradients to a Rust callback.
struct RustHook final : autograd::FunctionPreHook, autograd::FunctionPostHook {
  RustHook(size_t index, rust::Box<Hook> hook) : index(index), hook(std::move(hook)) {}

  variable_list operator()(const variable_list& grads) override {
    if (grads[index].defined()) {
      hook->on_gradient(grads[index]);
    }
    return grads;
  }

  variable_list operator()(const variable_list& outputs, const variable_list&) override {
    return (*this)(outputs);
  }

  size_t index;
  rust::Box<Hook> hook;
};

}  // namespace

void backward(const Tensor& root, const Tensor& root_grad, Tensors inputs, bool retain_graph) {
  auto leaves = to_vector(inputs);
  std::erase_if(leaves, [](const Tensor& input) { return !input.requires_grad(); });
  // libtorch interprets an empty `inputs` list as all leaves.
  if (!leaves.empty()) {
    autograd::backward({root}, {root_grad}, retain_graph, false, leaves);
  }
}

void differentiate(const Tensor& output, const Tensor& output_grad, Tensors inputs,
                   rust::Slice<TensorPtr> grads) {
  const auto gradients = autograd::grad({output}, to_vector(inputs), {output_grad}, true, true, true);
  for (size_t i = 0; i < gradients.size(); ++i) {
    grads.at(i).tensor = box_if_defined(gradients[i]);
  }
}

Tensor* grad(const Tensor& tensor) { return box_if_defined(tensor.grad()); }

void set_grad(const Tensor& tensor, const Tensor* grad) {
  tensor.mutable_grad() = grad ? *grad : Tensor();
}

void record(rust::Box<Backward> backward, Tensors inputs, Tensors saved, const Tensor& output) {
  const auto node = make_node<RustNode>(std::move(backward));
  autograd::edge_list edges(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].tensor) {
      edges[i] = autograd::impl::gradient_edge(*inputs[i].tensor);
    }
  }
  node->set_next_edges(std::move(edges));
  autograd::impl::set_gradient_edge(output, {node, node->add_input_metadata(output)});
  node->saved.reserve(saved.size());
  for (const auto& tensor : to_vector(saved)) {
    node->saved.emplace_back(tensor, tensor.is_same(output));
  }
}

Tensor* view_base(const Tensor& tensor) {
  return tensor.is_view() ? new Tensor(tensor._base()) : nullptr;
}

int64_t version(const Tensor& tensor) { return tensor._version(); }

uint64_t next_sequence_nr() noexcept { return at::sequence_number::peek(); }

Edge gradient_edge(const Tensor& tensor) { return to_edge(autograd::impl::gradient_edge(tensor)); }

size_t node_id(const Node& node) noexcept { return reinterpret_cast<size_t>(node.node.get()); }

uint64_t node_sequence_nr(const Node& node) noexcept { return node.node->sequence_nr(); }

size_t edge_count(const Node& node) noexcept { return node.node->num_outputs(); }

Edge next_edge(const Node& node, size_t index) { return to_edge(node.node->next_edges().at(index)); }

size_t add_hook(const Node& node, bool after, size_t index, rust::Box<Hook> hook) {
  auto rust_hook = std::make_unique<RustHook>(index, std::move(hook));
  if (after) {
    return node.node->add_post_hook(std::move(rust_hook));
  }
  node.node->add_pre_hook(std::move(rust_hook));
  return reinterpret_cast<size_t>(node.node->pre_hooks().back().get());
}

void remove_hook(const Node& node, size_t key) noexcept {
  node.node->del_post_hook(key);
  std::erase_if(node.node->pre_hooks(),
                [&](const auto& hook) { return reinterpret_cast<size_t>(hook.get()) == key; });
}

}  // namespace fulmen
