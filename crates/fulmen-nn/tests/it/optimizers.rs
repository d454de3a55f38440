use anyhow::Result;
use fulmen_nn::optim::*;
use fulmen_nn::weights::RawTensor;
use fulmen_nn::{Linear, Module, ModuleExt, Param, State};
use serde::Deserialize;
use serde_json::{Value, from_value, json};
use tch::Tensor;
use tch::kind::FLOAT_CPU;

use crate::{assert_close, assert_fails_with, cases, ones};

const STEPS: i64 = 10;

#[derive(Debug, Deserialize)]
struct Case {
    name: String,
    options: Value,
    clip: Option<String>,
    r#final: Vec<f32>,
}

#[derive(Module)]
struct TestModel {
    kernel: Param,
    intermittent: Param,
    late: Param,
}

impl TestModel {
    fn new() -> Self {
        let line = |from, to, count| Tensor::linspace(from, to, count, FLOAT_CPU);
        Self {
            kernel: Param::new(line(-1.0, 1.0, 24).view([2, 3, 2, 2])),
            intermittent: Param::new(line(0.5, 2.0, 19)),
            late: Param::new(line(-2.0, 1.0, 3)),
        }
    }

    fn make_channels_last(&self) {
        let values = self.kernel.detach().permute([0, 2, 3, 1]).contiguous().permute([0, 3, 1, 2]);
        self.kernel.shallow_clone().set_data(&values);
    }

    fn flatten_parameters(&self) -> Tensor {
        Tensor::cat(&self.parameters().iter().map(|p| p.flatten(0, -1)).collect::<Vec<_>>(), 0)
    }

    /// The steps of the oracle's `optimizer_case`.
    fn run(&self, case: &Case, optimizer: &mut dyn Optimizer, steps: std::ops::Range<i64>) {
        for step in steps {
            if step == 4 {
                let group = ParamGroup::new([self.late.tie()], 0.03).weight_decay(0.5);
                optimizer.add_param_group(group).unwrap();
            }
            let used = [true, step % 2 == 1, step >= 4];
            for (param, _) in self.parameters().iter().zip(used).filter(|(_, used)| *used) {
                (&**param * (step + 1)).sin().mean(None).backward();
            }
            match case.clip.as_deref() {
                Some("norm") => gradients::clip_by_norm(optimizer, 0.9).unwrap(),
                Some(_) => gradients::clip_by_value(optimizer, 0.1).unwrap(),
                None => {}
            }
            optimizer.step().unwrap();
            optimizer.zero_grad();
        }
    }

    fn build_optimizer(&self, name: &str, options: &Value) -> Result<Box<dyn Optimizer>> {
        let (params, options) = ([self.kernel.tie(), self.intermittent.tie()], options.clone());
        Ok(match name {
            "SGD" => Box::new(Sgd::with_config(params, &from_value(options)?)?),
            "Adam" => Box::new(Adam::with_config(params, &from_value(options)?)?),
            "RMSprop" => Box::new(RMSprop::with_config(params, &from_value(options)?)?),
            "Adagrad" => Box::new(Adagrad::with_config(params, &from_value(options)?)?),
            "Adadelta" => Box::new(Adadelta::with_config(params, &from_value(options)?)?),
            _ => Box::new(AdamW::with_config(params, &from_value(options)?)?),
        })
    }
}

fn create_case(case: &Case) -> (TestModel, Box<dyn Optimizer>) {
    let model = TestModel::new();
    let optimizer = model.build_optimizer(&case.name, &case.options).unwrap();
    (model, optimizer)
}

/// Simulates a save and load, which returns equal values in contiguous tensors.
fn round_trip(state: &State) -> State {
    let copy = |tensor| RawTensor::from_tensor(tensor).unwrap().to_tensor().unwrap();
    let tensors = state.tensors().iter().map(|(key, tensor)| (key.clone(), copy(tensor)));
    State::from_parts(state.values().clone(), tensors.collect())
}

