//! The ops in bfloat16: dtypes match PyTorch, and values are the rounded exact results.

use super::*;
use crate::device::autocast;
use fulmen_kernels::bfloat16::{bf16, convert_to_bf16, convert_to_f32, round_to_bf16};
use tch::Device;

type Op<'a> = &'a dyn Fn(&[Tensor]) -> Tensor;

/// The output, and the gradients of a weighted sum of it.
fn compute_results(op: Op, inputs: &[Tensor], kind: Kind, use_autocast: bool) -> Vec<Tensor> {
    let autocast_op = |inputs: &[Tensor]| {
        let _autocast = autocast(Device::Cpu, use_autocast.then_some(Kind::BFloat16));
        op(inputs)
    };
    compute_derivatives(&autocast_op, inputs, kind, false)
}

/// Checks `custom` against `fallback` under autocast and on bfloat16 tensors.
#[track_caller]
fn check_bf16(
    label: &str,
    inputs: &[Tensor],
    custom: impl Fn(&[Tensor]) -> Result<Tensor>,
    fallback: Op,
) {
    let rounded: Vec<_> = inputs.iter().map(|x| x.to_kind(Kind::BFloat16)).collect();
    let exact = compute_results(fallback, &rounded, Kind::Double, false);
    for (kind, use_autocast) in
        [(Kind::Float, true), (Kind::BFloat16, true), (Kind::BFloat16, false)]
    {
        let label =
            format!("{label} on {:?} as {kind:?}, autocast: {use_autocast}", inputs[0].size());
        let recorded = RECORDED_NODE_COUNT.get();
        let actual =
            compute_results(&|inputs| custom(inputs).unwrap(), &rounded, kind, use_autocast);
        let expects_custom_kernel =
            ffi::cpu_capability().starts_with("AVX") && !get_isa().is_some_and(Isa::has_amx);
        assert!(
            RECORDED_NODE_COUNT.get() > recorded || !expects_custom_kernel,
            "{label}: expected the custom kernel, but the fallback ran"
        );
        let pytorch = compute_results(fallback, &rounded, kind, use_autocast);
        for (i, (actual, exact)) in actual.iter().zip(&exact).enumerate() {
            assert_eq!(actual.kind(), pytorch[i].kind(), "{label}, result {i}");
            assert_eq!(actual.size(), exact.size(), "{label}, result {i}");
            let max_abs = |t: Tensor| t.abs().max().double_value(&[]);
            // The result and the incoming gradient are each rounded once.
            let error = max_abs(actual - exact) / max_abs(exact.shallow_clone());
            assert!(
                error < if expects_custom_kernel { 8e-3 } else { 5e-2 },
                "{label}, result {i}: relative error {error:e}"
            );
        }
    }
}

#[test]
fn rounding_matches_libtorch() {
    let _stream = rng::fork(1);
    let ties = [0x3f80_8000, 0x3f81_8000, 0x3f80_8001, 0x7f7f_ffff, 0xff80_0000, 0x0000_8001];
    let mut values = Vec::<f32>::try_from(draw_normal(&[999])).unwrap();
    values.extend(ties.map(f32::from_bits));
    let expected = Tensor::from_slice(&values).to_kind(Kind::BFloat16).to_kind(Kind::Float);
    let mut narrowed = vec![bf16::ZERO; values.len()];
    get_isa();
    convert_to_bf16(&values, &mut narrowed);
    let mut widened = vec![0.0; values.len()];
    convert_to_f32(&narrowed, &mut widened);
    assert_eq!(Tensor::from_slice(&widened), expected);
    round_to_bf16(&mut values);
    assert_eq!(Tensor::from_slice(&values), expected);
    let mut nans = [0x7f80_0001, 0xffff_ffff].map(f32::from_bits);
    round_to_bf16(&mut nans);
    assert!(nans.iter().all(|value| value.is_nan()));
}

#[test]
fn linear_matches_rounded_exact_result() {
    for_each_config(|config| {
        let fixed = [[1, 2, 2], [8, 32, 2], [1101, 130, 90], [13, 300, 600], [300, 64, 128]];
        let random_shapes: Vec<_> =
            (0..24).map(|_| [8 + draw_index(30), 8 + draw_index(80), 8 + draw_index(80)]).collect();
        for [rows, inputs, outputs] in fixed.into_iter().chain(random_shapes) {
            let all = [
                draw_normal(&[rows, inputs]),
                draw_normal(&[outputs, inputs]),
                draw_normal(&[outputs]),
            ];
            let (used, custom) =
                (2 + draw_index(2) as usize, |t: &[Tensor]| linear(&t[0], &t[1], t.get(2)));
            check_bf16(config, &all[..used], custom, &|t| t[0].linear(&t[1], t.get(2)));
        }
    });
}

