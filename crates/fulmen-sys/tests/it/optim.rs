use crate::{assert_close, create_leaf, draw_normal};
use fulmen_sys::optim::{AdamStep, SgdStep, fused_adam, fused_sgd};
use fulmen_sys::{autograd, rng};
use tch::{Kind, Tensor};

const ADAM: AdamStep = AdamStep {
    lr: 0.01,
    beta1: 0.8,
    beta2: 0.9,
    eps: 1e-6,
    weight_decay: 0.1,
    decoupled: false,
    maximize: false,
};

const SGD: SgdStep = SgdStep {
    lr: 0.5,
    momentum: 0.5,
    dampening: 0.0,
    weight_decay: 0.0,
    nesterov: false,
    maximize: false,
    first_step: true,
};

/// f64 parameters use libtorch's kernel, so each call compares the custom f32 kernel with it.
#[test]
fn adam_f32_matches_f64() {
    let _stream = rng::fork(1);
    for (variant, size) in (0..8).zip([1, 7, 64, 100, 1001, 33, 70_001, 9]) {
        let settings = AdamStep { decoupled: variant & 1 > 0, maximize: variant & 2 > 0, ..ADAM };
        let to_f64_and_f32 = |t: Tensor| [t.to_kind(Kind::Double), t];
        let params = to_f64_and_f32(draw_normal(&[3, size]));
        let [means, squares, maxima] = [0; 3].map(|_| to_f64_and_f32(params[1].zeros_like()));
        let maxima = &maxima.each_ref()[..if variant & 4 > 0 { 2 } else { 0 }];
        for step in 1..=5 {
            let grads = to_f64_and_f32(if step == 3 {
                draw_normal(&[size, 3]).tr()
            } else {
                draw_normal(&[3, size])
            });
            let [p, g, m, v] = [&params, &grads, &means, &squares].map(<[Tensor; 2]>::each_ref);
            fused_adam(&p, &g, &m, &v, maxima, &[step; 2], &settings).unwrap();
        }
        for [expected, actual] in [&params, &means, &squares] {
            assert_close(actual, expected, 1e-5, &format!("variant {variant}"));
        }
    }
}

#[test]
fn sgd_accepts_any_gradient_layout() {
    let (param, grad) = (draw_normal(&[3, 5]), draw_normal(&[5, 3]).tr());
    let (expected, buffer) = (&param - &grad * 1.25, param.zeros_like());
    fused_sgd(&[&param], &[&grad], &[&buffer], &SGD).unwrap();
    fused_sgd(&[&param], &[&grad], &[&buffer], &SgdStep { first_step: false, ..SGD }).unwrap();
    assert_close(&param, &expected, 1e-6, "two steps with momentum");
}

#[test]
fn mismatched_state_or_gradient_shape_is_rejected() {
    let [param, matching, short] = [[40], [40], [3]].map(|size| draw_normal(&size));
    assert!(fused_sgd(&[&param], &[&short], &[&matching], &SGD).is_err());
    assert!(fused_sgd(&[&param], &[&matching], &[], &SGD).is_err());
    assert!(
        fused_adam(&[&param], &[&matching], &[&short], &[&matching], &[], &[1], &ADAM).is_err()
    );
}

#[test]
fn step_invalidates_graphs_that_saved_parameters() {
    let param = create_leaf(&[3]);
    let loss = param.square().sum(Kind::Float);
    let [grad, mean, square] = [0; 3].map(|_| param.detach().ones_like());
    fused_adam(&[&param], &[&grad], &[&mean], &[&square], &[], &[1], &ADAM).unwrap();
    let error = autograd::backward(&loss, 1.0, &[&param], false).unwrap_err().to_string();
    assert!(error.contains("modified by an inplace operation"), "{error}");
}

#[test]
fn sgd_updates_every_half_precision_weight() {
    for kind in [Kind::Half, Kind::BFloat16] {
        let [param, grad, buffer] =
            [4.0, 1.0, 2.0].map(|value| Tensor::full([70], value, (kind, tch::Device::Cpu)));
        fused_sgd(&[&param], &[&grad], &[&buffer], &SgdStep { first_step: false, ..SGD }).unwrap();
        assert_eq!([&param, &buffer], [&param.full_like(3), &param.full_like(2)]);
    }
}
