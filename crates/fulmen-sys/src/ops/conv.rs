use super::{bfloat16, plan_f32_kernel, plan_kernel};
use crate::autograd::node::{get_required_grads, record_with_fallback};
use crate::error::StripTrace;
use crate::kernels::THREADS;
use crate::raw::{DenseF32, Memory, UninitF32};
use anyhow::Result;
use fulmen_kernels::conv::Conv;
use fulmen_kernels::pooling::{MaxPool, Window};
use tch::{TchError, Tensor};

/// The stride and padding of a convolution or a pooling. Each pair is `[height, width]`.
#[derive(Clone, Copy, Debug)]
pub struct WindowOptions {
    /// The step between windows.
    pub stride: [i64; 2],
    /// The padding on each side.
    pub padding: [i64; 2],
}

impl WindowOptions {
    /// Returns the window if it fits the padded input and overlaps the input at every position.
    fn to_window(self, input: [usize; 2], kernel: [i64; 2]) -> Option<Window> {
        let is_valid = |i: usize| {
            (1..=64).contains(&kernel[i])
                && (1..=64).contains(&self.stride[i])
                && (0..=kernel[i] / 2).contains(&self.padding[i])
                && input[i] as i64 + 2 * self.padding[i] >= kernel[i]
        };
        let [kernel, stride, padding] =
            [kernel, self.stride, self.padding].map(|pair| pair.map(|n| n as usize));
        (is_valid(0) && is_valid(1)).then_some(Window { input, kernel, stride, padding })
    }

    fn pool_with_libtorch(self, x: &Tensor, kernel: [i64; 2]) -> Result<Tensor, TchError> {
        x.f_max_pool2d(kernel, self.stride, self.padding, [1, 1], false)
    }
}

/// As `torch.nn.functional.conv2d`.
pub fn conv2d(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    stride: [i64; 2],
    padding: [i64; 2],
    dilation: [i64; 2],
    groups: i64,
) -> Result<Tensor> {
    let (operands, options) = ([Some(x), Some(weight), bias], WindowOptions { stride, padding });
    let is_dense_conv = dilation == [1, 1] && groups == 1;
    let is_supported = || is_dense_conv && plan_conv(x, weight, options, None).is_some();
    if bfloat16::computes_in_bf16(operands) && (bfloat16::is_emulated() || is_supported()) {
        return bfloat16::run_rounded_in_f32([x, weight], bias, |[x, weight], bias| {
            conv2d(x, weight, bias, stride, padding, dilation, groups)
        });
    }
    if is_dense_conv {
        if let Some(y) = run_custom_conv(x, weight, bias, options, None, false)? {
            return Ok(y);
        }
        if let Some(y) = convolve_single_window(x, weight, bias, options)? {
            return Ok(y);
        }
    }
    x.f_conv2d(weight, bias, stride, padding, dilation, groups).strip_trace()
}

/// Fuses [`conv2d`] without dilation or groups, [`relu`](super::relu) and [`max_pool2d`]. Values
/// and gradients are bit-identical to the three ops, and no intermediate tensor is allocated.
pub fn conv2d_relu_max_pool2d(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    conv: WindowOptions,
    pool_kernel: [i64; 2],
    pool: WindowOptions,
) -> Result<Tensor> {
    let (operands, pooling) = ([Some(x), Some(weight), bias], Some((pool_kernel, pool)));
    let run = |x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, rounds_to_bf16| {
        if let Some(y) = run_custom_conv(x, weight, bias, conv, pooling, rounds_to_bf16)? {
            return Ok(y);
        }
        let convolved = conv2d(x, weight, bias, conv.stride, conv.padding, [1, 1], 1)?;
        // ReLU and max pooling commute, and pooling first reduces ReLU's input size.
        super::relu(&max_pool2d(&convolved, pool_kernel, pool.stride, pool.padding)?)
    };
    if bfloat16::computes_in_bf16(operands) && plan_conv(x, weight, conv, pooling).is_some() {
        return bfloat16::run_rounded_in_f32([x, weight], bias, |[x, weight], bias| {
            run(x, weight, bias, true)
        });
    }
    run(x, weight, bias, false)
}

