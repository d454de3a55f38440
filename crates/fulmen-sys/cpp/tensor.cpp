// Tensor metadata, allocation and the fused optimizer kernels.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>

#include "fulmen-sys/src/ffi.rs.h"

namespace fulmen {

std::vector<Tensor> to_vector(Tensors tensors) {
  std::vector<Tensor> list;
  list.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor* tensor = tensors[i].tensor;
    list.push_back(tensor ? *tensor : Tensor());
  }
  return list;
}

Layout layout(const Tensor& tensor) noexcept {
  // Any other dispatch key (sparse, negated, batched) means that the storage cannot be read directly.
  constexpr auto plain_keys =
      c10::DispatchKeySet({c10::DispatchKey::CPU, c10::DispatchKey::ADInplaceOrView,
                           c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutocastCPU});
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  Layout layout{};
  if (!tensor.defined() || !impl->is_cpu() || !plain_keys.has_all(impl->key_set())) {
    return layout;
  }
  layout.in_memory = true;
  layout.data = static_cast<uint8_t*>(const_cast<void*>(impl->data()));
  layout.sizes = impl->sizes().data();
  layout.strides = impl->strides().data();
  layout.dims = impl->dim();
  layout.numel = impl->numel();
  layout.scalar_type = static_cast<int8_t>(tensor.scalar_type());
  layout.contiguous = impl->is_contiguous();
  layout.dense = impl->is_non_overlapping_and_dense();
  layout.requires_grad = impl->requires_grad();
  return layout;
}

Tensor* empty(Sizes sizes, Sizes strides, int8_t scalar_type) {
  const at::IntArrayRef shape(sizes.data(), sizes.size());
  const auto type = static_cast<at::ScalarType>(scalar_type);
  if (strides.empty()) {
    return new Tensor(at::detail::empty_cpu(shape, type));
  }
  return new Tensor(at::detail::empty_strided_cpu(shape, {strides.data(), strides.size()}, type));
}

void bump_version(const Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }

void fused_adam(Tensors params, Tensors grads, Tensors exp_avgs, Tensors exp_avg_sqs,
                Tensors max_exp_avg_sqs, Tensors steps, const AdamStep& step) {
  const auto kernel = step.decoupled ? at::_ops::_fused_adamw_::call : at::_ops::_fused_adam_::call;
  kernel(to_vector(params), to_vector(grads), to_vector(exp_avgs), to_vector(exp_avg_sqs),
         to_vector(max_exp_avg_sqs), to_vector(steps), step.lr, step.beta1, step.beta2,
         step.weight_decay, step.eps, !max_exp_avg_sqs.empty(), step.maximize, {}, {});
}

void fused_sgd(Tensors params, Tensors grads, Tensors momentum_buffers, const SgdStep& step) {
  at::_fused_sgd_(to_vector(params), to_vector(grads), to_vector(momentum_buffers),
                  step.weight_decay, step.momentum, step.lr, step.dampening, step.nesterov,
                  step.maximize, step.first_step);
}

}  // namespace fulmen
