use super::{bfloat16, plan_kernel};
use crate::autograd::node::{get_required_grads, record_with_fallback};
use crate::error::StripTrace;
use crate::kernels::THREADS;
use crate::raw::{DenseF32, Memory, UninitF32};
use anyhow::Result;
use fulmen_kernels::{elementwise, softmax};
use tch::{Kind, Reduction, TchError, Tensor};

/// PyTorch's default `ignore_index`.
const IGNORE_INDEX: i64 = -100;

/// As `torch.nn.functional.cross_entropy` with its defaults: the mean over targets other than -100.
pub fn cross_entropy(logits: &Tensor, target: &Tensor) -> Result<Tensor> {
    if bfloat16::is_custom_bf16(logits) && crate::ffi::modes().autocast {
        return cross_entropy(&bfloat16::cast_tensor(logits, Kind::Float)?, target);
    }
    let plan = plan_kernel(|| {
        let (logits, target) = (DenseF32::from_tensor(logits)?, Memory::from_tensor(target)?);
        let ([rows, classes], targets) = (logits.shape()?, target.indices()?);
        let valid_count =
            targets.iter().filter(|target| (0..classes as i64).contains(target)).count();
        let ignored_count = targets.iter().filter(|&&target| target == IGNORE_INDEX).count();
        let is_valid = target.sizes() == [rows as i64]
            && valid_count + ignored_count == rows
            && valid_count > 0;
        is_valid.then_some((logits, targets, valid_count as f64))
    });
    let Some((floats, targets, valid_count)) = plan else {
        return run_fallback(logits, [Some(target), None]).strip_trace();
    };
    let inputs = [Some(logits), Some(target), None];
    let (mut loss, mut grad_sum) =
        (UninitF32::new(&[])?, UninitF32::new_if(get_required_grads(inputs)[0], floats.sizes)?);
    let sum = softmax::cross_entropy(
        THREADS,
        floats.values,
        targets,
        grad_sum.as_mut().map(UninitF32::values),
    );
    loss.values().fill((sum / valid_count) as f32);
    let (loss, grad_sum) = (loss.finish(), grad_sum.map(UninitF32::finish));
    record_with_fallback(
        "CrossEntropyBackward",
        &loss,
        inputs,
        grad_sum.as_ref(),
        run_fallback,
        move |args| {
            let grad_sum = args.saved_floats(3)?;
            let mut grad = UninitF32::new(grad_sum.sizes)?;
            elementwise::scale_values(
                grad_sum.values,
                (super::item(args.grad)? / valid_count) as f32,
                grad.values(),
            );
            Ok([Some(grad.finish()), None, None])
        },
    )?;
    Ok(loss)
}

fn run_fallback(logits: &Tensor, [target, _]: [Option<&Tensor>; 2]) -> Result<Tensor, TchError> {
    let target =
        target.ok_or_else(|| TchError::Torch("cross_entropy: `target` is missing".into()))?;
    logits.f_cross_entropy_loss(target, None::<&Tensor>, Reduction::Mean, IGNORE_INDEX, 0.0)
}