/// Computes a convolution with one output pixel as a linear layer on the taps that overlap the
/// image. These occur in the last layers of deep networks, where libtorch also multiplies the
/// padding.
fn convolve_single_window(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: WindowOptions,
) -> Result<Option<Tensor>> {
    let plan = plan_f32_kernel(|| {
        let ([_, channels, height, width], [filters, depth, ..]) =
            (get_nchw_shape(x)?, get_nchw_shape(weight)?);
        let kernel = DenseF32::from_tensor(x).and(DenseF32::from_tensor(weight))?;
        let window = options.to_window([height, width], [kernel.sizes[2], kernel.sizes[3]])?;
        let is_valid =
            DenseF32::from_optional(bias)?.is_none_or(|bias| bias.shape() == Some([filters]));
        let overlap = [0, 1].map(|i| window.input[i].min(window.kernel[i] - window.padding[i]));
        (is_valid && depth == channels && window.output() == [1, 1]).then_some(overlap)
    });
    let Some([height, width]) = plan.map(|sides| sides.map(|side| side as i64)) else {
        return Ok(None);
    };
    let rows = |tensor: &Tensor, [top, left]: [i64; 2]| {
        tensor.f_narrow(2, top, height)?.f_narrow(3, left, width)?.f_flatten(1, 3)?.f_contiguous()
    };
    let y = super::linear(&rows(x, [0, 0])?, &rows(weight, options.padding)?, bias)?;
    Ok(Some(y.f_unsqueeze(2)?.f_unsqueeze(3)?))
}

/// Returns the convolution's description if a custom kernel supports these shapes.
fn plan_conv(
    x: &Tensor,
    weight: &Tensor,
    options: WindowOptions,
    pool: Option<([i64; 2], WindowOptions)>,
) -> Option<Conv> {
    let [batch, channels, height, width] = get_nchw_shape(x)?;
    let [filters, depth, kernel @ ..] = get_nchw_shape(weight)?;
    let window = options.to_window([height, width], kernel.map(|side| side as i64))?;
    let pool = match pool {
        Some((kernel, options)) => Some(options.to_window(window.output(), kernel)?),
        None => None,
    };
    let conv = Conv { batch, channels, filters, window, pool, rounds_to_bf16: false };
    (depth == channels && conv.is_faster_than_libtorch(THREADS)).then_some(conv)
}

fn run_custom_conv(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: WindowOptions,
    pool: Option<([i64; 2], WindowOptions)>,
    rounds_to_bf16: bool,
) -> Result<Option<Tensor>> {
    let plan = plan_f32_kernel(|| {
        let conv = Conv { rounds_to_bf16, ..plan_conv(x, weight, options, pool)? };
        let (x, weight, bias) = (
            DenseF32::from_tensor(x)?,
            DenseF32::from_tensor(weight)?,
            DenseF32::from_optional(bias)?,
        );
        let is_valid = bias.is_none_or(|bias| bias.shape() == Some([conv.filters]));
        is_valid.then_some((conv, x.values, weight.values, bias.map(|b| b.values)))
    });
    let Some((conv, x_values, weight_values, bias_values)) = plan else { return Ok(None) };
    let (inputs, [height, width]) = ([Some(x), Some(weight), bias], conv.output());
    let mut y = UninitF32::new(&[conv.batch, conv.filters, height, width].map(|n| n as i64))?;
    let saves_argmax = pool.is_some() && get_required_grads(inputs).contains(&true);
    let mut argmax = UninitF32::new_if(saves_argmax, &[conv.argmax_length() as i64])?;
    conv.forward(
        THREADS,
        x_values,
        weight_values,
        bias_values,
        y.values(),
        argmax.as_mut().map(UninitF32::values),
    );
    let (y, argmax) = (y.finish(), argmax.map(UninitF32::finish));
    let fallback = move |x: &Tensor, [weight, bias]: [Option<&Tensor>; 2]| {
        let weight = weight.ok_or_else(|| TchError::Torch("conv2d: `weight` is missing".into()))?;
        let y = x.f_conv2d(weight, bias, options.stride, options.padding, [1, 1], 1)?;
        match pool {
            Some((kernel, options)) => options.pool_with_libtorch(&y.f_relu()?, kernel),
            None => Ok(y),
        }
    };
    record_with_fallback("Conv2dBackward", &y, inputs, argmax.as_ref(), fallback, move |args| {
        let (x, weight, mut buffer) = (args.saved_floats(0)?, args.saved_floats(1)?, None);
        let argmax = if saves_argmax { args.saved_floats(3)?.values } else { &[] };
        let grad = args.contiguous_grad(&mut buffer)?.values;
        let output = |i: usize, sizes| UninitF32::new_if(args.needed[i], sizes);
        let mut grads =
            [output(0, x.sizes)?, output(1, weight.sizes)?, output(2, &weight.sizes[..1])?];
        let outputs = grads.each_mut().map(|grad| grad.as_mut().map(UninitF32::values));
        conv.backward(THREADS, x.values, weight.values, grad, argmax, outputs);
        Ok(grads.map(|grad| grad.map(UninitF32::finish)))
    })?;
    Ok(Some(y))
}

