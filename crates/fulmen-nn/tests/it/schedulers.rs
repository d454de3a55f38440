use anyhow::{Result, bail};
use fulmen_nn::lr_scheduler::*;
use fulmen_nn::optim::{Optimizer, ParamGroup, Sgd};
use fulmen_nn::{Linear, ModuleExt};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::Deserialize;
use serde_json::{Value, from_value, json};

use crate::{assert_fails_with, cases};

#[rustfmt::skip]
const METRICS: [f64; 23] = [
    5., 4., 4., 4.2, 3.9, f64::NAN, 4., 4., 3., 3.1, 3.2, 6., 6., 6.1, 7., 2., 2., 2., 2., 2., 2., 2., 2.,
];

#[derive(Clone, Debug, Deserialize)]
struct Case {
    name: String,
    options: Value,
    rows: Vec<Vec<f64>>,
}

fn build(name: &str, options: &Value, run_length: Option<u64>) -> Result<Box<dyn Scheduler>> {
    let total = || Ok(run_length.expect("unexpected call of `total_steps`"));
    macro_rules! from_config {
        ($($config:ident),*) => {$(
            if stringify!($config).strip_suffix("Config") == Some(name) {
                return from_value::<$config>(options.clone())?.build(&total);
            }
        )*};
    }
    from_config!(
        StepLRConfig,
        MultiStepLRConfig,
        ExponentialLRConfig,
        LinearLRConfig,
        CosineAnnealingLRConfig,
        CosineAnnealingWarmRestartsConfig,
        OneCycleLRConfig,
        ReduceLROnPlateauConfig,
        WarmupCosineLRConfig
    );
    Ok(match name {
        "LambdaLR" => LambdaLR::new(|step| 1.0 / (step as f64 + 2.0).sqrt()).into(),
        "SequentialLR" => {
            let parts = vec![
                LinearLR::new(0.1, 1.0, 4).into(),
                ExponentialLR::new(0.8).into(),
                CosineAnnealingLR::new(12).into(),
            ];
            SequentialLR::new(parts, [4, 9]).into()
        }
        _ => bail!("unknown scheduler {name}"),
    })
}

/// A started scheduler with two parameter groups, and spare parameters for a third.
struct Fixture {
    model: fulmen_nn::Sequential,
    sgd: Sgd,
    scheduler: Box<dyn Scheduler>,
}

impl Fixture {
    fn new(scheduler: impl Into<Box<dyn Scheduler>>) -> Result<Self> {
        let model = fulmen_nn::Sequential::new().then(Linear::new(1, 1)).then(Linear::new(1, 1));
        let sgd = Sgd::new([model.parameters().remove(0)], 0.1).momentum(0.5);
        let mut setup = Self { model, sgd, scheduler: scheduler.into() };
        setup.add_group(0.4);
        setup.scheduler.start(&mut setup.sgd).map(|()| setup)
    }

    fn from_case(case: &Case) -> Self {
        Self::new(build(&case.name, &case.options, None).unwrap()).unwrap()
    }

    fn add_group(&mut self, lr: f64) {
        let param = self.model.parameters().remove(self.sgd.groups().len());
        self.sgd.add_param_group(ParamGroup::new([param], lr)).unwrap();
    }

    fn get_lrs_and_momenta(&self) -> Vec<f64> {
        self.sgd.groups().iter().flat_map(|g| [g.lr, g.momentum.unwrap_or(0.5)]).collect()
    }

    fn step(&mut self, metric: f64) -> Vec<f64> {
        self.scheduler.step(&mut self.sgd, Some(metric)).unwrap();
        self.sgd.check().unwrap();
        self.get_lrs_and_momenta()
    }

    fn resume_from(&mut self, other: &Self) {
        self.sgd
            .load_state_dict(&other.sgd.state_dict(&other.model).unwrap(), &self.model)
            .unwrap();
        self.scheduler.load_state_dict(&other.scheduler.state_dict().unwrap()).unwrap();
        self.scheduler.resume(&mut self.sgd).unwrap();
    }
}

