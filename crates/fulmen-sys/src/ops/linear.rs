use super::{bfloat16, plan_f32_kernel};
use crate::autograd::node::{
    BackwardArgs, Grads, Inputs, SAVED_TENSOR_CHANGED, get_required_grads, is_recording,
    record_node,
};
use crate::error::StripTrace;
use crate::kernels::THREADS;
use crate::raw::{Dense, DenseBf16, DenseF32, Element, UninitF32, UninitTensor, copy_contiguous};
use anyhow::{Context, Result};
use fulmen_kernels::bfloat16::{self as pairs, PAIR_OF_ONES, bf16, pair_columns, pair_rows};
use fulmen_kernels::elementwise::sum_rows;
use fulmen_kernels::gemm::{Addend, is_faster_than_blas, multiply_in_parallel};
use fulmen_kernels::{Matrix, MatrixMut};
use tch::{Kind, TchError, Tensor};

/// `x · weightᵀ + bias`, as `torch.nn.functional.linear`.
pub fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let operands = [Some(x), Some(weight), bias];
    if bfloat16::computes_in_bf16(operands) {
        return bfloat16::run_with_kind(Kind::BFloat16, [x, weight], bias, linear_bf16);
    }
    let Some((shape, leading, [x_values, weight_values], bias_values)) =
        plan_f32_kernel(|| plan_linear::<f32>(operands))
    else {
        return x.f_linear(weight, bias).strip_trace();
    };
    let Shape { rows, in_features, out_features } = shape;
    let mut y = UninitF32::new(&[leading, &[out_features as i64]].concat())?;
    multiply_in_parallel(
        THREADS,
        Matrix::dense(x_values, [rows, in_features]),
        Matrix::dense(weight_values, [out_features, in_features]).transposed(),
        bias_values.map_or(Addend::Zero, Addend::Bias),
        MatrixMut::dense(y.values(), [rows, out_features]),
    );
    shape.record_node(y.finish(), operands, Shape::backward)
}

fn linear_bf16([x, weight]: [&Tensor; 2], bias: Option<&Tensor>) -> Result<Tensor> {
    let operands = [Some(x), Some(weight), bias];
    let plan = plan_linear::<bf16>(operands);
    if plan.is_none() && !bfloat16::is_emulated() {
        return x.f_linear(weight, bias).strip_trace();
    }
    let paired = plan.and_then(|(shape, leading, values, bias)| {
        let [x, weight] = values.map(|values| pair_columns(values, shape.in_features));
        let is_supported = !bfloat16::is_emulated() && shape.out_features.is_multiple_of(2);
        is_supported.then_some((shape, leading, x?, weight?, bias))
    });
    let Some((shape, leading, x_pairs, weight_pairs, bias_values)) = paired else {
        return bfloat16::run_in_f32([x, weight], bias, |[x, weight], bias| {
            linear(x, weight, bias)
        });
    };
    let f32_bias = bias_values.map(|bias| Vec::from_iter(bias.iter().map(|value| value.to_f32())));
    let mut y = UninitTensor::new(&[leading, &[shape.out_features as i64]].concat())?;
    pairs::multiply_in_parallel(
        THREADS,
        x_pairs,
        weight_pairs.transposed(),
        f32_bias.as_deref(),
        y.values(),
    );
    shape.record_node(y.finish(), operands, Shape::bfloat16_backward)
}

/// The shape, the leading dimensions of `x`, and the values of `x`, the weight and the bias.
type Plan<'a, T> = (Shape, &'a [i64], [&'a [T]; 2], Option<&'a [T]>);

