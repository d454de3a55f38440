//! Compares each custom kernel with libtorch in f64: values, gradients and second derivatives, on
//! irregular shapes, with native and emulated 16-lane vectors, and with 1 to 3 threads.

mod bfloat16;

use super::*;
use crate::autograd::node::RECORDED_NODE_COUNT;
use crate::{rng, threads};
use fulmen_kernels::Isa;
use tch::kind::{FLOAT_CPU, INT64_CPU};
use tch::{Kind, Reduction};

/// Runs `test` in each configuration that changes how the kernels partition their work.
fn for_each_config(test: impl Fn(&str)) {
    let _stream = rng::fork(1);
    let _restore = threads::limit_to_one();
    threads::set_openmp_threads(2);
    test("2 threads");
    Isa::set_emulated(true);
    test("16 lanes");
    Isa::set_emulated(false);
    threads::set_openmp_threads(1);
    test("1 thread");
    threads::set_openmp_threads(3);
    test("3 threads");
}

fn draw_normal(size: &[i64]) -> Tensor {
    Tensor::randn(size, FLOAT_CPU)
}

/// Draws a random integer in `0..limit`.
fn draw_index(limit: i64) -> i64 {
    Tensor::randint(limit, [1], INT64_CPU).int64_value(&[0])
}

/// Returns the output and the gradients of its weighted sum. With `second_order`, they are the
/// gradients of the squared gradient norm.
fn compute_derivatives(
    op: &dyn Fn(&[Tensor]) -> Tensor,
    inputs: &[Tensor],
    kind: Kind,
    second_order: bool,
) -> Vec<Tensor> {
    let inputs: Vec<_> =
        inputs.iter().map(|x| x.to_kind(kind).detach().set_requires_grad(true)).collect();
    let output = op(&inputs);
    let weights = {
        let _stream = rng::fork(2);
        draw_normal(&output.size())
    };
    let weighted = if second_order { output.square() * weights } else { &output * weights };
    let mut grads =
        Tensor::run_backward(&[weighted.sum(kind)], &inputs, second_order, second_order);
    if second_order {
        let penalty: Tensor = grads.iter().map(|grad| grad.square().sum(kind)).sum();
        grads = Tensor::run_backward(&[penalty], &inputs, false, false);
    }
    [output].into_iter().chain(grads).collect()
}

#[track_caller]
fn check_op(
    label: &str,
    inputs: &[Tensor],
    custom: impl Fn(&[Tensor]) -> Result<Tensor>,
    fallback: impl Fn(&[Tensor]) -> Tensor,
) {
    let custom = |inputs: &[Tensor]| custom(inputs).unwrap();
    let small = inputs.iter().all(|input| input.numel() < 5000);
    for second_order in [false, true].into_iter().filter(|&second_order| small || !second_order) {
        let recorded = RECORDED_NODE_COUNT.get();
        let actual = compute_derivatives(&custom, inputs, Kind::Float, second_order);
        let used_custom_kernel = RECORDED_NODE_COUNT.get() > recorded;
        let expected = compute_derivatives(&fallback, inputs, Kind::Double, second_order);
        let label = format!(
            "{label} on {:?}, second order: {second_order}",
            inputs.iter().map(Tensor::size).collect::<Vec<_>>()
        );
        assert!(
            used_custom_kernel || !ffi::cpu_capability().starts_with("AVX"),
            "{label}: expected the custom kernel, but the fallback ran"
        );
        assert_eq!(tch::no_grad(|| custom(inputs)), actual[0], "{label}: differs without a graph");
        for (i, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            assert_eq!(actual.size(), expected.size(), "{label}, result {i}");
            let max_abs = |t: Tensor| t.abs().max().double_value(&[]);
            let error = max_abs(actual - expected) / max_abs(expected.shallow_clone()).max(0.1);
            assert!(
                error < if second_order { 1e-4 } else { 3e-6 },
                "{label}, result {i}: relative error {error:e}"
            );
        }
    }
}

