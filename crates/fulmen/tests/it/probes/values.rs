//! The tensors that a probe's function receives, and the isolation of training from probes.

use super::{Minimize, make_diagonal_linear, make_recording_probe, make_row_loader};
use crate::support::*;
use fulmen::Hook;
use fulmen::prelude::*;
use fulmen::probes::{Direction, Probe, Selector, Subject};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

#[derive(Module)]
struct Gate {
    mix: nn::Linear,
}

#[fulmen::forward]
impl Gate {
    fn forward(&self, a: &Tensor, b: &Tensor) -> (Tensor, Tensor) {
        let gate = self.mix.forward(a).sigmoid();
        (&gate * b, gate)
    }
}

/// The model of `oracles/probe_fixtures.py`.
#[derive(Module)]
struct GatedConvNet {
    conv: nn::Conv2d,
    relu: nn::ReLU,
    pool: nn::MaxPool2d,
    flatten: nn::Flatten,
    fc: nn::Linear,
    norm: nn::LayerNorm,
    gate: Gate,
    head: nn::Linear,
}

#[fulmen::forward]
impl GatedConvNet {
    fn forward(&self, x: &Tensor) -> Tensor {
        let features = self.pool.forward(&self.relu.forward(&self.conv.forward(x)));
        let hidden = self.fc.forward(&self.flatten.forward(&features));
        let (gated, gate) = self.gate.forward(&self.norm.forward(&hidden), &hidden);
        self.head.forward(&(gated + hidden + &gate * &gate))
    }
}

#[fulmen::hooks]
impl Task for GatedConvNet {
    type Batch = (Tensor, Tensor);

    fn training_step(&mut self, (x, y): &Self::Batch, _: &mut TrainContext) -> Result<Outcome> {
        Ok(nn::functional::cross_entropy(&self.forward(x), y).into())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(Adam::new(self.parameters(), 0.01).into())
    }
}

/// Loads the reference tensors, the model and the batch from the PyTorch fixture.
fn load_fixture() -> Result<(State, GatedConvNet, DataLoader)> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/hooks.safetensors");
    let pytorch = State::from_parts(BTreeMap::new(), nn::weights::read(&path)?);
    let model = GatedConvNet {
        conv: nn::Conv2d::new(1, 2, 3).padding(1),
        relu: nn::ReLU::new(),
        pool: nn::MaxPool2d::new(2),
        flatten: nn::Flatten::new(),
        fc: nn::Linear::new(8, 4),
        norm: nn::LayerNorm::new(4),
        gate: Gate { mix: nn::Linear::new(4, 4) },
        head: nn::Linear::new(4, 3),
    };
    model.load_weights(pytorch.child("weights").tensors())?;
    let data = TensorDataset::new((pytorch.tensor("x")?, pytorch.tensor("y")?))?;
    Ok((pytorch, model, DataLoader::new(data, 5)))
}

#[test]
fn values_and_gradients_match_pytorch_hooks() -> Result<()> {
    for (key, direction) in [("forward", Direction::Forward), ("gradient", Direction::Gradient)] {
        let (pytorch, mut model, loader) = load_fixture()?;
        let captured = Rc::new(RefCell::new(BTreeMap::new()));
        let recorder = captured.clone();
        let probe = Probe::from_fn("record", move |firing, _| {
            for (side, tensors) in [("input", firing.inputs), ("output", firing.outputs)] {
                for (index, tensor) in tensors.iter().enumerate() {
                    let name = format!("{}/{side}{index}", firing.path);
                    recorder
                        .borrow_mut()
                        .extend(tensor.as_ref().map(|tensor| (name, tensor.copy())));
                }
            }
            Ok(())
        });
        create_bare_trainer().probe(probe.direction(direction)).fit(&mut model, loader)?;

        let (captured, expected) = (captured.take(), pytorch.child(key));
        assert_eq!(Vec::from_iter(captured.keys()), Vec::from_iter(expected.tensors().keys()));
        assert!(captured.len() >= 20);
        for ((name, actual), expected) in captured.iter().zip(expected.tensors().values()) {
            let is_close =
                actual.size() == expected.size() && actual.allclose(expected, 1e-4, 1e-6, false);
            assert!(is_close, "{key} of {name}: expected\n{expected}\ngot\n{actual}");
        }
    }
    Ok(())
}

