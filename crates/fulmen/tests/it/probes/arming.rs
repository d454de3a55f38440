//! Probe triggers, periods and stage filters, and their state on resume.

use super::{configure_probes, make_loaders, make_recording_probe};
use crate::support::*;
use fulmen::Hook::{self, *};
use fulmen::prelude::*;
use fulmen::probes::{Direction, Probe, Selector};

/// The firings on `head` in two epochs of three batches, without the path.
fn record_firings(configure: impl FnOnce(Probe) -> Probe) -> String {
    let event_log = EventLog::default();
    let probe = configure(make_recording_probe(&event_log).select(Selector::path("head")));
    create_bare_trainer().max_epochs(2).probe(probe).fit(&mut Net::new(), make_loaders(3)).unwrap();
    event_log.take().join(", ").replace("head ", "")
}

#[test]
fn trigger_arms_one_firing_and_repeated_triggers_coalesce() {
    assert_eq!(record_firings(|probe| probe.triggers([OnTrainEpochStart])), "fit 0.0, fit 1.0");
    let three_triggers = [OnFitStart, OnTrainStart, OnTrainEpochStart];
    assert_eq!(record_firings(|probe| probe.triggers(three_triggers)), "fit 0.0, fit 1.0");
}

#[test]
fn period_is_counted_per_trigger() {
    let configure =
        |probe: Probe| probe.triggers([OnTrainBatchStart, OnValidationBatchStart]).period(3);
    assert_eq!(record_firings(configure), "fit 0.0, validate 0.0, fit 1.0, validate 1.1");
}

#[test]
fn stage_filter_keeps_probe_armed_through_validation() {
    let arm_on_validation = |probe: Probe| probe.triggers([OnValidationStart]);
    assert_eq!(record_firings(arm_on_validation), "validate 0.0, validate 1.0");
    assert_eq!(record_firings(|probe| arm_on_validation(probe).stage(Stage::Fit)), "fit 1.0");
    assert_eq!(
        record_firings(|probe| arm_on_validation(probe).direction(Direction::Gradient)),
        "fit 1.0"
    );
    assert_eq!(record_firings(|probe| probe.stage(Stage::Validate)), "validate 0.0, validate 1.0");
}

#[test]
fn gradient_probe_armed_after_forward_fires_in_same_batch() {
    let configure =
        |probe: Probe| probe.direction(Direction::Gradient).triggers([OnBeforeBackward]).period(4);
    assert_eq!(record_firings(configure), "fit 0.0, fit 1.1");
}

#[test]
fn every_hook_that_precedes_a_forward_pass_can_trigger() {
    let excluded_patterns =
        ["test", "predict", "epoch_end_", "checkpoint", "state_dict", "exception", "teardown"];
    let precedes_forward = |hook: &&Hook| {
        !excluded_patterns.iter().any(|pattern| hook.name().contains(pattern))
            && ![OnTrainEnd, OnFitEnd].contains(hook)
    };
    for hook in Hook::ALL.iter().filter(precedes_forward) {
        let event_log = EventLog::default();
        let mut trainer = create_bare_trainer()
            .max_epochs(2)
            .num_sanity_val_steps(i64::from(*hook != ValDataloader));
        trainer = trainer.probe(make_recording_probe(&event_log).triggers([*hook]));
        trainer.fit(&mut TaskWithLoaders(Net::new()), ()).unwrap();
        assert!(!event_log.take().is_empty(), "{hook} did not arm the probe");
    }
}

/// A task that implements the loader hooks.
#[derive(Module)]
struct TaskWithLoaders(Net);

#[fulmen::hooks]
impl Task for TaskWithLoaders {
    type Batch = (Tensor, Tensor);

    fn train_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
        Ok(make_loaders(3).0.into())
    }

    fn val_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
        Ok(make_loaders(3).1.into())
    }

    fn training_step(&mut self, batch: &Self::Batch, cx: &mut TrainContext) -> Result<Outcome> {
        self.0.training_step(batch, cx)
    }

    fn validation_step(&mut self, batch: &Self::Batch, cx: &mut Context) -> Result<()> {
        self.0.validation_step(batch, cx)
    }

    fn configure_optimizers(&self, cx: &Context) -> Result<Optimizers> {
        self.0.configure_optimizers(cx)
    }
}

/// A probe that logs its firing count plus uniform noise in `[0, 1)`.
fn make_counting_probe() -> Probe {
    let probe = Probe::with_state("count", 0u32, |count, _, cx| {
        *count += 1;
        let noise = Tensor::rand([1], (Kind::Double, Device::Cpu)).double_value(&[0]);
        cx.log("count", f64::from(*count) + noise);
        Ok(())
    });
    probe
        .select(Selector::path("head"))
        .triggers([OnTrainBatchEnd, OnValidationEnd])
        .period(2)
        .stage(Stage::Fit)
}

#[test]
fn triggers_share_state_and_results_ignore_logging_interval() -> Result<()> {
    let directory = create_temp_dir();
    create_saving_trainer(&directory)
        .max_epochs(2)
        .log_every_n_steps(50)
        .probe(make_counting_probe())
        .fit(&mut Net::new(), make_loaders(4))?;
    let counts: Vec<_> = read_logged_metric(&directory, "count")
        .into_iter()
        .map(|(step, count)| (step, count as u32))
        .collect();
    assert_eq!(counts, [(2, 1), (4, 2), (5, 3), (6, 4), (8, 5)]);
    Ok(())
}

#[test]
fn probe_counters_armed_flags_states_and_removals_resume_exactly() -> Result<()> {
    let yaml = "
        - {function: dead_units, tag: dropout, triggers: [on_train_batch_start, on_validation_start], period: 2}
        - {function: stats, path: head, direction: gradient, triggers: on_validation_end}
        - {function: histogram, path: head, triggers: [on_fit_start, on_before_backward], period: 3}";
    let check = fulmen::testing::check_resume(|trainer| {
        let self_removing = Probe::from_fn("self_removing", |_, cx| {
            cx.log("self_removing", cx.global_step());
            if cx.global_step() == 2 { cx.remove_probe("self_removing") } else { Ok(()) }
        });
        let trainer =
            apply_test_defaults(trainer).max_epochs(2).val_check_interval(Span::Batches(3));
        configure_probes(trainer.probe(make_counting_probe()).probe(self_removing), yaml)?
            .fit(&mut Net::new(), make_loaders(4))
    })?;
    assert!(check.safe_points > 10);
    Ok(())
}

#[test]
fn probe_removed_during_run_stops_firing() -> Result<()> {
    let event_log = EventLog::default();
    let remover = Probe::from_fn("remover", |_, cx| {
        assert_fails(cx.remove_probe("other"), &["no probe `other`", "recording, remover"]);
        if cx.batch_idx() == 1 { cx.remove_probe("recording") } else { Ok(()) }
    });
    let select_head = |probe: Probe| probe.select(Selector::path("head"));
    create_bare_trainer()
        .probe(select_head(make_recording_probe(&event_log)))
        .probe(select_head(remover))
        .fit(&mut Net::new(), make_loaders(4))?;
    assert_eq!(event_log.take(), ["head fit 0.0", "head fit 0.1"]);
    Ok(())
}
