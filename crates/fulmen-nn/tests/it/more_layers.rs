//! The cases of `oracles/layer_fixtures.py`.

use std::collections::{BTreeMap, BTreeSet};

use fulmen_nn::init::{self, Fan};
use fulmen_nn::loss::*;
use fulmen_nn::*;
use fulmen_sys::rng::manual_seed;
use tch::kind::FLOAT_CPU;
use tch::{Kind, Tensor};

use crate::{assert_close, catch_panic_message, fixture, ones};

type Call<M> = Box<dyn Fn(&M, &Tensor) -> Tensor>;

/// Adapts a module of any signature to one input and one output.
#[derive(Module)]
struct Adapter<M: Module> {
    inner: M,
    #[module(skip)]
    call: Call<M>,
}

#[forward]
impl<M: Module> Adapter<M> {
    fn forward(&self, x: &Tensor) -> Tensor {
        (self.call)(&self.inner, x)
    }
}

fn adapt_module<M: Module>(
    inner: M,
    call: impl Fn(&M, &Tensor) -> Tensor + 'static,
) -> Box<dyn Module> {
    Box::new(Adapter { inner, call: Box::new(call) })
}

fn bind_target(loss: impl Module, target: Tensor) -> Box<dyn Module> {
    adapt_module(loss, move |loss, x| loss.forward_tensors(&[x, &target]).unwrap())
}

fn build_initialised(rows: i64, initialise: impl Fn(&Tensor)) -> Box<dyn Module> {
    let layer = Conv1d::no_bias(2, rows, 2);
    initialise(&layer.weight);
    Box::new(layer)
}

fn concat_flat(parts: impl IntoIterator<Item = Tensor>) -> Tensor {
    let flat = parts.into_iter().map(|part| part.flatten(0, -1));
    Tensor::cat(&[ones(&[0])].into_iter().chain(flat).collect::<Vec<_>>(), 0)
}

fn create_i64_tensor(values: &[i64]) -> Tensor {
    Tensor::from_slice(values)
}

fn create_padding_mask() -> Tensor {
    Tensor::from_slice2(&[[false, false, true], [false; 3]])
}

fn create_ramp() -> Tensor {
    Tensor::linspace(0.05, 0.95, 12, FLOAT_CPU).view([4, 3])
}

fn build_simple_layer(name: &str) -> Option<Box<dyn Module>> {
    Some(match name {
        "conv1d" => Box::new(Conv1d::grouped(4, 2, 3, 2, true).stride(2).padding(1).dilation(2)),
        "conv3d" => Box::new(Conv3d::no_bias(2, 2, [1, 2, 2]).padding([1, 0, 0])),
        "conv_transpose1d" => Box::new(ConvTranspose1d::grouped(2, 6, 2, 2, true).stride(2)),
        "conv_transpose2d" => {
            Box::new(ConvTranspose2d::new(2, 3, 3).stride(2).padding(1).output_padding([1, 0]))
        }
        "conv_transpose3d" => Box::new(ConvTranspose3d::new(1, 2, 2).dilation(2)),
        "max_pool1d" => Box::new(MaxPool1d::new(3).stride(2).padding(1)),
        "max_pool3d" => Box::new(MaxPool3d::new(2)),
        "avg_pool1d" => Box::new(AvgPool1d::new(2)),
        "avg_pool2d" => Box::new(AvgPool2d::new(3).stride(2).padding(1)),
        "avg_pool3d" => Box::new(AvgPool3d::new([1, 2, 2])),
        "adaptive_avg_pool1d" => Box::new(AdaptiveAvgPool1d::new(2)),
        "adaptive_avg_pool3d" => Box::new(AdaptiveAvgPool3d::new([1, 2, 1])),
        "adaptive_max_pool1d" => Box::new(AdaptiveMaxPool1d::new(2)),
        "adaptive_max_pool2d" => Box::new(AdaptiveMaxPool2d::new(2)),
        "adaptive_max_pool3d" => Box::new(AdaptiveMaxPool3d::new(1)),
        "batch_norm3d" => Box::new(BatchNorm3d::new(2)),
        "group_norm" => Box::new(GroupNorm::new(2, 4).eps(1e-2)),
        "instance_norm" => Box::new(GroupNorm::new(2, 2)),
        "rms_norm" => Box::new(RMSNorm::new(5)),
        "rms_norm_eps" => Box::new(RMSNorm::new(5).eps(0.1)),
        "embedding" => Box::new(Embedding::new(6, 2).padding_idx(-1)),
        "activations" => adapt_module(Identity::new(), |identity, x| {
            let layers: [&dyn Module; 8] = [
                &ELU::new(),
                &SELU::new(),
                &ReLU6::new(),
                &Hardsigmoid::new(),
                &Hardswish::new(),
                &Softplus::new(),
                &Mish::new(),
                identity,
            ];
            concat_flat(layers.map(|layer| layer.forward_tensors(&[&(x * 5)]).unwrap()))
        }),
        "prelu" => Box::new(PReLU::new(3)),
        "softmax" => Box::new(Softmax::new(0)),
        "log_softmax" => Box::new(LogSoftmax::new(-1)),
        "glu" => Box::new(GLU::new(1)),
        "uniform_" => build_initialised(3, |w| init::uniform_(w, -0.2, 0.5)),
        "normal_" => build_initialised(3, |w| init::normal_(w, 0.1, 0.2)),
        "xavier_uniform_" => build_initialised(3, |w| init::xavier_uniform_(w, 0.5)),
        "xavier_normal_" => build_initialised(3, |w| init::xavier_normal_(w, 0.5)),
        "kaiming_uniform_" => build_initialised(3, |w| init::kaiming_uniform_(w, 2.0, Fan::In)),
        "kaiming_normal_" => build_initialised(3, |w| init::kaiming_normal_(w, 0.0, Fan::Out)),
        "orthogonal_wide" => build_initialised(3, |w| init::orthogonal_(w, 0.5)),
        "orthogonal_tall" => build_initialised(5, |w| init::orthogonal_(w, 0.5)),
        _ => return None,
    })
}

