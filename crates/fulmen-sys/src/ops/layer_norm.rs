use super::{bfloat16, plan_kernel};
use crate::autograd::node::record_with_fallback;
use crate::error::StripTrace;
use crate::kernels::THREADS;
use crate::raw::{DenseF32, UninitF32};
use anyhow::Result;
use fulmen_kernels::layer_norm::{backward, forward};
use tch::Tensor;

/// As `torch.nn.functional.layer_norm` over the dimensions of `weight`.
pub fn layer_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f64) -> Result<Tensor> {
    let is_f32 = |tensor| DenseF32::from_tensor(tensor).is_some();
    if bfloat16::is_custom_bf16(x)
        && [weight, bias].into_iter().all(|t| bfloat16::is_custom_bf16(t) || is_f32(t))
    {
        return bfloat16::run_in_f32([x, weight, bias], None, |[x, weight, bias], _| {
            layer_norm(x, weight, bias, eps)
        });
    }
    let fallback = move |x: &Tensor, [weight, bias]: [Option<&Tensor>; 2]| {
        x.f_layer_norm(weight.map(Tensor::size).unwrap_or_default(), weight, bias, eps, true)
    };
    let plan = plan_kernel(|| {
        let all @ [x, weight, bias] = [
            DenseF32::from_tensor(x)?,
            DenseF32::from_tensor(weight)?,
            DenseF32::from_tensor(bias)?,
        ];
        let is_valid = x.sizes.ends_with(weight.sizes) && bias.sizes == weight.sizes;
        (is_valid && !weight.sizes.is_empty()).then_some(all)
    });
    let Some([x_floats, weight_floats, bias_floats]) = plan else {
        return fallback(x, [Some(weight), Some(bias)]).strip_trace();
    };
    let mut y = UninitF32::new(x_floats.sizes)?;
    let moments = forward(
        THREADS,
        x_floats.values,
        [weight_floats.values, bias_floats.values],
        eps as f32,
        y.values(),
    );
    let y = y.finish();
    record_with_fallback(
        "LayerNormBackward",
        &y,
        [x, weight, bias].map(Some),
        None,
        fallback,
        move |args| {
            let (x, weight, mut buffer) = (args.saved_floats(0)?, args.saved_floats(1)?, None);
            let grad = args.contiguous_grad(&mut buffer)?.values;
            let mut grads = [
                UninitF32::new(x.sizes)?,
                UninitF32::new(weight.sizes)?,
                UninitF32::new(weight.sizes)?,
            ];
            backward(
                THREADS,
                x.values,
                weight.values,
                &moments,
                grad,
                grads.each_mut().map(UninitF32::values),
            );
            Ok(grads.map(|grad| Some(grad.finish())))
        },
    )?;
    Ok(y)
}
