use super::plan_kernel;
use crate::autograd::node::{BackwardArgs, Grads, SAVED_TENSOR_CHANGED, is_recording, record_node};
use crate::error::StripTrace;
use crate::kernels::THREADS;
use crate::raw::{DenseF32, Memory, UninitF32};
use anyhow::{Context, Result};
use fulmen_kernels::embedding as kernel;
use tch::Tensor;

/// The rows of `weight` at `indices`, as `torch.nn.functional.embedding` with its defaults.
pub fn embedding(weight: &Tensor, indices: &Tensor) -> Result<Tensor> {
    let plan = plan_kernel(|| {
        let (table, indices) = (DenseF32::from_tensor(weight)?, Memory::from_tensor(indices)?);
        let (shape @ [row_count, _], rows) = (table.shape()?, indices.indices()?);
        let is_valid = rows.iter().all(|row| (0..row_count as i64).contains(row));
        is_valid.then_some((table.values, shape, rows, indices.sizes()))
    });
    let Some((table, shape @ [_, width], rows, sizes)) = plan else {
        return Tensor::f_embedding(weight, indices, -1, false, false).strip_trace();
    };
    let mut y = UninitF32::new(&[sizes, &[width as i64]].concat())?;
    kernel::forward(THREADS, table, width, rows, y.values());
    let (y, saved) = (y.finish(), [Some(indices), None, None, None]);
    record_node("EmbeddingBackward", &y, [Some(weight), None, None], saved, move |args| {
        backward(shape, args)
    })?;
    Ok(y)
}

fn backward([row_count, width]: [usize; 2], args: &BackwardArgs) -> Result<Grads> {
    let (indices, mut buffer) = (args.saved(0)?, None);
    if is_recording() {
        let grad =
            Tensor::f_embedding_dense_backward(args.grad, indices, row_count as i64, -1, false);
        return Ok([Some(grad.strip_trace()?), None, None]);
    }
    let rows = Memory::from_tensor(indices)
        .and_then(|memory| memory.indices())
        .context(SAVED_TENSOR_CHANGED)?;
    let grad = args.contiguous_grad(&mut buffer)?.values;
    let mut grad_weight = UninitF32::new(&[row_count as i64, width as i64])?;
    kernel::backward(THREADS, grad, width, rows, grad_weight.values());
    Ok([Some(grad_weight.finish()), None, None])
}