fn build_sequence_layer(name: &str) -> Option<Box<dyn Module>> {
    let lengths = name.ends_with("padded").then(|| create_i64_tensor(&[1, 3, 2]));
    let lstm = |options, lengths: Option<Tensor>| {
        adapt_module(LSTM::with_options(3, 2, options), move |lstm, x| {
            let (y, (h, c)) =
                lstm.forward(x, Some(&lstm.forward(x, None, None).1), lengths.as_ref());
            concat_flat([y, h, c])
        })
    };
    let gru = |options, lengths: Option<Tensor>| {
        adapt_module(GRU::with_options(3, 2, options), move |gru, x| {
            concat_flat(<[_; 2]>::from(gru.forward(
                x,
                Some(&gru.forward(x, None, None).1),
                lengths.as_ref(),
            )))
        })
    };
    let recurrent = RecurrentOptions::new();
    let transformer = TransformerOptions::new(4, 2).dim_feedforward(6).dropout(0.0);
    Some(match name {
        "lstm" => lstm(recurrent, lengths),
        "lstm_padded" => lstm(recurrent.num_layers(2).bidirectional(true), lengths),
        "gru" => gru(recurrent.num_layers(2).bias(false), lengths),
        "gru_padded" => gru(recurrent.bidirectional(true), lengths),
        "self_attention" => adapt_module(MultiheadAttention::no_bias(4, 2), |f, x| {
            f.forward(x, x, x, Mask::causal())
        }),
        "cross_attention" => adapt_module(MultiheadAttention::new(4, 2), |f, x| {
            let (pairs, padding) =
                (Tensor::linspace(-1, 1, 24, FLOAT_CPU).view([4, 2, 3]), create_padding_mask());
            let mask = Mask::none().pairs(&pairs).key_padding(&padding);
            let (query, key) = (x.get(0).narrow(1, 0, 2), x.get(1));
            concat_flat([
                f.forward(&query, &key, &x.get(2), mask),
                f.attention_weights(&query, &key, mask),
            ])
        }),
        "encoder_layer" => adapt_module(TransformerEncoderLayer::new(transformer), |f, x| {
            f.forward(x, Mask::none().pairs(&ones(&[3, 3]).tril(-1).to_kind(Kind::Bool)))
        }),
        "encoder" => adapt_module(
            TransformerEncoder::new(transformer.gelu().norm_first(true), 2).norm(LayerNorm::new(4)),
            |f, x| f.forward(x, Mask::causal().key_padding(&create_padding_mask())),
        ),
        "decoder" => {
            adapt_module(TransformerDecoder::new(transformer.layer_norm_eps(1e-2), 1), |f, x| {
                f.forward(
                    &x.get(0),
                    &x.get(1),
                    Mask::causal(),
                    Mask::none().key_padding(&create_padding_mask()),
                )
            })
        }
        _ => return None,
    })
}

