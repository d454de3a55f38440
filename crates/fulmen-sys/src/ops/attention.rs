use super::{bfloat16, plan_f32_kernel};
use crate::autograd::node::{BackwardArgs, SAVED_TENSOR_CHANGED, record_with_fallback};
use crate::error::StripTrace;
use crate::kernels::THREADS;
use crate::raw::{DenseF32, Memory, UninitF32};
use anyhow::{Context, Result, ensure};
use fulmen_kernels::attention::{self, Head};
use fulmen_kernels::{Matrix, MatrixMut};
use tch::{TchError, Tensor};

/// As `torch.nn.functional.scaled_dot_product_attention` with `is_causal=True`, on tensors of
/// `[batch, heads, length, head width]`.
pub fn causal_attention(
    query: &Tensor,
    key: &Tensor,
    value: &Tensor,
    dropout_p: f64,
) -> Result<Tensor> {
    let shape = Shape::from_tensor(query)
        .filter(|shape| dropout_p == 0.0 && shape.is_faster_than_libtorch());
    let operands = [query, key, value].map(Some);
    if bfloat16::computes_in_bf16(operands) && (shape.is_some() || bfloat16::is_emulated()) {
        return bfloat16::run_rounded_in_f32(
            [query, key, value],
            None,
            |[query, key, value], _| causal_attention(query, key, value, dropout_p),
        );
    }
    let plan = plan_f32_kernel(|| {
        let shape = shape?;
        Some((shape, shape.view_separate_heads([query, key, value])?))
    });
    let Some((shape, heads)) = plan else {
        return attend_fused([query, key, value], dropout_p).strip_trace();
    };
    let y = shape.forward(heads, shape.allocate_output()?);
    let fallback = |query: &Tensor, [key, value]: [Option<&Tensor>; 2]| {
        attend_differentiably([query, key.unwrap_or(query), value.unwrap_or(query)])
    };
    record_with_fallback("AttentionBackward", &y, operands, None, fallback, move |args| {
        let heads = shape
            .view_separate_heads([args.saved(0)?, args.saved(1)?, args.saved(2)?])
            .context(SAVED_TENSOR_CHANGED)?;
        let mut grads =
            [shape.allocate_output()?, shape.allocate_output()?, shape.allocate_output()?];
        let [queries, keys, values] =
            grads.each_mut().map(|grad| shape.split_heads(grad.values(), 1));
        let outputs =
            queries.zip(keys).zip(values).map(|((query, key), value)| [query, key, value]);
        shape.backward(heads, args.grad, outputs)?;
        Ok(grads.map(|grad| Some(grad.finish())))
    })?;
    Ok(y)
}

/// [`causal_attention`] from one projection of `[batch, length, 3 × heads × head width]`, to
/// `[batch, length, heads × head width]`. The heads are not copied to split or merge them.
pub fn causal_self_attention(qkv: &Tensor, heads: i64, dropout_p: f64) -> Result<Tensor> {
    let size = qkv.size();
    ensure!(
        heads > 0 && size.len() == 3 && size[2] % heads.saturating_mul(3) == 0,
        "`qkv` must have shape [batch, length, 3 × {heads} heads × head width], got {size:?}"
    );
    let sizes = [size[0], heads, size[1], size[2] / 3 / heads];
    let shape = Shape::new(sizes);
    let (is_supported, operands) =
        (dropout_p == 0.0 && shape.is_faster_than_libtorch(), [Some(qkv), None, None]);
    if bfloat16::computes_in_bf16(operands) && (is_supported || bfloat16::is_emulated()) {
        return bfloat16::run_rounded_in_f32([qkv], None, |[qkv], _| {
            causal_self_attention(qkv, heads, dropout_p)
        });
    }
    let plan = plan_f32_kernel(|| DenseF32::from_tensor(qkv).filter(|_| is_supported));
    let Some(floats) = plan else {
        return attend_unpacked(qkv, sizes, |qkv| attend_fused(qkv, dropout_p)).strip_trace();
    };
    let y = shape.forward(
        shape.view_packed_heads(floats.values),
        UninitF32::new(&[size[0], size[1], size[2] / 3])?,
    );
    let fallback = move |qkv: &Tensor, _: [Option<&Tensor>; 2]| {
        attend_unpacked(qkv, sizes, attend_differentiably)
    };
    record_with_fallback(
        "AttentionBackward",
        &y,
        operands,
        None,
        fallback,
        move |args: &BackwardArgs| {
            let qkv = args.saved_floats(0)?;
            let mut grad_qkv = UninitF32::new(qkv.sizes)?;
            let mut blocks: Vec<_> = shape.split_heads(grad_qkv.values(), 3).map(Some).collect();
            let outputs = (0..shape.batch * shape.heads).filter_map(|i| {
                let [query, key, value] =
                    shape.get_packed_indices(i).map(|index| blocks[index].take());
                Some([query?, key?, value?])
            });
            let [batch, heads, length, width] = sizes;
            let grad = args
                .grad
                .f_reshape([batch, length, heads, width])
                .and_then(|g| g.f_transpose(1, 2));
            shape.backward(shape.view_packed_heads(qkv.values), &grad.strip_trace()?, outputs)?;
            Ok([Some(grad_qkv.finish()), None, None])
        },
    )?;
    Ok(y)
}