/// As `torch.nn.functional.max_pool2d`.
pub fn max_pool2d(
    x: &Tensor,
    kernel: [i64; 2],
    stride: [i64; 2],
    padding: [i64; 2],
) -> Result<Tensor> {
    if bfloat16::is_custom_bf16(x) && get_nchw_shape(x).is_some() {
        return bfloat16::run_in_f32([x], None, |[x], _| max_pool2d(x, kernel, stride, padding));
    }
    let options = WindowOptions { stride, padding };
    let plan = plan_kernel(|| {
        let ([batch, channels, height, width], x) = (get_nchw_shape(x)?, DenseF32::from_tensor(x)?);
        let pool = MaxPool {
            window: options.to_window([height, width], kernel)?,
            planes: batch * channels,
        };
        (pool.planes >= 8).then_some((pool, x))
    });
    let Some((pool, floats)) = plan else {
        return options.pool_with_libtorch(x, kernel).strip_trace();
    };
    let (inputs, [height, width]) = ([Some(x), None, None], pool.window.output());
    let mut y = UninitF32::new(&[floats.sizes[0], floats.sizes[1], height as i64, width as i64])?;
    let mut argmax =
        UninitF32::new_if(get_required_grads(inputs)[0], &[pool.argmax_length() as i64])?;
    pool.forward(THREADS, floats.values, y.values(), argmax.as_mut().map(UninitF32::values));
    let (y, argmax) = (y.finish(), argmax.map(UninitF32::finish));
    let fallback = move |x: &Tensor, _: [Option<&Tensor>; 2]| options.pool_with_libtorch(x, kernel);
    record_with_fallback(
        "MaxPool2dBackward",
        &y,
        inputs,
        argmax.as_ref(),
        fallback,
        move |args| {
            let (mut grad_x, mut buffer) = (UninitF32::new(args.saved_floats(0)?.sizes)?, None);
            let grad = args.contiguous_grad(&mut buffer)?.values;
            pool.backward(THREADS, grad, args.saved_floats(3)?.values, grad_x.values());
            Ok([Some(grad_x.finish()), None, None])
        },
    )?;
    Ok(y)
}

/// Returns the shape of a contiguous NCHW tensor. Returns `None` for one channel with channels-last
/// strides, for which PyTorch's result is channels-last.
fn get_nchw_shape(tensor: &Tensor) -> Option<[usize; 4]> {
    let memory =
        Memory::from_tensor(tensor).filter(|m| m.layout.contiguous && m.layout.numel > 0)?;
    let sizes @ [_, channels, height, width] = memory.sizes().try_into().ok()?;
    let channels_last = channels == 1 && memory.strides()[1] == 1 && height * width > 1;
    (!channels_last).then(|| sizes.map(|size: i64| size as usize))
}