#[test]
fn linear_matches_libtorch() {
    for_each_config(|config| {
        let fixed =
            [[1, 1, 1], [8, 32, 2], [64, 784, 40], [700, 130, 90], [13, 9, 300], [300, 64, 128]];
        let random_shapes: Vec<_> =
            (0..40).map(|_| [8 + draw_index(30), 8 + draw_index(80), 8 + draw_index(80)]).collect();
        for [rows, inputs, outputs] in fixed.into_iter().chain(random_shapes) {
            let all = [
                draw_normal(&[rows, inputs]),
                draw_normal(&[outputs, inputs]),
                draw_normal(&[outputs]),
            ];
            let used = &all[..2 + draw_index(2) as usize];
            check_op(
                config,
                used,
                |t| linear(&t[0], &t[1], t.get(2)),
                |t| t[0].linear(&t[1], t.get(2)),
            );
        }
        for size in [&[5][..], &[2, 3, 4, 5]] {
            let used = [draw_normal(size), draw_normal(&[7, 5])];
            check_op(config, &used, |t| linear(&t[0], &t[1], None), |t| t[0].matmul(&t[1].tr()));
        }
    });
}

#[test]
fn activations_match_libtorch() {
    for_each_config(|config| {
        for size in [&[][..], &[3], &[5, 7], &[301, 257]] {
            check_op(config, &[draw_normal(size) * 3], |t| relu(&t[0]), |t| t[0].relu());
            check_op(config, &[draw_normal(size) * 3], |t| gelu(&t[0]), |t| t[0].gelu("none"));
        }
    });
}

#[test]
fn layer_norm_matches_libtorch() {
    for_each_config(|config| {
        for (size, dims) in [(&[3, 5][..], 1), (&[2, 3, 37], 1), (&[301, 128], 1), (&[4, 3, 9], 2)]
        {
            let last = &size[size.len() - dims..];
            let fallback = |t: &[Tensor]| t[0].layer_norm(last, t.get(1), t.get(2), 1e-3, false);
            let inputs = [draw_normal(size) + 3, draw_normal(last), draw_normal(last)];
            check_op(config, &inputs, |t| layer_norm(&t[0], &t[1], &t[2], 1e-3), fallback);
        }
    });
}

#[test]
fn cross_entropy_and_embedding_match_libtorch() {
    for_each_config(|config| {
        for [rows, classes] in [[2, 1], [8, 2], [5, 19], [400, 256]] {
            let target = Tensor::randint(classes, [rows], INT64_CPU);
            let fallback = |t: &[Tensor]| Tensor::embedding(&t[0], &target, -1, false, false);
            check_op(
                config,
                &[draw_normal(&[classes, 261])],
                |t| embedding(&t[0], &target),
                fallback,
            );
            let _ = target.get(1).fill_(-100);
            let fallback = |t: &[Tensor]| {
                t[0].cross_entropy_loss(&target, None::<Tensor>, Reduction::Mean, -100, 0.0)
            };
            check_op(
                config,
                &[draw_normal(&[rows, classes]) * 5 + 90],
                |t| cross_entropy(&t[0], &target),
                fallback,
            );
        }
    });
}

#[test]
fn attention_matches_libtorch() {
    let fallback = |q: &Tensor, k: &Tensor, v: &Tensor| {
        let [.., length, width] = q.size()[..] else { unreachable!() };
        let intermediate = Tensor::full([length, length], f64::NEG_INFINITY, FLOAT_CPU).triu(1);
        (q.matmul(&k.mt()) / (width as f64).sqrt() + intermediate).softmax(-1, None).matmul(v)
    };
    for_each_config(|config| {
        for [batch, heads, length, width] in
            [[1, 1, 1, 4], [2, 3, 7, 5], [1, 2, 29, 9], [3, 4, 64, 32], [2, 2, 131, 20]]
        {
            let inputs =
                [0; 3].map(|_| draw_normal(&[batch, length, heads, width]).transpose(1, 2));
            check_op(
                config,
                &inputs,
                |t| causal_attention(&t[0], &t[1], &t[2], 0.0),
                |t| fallback(&t[0], &t[1], &t[2]),
            );
            let shared_input = |t: &[Tensor]| causal_attention(&t[0], &t[0], &(&t[0] * 2), 0.0);
            check_op(config, &[inputs[0].contiguous() / 2], shared_input, |t| {
                fallback(&t[0], &t[0], &(&t[0] * 2))
            });
            let unpacked = |t: &[Tensor]| {
                let parts =
                    t[0].view([batch, length, 3, heads, width]).permute([2, 0, 3, 1, 4]).unbind(0);
                fallback(&parts[0], &parts[1], &parts[2]).transpose(1, 2).flatten(2, 3)
            };
            let qkv = [draw_normal(&[batch, length, 3 * heads * width])];
            check_op(config, &qkv, |t| causal_self_attention(&t[0], heads, 0.0), unpacked);
            let fallback_output =
                causal_self_attention(&qkv[0].to_kind(Kind::Double), heads, 0.0).unwrap();
            assert!(fallback_output.allclose(
                &unpacked(&qkv).to_kind(Kind::Double),
                1e-4,
                1e-5,
                false
            ));
        }
    });
}