fn attend_fused([query, key, value]: [&Tensor; 3], dropout_p: f64) -> Result<Tensor, TchError> {
    Tensor::f_scaled_dot_product_attention(
        query,
        key,
        value,
        None::<&Tensor>,
        dropout_p,
        true,
        None,
        false,
    )
}

/// Attention from twice-differentiable ops. libtorch's fused kernel has no second derivative.
fn attend_differentiably([query, key, value]: [&Tensor; 3]) -> Result<Tensor, TchError> {
    let none = None::<&Tensor>;
    Ok(Tensor::f_internal_scaled_dot_product_attention_math(
        query, key, value, none, 0.0, true, none, None, false,
    )?
    .0)
}

fn attend_unpacked(
    qkv: &Tensor,
    [batch, heads, length, width]: [i64; 4],
    attend: impl Fn([&Tensor; 3]) -> Result<Tensor, TchError>,
) -> Result<Tensor, TchError> {
    let parts =
        qkv.f_reshape([batch, length, 3, heads, width])?.f_permute([2, 0, 3, 1, 4])?.f_unbind(0)?;
    attend([&parts[0], &parts[1], &parts[2]])?.f_transpose(1, 2)?.f_reshape([
        batch,
        length,
        heads * width,
    ])
}

#[derive(Clone, Copy, PartialEq)]
struct Shape {
    batch: usize,
    heads: usize,
    length: usize,
    width: usize,
}

impl Shape {
    fn new(sizes: [i64; 4]) -> Self {
        let [batch, heads, length, width] = sizes.map(|size| size as usize);
        Self { batch, heads, length, width }
    }

    fn from_tensor(tensor: &Tensor) -> Option<Self> {
        Some(Self::new(Memory::from_tensor(tensor)?.sizes().try_into().ok()?))
    }

    /// Work is partitioned by head, and a head's keys must fit in the cache.
    fn is_faster_than_libtorch(self) -> bool {
        let heads = self.batch * self.heads;
        heads >= THREADS.count_workers(heads * self.length * self.length)
            && self.length * self.width <= 1 << 16
    }

    /// Allocates a tensor of this shape in libtorch's memory order, `[batch, length, heads,
    /// width]`.
    fn allocate_output(self) -> Result<UninitF32> {
        let Self { batch, heads, length, width } = self;
        let strides = [length * heads * width, width, heads * width, 1];
        UninitF32::strided(
            &[batch, heads, length, width].map(|n| n as i64),
            &strides.map(|n| n as i64),
        )
    }

    /// Splits `values`, which holds `parts` sets of heads per position, into one matrix per head.
    fn split_heads(self, values: &mut [f32], parts: usize) -> impl Iterator<Item = MatrixMut<'_>> {
        let all =
            MatrixMut::dense(values, [self.batch * self.length, parts * self.heads * self.width]);
        all.into_blocks([self.length, self.width]).map(|(_, block)| block)
    }

    fn view_matrices(self, tensor: &Tensor) -> Option<impl Iterator<Item = Matrix<'_>>> {
        let memory =
            Memory::from_tensor(tensor).filter(|_| Self::from_tensor(tensor) == Some(self))?;
        let (values, strides) = (memory.strided_floats()?, memory.strides());
        let stride = move |dim: usize| strides[dim] as usize;
        Some((0..self.batch * self.heads).map(move |i| {
            let start = i / self.heads * stride(0) + i % self.heads * stride(1);
            Matrix::strided(&values[start..], [self.length, self.width], [stride(2), stride(3)])
        }))
    }

    fn view_separate_heads(self, tensors: [&Tensor; 3]) -> Option<Vec<Head<'_>>> {
        let [queries, keys, values] = tensors.map(|tensor| self.view_matrices(tensor));
        Some(
            queries?
                .zip(keys?)
                .zip(values?)
                .map(|((query, key), value)| [query, key, value])
                .collect(),
        )
    }

    /// The indices in [`split_heads`](Self::split_heads) of the query, key and value of head `i`.
    fn get_packed_indices(self, i: usize) -> [usize; 3] {
        [0, 1, 2].map(|part| (i / self.heads * 3 + part) * self.heads + i % self.heads)
    }

    fn view_packed_heads(self, qkv: &[f32]) -> Vec<Head<'_>> {
        let blocks_per_row = 3 * self.heads;
        let matrix = |index: usize| {
            let start = (index / blocks_per_row * self.length * blocks_per_row
                + index % blocks_per_row)
                * self.width;
            Matrix::strided(
                &qkv[start..],
                [self.length, self.width],
                [blocks_per_row * self.width, 1],
            )
        };
        (0..self.batch * self.heads).map(|i| self.get_packed_indices(i).map(matrix)).collect()
    }

    fn forward(self, heads: Vec<Head>, mut y: UninitF32) -> Tensor {
        attention::forward(
            THREADS,
            heads.into_iter().zip(self.split_heads(y.values(), 1)).collect(),
        );
        y.finish()
    }

    fn backward<'a>(
        self,
        heads: Vec<Head>,
        grad: &Tensor,
        outputs: impl Iterator<Item = [MatrixMut<'a>; 3]>,
    ) -> Result<()> {
        let grads = self.view_matrices(grad).context(SAVED_TENSOR_CHANGED)?;
        attention::backward(THREADS, heads.into_iter().zip(grads.zip(outputs)).collect());
        Ok(())
    }
}
