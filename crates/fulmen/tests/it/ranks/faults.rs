//! Ranks that fail, die, hang or call mismatched collectives.

use super::resume::{assert_same_run, fit_stochastic};
use super::{get_scenario, get_shared_directory, run_scenario, spawn_subprocess, wait_for_output};
use crate::support::*;
use fulmen::distributed::RankFailure;
use fulmen::prelude::*;
use signal_hook::consts::{SIGKILL, SIGTERM};
use signal_hook::low_level::raise;
use std::time::Duration;

/// Calls the function on the given rank after step 5.
struct InjectFault(usize, fn() -> Result<()>);

#[fulmen::hooks]
impl Callback for InjectFault {
    fn on_train_batch_end(
        &mut self,
        _: &mut dyn Module,
        _: &Outcome,
        _: &dyn Batch,
        cx: &mut Context,
    ) -> Result<()> {
        if (cx.rank(), cx.global_step()) == (self.0, 5) { self.1() } else { Ok(()) }
    }
}

#[test]
fn error_or_panic_on_one_rank_propagates_with_its_cause() {
    let faults: [fn() -> Result<()>; 2] =
        [|| fulmen::bail!("injected fault"), || panic!("injected fault")];
    for fault in faults {
        let error =
            fit_stochastic(create_bare_trainer().devices(3).callback(InjectFault(2, fault)))
                .unwrap_err();
        if fulmen::distributed::is_main_process() {
            assert_eq!(error.downcast_ref::<RankFailure>().unwrap().rank, 2);
        }
        assert_fails(
            Result::<()>::Err(error),
            &["rank 2 failed", "injected fault", "after 5 steps"],
        );
    }
}

#[test]
fn signal_on_any_rank_leaves_no_process_and_resume_is_bit_exact() {
    let root = get_shared_directory();
    if let Some(scenario) = get_scenario() {
        let trainer =
            create_saving_trainer(root.join(scenario.trim_end_matches(" resume"))).devices(2);
        let trainer = match scenario.as_str() {
            "kill 0" => trainer.callback(InjectFault(0, || Ok(raise(SIGKILL)?))),
            "kill 1" => trainer.callback(InjectFault(1, || Ok(raise(SIGKILL)?))),
            "terminate 1" => trainer.callback(InjectFault(1, || Ok(raise(SIGTERM)?))),
            _ => trainer,
        };
        fit_stochastic(trainer).map_err(|error| error.to_string()).unwrap();
        return;
    }
    run_scenario("uninterrupted");
    for (scenario, status, expected) in [
        ("kill 0", None, "rank 0 failed: its process exited"),
        ("kill 1", Some(101), "rank 1 failed: its process exited with signal: 9"),
        ("terminate 1", Some(143), "The run was stopped by SIGTERM"),
    ] {
        let result = wait_for_output(spawn_subprocess(scenario, &[]));
        assert!(result.0 == status && result.1.contains(expected), "{result:?}");
        let output = run_scenario(&format!("{scenario} resume"));
        assert!(status != Some(143) || output.contains("Resuming from step 5"), "{output}");
        assert_same_run(&root.join("uninterrupted"), &root.join(scenario));
    }
}

#[test]
fn hung_rank_is_named_in_the_wait_message_and_the_timeout_error() {
    if get_scenario().is_none() {
        let output = run_scenario("hang");
        assert_eq!(output.matches(" is waiting for rank 1, for up to 4 s").count(), 1, "{output}");
        return;
    }
    // The first fit has a long timeout, which covers the start of the workers.
    fn make_trainer(timeout: u64) -> Trainer {
        create_bare_trainer().devices(3).rank_timeout(Duration::from_secs(timeout))
    }
    fit_stochastic(make_trainer(600).max_steps(1)).unwrap();
    let hang = InjectFault(1, || {
        std::thread::sleep(Duration::MAX);
        Ok(())
    });
    assert_fails(
        fit_stochastic(make_trainer(4).callback(hang)),
        &["rank 1 failed: it did not reach a collective within `rank_timeout` (4 s)"],
    );
}

#[test]
fn mismatch_between_ranks_is_named_in_the_error() {
    define_toy_task!(UnmatchedBarrier and {
        fn on_train_epoch_start(&mut self, cx: &mut Context) -> Result<()> {
            if cx.rank() == 1 { cx.group().barrier() } else { Ok(()) }
        }
    });
    define_toy_task!(ManualOptimization with {
        fn training_step(&mut self, _: &Tensor, _: &mut TrainContext) -> Result<Outcome> {
            Ok(Outcome::Optimized)
        }

        fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
            Ok(self.create_sgd())
        }
    });
    let (is_main, make_trainer) =
        (fulmen::distributed::is_main_process(), || create_bare_trainer().devices(2));
    assert_fails(
        make_trainer().fit(&mut UnmatchedBarrier::new(), create_scalar_loader(&[1.0; 2])),
        &["collective mismatch", "rank 1 calls `barrier`"],
    );
    assert_fails(
        make_trainer().fit(&mut ManualOptimization::new(), create_scalar_loader(&[1.0; 2])),
        &["without calling `cx.optimize`"],
    );
    assert_fails(
        make_trainer().fit(&mut Toy::new(), create_scalar_loader(&[is_main.into(); 2])),
        &["loader of rank 1", "fingerprint"],
    );
    let mut task = if is_main { Net::without_dropout_or_norm() } else { Net::new() };
    assert_fails(
        make_trainer().fit(&mut task, DataLoader::new(create_point_dataset(4), 2)),
        &["rank 1 has a different model"],
    );
    assert_fails(
        create_bare_trainer().devices(3).fit(&mut Toy::new(), create_scalar_loader(&[1.0])),
        &["already run on 2 ranks"],
    );
    assert_fails(
        create_bare_trainer().devices([1, 1]).fit(&mut Toy::new(), create_scalar_loader(&[1.0])),
        &["`devices` must be"],
    );
}