/// Pooling kernel sizes with their stride and padding.
const POOLS: [([i64; 2], WindowOptions); 4] = [
    ([2, 2], WindowOptions { stride: [2, 2], padding: [0, 0] }),
    ([3, 3], WindowOptions { stride: [2, 2], padding: [1, 1] }),
    ([2, 2], WindowOptions { stride: [1, 3], padding: [0, 0] }),
    ([2, 3], WindowOptions { stride: [3, 3], padding: [1, 0] }),
];

#[test]
fn max_pool_matches_libtorch_including_ties() {
    for_each_config(|config| {
        for (kernel, WindowOptions { stride, padding }) in POOLS {
            for size in [[1, 9, 3, 4], [3, 7, 9, 11], [9, 13, 28, 27]] {
                let fallback = |t: &[Tensor]| t[0].max_pool2d(kernel, stride, padding, 1, false);
                check_op(
                    config,
                    &[draw_normal(&size).round()],
                    |t| max_pool2d(&t[0], kernel, stride, padding),
                    fallback,
                );
            }
        }
    });
}

/// The sizes of input and weight, and the padding.
type Convolution = ([i64; 4], [i64; 4], [i64; 2]);

/// Shapes for im2col, followed by shapes for Winograd.
const CONVS: [Convolution; 8] = [
    ([4, 1, 9, 7], [8, 1, 3, 3], [1, 1]),
    ([7, 1, 28, 28], [32, 1, 3, 3], [1, 1]),
    ([3, 3, 71, 66], [19, 3, 3, 3], [1, 1]),
    ([3, 2, 9, 13], [9, 2, 2, 5], [0, 2]),
    ([7, 32, 14, 14], [64, 32, 3, 3], [1, 1]),
    ([35, 9, 5, 6], [11, 9, 3, 3], [1, 1]),
    ([3, 20, 23, 26], [70, 20, 3, 3], [0, 1]),
    ([79, 17, 3, 4], [8, 17, 3, 3], [1, 1]),
];

#[test]
fn convolution_matches_libtorch() {
    for_each_config(|config| {
        for (x, weight, padding) in CONVS {
            let all = [draw_normal(&x), draw_normal(&weight), draw_normal(&weight[..1])];
            let fallback = |t: &[Tensor]| t[0].conv2d(&t[1], t.get(2), [1, 1], padding, 1, 1);
            let custom = |t: &[Tensor]| conv2d(&t[0], &t[1], t.get(2), [1, 1], padding, [1, 1], 1);
            check_op(config, &all[..2 + draw_index(2) as usize], custom, fallback);
        }
    });
}

#[test]
fn single_pixel_convolution_matches_libtorch() {
    for_each_config(|config| {
        for (image, kernel, stride, padding) in [
            ([1, 1], [3, 3], [1, 1], [1, 1]),
            ([2, 2], [3, 3], [2, 2], [1, 1]),
            ([2, 2], [1, 1], [2, 2], [0, 0]),
            ([4, 2], [3, 5], [3, 2], [0, 2]),
        ] {
            let (x, weight) = ([9, 40, image[0], image[1]], [11, 40, kernel[0], kernel[1]]);
            let fallback = |t: &[Tensor]| t[0].conv2d(&t[1], t.get(2), stride, padding, 1, 1);
            let custom = |t: &[Tensor]| conv2d(&t[0], &t[1], t.get(2), stride, padding, [1, 1], 1);
            let inputs = [draw_normal(&x), draw_normal(&weight), draw_normal(&[11])];
            assert_eq!(custom(&inputs).unwrap().stride(), fallback(&inputs).stride());
            check_op(config, &inputs, custom, fallback);
        }
    });
}

#[test]
fn convolution_with_max_channels_matches_libtorch() {
    let (_stream, _one_thread) = (rng::fork(1), threads::limit_to_one());
    let fallback = |t: &[Tensor]| t[0].conv2d(&t[1], t.get(2), 1, 1, 1, 1);
    let custom = |t: &[Tensor]| conv2d(&t[0], &t[1], None, [1, 1], [1, 1], [1, 1], 1);
    check_op(
        "1 thread",
        &[draw_normal(&[16, 512, 7, 7]), draw_normal(&[512, 512, 3, 3])],
        custom,
        fallback,
    );
}

