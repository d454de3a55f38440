//! A fit that ends early at any hook call resumes to the result of an uninterrupted one.

use crate::fake::{Fit, assert_error_contains};
use anyhow::ensure;
use fulmen_engine::base::{Interrupted, Span};
use fulmen_engine::hooks::Hook;
use fulmen_engine::options::Accumulation;
use tempfile::tempdir;

const HOOKS: &[Hook] = &[
    Hook::OnTrainStart,
    Hook::OnTrainEpochStart,
    Hook::OnAfterOptimizerStep,
    Hook::OnValidationBatchEnd,
    Hook::OnValidationEnd,
    Hook::OnTrainEpochEnd,
    Hook::OnTrainEnd,
];

/// Three batches per epoch, so that each epoch ends with a partial batch and a partial window.
fn create_fit(is_asynchronous: bool) -> Fit {
    let mut fit = Fit::new(10);
    (fit.task.noise, fit.is_asynchronous) = (0.3, is_asynchronous);
    fit.options.accumulate_grad_batches = Accumulation::Fixed(2);
    fit.options.val_check_interval = Span::Batches(2);
    fit.options.save_every = Span::Steps(1);
    fit
}

/// Ends a fit at each hook call in turn, by an error or by a signal, and resumes it.
fn check_resume_at_every_call(is_asynchronous: bool, uses_signal: bool) {
    let expected = create_fit(is_asynchronous).run().unwrap();
    assert_eq!(expected.global_step, 4);
    for call_index in 0..100 {
        let run_dir = tempdir().unwrap();
        let (mut fit, mut call_count) = (create_fit(is_asynchronous), 0);
        fit.set_handler(HOOKS, move |_, cx| {
            call_count += 1;
            if call_count > call_index {
                ensure!(uses_signal, "injected failure");
                cx.backend.pending_signal = Some(15);
            }
            Ok(())
        });
        let Err(error) = fit.run_in(run_dir.path()) else {
            return assert!(call_index > 15, "the fit made only {call_index} hook calls");
        };
        assert_eq!(error.is::<Interrupted>(), uses_signal, "{error:#}");
        let mut fit = create_fit(is_asynchronous);
        fit.set_handler(HOOKS, |_, _| Ok(()));
        let resumed = fit.run_in(run_dir.path()).unwrap();
        assert_eq!(resumed.get_values(), expected.get_values(), "call {call_index}");
    }
    panic!("the fit never completed");
}

#[test]
fn resume_after_failure_is_bit_exact() {
    check_resume_at_every_call(false, false);
}

#[test]
fn resume_after_signal_is_bit_exact() {
    check_resume_at_every_call(false, true);
}

#[test]
fn resume_with_deferred_reads_is_bit_exact() {
    check_resume_at_every_call(true, false);
    check_resume_at_every_call(true, true);
}

#[test]
fn finished_run_trains_again_only_with_a_higher_limit() {
    let run_dir = tempdir().unwrap();
    let first = create_fit(false).run_in(run_dir.path()).unwrap();
    let second = create_fit(false).run_in(run_dir.path()).unwrap();
    assert_eq!((first.was_finished, second.was_finished), (false, true));
    assert_eq!(second.weight, first.weight);

    let [mut extended, mut uninterrupted] = [false; 2].map(create_fit);
    (extended.options.max_epochs, uninterrupted.options.max_epochs) = (Some(3), Some(3));
    let extended = extended.run_in(run_dir.path()).unwrap();
    assert_eq!(extended.get_values(), uninterrupted.run().unwrap().get_values());
}

#[test]
fn resume_rejects_changed_loader_settings() {
    let run_dir = tempdir().unwrap();
    let mut fit = create_fit(false);
    fit.options.max_steps = Some(1);
    fit.run_in(run_dir.path()).unwrap();
    let changed = Fit { batch_size: 2, ..create_fit(false) };
    assert_error_contains(changed.run_in(run_dir.path()), "batch_size");
}