fn build_loss(name: &str) -> Option<Box<dyn Module>> {
    let (labels, weights) =
        (create_i64_tensor(&[2, 0, 1, 1]), Tensor::from_slice(&[0.5, 2.0, 3.0]));
    Some(match name {
        "cross_entropy" => bind_target(
            CrossEntropyLoss::new().weight(&weights).ignore_index(0).label_smoothing(0.2),
            labels,
        ),
        "cross_entropy_soft" => bind_target(
            CrossEntropyLoss::new().reduction(Reduction::None),
            create_ramp().softmax(1, None),
        ),
        "nll" => bind_target(
            NLLLoss::new().weight(&weights).ignore_index(2).reduction(Reduction::Sum),
            labels,
        ),
        "bce_with_logits" => bind_target(
            BCEWithLogitsLoss::new().weight(&create_ramp()).pos_weight(&weights),
            create_ramp().gt(0.5),
        ),
        "bce" => adapt_module(BCELoss::new().weight(&weights), |f, x| {
            f.forward(&x.sigmoid(), &create_ramp())
        }),
        "mse" => bind_target(MSELoss::new(), create_ramp()),
        "l1" => bind_target(L1Loss::new().reduction(Reduction::Sum), create_ramp()),
        "huber" => bind_target(HuberLoss::new().delta(0.5), create_ramp()),
        "smooth_l1" => bind_target(SmoothL1Loss::new().beta(0.5), create_ramp()),
        "kl_div" => bind_target(KLDivLoss::new(), create_ramp()),
        "kl_div_log" => {
            bind_target(KLDivLoss::new().log_target(true).reduction(Reduction::None), create_ramp())
        }
        "cosine_embedding" => adapt_module(CosineEmbeddingLoss::new().margin(-0.9), |f, x| {
            f.forward(&x.get(0), &x.get(1), &create_i64_tensor(&[1, -1]))
        }),
        "triplet_margin" => {
            adapt_module(TripletMarginLoss::new().margin(2.0).p(1.0).swap(true), |f, x| {
                f.forward(&x.get(0), &x.get(1), &x.get(2))
            })
        }
        "ctc" => adapt_module(CTCLoss::new().blank(2).zero_infinity(true), |f, x| {
            let targets = create_i64_tensor(&[0, 1, 1, 1]).view([2, 2]);
            f.forward(
                &x.log_softmax(2, None),
                &targets,
                &create_i64_tensor(&[4, 2]),
                &create_i64_tensor(&[2, 2]),
            )
        }),
        _ => return None,
    })
}

#[test]
fn layers_and_losses_match_pytorch() {
    let file = weights::read(&fixture("more_layers.safetensors")).unwrap();
    let cases: BTreeSet<_> = file.keys().filter_map(|key| key.strip_suffix("/x")).collect();
    assert_eq!(cases.len(), 57);
    for case in cases {
        manual_seed(7);
        let layer = build_simple_layer(case)
            .or_else(|| build_sequence_layer(case))
            .or_else(|| build_loss(case))
            .unwrap();
        let pytorch = |key: &str| &file[&format!("{case}/{key}")];
        let check = |key: &str, actual: Tensor| {
            // The tolerance allows for different summation orders.
            assert_eq!(actual.size(), pytorch(key).size(), "{case}: {key}");
            assert!(
                actual.allclose(pytorch(key), 1e-4, 1e-5, false),
                "{case}: {key}:\n{actual}\n{}",
                pytorch(key)
            );
        };
        let names: Vec<_> =
            layer.weights().iter().map(|(k, v)| format!("{k}{:?}", v.size())).collect();
        assert_eq!(
            names.join(" "),
            String::from_utf8(pytorch("names").try_into().unwrap()).unwrap()
        );
        check("initial", concat_flat(layer.weights().into_values()));

        let x = pytorch("x").copy().set_requires_grad(pytorch("x").is_floating_point());
        let y = layer.forward_tensors(&[&x]).unwrap();
        (&y * pytorch("grad_y")).sum(None).backward();
        check("y", y);
        let mut grads: BTreeMap<_, _> = layer
            .named_parameters()
            .into_iter()
            .map(|(name, p)| (name, p.grad().unwrap()))
            .collect();
        grads.extend(x.requires_grad().then(|| ("x".to_owned(), x.grad())));
        check("grad", concat_flat(grads.into_values()));
        layer.eval();
        check("y_eval", layer.forward_tensors(&[&x]).unwrap());
        check("after", concat_flat(layer.weights().into_values()));
    }
}