#[test]
fn updates_match_pytorch_across_layout_changes() {
    for case in cases::<Case>("optimizers.jsonl") {
        for change_at in [0, 5, STEPS] {
            let (model, mut optimizer) = create_case(&case);
            model.run(&case, &mut *optimizer, 0..change_at);
            model.make_channels_last();
            model.run(&case, &mut *optimizer, change_at..STEPS);
            assert_close(
                &model.flatten_parameters(),
                &Tensor::from_slice(&case.r#final),
                &format!("{case:?}"),
            );
        }
    }
}

#[test]
fn resume_is_bit_exact_and_does_not_modify_saved_state() {
    for case in cases::<Case>("optimizers.jsonl") {
        for stop in 0..STEPS {
            let (model, mut optimizer) = create_case(&case);
            model.make_channels_last();
            model.run(&case, &mut *optimizer, 0..stop);
            let state = round_trip(&optimizer.state_dict(&model).unwrap());
            let weights = round_trip(&State::from_parts(Default::default(), model.weights()));
            model.run(&case, &mut *optimizer, stop..STEPS);

            let (resumed, mut optimizer) = create_case(&case);
            resumed.make_channels_last();
            for _ in 0..2 {
                resumed.load_weights(weights.tensors()).unwrap();
                optimizer.load_state_dict(&state, &resumed).unwrap();
                resumed.run(&case, &mut *optimizer, stop..STEPS);
                assert!(
                    resumed.flatten_parameters().equal(&model.flatten_parameters()),
                    "{case:?} from step {stop}"
                );
            }
        }
    }
}

#[test]
fn duplicate_parameter_is_deduplicated_or_rejected() {
    let weight = Param::new(ones(&[1]));
    let mut sgd = Sgd::new([weight.tie(), weight.tie()], 1.0);
    weight.sum(None).backward();
    sgd.step().unwrap();
    assert_eq!(weight.double_value(&[0]), 0.0);

    let again = ParamGroup::new([weight.tie()], 1.0);
    assert_fails_with(sgd.add_param_group(again.clone()), "one group only");
    assert_eq!(sgd.groups().len(), 1);
    sgd.groups_mut().push(again);
    assert_fails_with(sgd.step(), "one group only");
    assert_eq!(weight.double_value(&[0]), 0.0);
}

#[test]
fn invalid_options_are_rejected_by_name() {
    for (name, options, message) in [
        ("SGD", json!({"lr": -1.0}), "SGD: `lr` must be 0 or more"),
        ("SGD", json!({"nesterov": true}), "`nesterov` needs a `momentum`"),
        ("Adam", json!({"betas": [0.9, 1.0]}), "`betas[1]` must be at least 0 and below 1"),
        ("AdamW", json!({"weight_decay": -0.1}), "AdamW: `weight_decay`"),
        ("RMSprop", json!({"alpha": 1.5}), "RMSprop: `alpha` must be between 0 and 1"),
        ("Adagrad", json!({"lr_decay": -1.0}), "Adagrad: `lr_decay`"),
        ("Adadelta", json!({"eps": -1.0}), "Adadelta: `eps`"),
        ("AdamW", json!({"momentum": 0.9}), "unknown field `momentum`"),
    ] {
        assert_fails_with(TestModel::new().build_optimizer(name, &options), message);
    }
    assert_fails_with(Adam::new(TestModel::new().parameters(), f64::NAN).step(), "`lr`");
    assert_fails_with(Adam::new([], 0.1).step(), "has no parameters");
    let mut sgd = Sgd::new(TestModel::new().parameters(), 0.1);
    let group = ParamGroup::new(TestModel::new().parameters(), 0.1).betas((0.5, 0.5));
    assert_fails_with(sgd.add_param_group(group), "only Adam supports");
}

#[test]
fn mismatched_state_is_rejected() {
    let linear = Linear::new(2, 2);
    let mut adam = Adam::new(linear.parameters(), 0.1);
    linear.forward(&ones(&[1, 2])).sum(None).backward();
    adam.step().unwrap();
    assert_fails_with(adam.state_dict(&TestModel::new()), "is not in `TestModel`");
    let state = adam.state_dict(&linear).unwrap();
    assert_fails_with(adam.load_state_dict(&state, &Linear::new(3, 2)), "does not fit `weight`");
    assert_fails_with(adam.load_state_dict(&state, &Linear::no_bias(2, 2)), "trains `bias`");
    assert_eq!(adam.groups()[0].params[0].id(), linear.weight.id());
    let mut sgd = Sgd::new(linear.parameters(), 0.1);
    assert_fails_with(sgd.load_state_dict(&state, &linear), "Adam's, but the optimizer is SGD");
}

#[test]
fn settings_ignore_later_lr_changes() {
    let mut adam = AdamW::new(TestModel::new().parameters(), 0.1).betas((0.5, 0.6));
    adam.groups_mut()[0].lr = 0.2;
    assert_eq!(adam.settings().get::<f64>("lr").unwrap(), 0.1);
    assert_eq!(adam.settings().get::<[f64; 2]>("betas").unwrap(), [0.5, 0.6]);
}

#[test]
fn gradients_can_be_scaled_and_searched_for_non_finite_values() {
    let model = TestModel::new();
    let sgd = Sgd::new(model.parameters(), 0.1);
    assert!(gradients::norm(&sgd).unwrap().is_none());
    (model.kernel.sum(None) + model.late.sum(None) * 1e30).backward();
    assert!(gradients::first_non_finite(&sgd).unwrap().is_none());
    gradients::scale(&sgd, 1e10).unwrap();
    assert_eq!(model.kernel.grad().unwrap().max().double_value(&[]), 1e10);
    assert_eq!(gradients::first_non_finite(&sgd).unwrap().unwrap().id(), model.late.id());
}
