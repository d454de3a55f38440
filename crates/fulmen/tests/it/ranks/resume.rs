//! Resuming from a checkpoint, with the same and with a different world size.

use super::metrics::CounterStream;
use super::{get_scenario, get_shared_directory, run_scenario};
use crate::support::*;
use fulmen::data::StreamLoader;
use fulmen::distributed::DataParallel;
use fulmen::nn::optim::ParamGroup;
use fulmen::prelude::*;
use std::path::Path;

/// Adam under another name, so that ZeRO does not treat it as elementwise.
struct OpaqueAdam(Adam);

impl Optimizer for OpaqueAdam {
    fn name(&self) -> &'static str {
        "OpaqueAdam"
    }

    fn groups(&self) -> &[ParamGroup] {
        self.0.groups()
    }

    fn groups_mut(&mut self) -> &mut Vec<ParamGroup> {
        self.0.groups_mut()
    }

    fn step(&mut self) -> Result<()> {
        self.0.step()
    }

    fn settings(&self) -> State {
        self.0.settings()
    }

    fn state_dict(&self, root: &dyn Module) -> Result<State> {
        self.0.state_dict(root)
    }

    fn load_state_dict(&mut self, state: &State, root: &dyn Module) -> Result<()> {
        self.0.load_state_dict(state, root)
    }
}

pub fn assert_same_run(a: &Path, b: &Path) {
    for file in ["checkpoints/last.safetensors", "checkpoints/best.safetensors", "metrics.csv"] {
        let [a, b] = [a, b].map(|directory| std::fs::read(directory.join(file)).unwrap());
        assert!(a == b, "{file} differs");
    }
}

/// Fits with shuffling, augmentation, dropout and running statistics.
pub fn fit_stochastic(trainer: Trainer) -> Result<fulmen::Report> {
    fulmen::seed_everything(1);
    let train = DataLoader::new(create_noisy_point_dataset(29), 4).shuffle(true);
    let data = (train.drop_last(true), DataLoader::new(create_point_dataset(9), 2));
    trainer.max_epochs(4).save_every(Span::Steps(2)).fit(&mut Net::new(), data)
}

#[test]
fn resume_after_failure_is_bit_exact_under_each_sharding() {
    let root = get_shared_directory();
    let strategies =
        [DataParallel::ddp, DataParallel::zero1, DataParallel::zero2, DataParallel::zero2];
    for (index, strategy) in strategies.into_iter().enumerate() {
        let trainer = |name: &str| {
            let trainer = create_saving_trainer(root.join(format!("{name}{index}")))
                .devices(2)
                .strategy(strategy());
            trainer.optimizers(move |task, _| {
                let adam = Adam::new(task.parameters(), 0.01);
                Ok(if index == 3 { OpaqueAdam(adam).into() } else { adam.into() })
            })
        };
        fit_stochastic(trainer("uninterrupted")).unwrap();
        for step in [5, 9] {
            assert_fails(
                fit_stochastic(trainer("resumed").callback(CrashAfter(step))),
                &["injected crash"],
            );
        }
        let resumed = fit_stochastic(trainer("resumed")).unwrap();
        assert_eq!(count_notices(&resumed, "Resuming from step 8"), 1);
        assert!(fit_stochastic(trainer("resumed")).unwrap().was_finished);
        assert_same_run(
            &root.join(format!("uninterrupted{index}")),
            &root.join(format!("resumed{index}")),
        );
    }
    let last = |index| {
        read_named_checkpoint(root.join(format!("resumed{index}")), "last")
            .state
            .child("resume")
            .child("optimizers")
    };
    let plain = last(0);
    for sharded in [1, 2, 3].map(last) {
        assert_eq!(sharded.tensors().len(), plain.tensors().len());
        assert!(plain.tensors().iter().all(|(name, tensor)| tensor.allclose(
            &sharded.tensors()[name],
            1e-3,
            1e-6,
            false
        )));
    }
}

/// Parses a scenario such as `2 zero1 5`: the world size, the strategy and `max_steps`.
fn make_trainer(scenario: &str, directory: &Path) -> Trainer {
    let [ranks, strategy, steps] = scenario.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{scenario}")
    };
    let mut trainer = create_saving_trainer(directory)
        .devices(ranks.parse::<usize>().unwrap())
        .max_steps(steps.parse().unwrap());
    trainer.options_mut().strategy = serde_json::from_value(strategy.into()).unwrap();
    trainer
}

#[test]
fn resume_with_another_world_size_or_strategy_keeps_the_global_batch() {
    let fit = |trainer: Trainer, batch_size| {
        fulmen::seed_everything(1);
        let mut task = Net::without_dropout_or_norm();
        trainer
            .max_epochs(3)
            .fit(&mut task, DataLoader::new(create_point_dataset(41), batch_size).shuffle(true))
            .unwrap();
        task
    };
    let root = get_shared_directory();
    if let Some(scenario) = get_scenario() {
        fit(make_trainer(&scenario, &root.join("resized")), 4);
        return;
    }
    run_scenario("2 deepspeed_stage_1 2");
    assert!(
        run_scenario("3 deepspeed_stage_2 8")
            .contains("The total batch stays 2 times `batch_size`, now divided by 3")
    );
    run_scenario("1 auto 10");
    run_scenario("2 dp -1");
    let (single_process, resized) = (
        fit(create_saving_trainer(root.join("single_process")), 8),
        Net::without_dropout_or_norm(),
    );
    resized.load_weights(&read_named_checkpoint(root.join("resized"), "last").weights).unwrap();
    assert!(compute_max_weight_difference(&single_process, &resized) < 1e-5);
    let [single_process, resized] = ["single_process", "resized"]
        .map(|name| read_logged_metric(root.join(name), "train_loss_epoch"));
    assert_eq!((single_process.len(), resized.len()), (3, 3));
    assert!(
        single_process.iter().zip(resized).all(|(a, b)| a.0 == b.0 && (a.1 - b.1).abs() < 1e-5)
    );
}

#[test]
fn stream_resumes_with_another_world_size_unless_it_shards_itself() {
    let root = get_shared_directory();
    let fit = |scenario: &str, shards_unevenly| {
        let stream = StreamLoader(CounterStream { last: 0, shards_unevenly, range: 1..=10 });
        make_trainer(scenario, &root.join(shards_unevenly.to_string())).fit(&mut Toy::new(), stream)
    };
    if let Some(scenario) = get_scenario() {
        fit(&scenario, false).unwrap();
        if scenario.starts_with('2') {
            fit(&scenario, true).unwrap();
        }
        return;
    }
    fit("1 auto 1", false).unwrap();
    run_scenario("2 ddp 2");
    assert!(
        run_scenario("3 ddp 3")
            .contains("the total batch changes: a step took 2 of them, and now takes 3")
    );
    fit("1 auto -1", false).unwrap();
    let means = Vec::from_iter(
        read_logged_metric(root.join("false"), "x").into_iter().map(|(_, mean)| mean),
    );
    assert_eq!(means, [1.0, 2.5, 5.0, 7.0, 8.0, 9.0, 10.0]);
    assert_fails(fit("1 auto -1", true), &["each of 2 ranks has its own position"]);
}
