use super::{bfloat16, plan_kernel};
use crate::autograd::node::{BackwardArgs, Grads, is_recording, record_node};
use crate::error::StripTrace;
use crate::kernels::THREADS;
use crate::raw::{Dense, Element, UninitTensor};
use anyhow::Result;
use fulmen_kernels::{ThreadPool, bfloat16::bf16, elementwise::Activation};
use tch::Tensor;

type Kernel<T> = fn(Activation, &dyn ThreadPool, &[T], Option<&[T]>, &mut [T]);

/// As `torch.relu`.
pub fn relu(x: &Tensor) -> Result<Tensor> {
    apply_activation(Activation::Relu, x)
}

/// As `torch.nn.functional.gelu`: the exact form, not the tanh approximation.
pub fn gelu(x: &Tensor) -> Result<Tensor> {
    apply_activation(Activation::Gelu, x)
}

fn apply_activation(activation: Activation, x: &Tensor) -> Result<Tensor> {
    if bfloat16::is_custom_bf16(x) {
        apply_typed::<bf16>(Activation::apply_bf16, activation, x)
    } else {
        apply_typed::<f32>(Activation::apply_f32, activation, x)
    }
}

fn apply_typed<T: Element>(
    kernel: Kernel<T>,
    activation: Activation,
    x: &Tensor,
) -> Result<Tensor> {
    let Some(input) = plan_kernel(|| Dense::<T>::from_tensor(x)) else {
        return match activation {
            Activation::Relu => x.f_relu().strip_trace(),
            Activation::Gelu => x.f_gelu("none").strip_trace(),
        };
    };
    let y = run_kernel(kernel, activation, input, None)?;
    // ReLU's gradient can be computed from its output, which the next layer saves anyway.
    let (name, saved) = match activation {
        Activation::Relu => ("ReluBackward", &y),
        Activation::Gelu => ("GeluBackward", x),
    };
    let saved = [Some(saved), None, None, None];
    record_node(name, &y, [Some(x), None, None], saved, move |args| {
        backward(kernel, activation, args)
    })?;
    Ok(y)
}

fn run_kernel<T: Element>(
    kernel: Kernel<T>,
    activation: Activation,
    x: Dense<T>,
    grad: Option<&[T]>,
) -> Result<Tensor> {
    let mut output = UninitTensor::new(x.sizes)?;
    kernel(activation, THREADS, x.values, grad, output.values());
    Ok(output.finish())
}

fn backward<T: Element>(
    kernel: Kernel<T>,
    activation: Activation,
    args: &BackwardArgs,
) -> Result<Grads> {
    let saved = args.saved(0)?;
    let grad_x = match (Dense::<T>::from_tensor(args.grad).filter(|_| !is_recording()), activation)
    {
        (Some(grad), _) => {
            run_kernel(kernel, activation, args.saved_values(0)?, Some(grad.values))?
        }
        (None, Activation::Relu) => saved.f_threshold_backward(args.grad, 0).strip_trace()?,
        (None, Activation::Gelu) => saved.f_gelu_backward(args.grad, "none").strip_trace()?,
    };
    Ok([Some(grad_x), None, None])
}