/// Adds, in both directions, every built-in probe and one that overwrites its tensors with noise.
fn add_all_probes(mut trainer: Trainer) -> Trainer {
    for direction in [Direction::Forward, Direction::Gradient] {
        let overwrite = Probe::from_fn("overwrite", |firing, cx| {
            for tensor in firing.inputs.iter().chain(firing.outputs).flatten() {
                tensor.shallow_clone().copy_(&(tensor.rand_like() + cx.rng().random::<f64>()));
            }
            Ok(())
        });
        let probes = [
            overwrite,
            Probe::stats(Subject::Parameters),
            Probe::histogram(Subject::Inputs),
            Probe::dead_units().select(Selector::All),
            Probe::heat_map("weight").select(Selector::tag("linear")).period(100),
            Probe::first_non_finite(),
        ];
        for (index, probe) in probes.into_iter().enumerate() {
            let probe = probe.triggers([Hook::OnTrainBatchStart, Hook::OnValidationStart]);
            trainer =
                trainer.probe(probe.direction(direction).name(format!("{direction:?}{index}")));
        }
    }
    trainer
}

#[test]
fn probes_and_profiler_leave_final_weights_bit_exact() -> Result<()> {
    let train = |instrument: fn(Trainer) -> Trainer| {
        let directory = create_temp_dir();
        let make_trainer =
            |name| instrument(create_saving_trainer(directory.path().join(name)).max_epochs(3));
        fulmen::seed_everything(5);
        let (mut net, (_, mut gated_net, loader)) = (Net::new(), load_fixture()?);
        let loaders = (
            DataLoader::new(create_noisy_point_dataset(24), 4).shuffle(true),
            DataLoader::new(create_point_dataset(8), 4),
        );
        make_trainer("net").accumulate_grad_batches(2).fit(&mut net, loaders)?;
        make_trainer("gated_net").fit(&mut gated_net, loader)?;
        Result::<_>::Ok((net, gated_net))
    };
    let baseline = train(|trainer| trainer)?;
    let probed = train(|trainer| add_all_probes(trainer).profiler(true))?;
    assert_eq!(
        (
            compute_max_weight_difference(&baseline.0, &probed.0),
            compute_max_weight_difference(&baseline.1, &probed.1)
        ),
        (0.0, 0.0)
    );
    assert!(compute_max_weight_difference(&baseline.1, &load_fixture()?.1) > 0.0);
    Ok(())
}

/// Generates its kernel from its input, and mutates that input in place.
#[derive(Module)]
struct DynamicKernel {
    generator: nn::Linear,
    kernel: nn::Kept,
}

#[fulmen::forward]
impl DynamicKernel {
    fn forward(&self, x: &Tensor) -> Tensor {
        let kernel = self.generator.forward(&x.copy());
        self.kernel.keep(&kernel);
        kernel * x.shallow_clone().g_add_scalar_(1.0).copy()
    }
}

/// Calls one module twice.
#[derive(Module)]
struct RepeatedLayer {
    layer: DynamicKernel,
}

#[fulmen::forward]
impl RepeatedLayer {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.layer.forward(&x.copy()) + self.layer.forward(&(x * 10.0))
    }
}

fn make_repeated_layer_task() -> Minimize<RepeatedLayer> {
    Minimize(RepeatedLayer {
        layer: DynamicKernel { generator: make_diagonal_linear(&[3.0]), kernel: nn::Kept::new() },
    })
}

#[test]
fn probe_receives_detached_snapshot_of_first_call() -> Result<()> {
    let event_log = EventLog::default();
    let recorder = event_log.clone();
    let probe = Probe::from_fn("inspect", move |firing, _| {
        let layer: &DynamicKernel = firing.module.downcast_ref().unwrap();
        let recomputed = layer.generator.forward(firing.input()?);
        assert!(!recomputed.requires_grad() && !firing.output()?.requires_grad());
        assert_fails(firing.kept("other"), &["no `Kept` tensor `other`"]);
        let tensors = [firing.input()?, firing.kept("kernel")?, firing.output()?];
        recorder.add(format!("{} {:?}", firing.name(), tensors.map(|t| t.double_value(&[0, 0]))))
    });
    create_bare_trainer()
        .probe(probe.select(Selector::path("layer")))
        .fit(&mut make_repeated_layer_task(), make_row_loader(&[[2.0]]))?;
    assert_eq!(event_log.take(), ["inspect/layer [2.0, 6.0, 18.0]"]);
    Ok(())
}

