use std::collections::{BTreeMap, BTreeSet};

use fulmen_nn::functional::{causal_attention, cross_entropy};
use fulmen_nn::*;
use fulmen_sys::rng::manual_seed;
use tch::Tensor;

use crate::{assert_close, catch_panic_message, fixture, ones};

const SEED: u64 = 7;

#[derive(Module)]
struct Function(fn(&Tensor) -> Tensor);

#[forward]
impl Function {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.0(x)
    }
}

fn build(name: &str) -> Box<dyn Module> {
    manual_seed(SEED);
    match name {
        "linear" => Box::new(Linear::new(7, 5)),
        "linear_no_bias" => Box::new(Linear::no_bias(6, 4)),
        "conv" => Box::new(Conv2d::new(3, 4, 3).padding(1)),
        "conv_strided" => {
            Box::new(Conv2d::no_bias(2, 3, [3, 2]).stride([2, 1]).padding([0, 1]).dilation(2))
        }
        "conv_grouped" => Box::new(Conv2d::grouped(4, 6, 2, 2, true)),
        "max_pool" => Box::new(MaxPool2d::new(2)),
        "max_pool_padded" => Box::new(MaxPool2d::new(3).stride(2).padding(1)),
        "adaptive_avg_pool" => Box::new(AdaptiveAvgPool2d::new([2, 1])),
        "relu" => Box::new(ReLU::new()),
        "leaky_relu" => Box::new(LeakyReLU::new(0.2)),
        "gelu" => Box::new(GELU::new()),
        "gelu_tanh" => Box::new(GELU::tanh()),
        "sigmoid" => Box::new(Sigmoid::new()),
        "silu" => Box::new(SiLU::new()),
        "tanh" => Box::new(Tanh::new()),
        "dropout" => Box::new(Dropout::new(0.4)),
        "flatten" => Box::new(Flatten::new()),
        "embedding" => Box::new(Embedding::new(6, 5)),
        "layer_norm" => Box::new(LayerNorm::new(6).eps(1e-2)),
        "batch_norm_1d" => Box::new(BatchNorm1d::new(3)),
        "batch_norm_2d" => Box::new(BatchNorm2d::new(2).eps(1e-2).momentum(0.3)),
        "sequential" => Box::new(
            Sequential::new().then(Linear::new(3, 4)).then(Tanh::new()).then(Linear::new(4, 2)),
        ),
        "causal_attention" => {
            Box::new(Function(|x| causal_attention(&x.get(0), &x.get(1), &x.get(2), 0.0)))
        }
        "cross_entropy" => {
            Box::new(Function(|x| cross_entropy(x, &Tensor::from_slice(&[2i64, 0, -100, 1]))))
        }
        _ => panic!("the fixture has an unknown layer, {name}"),
    }
}

/// Calls `check` with each newly built layer and its expected tensors from PyTorch.
fn for_each_layer(check: impl Fn(&str, &dyn Module, &BTreeMap<String, Tensor>)) {
    let tensors = weights::read(&fixture("layers.safetensors")).unwrap();
    let all = State::from_parts(BTreeMap::new(), tensors);
    let names: BTreeSet<_> = all.tensors().keys().map(|k| k.split_once('/').unwrap().0).collect();
    assert_eq!(names.len(), 24);
    for name in names {
        check(name, &*build(name), all.child(name).tensors());
    }
}

#[test]
fn names_and_initial_weights_match_pytorch() {
    for_each_layer(|name, layer, pytorch| {
        let expected: Vec<_> = pytorch.keys().filter_map(|k| k.strip_prefix("initial.")).collect();
        assert_eq!(layer.weights().keys().collect::<Vec<_>>(), expected, "{name}");
        for (key, weight) in layer.weights() {
            let expected = &pytorch[&format!("initial.{key}")];
            // The rounding of libtorch's samplers depends on the instruction set.
            assert!(weight.allclose(expected, 0.0, 2e-7, false), "{name}.{key}");
        }
    });
}

#[test]
fn outputs_gradients_and_statistics_match_pytorch() {
    for_each_layer(|name, layer, pytorch| {
        let check = |key: &str, actual: &Tensor| {
            assert_close(actual, &pytorch[key], &format!("{name}: {key}"));
        };
        let x = pytorch["x"].copy().set_requires_grad(pytorch.contains_key("grad.x"));
        manual_seed(SEED);
        let y = layer.forward_tensors(&[&x]).unwrap();
        // The dropout mask depends on the processor vendor.
        if name != "dropout" {
            check("y", &y);
            (y * &pytorch["grad_y"]).sum(None).backward();
            if x.requires_grad() {
                check("grad.x", &x.grad());
            }
        }
        for (key, param) in layer.named_parameters() {
            check(&format!("grad.{key}"), &param.grad().unwrap());
        }
        layer.eval();
        check("y_eval", &layer.forward_tensors(&[&x]).unwrap());
        layer.weights().iter().for_each(|(key, weight)| check(&format!("after.{key}"), weight));
    });
}

#[test]
fn dropout_zeroes_fraction_p_and_rescales() {
    manual_seed(1);
    let y = Dropout::new(0.75).forward(&ones(&[10_000]));
    let count = |value: f64| y.eq(value).sum(None).int64_value(&[]);
    assert_eq!(count(0.0) + count(4.0), 10_000);
    assert!((7_300..7_700).contains(&count(0.0)));
}

#[test]
fn built_in_layers_are_probeable_and_not_zero_sized() {
    for_each_layer(|name, layer, _| {
        assert!(layer.is_probeable() && size_of_val(layer) > 0, "{name}")
    });
    assert_eq!(build("conv").tags(), ["conv"]);
    assert_eq!(build("batch_norm_2d").tags(), ["norm", "batch_norm"]);
}

#[test]
fn shape_error_panics_without_cpp_backtrace() {
    let linear = catch_panic_message(|| Linear::new(3, 2).forward(&ones(&[4, 5])));
    assert!(linear.contains("4x5 and 3x2"), "{linear}");
    let norm = catch_panic_message(|| LayerNorm::new(3).forward(&ones(&[4, 5])));
    assert!(norm.starts_with("Given normalized_shape=[3]") && !norm.contains("frame #"), "{norm}");
}

#[test]
fn batch_norm_rejects_one_value_per_channel() {
    let norm = BatchNorm1d::new(3);
    assert!(catch_panic_message(|| norm.forward(&ones(&[1, 3]))).contains("drop_last"));
    assert!(norm.running_var.equal(&ones(&[3])));
    norm.eval();
    assert_eq!(norm.forward(&ones(&[1, 3])).size(), [1, 3]);
    assert!(catch_panic_message(|| BatchNorm2d::new(3).forward(&ones(&[2, 3]))).contains("height"));
}
