//! On an asynchronous device, steps do not synchronize, and the results are unchanged.

use crate::fake::{Fake, Fit, assert_error_contains};
use fulmen_engine::base::Span;
use fulmen_engine::checkpoint::Checkpoint;

fn create_fit(sample_count: u32, log_every_n_steps: u64) -> Fit {
    let mut fit = Fit { is_asynchronous: true, ..Fit::new(sample_count) };
    (fit.options.max_epochs, fit.options.log_every_n_steps) = (Some(1), log_every_n_steps);
    fit
}

#[test]
fn deferred_metrics_equal_immediate_metrics() {
    let deferred = create_fit(50, 3).run().unwrap();
    let immediate = Fit { is_asynchronous: false, ..create_fit(50, 3) }.run().unwrap();
    assert!(immediate.metrics.iter().any(|(name, _)| name == "train_loss_epoch"));
    assert_eq!(deferred.get_values(), immediate.get_values());
}

#[test]
fn device_synchronizes_once_per_logged_row() {
    let count_synchronizations = |step_count: u32, log_every_n_steps| {
        create_fit(4 * step_count + 1, log_every_n_steps).run().unwrap().counts.synchronizations
    };
    let baseline = count_synchronizations(10, 1000);
    assert_eq!(count_synchronizations(200, 1000), baseline);
    assert_eq!(count_synchronizations(200, 20), baseline + 10);
}

#[test]
fn full_queue_is_flushed() {
    let [short, long] = [40, 8000].map(|count| create_fit(count, u64::MAX).run().unwrap());
    let extra_count = long.counts.synchronizations - short.counts.synchronizations;
    assert!((1..10).contains(&extra_count), "{extra_count} more synchronizations");
}

#[test]
fn deferred_divergence_names_the_same_step() {
    let [immediate, deferred] = [false, true].map(|is_asynchronous| {
        let mut fit = Fit { is_asynchronous, ..create_fit(100, 1000) };
        fit.samples[17] = f64::NAN;
        fit.run().unwrap_err().root_cause().to_string()
    });
    assert!(immediate.contains("the loss is NaN"), "{immediate}");
    assert_eq!(deferred, immediate);
}

#[test]
fn diverged_weights_are_never_saved() {
    let run_dir = tempfile::tempdir().unwrap();
    let mut fit = create_fit(100, 1000);
    (fit.samples[17], fit.options.save_every) = (f64::NAN, Span::Steps(1));
    assert_error_contains(fit.run_in(run_dir.path()), "the loss is NaN");
    let path = Checkpoint::<Fake>::find_in(run_dir.path()).unwrap();
    let checkpoint = Checkpoint::<Fake>::read(path).unwrap();
    assert!(checkpoint.global_step().unwrap() > 0);
    assert!(checkpoint.weights["weight"].to_scalar().is_finite());
}