#[test]
fn kept_tensor_supports_heat_map_and_stats() -> Result<()> {
    let directory = create_temp_dir();
    let select_layer = |probe: Probe| probe.select(Selector::type_name("DynamicKernel"));
    let trainer = create_saving_trainer(&directory).probe(select_layer(Probe::heat_map("kernel")));
    trainer
        .probe(select_layer(Probe::stats(Subject::Kept)))
        .fit(&mut make_repeated_layer_task(), make_row_loader(&[[2.0]]))?;
    assert!(
        directory.path().join("artifacts/heat_map/layer/kernel/step-000000-batch-0.png").exists()
    );
    assert_eq!(read_logged_metric(&directory, "stats/layer/kernel/max"), [(1, 6.0)]);
    Ok(())
}

#[derive(Module)]
struct Gan {
    generator: nn::Linear,
    discriminator: nn::Linear,
}

#[fulmen::hooks]
impl Task for Gan {
    type Batch = Tensor;

    fn training_step(&mut self, x: &Tensor, cx: &mut TrainContext) -> Result<Outcome> {
        let generated = self.generator.forward(x);
        cx.optimize(
            self,
            "discriminator",
            self.discriminator.forward(&generated.detach()).sum(None),
        )?;
        cx.optimize(self, "generator", -self.discriminator.forward(&generated).sum(None))?;
        Ok(Outcome::Optimized)
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        let make_sgd = |layer: &nn::Linear| Sgd::new(layer.parameters(), 0.0);
        Ok(Optimizers::default()
            .with("discriminator", make_sgd(&self.discriminator))
            .with("generator", make_sgd(&self.generator)))
    }
}

#[test]
fn multiple_backward_passes_in_one_step_report_separate_gradients() -> Result<()> {
    let record_firings = |trigger| {
        let event_log = EventLog::default();
        let recorder = event_log.clone();
        let probe = Probe::from_fn("gradient", move |firing, _| {
            recorder.add(format!("{} {}", firing.path, firing.output()?.double_value(&[0, 0])))
        });
        let mut task = Gan {
            generator: make_diagonal_linear(&[2.0]),
            discriminator: make_diagonal_linear(&[5.0]),
        };
        create_bare_trainer()
            .probe(probe.direction(Direction::Gradient).triggers([trigger]))
            .fit(&mut task, make_row_loader(&[[1.0]]))?;
        Result::<_>::Ok(event_log.take())
    };
    assert_eq!(record_firings(Hook::OnTrainBatchStart)?, ["discriminator 1", "generator -5"]);
    assert_eq!(
        record_firings(Hook::OnBeforeBackward)?,
        ["discriminator 1", "discriminator -1", "generator -5"]
    );
    Ok(())
}

#[test]
fn failing_probe_is_named_in_error_and_detached() -> Result<()> {
    let event_log = EventLog::default();
    let failing = Probe::from_fn("bad_reshape", |firing, cx| {
        cx.log_histogram("", &firing.output()?.view([7]))
    });
    let mut trainer = create_bare_trainer().probe(failing.select(Selector::path("layer")));
    let mut task = make_repeated_layer_task();
    assert_fails(
        trainer.fit(&mut task, make_row_loader(&[[1.0]])),
        &["the probe `bad_reshape` failed on `layer`", "shape '[7]'"],
    );
    trainer.remove_probe("bad_reshape")?;
    trainer
        .probe(make_recording_probe(&event_log).select(Selector::path("layer")))
        .fit(&mut task, make_row_loader(&[[1.0]]))?;
    assert_eq!(event_log.take(), ["layer fit 0.0"]);
    Ok(())
}