fn plan_linear<T: Element>([x, weight, bias]: Inputs<'_>) -> Option<Plan<'_, T>> {
    let (x, weight, bias) =
        (Dense::from_tensor(x?)?, Dense::from_tensor(weight?)?, Dense::from_optional(bias)?);
    let [out_features, in_features] = weight.shape()?;
    let (width, leading) = x.sizes.split_last()?;
    let shape = Shape { rows: x.values.len() / in_features, in_features, out_features };
    let is_valid =
        *width as usize == in_features && bias.is_none_or(|b| b.shape() == Some([out_features]));
    (is_valid && is_faster_than_blas([shape.rows, in_features, out_features])).then_some((
        shape,
        leading,
        [x.values, weight.values],
        bias.map(|bias| bias.values),
    ))
}

#[derive(Clone, Copy)]
struct Shape {
    rows: usize,
    in_features: usize,
    out_features: usize,
}

impl Shape {
    fn record_node(
        self,
        y: Tensor,
        operands @ [x, weight, _]: Inputs,
        backward: fn(Self, &BackwardArgs) -> Result<Grads>,
    ) -> Result<Tensor> {
        // Like libtorch, save only the required operands, so that the others can be modified in
        // place.
        let [needs_grad_x, needs_grad_weight, _] = get_required_grads(operands);
        let saved = [x.filter(|_| needs_grad_weight), weight.filter(|_| needs_grad_x), None, None];
        record_node("LinearBackward", &y, operands, saved, move |args| {
            if is_recording() {
                self.differentiable_backward(args).strip_trace()
            } else {
                backward(self, args)
            }
        })?;
        Ok(y)
    }

    fn backward(self, args: &BackwardArgs) -> Result<Grads> {
        let (Self { rows, in_features, out_features }, mut buffer) = (self, None);
        let DenseF32 { values, sizes } = args.contiguous_grad(&mut buffer)?;
        let grad = Matrix::dense(values, [rows, out_features]);
        let multiply = |left: Matrix, saved: usize, sizes: &[i64]| {
            let [height, depth] = left.shape();
            let right = Matrix::dense(args.saved_floats(saved)?.values, [depth, in_features]);
            let mut result = UninitF32::new(&[sizes, &[in_features as i64]].concat())?;
            multiply_in_parallel(
                THREADS,
                left,
                right,
                Addend::Zero,
                MatrixMut::dense(result.values(), [height, in_features]),
            );
            anyhow::Ok(result.finish())
        };
        let mut grad_bias = UninitF32::new_if(args.needed[2], &[out_features as i64])?;
        if let Some(sums) = &mut grad_bias {
            sum_rows(THREADS, grad, sums.values());
        }
        // The input's gradient is computed last, so that it is cached for the previous layer's
        // backward.
        let grad_weight =
            args.needed[1].then(|| multiply(grad.transposed(), 0, &[out_features as i64]));
        let grad_x = args.needed[0].then(|| multiply(grad, 1, &sizes[..sizes.len() - 1]));
        Ok([grad_x.transpose()?, grad_weight.transpose()?, grad_bias.map(UninitF32::finish)])
    }

    fn bfloat16_backward(self, args: &BackwardArgs) -> Result<Grads> {
        let (Self { rows, in_features, out_features }, mut buffer) = (self, None);
        let DenseBf16 { values, sizes } = args.contiguous_grad(&mut buffer)?;
        let allocate_pairs = |values: &[bf16], columns: usize| {
            UninitF32::new(&[(values.len() / columns).div_ceil(2) as i64, columns as i64])
        };
        let multiply = |left: Matrix, right: Matrix, sizes: &[i64]| {
            let mut result = UninitTensor::new(&[sizes, &[right.shape()[1] as i64]].concat())?;
            pairs::multiply_in_parallel(THREADS, left, right, None, result.values());
            anyhow::Ok(Some(result.finish()))
        };
        let multiply_saved = |left: Matrix, index: usize, sizes: &[i64]| {
            let saved = args.saved_values(index)?.values;
            multiply(
                left,
                pair_rows(
                    THREADS,
                    saved,
                    in_features,
                    allocate_pairs(saved, in_features)?.values(),
                ),
                sizes,
            )
        };
        let mut grads = Grads::default();
        if args.needed[1] || args.needed[2] {
            let mut memory = allocate_pairs(values, out_features)?;
            let grad = pair_rows(THREADS, values, out_features, memory.values());
            if args.needed[2] {
                let ones = vec![PAIR_OF_ONES; rows.div_ceil(2)];
                grads[2] = multiply(Matrix::dense(&ones, [1, ones.len()]), grad, &[])?;
            }
            if args.needed[1] {
                grads[1] = multiply_saved(grad.transposed(), 0, &[out_features as i64])?;
            }
        }
        if args.needed[0] {
            let mut aligned = None;
            let grad = match pair_columns(values, out_features) {
                Some(grad) => grad,
                // A view's offset may not be aligned to a pair.
                None => DenseBf16::from_tensor(aligned.insert(copy_contiguous(args.grad)?))
                    .and_then(|grad| pair_columns(grad.values, out_features))
                    .context(SAVED_TENSOR_CHANGED)?,
            };
            grads[0] = multiply_saved(grad, 1, &sizes[..sizes.len() - 1])?;
        }
        Ok(grads)
    }

    fn differentiable_backward(self, args: &BackwardArgs) -> Result<Grads, TchError> {
        let rows = |tensor: &Tensor| tensor.f_reshape([self.rows as i64, -1]);
        let ([x, weight, ..], grad) = (args.saved, rows(args.grad)?);
        Ok([
            weight.map(|weight| args.grad.f_matmul(weight)).transpose()?,
            x.map(|x| grad.f_tr()?.f_mm(&rows(x)?)).transpose()?,
            args.needed[2].then(|| grad.f_sum_dim_intlist(0, false, None)).transpose()?,
        ])
    }
}