#[test]
fn dropout_is_active_only_in_training() {
    let lstm = LSTM::with_options(8, 8, RecurrentOptions::new().num_layers(2).dropout(0.5));
    let layers = [
        adapt_module(lstm, |lstm, x| lstm.forward(x, None, None).0),
        adapt_module(MultiheadAttention::new(8, 2).dropout(0.5), |f, x| {
            f.forward(x, x, x, Mask::none())
        }),
        adapt_module(TransformerEncoderLayer::new(TransformerOptions::new(8, 2)), |f, x| {
            f.forward(x, Mask::none())
        }),
        Box::new(Dropout2d::new(0.5)),
    ];
    manual_seed(1);
    let x = Tensor::randn([8, 8, 8], FLOAT_CPU);
    for layer in layers {
        let is_deterministic =
            || layer.forward_tensors(&[&x]).unwrap().equal(&layer.forward_tensors(&[&x]).unwrap());
        assert!(!is_deterministic());
        layer.eval();
        assert!(is_deterministic());
    }
    let y = Dropout2d::new(0.5).forward(&ones(&[8, 8, 2, 2]));
    assert!(
        y.amin([2, 3], false).equal(&y.amax([2, 3], false)),
        "expected whole channels to be dropped"
    );
}

#[test]
fn truncated_normal_has_expected_bounds_and_mean() {
    manual_seed(1);
    let values = Param::new(ones(&[100_000]));
    init::trunc_normal_(&values, 1.0, 0.5, 1.0, 2.0);
    let [low, mean, high] =
        [values.min(), values.mean(None), values.max()].map(|t| t.double_value(&[]));
    assert!(low >= 1.0 && high <= 2.0 && high > 1.99);
    // The mean of a standard normal between 0 and 2 is (φ(0) - φ(2)) / (Φ(2) - Φ(0)) = 0.7228.
    assert!((mean - (1.0 + 0.5 * 0.7228)).abs() < 3e-3, "{mean}");
}

#[test]
fn mean_loss_times_total_weight_equals_sum() {
    let labels = create_i64_tensor(&[2, -100, 1, 1]);
    let loss = || CrossEntropyLoss::new().weight(&Tensor::from_slice(&[0.5, 2.0, 3.0]));
    let sum = loss().reduction(Reduction::Sum).forward(&create_ramp(), &labels);
    assert_close(
        &(loss().forward(&create_ramp(), &labels) * loss().total_weight(&labels)),
        &sum,
        "sum",
    );
    assert_eq!(NLLLoss::new().total_weight(&labels), 3.0);
}

#[test]
fn invalid_shapes_and_masks_are_rejected() {
    let (x, gru, attention) = (ones(&[2, 3, 4]), GRU::new(4, 5), MultiheadAttention::new(4, 2));
    let attend = |mask: Tensor| {
        catch_panic_message(|| attention.forward(&x, &x, &x, Mask::none().key_padding(&mask)))
    };
    for (message, part) in [
        (
            catch_panic_message(|| MSELoss::new().forward(&ones(&[4, 1]), &ones(&[4]))),
            "reshape one",
        ),
        (catch_panic_message(|| gru.forward(&ones(&[2, 3, 9]), None, None)), "[batch, time, 4]"),
        (
            catch_panic_message(|| gru.forward(&x, Some(&ones(&[2, 1, 5])), None)),
            "must be [1, 2, 5]",
        ),
        (
            catch_panic_message(|| gru.forward(&x, None, Some(&create_i64_tensor(&[4, 1])))),
            "from 1 to 3",
        ),
        (attend(create_padding_mask().to_kind(Kind::Int64)), "`true` masks"),
        (attend(create_padding_mask().tr()), "must be [2, 3]"),
    ] {
        assert!(message.contains(part), "{message}");
    }
}