#[test]
fn learning_rates_and_momenta_match_pytorch() {
    for case in cases::<Case>("schedulers.jsonl") {
        let mut setup = Fixture::from_case(&case);
        assert_eq!(setup.scheduler.name(), case.name);
        let rows: Vec<_> = [setup.get_lrs_and_momenta()]
            .into_iter()
            .chain(METRICS.map(|m| setup.step(m)))
            .collect();
        assert_eq!(rows.len(), case.rows.len());
        for (position, (actual, expected)) in rows.iter().zip(&case.rows).enumerate() {
            let close =
                actual.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-11 * b + 1e-16);
            assert!(
                close,
                "{} {} at {position}: {actual:?}, not {expected:?}",
                case.name, case.options
            );
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 6, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn resume_at_any_step_is_bit_exact(
        metrics in prop::array::uniform23(0.0..3.0),
        new_group_at in 0..23usize,
        lr_changed_at in 0..23usize,
    ) {
        for case in cases::<Case>("schedulers.jsonl") {
            let (mut uninterrupted, mut restarted) = (Fixture::from_case(&case), Fixture::from_case(&case));
            for (position, metric) in metrics.into_iter().enumerate() {
                for setup in [&mut uninterrupted, &mut restarted] {
                    if position == new_group_at {
                        setup.add_group(0.05);
                    }
                    if position == lr_changed_at {
                        setup.sgd.groups_mut()[0].lr *= 1.5;
                    }
                }
                let stopped = std::mem::replace(&mut restarted, Fixture::from_case(&case));
                restarted.resume_from(&stopped);
                prop_assert_eq!(restarted.get_lrs_and_momenta(), uninterrupted.get_lrs_and_momenta(), "{}", case.name);
                prop_assert_eq!(restarted.step(metric), uninterrupted.step(metric), "{}", case.name);
            }
        }
    }

    #[test]
    fn one_cycle_lrs_are_valid_for_any_length(pct_start in prop::sample::select(vec![0.0, 0.25, 0.5, 1.0]), three_phase: bool) {
        for (total, curve) in (1..9).flat_map(|n| [(n, AnnealStrategy::Cos), (n, AnnealStrategy::Linear)]) {
            let cycle = OneCycleLR::new(1.0, total).pct_start(pct_start).three_phase(three_phase);
            let mut setup = Fixture::new(cycle.anneal_strategy(curve)).unwrap();
            prop_assert!(setup.sgd.check().is_ok());
            prop_assert!((0..total).all(|_| setup.step(0.0)[0] <= 1.0));
        }
    }
}

#[test]
fn extended_run_resumes_with_new_total_steps() {
    for (name, options) in
        [("OneCycleLR", json!({"max_lr": 1.0})), ("WarmupCosineLR", json!({"warmup_steps": 2}))]
    {
        let setup = |total| Fixture::new(build(name, &options, Some(total)).unwrap()).unwrap();
        let (mut short, mut long, mut extended) = (setup(10), setup(20), setup(20));
        assert!(short.scheduler.steps_per_update());
        assert_eq!(short.scheduler.settings().values(), long.scheduler.settings().values());
        (0..10).for_each(|_| drop((short.step(0.0), long.step(0.0))));
        extended.resume_from(&short);
        assert_eq!(extended.get_lrs_and_momenta(), long.get_lrs_and_momenta());
        (10..20).for_each(|_| assert_eq!(extended.step(0.0), long.step(0.0)));
    }
}

#[test]
fn added_group_is_scheduled_from_its_initial_lr() {
    let get_third_lr = |scheduler: Box<dyn Scheduler>| {
        let mut setup = Fixture::new(scheduler).unwrap();
        setup.step(0.0);
        setup.add_group(0.08);
        setup.step(0.0)[4]
    };
    assert_eq!(get_third_lr(ExponentialLR::new(0.5).into()), 0.04);
    assert_eq!(get_third_lr(LambdaLR::new(|step| 1.0 / (step + 2) as f64).into()), 0.02);
    assert_eq!(get_third_lr(OneCycleLR::new(9.0, 6).pct_start(0.5).into()), 0.08);
}

#[test]
fn invalid_options_are_rejected_before_first_step() {
    for (name, options, message) in [
        ("StepLR", json!({"step_size": 0}), "StepLR: `step_size` must be more than 0"),
        ("StepLR", json!({}), "missing field `step_size`"),
        ("LinearLR", json!({"start_factor": 0}), "`start_factor`"),
        ("CosineAnnealingLR", json!({"T_max": 0}), "`T_max`"),
        ("OneCycleLR", json!({"max_lr": 1, "epochs": 2}), "both `epochs` and `steps_per_epoch`"),
        ("OneCycleLR", json!({"max_lr": [1], "total_steps": 5}), "1 value(s) for 2 parameter"),
        ("ReduceLROnPlateau", json!({"factor": 1}), "`factor`"),
    ] {
        assert_fails_with(build(name, &options, None).and_then(Fixture::new), message);
    }
    let sequence = |second| vec![ExponentialLR::new(0.5).into(), StepLR::new(second, 0.5).into()];
    assert_fails_with(Fixture::new(SequentialLR::new(sequence(0), [100])), "`step_size`");
    assert_fails_with(Fixture::new(SequentialLR::new(sequence(1), [])), "one milestone fewer");
}

#[test]
fn missing_metric_or_step_beyond_cycle_is_an_error() {
    let mut plateau = Fixture::new(ReduceLROnPlateau::new()).unwrap();
    assert_fails_with(plateau.scheduler.step(&mut plateau.sgd, None), "`monitor`");
    let mut cycle = Fixture::new(OneCycleLR::new(1.0, 1)).unwrap();
    cycle.step(0.0);
    assert_fails_with(cycle.scheduler.step(&mut cycle.sgd, None), "increase `total_steps`");
}