fn conv_relu_pool(
    t: &[Tensor],
    padding: [i64; 2],
    (kernel, pool): ([i64; 2], WindowOptions),
    fused: bool,
) -> Tensor {
    if fused {
        let conv = WindowOptions { stride: [1, 1], padding };
        return conv2d_relu_max_pool2d(&t[0], &t[1], t.get(2), conv, kernel, pool).unwrap();
    }
    let y = relu(&conv2d(&t[0], &t[1], t.get(2), [1, 1], padding, [1, 1], 1).unwrap()).unwrap();
    max_pool2d(&y, kernel, pool.stride, pool.padding).unwrap()
}

#[test]
fn fused_convolution_is_bit_identical_to_unfused() {
    for_each_config(|config| {
        for ((x, weight, padding), pool) in CONVS.into_iter().zip(POOLS.into_iter().cycle()) {
            let inputs = [draw_normal(&x), draw_normal(&weight), draw_normal(&weight[..1])];
            let fused = |t: &[Tensor]| conv_relu_pool(t, padding, pool, true);
            let steps = |t: &[Tensor]| conv_relu_pool(t, padding, pool, false);
            let actual = compute_derivatives(&fused, &inputs, Kind::Float, false);
            assert!(
                actual == compute_derivatives(&steps, &inputs, Kind::Float, false),
                "{config}, {x:?}"
            );
            // With many outputs, rounding changes some argmax in f64.
            if inputs[0].numel() < 1000 {
                check_op(config, &inputs, |t| Ok(fused(t)), steps);
            }
        }
    });
}

#[test]
fn non_finite_values_propagate_as_in_libtorch() {
    for_each_config(|config| {
        let target = Tensor::zeros([8], INT64_CPU);
        for value in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
            let x = draw_normal(&[1, 8, 4, 4]);
            let _ = x.view(-1).get(5).fill_(value);
            let rows = x.view([8, 16]);
            let pairs = [
                (relu(&x), x.relu()),
                (max_pool2d(&x, [2, 2], [2, 2], [0, 0]), x.max_pool2d_default(2)),
                (cross_entropy(&rows, &target), rows.cross_entropy_for_logits(&target)),
                (
                    layer_norm(&rows, &rows.get(1), &rows.get(2), 1e-5),
                    rows.layer_norm([16], Some(rows.get(1)), Some(rows.get(2)), 1e-5, false),
                ),
            ];
            for (i, (actual, expected)) in pairs.into_iter().enumerate() {
                assert!(
                    actual.unwrap().allclose(&expected, 1e-5, 1e-5, true),
                    "{config}, {value}, op {i}"
                );
            }
            assert!(!all_finite(&gelu(&x).unwrap()).unwrap());
        }
    });
}

#[test]
fn invalid_arguments_return_libtorch_errors() {
    let (rows, images) = (draw_normal(&[2, 3]), draw_normal(&[8, 2, 5, 5]));
    let errors = [
        (cross_entropy(&rows, &Tensor::from_slice(&[0_i64, 3])), "out of bounds"),
        (embedding(&rows, &Tensor::from_slice(&[-1_i64])), "out of range"),
        (layer_norm(&rows, &draw_normal(&[2]), &draw_normal(&[2]), 1e-5), "normalized_shape"),
        (
            conv2d(&images, &draw_normal(&[8, 3, 3, 3]), None, [1, 1], [0, 0], [1, 1], 1),
            "to have 3 channels",
        ),
        (max_pool2d(&images, [6, 6], [6, 6], [0, 0]), "too small"),
        (causal_self_attention(&draw_normal(&[1, 2, 10]), 2, 0.0), "got [1, 2, 10]"),
    ];
    for (result, expected) in errors {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn backward_rejects_in_place_modification_and_second_pass() {
    let (mut x, weight) = (draw_normal(&[2, 3]), draw_normal(&[3, 3]).set_requires_grad(true));
    let backward = |y: &Tensor| crate::autograd::backward(&y.sum(None), 1.0, &[&weight], false);
    let y = linear(&x, &weight, None).unwrap();
    backward(&y).unwrap();
    assert!(backward(&y).unwrap_err().to_string().contains("a second time"));
    let y = linear(&x, &weight, None).unwrap();
    x += 1;
    assert!(backward(&y).unwrap_err().to_string().contains("modified by an inplace operation"));
    // A frozen layer does not need its input again.
    let mut intermediate = linear(&x, &weight, None).unwrap();
    intermediate += linear(&intermediate, &weight.detach(), None).unwrap();
    backward(&intermediate).unwrap();
}
