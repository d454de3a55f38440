//! When `cuda_graphs` captures and replays a step, and when it does not.

use crate::fake::{Fit, assert_error_contains, synchronize_device};
use fulmen_engine::hooks::Hook;
use fulmen_engine::options::Accumulation;

fn create_fit(sample_count: u32, cuda_graphs: bool) -> Fit {
    let mut fit = Fit { is_asynchronous: true, ..Fit::new(sample_count) };
    fit.options.cuda_graphs = cuda_graphs;
    fit
}

#[test]
fn replay_starts_after_warm_up_and_equals_eager_steps() {
    let [eager, replayed] = [false, true].map(|enabled| create_fit(40, enabled).run().unwrap());
    assert_eq!((eager.counts.captures, eager.counts.replays), (0, 0));
    assert_eq!((replayed.counts.captures, replayed.counts.replays), (1, 18));
    assert_eq!(replayed.get_values(), eager.get_values());
}

#[test]
fn partial_batch_runs_eagerly_without_a_new_capture() {
    let [eager, replayed] = [false, true].map(|enabled| create_fit(41, enabled).run().unwrap());
    assert_eq!((replayed.counts.captures, replayed.counts.replays), (1, 18));
    assert_eq!(replayed.get_values(), eager.get_values());
}

#[test]
fn unsupported_setup_runs_eagerly_with_a_notice() {
    type Change = fn(&mut Fit);
    let cases: [(&str, Change); 3] = [
        ("not on an NVIDIA GPU", |fit| fit.is_asynchronous = false),
        ("batches accumulate", |fit| fit.options.accumulate_grad_batches = Accumulation::Fixed(2)),
        ("each backward pass", |fit| fit.set_handler(&[Hook::OnAfterBackward], |_, _| Ok(()))),
    ];
    for (reason, apply_change) in cases {
        let mut fit = create_fit(40, true);
        apply_change(&mut fit);
        let result = fit.run().unwrap();
        assert_eq!(result.counts.captures, 0, "{reason}");
        let notices = result.notices.iter().filter(|notice| notice.contains(reason));
        assert_eq!(notices.count(), 1, "{:?}", result.notices);
    }
}

#[test]
fn step_that_synchronizes_is_an_error() {
    let mut fit = create_fit(40, true);
    fit.set_handler(&[], |_, _| synchronize_device());
    assert_error_contains(fit.run(), "disable `cuda_graphs`");
}
