//! Ranks agree on updates, metrics and stops, and fail together instead of deadlocking.

use crate::fake::{Fit, FitResult, assert_error_contains, run_on_ranks};
use anyhow::{Result, ensure};
use fulmen_engine::base::{Interrupted, Span};
use fulmen_engine::distributed::{Call, Communicator};
use fulmen_engine::hooks::Hook;
use std::path::Path;
use tempfile::tempdir;

/// The last batch has one sample, so all ranks but one have an empty batch.
const SAMPLE_COUNT: u32 = 13;

fn fit_on_ranks(
    world_size: usize,
    run_dir: &Path,
    configure_fit: impl Fn(&mut Fit, usize) + Sync,
) -> Vec<Result<FitResult>> {
    run_on_ranks(world_size, |communicator| {
        let rank = communicator.world().rank;
        let mut fit = Fit { communicator: Some(communicator), ..Fit::new(SAMPLE_COUNT) };
        configure_fit(&mut fit, rank);
        fit.run_in(run_dir)
    })
}

#[test]
fn uneven_shards_equal_one_process() {
    let expected = Fit::new(SAMPLE_COUNT).run().unwrap();
    for (world_size, is_asynchronous) in [(2, false), (3, true), (5, false)] {
        let results = fit_on_ranks(world_size, tempdir().unwrap().path(), |fit, _| {
            fit.is_asynchronous = is_asynchronous;
        });
        let results = Vec::from_iter(results.into_iter().map(Result::unwrap));
        assert!(results.iter().all(|result| result.get_values() == results[0].get_values()));
        assert!((results[0].weight - expected.weight).abs() < 1e-12);
        assert_eq!(results[0].metrics.len(), expected.metrics.len());
        for ((name, actual), (_, expected)) in results[0].metrics.iter().zip(&expected.metrics) {
            assert!((actual - expected).abs() < 1e-9, "{name}: {actual} is not {expected}");
        }
    }
}

#[test]
fn stop_request_of_one_rank_stops_all() {
    let results = fit_on_ranks(3, tempdir().unwrap().path(), |fit, rank| {
        fit.set_handler(&[Hook::OnTrainBatchEnd], move |hook, cx| {
            if rank == 2 && hook == Hook::OnTrainBatchEnd && cx.global_step() == 2 {
                cx.request_stop("requested".to_owned());
            }
            Ok(())
        });
    });
    let steps = Vec::from_iter(results.into_iter().map(|result| result.unwrap().global_step));
    assert_eq!(steps, [2, 2, 2]);
}

#[test]
fn signal_on_one_rank_saves_a_checkpoint_that_resumes_exactly() {
    let add_noise = |fit: &mut Fit, _| {
        (fit.task.noise, fit.options.save_every) = (0.3, Span::Epochs(10));
    };
    let expected = fit_on_ranks(2, tempdir().unwrap().path(), add_noise).remove(0).unwrap();
    let run_dir = tempdir().unwrap();
    let interrupted = fit_on_ranks(2, run_dir.path(), |fit, rank| {
        add_noise(fit, rank);
        fit.set_handler(&[], move |_, cx| {
            cx.backend.pending_signal = (rank == 1 && cx.global_step() == 5).then_some(15);
            Ok(())
        });
    });
    assert!(interrupted.into_iter().all(|result| result.unwrap_err().is::<Interrupted>()));
    let resumed = fit_on_ranks(2, run_dir.path(), |fit, rank| {
        add_noise(fit, rank);
        fit.set_handler(&[], |_, cx| {
            ensure!(cx.global_step() >= 6, "step {} was repeated", cx.global_step());
            Ok(())
        });
    });
    for result in resumed {
        assert_eq!(result.unwrap().get_values(), expected.get_values());
    }
}

#[test]
fn failure_of_one_rank_reaches_all() {
    let results = fit_on_ranks(3, tempdir().unwrap().path(), |fit, rank| {
        fit.set_handler(&[], move |_, cx| {
            ensure!(rank != 1 || cx.global_step() < 2, "injected failure");
            Ok(())
        });
    });
    results.into_iter().for_each(|result| assert_error_contains(result, "injected failure"));
}

#[test]
fn collective_on_one_rank_is_a_mismatch_error() {
    let results = fit_on_ranks(2, tempdir().unwrap().path(), |fit, rank| {
        fit.set_handler(&[Hook::OnTrainEpochEnd], move |hook, cx| {
            if rank == 0 && hook == Hook::OnTrainEpochEnd {
                cx.channel().all_gather_call(Call::Barrier, &())?;
            }
            Ok(())
        });
    });
    results.into_iter().for_each(|result| assert_error_contains(result, "collective mismatch"));
}

#[test]
fn different_loaders_are_rejected() {
    let results = fit_on_ranks(2, tempdir().unwrap().path(), |fit, rank| fit.batch_size += rank);
    for result in results {
        assert_error_contains(result, "loader of rank 1 differs from that of rank 0");
    }
}