#[test]
fn linear_accepts_unaligned_operands_and_gradients() {
    let _stream = rng::fork(1);
    let run_on_view = |linear: &dyn Fn(&Tensor, &Tensor) -> Tensor, t: &[Tensor], offset: i64| {
        let y = linear(&t[0].narrow(0, offset, 120).view([10, 12]), &t[1]).view(-1);
        Tensor::cat(&[y.narrow(0, 0, 1).zeros_like(), y], 0)
    };
    for offset in [0, 1] {
        let custom = |t: &[Tensor]| Ok(run_on_view(&|x, w| linear(x, w, None).unwrap(), t, offset));
        let fallback = |t: &[Tensor]| run_on_view(&|x, w| x.linear(w, None::<Tensor>), t, offset);
        check_bf16("a view", &[draw_normal(&[121]), draw_normal(&[8, 12])], custom, &fallback);
    }
}

#[test]
fn other_ops_round_only_their_results() {
    for_each_config(|config| {
        let x = [draw_normal(&[37, 8, 9, 12])];
        check_bf16(config, &x, |t| relu(&t[0]), &|t| t[0].relu());
        check_bf16(config, &x, |t| gelu(&t[0]), &|t| t[0].gelu("none"));
        let pool = |t: &[Tensor]| max_pool2d(&t[0], [2, 2], [2, 2], [0, 0]);
        check_bf16(config, &x, pool, &|t| t[0].max_pool2d_default(2));
        let norm = [draw_normal(&[50, 24]), draw_normal(&[24]), draw_normal(&[24])];
        check_bf16(config, &norm, |t| layer_norm(&t[0], &t[1], &t[2], 1e-5), &|t| {
            t[0].layer_norm([24], t.get(1), t.get(2), 1e-5, false)
        });
        let qkv = [0; 3].map(|_| draw_normal(&[2, 3, 29, 8]));
        check_bf16(config, &qkv, |t| causal_attention(&t[0], &t[1], &t[2], 0.0), &|t| {
            let none = None::<&Tensor>;
            Tensor::scaled_dot_product_attention(&t[0], &t[1], &t[2], none, 0.0, true, None, false)
        });
        for (x, weight, padding) in [CONVS[0], CONVS[4]] {
            let all = [draw_normal(&x), draw_normal(&weight), draw_normal(&weight[..1])];
            let custom = |t: &[Tensor]| conv2d(&t[0], &t[1], t.get(2), [1, 1], padding, [1, 1], 1);
            check_bf16(config, &all, custom, &|t| t[0].conv2d(&t[1], t.get(2), 1, padding, 1, 1));
        }
    });
}

#[test]
fn autocast_rounds_gemm_operands_and_computes_losses_in_f32() {
    let _stream = rng::fork(1);
    let (x, weight) = (draw_normal(&[7, 32, 14, 14]), draw_normal(&[64, 32, 3, 3]));
    let (qkv, rows) = (draw_normal(&[2, 9, 48]), draw_normal(&[10, 48]));
    let target = Tensor::zeros([10], INT64_CPU);
    let to_bf16 = |tensor: &Tensor| tensor.to_kind(Kind::BFloat16);
    let products = |[x, weight, qkv, rows]: [&Tensor; 4]| {
        let conv = conv2d(x, weight, None, [1, 1], [1, 1], [1, 1], 1);
        [conv, causal_self_attention(qkv, 2, 0.0), linear(qkv, rows, None)].map(Result::unwrap)
    };
    let expected = products([&x, &weight, &qkv, &rows].map(to_bf16).each_ref());
    let loss = cross_entropy(&to_bf16(&rows).to_kind(Kind::Float), &target).unwrap();
    let _autocast = autocast(Device::Cpu, Some(Kind::BFloat16));
    assert!(products([&x, &weight, &qkv, &rows]) == expected);
    assert!(cross_entropy(&to_bf16(&rows), &target).unwrap().allclose(&loss, 1e-6, 0.0, false));
    let _in_float16 = autocast(Device::Cpu, Some(Kind::Half));
    assert_eq!(linear(&qkv, &rows, None).unwrap().kind(), Kind::Half);
}

#[test]
fn fused_convolution_is_bit_identical_under_autocast() {
    for_each_config(|config| {
        for (conv, pool) in CONVS.into_iter().zip(POOLS.into_iter().cycle()) {
            let inputs = [draw_normal(&conv.0), draw_normal(&conv.1), draw_normal(&conv.1[..1])];
            let [fused, steps] = [true, false].map(|fused| {
                compute_results(
                    &|t| conv_relu_pool(t, conv.2, pool, fused),
                    &inputs,
                    Kind::Float,
                    true,
                )
            });
            assert!(fused == steps, "{config}, {conv:?}");
        }
    });
}

#[test]
fn linear_has_a_second_derivative() {
    let _stream = rng::fork(1);
    let inputs = [draw_normal(&[9, 12]), draw_normal(&[8, 12]), draw_normal(&[8])]
        .map(|x| x.to_kind(Kind::BFloat16));
    let custom = |t: &[Tensor]| linear(&t[0], &t[1], t.get(2)).unwrap();
    let actual = compute_derivatives(&custom, &inputs, Kind::BFloat16, true);
    let exact = compute_derivatives(&custom, &inputs, Kind::Double, true);
    for (actual, exact) in actual.iter().zip(&exact) {
        assert!(((actual - exact).norm() / exact.norm()).double_value(&[]) < 2e-2);
    }
}
