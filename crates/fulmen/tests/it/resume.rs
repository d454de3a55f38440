//! Resuming from a checkpoint: position, restored state and compatibility checks.

use crate::support::*;
use fulmen::data::ByItem;
use fulmen::prelude::*;
use fulmen::testing::check_resume;
use fulmen::{Report, StopReason};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

#[test]
fn mid_epoch_resume_trains_only_on_remaining_batches() {
    let (directory, mut task) = (create_temp_dir(), Toy::new());
    let create_loader = || create_scalar_loader(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    let stopped = create_saving_trainer(&directory)
        .max_steps(3)
        .fit(&mut Toy::new(), create_loader())
        .unwrap();
    assert_eq!((stopped.stop_reason, stopped.epochs), (Some(StopReason::MaxSteps), 0));
    create_saving_trainer(&directory).fit(&mut task, create_loader()).unwrap();
    assert_eq!(task.weight(), -21.0);
    assert_eq!(
        read_logged_metric(&directory, "x"),
        (1..=6).map(|step| (step, step as f64)).collect::<Vec<_>>()
    );
}

fn fit_net(trainer: Trainer, max_epochs: i64) -> Result<Report> {
    fulmen::seed_everything(0);
    let data = (
        DataLoader::new(create_noisy_point_dataset(10), 4).shuffle(true),
        DataLoader::new(create_point_dataset(5), 3),
    );
    trainer.max_epochs(max_epochs).fit(&mut Net::new(), data)
}

#[test]
fn extending_run_epoch_by_epoch_is_bit_exact() {
    let (uninterrupted, extended) = (create_temp_dir(), create_temp_dir());
    fit_net(create_saving_trainer(&uninterrupted), 3).unwrap();
    (1..=3).for_each(|epochs| {
        assert!(!fit_net(create_saving_trainer(&extended), epochs).unwrap().was_finished)
    });
    let repeated = fit_net(create_saving_trainer(&extended), 3).unwrap();
    assert!(
        repeated.was_finished
            && repeated.global_step == 9
            && count_notices(&repeated, "already finished") == 1
    );
    for file in ["checkpoints/last.safetensors", "checkpoints/final.safetensors", "metrics.csv"] {
        let [a, b] = [&uninterrupted, &extended]
            .map(|directory| std::fs::read(directory.path().join(file)).unwrap());
        assert!(a == b, "{file} differs");
    }
}

#[test]
fn interrupted_validation_reruns_completely_and_once() {
    define_toy_task!(FailsInValidation and {
        fn validation_step(&mut self, x: &Tensor, cx: &mut Context) -> Result<()> {
            // Weight changes made by an interrupted validation must not be checkpointed.
            self.w.update(|w| *w += 100.0);
            fulmen::ensure!(self.event_log.take().is_empty(), "injected failure");
            self.w.update(|w| *w -= 100.0);
            cx.log("v", x);
            Ok(())
        }
    });
    let (directory, mut task) = (create_temp_dir(), FailsInValidation::new());
    let fit = |task: &mut FailsInValidation| {
        create_saving_trainer(&directory)
            .val_check_interval(2)
            .num_sanity_val_steps(0)
            .fit(task, (create_scalar_loader(&[1.0; 3]), create_scalar_loader(&[2.0, 4.0])))
    };
    task.event_log.add("crash").unwrap();
    assert_fails(fit(&mut task), &["injected failure"]);
    assert_eq!(count_notices(&fit(&mut task).unwrap(), "from step 2"), 1);
    assert_eq!(
        (read_logged_metric(&directory, "v"), task.weight()),
        (vec![(2, 3.0), (3, 3.0)], -3.0)
    );
}

#[test]
fn start_hooks_fire_once_per_process_or_once_per_training() {
    define_toy_task!(RecordsStartHooks and {
        fn on_fit_start(&mut self, _: &mut Context) -> Result<()> {
            self.w.update(|w| *w += 0.5);
            self.event_log.add("fit")
        }
        fn on_train_start(&mut self, _: &mut Context) -> Result<()> {
            self.event_log.add("train")
        }
        fn on_train_epoch_start(&mut self, _: &mut Context) -> Result<()> {
            self.event_log.add("epoch")
        }
    });
    let (directory, mut task) = (create_temp_dir(), RecordsStartHooks::new());
    for max_steps in [1, 2] {
        create_saving_trainer(&directory)
            .max_steps(max_steps)
            .fit(&mut task, create_scalar_loader(&[1.0; 3]))
            .unwrap();
    }
    assert_eq!(
        (task.event_log.take().join(" "), task.weight()),
        ("fit train epoch fit".to_owned(), -1.5)
    );
}

#[test]
fn resume_seeks_without_refetching_samples() {
    let (directory, fetch_count) = (create_temp_dir(), Arc::new(AtomicUsize::new(0)));
    for max_steps in [30, 31] {
        let counter = fetch_count.clone();
        let dataset = ByItem::new(100, move |_| Ok(counter.fetch_add(1, Ordering::SeqCst) as f32));
        create_saving_trainer(&directory)
            .max_steps(max_steps)
            .fit(&mut Toy::new(), DataLoader::new(dataset, 2).shuffle(true))
            .unwrap();
    }
    assert_eq!(fetch_count.load(Ordering::SeqCst), 62);
}

#[test]
fn incompatible_resume_reports_differences_and_changes_no_file() {
    let directory = create_temp_dir();
    let create_resuming_trainer = || create_saving_trainer(&directory).max_epochs(2);
    create_saving_trainer(&directory)
        .fit(&mut Toy::new(), create_scalar_loader(&[1.0, 2.0]))
        .unwrap();
    let create_original_loader = || create_scalar_loader(&[1.0, 2.0]);
    let create_sgd_factory = |learning_rate| {
        move |task: &dyn Module, _: &Context| Ok(Sgd::new(task.parameters(), learning_rate).into())
    };
    for (mut trainer, data, fragment) in [
        (create_resuming_trainer().seed(7), create_original_loader(), "`seed` was 0 and is now 7"),
        (
            create_resuming_trainer(),
            create_scalar_loader(&[1.0, 2.0, 3.0]),
            "`training loader.samples` was 2 and is now 3",
        ),
        (create_resuming_trainer(), create_scalar_loader(&[1.0, 5.0]), "fingerprint"),
        (create_resuming_trainer(), create_batched_loader(&[1.0, 2.0], 2), "batch_size"),
        (create_resuming_trainer(), create_original_loader().shuffle(true), "shuffle"),
        (
            create_resuming_trainer().limit_train_batches(1),
            create_original_loader(),
            "batches_per_epoch",
        ),
        (
            create_resuming_trainer().optimizers(create_sgd_factory(0.5)),
            create_original_loader(),
            "lr` was 1.0 and is now 0.5",
        ),
        (
            create_saving_trainer(&directory).optimizers(create_sgd_factory(0.5)),
            create_original_loader(),
            "lr` was 1.0",
        ),
        (
            create_resuming_trainer().enable_checkpointing(false),
            create_original_loader(),
            "holds a run",
        ),
    ] {
        assert_fails(trainer.fit(&mut Toy::new(), data), &[fragment]);
    }
    assert_fails(
        create_resuming_trainer().fit(&mut Net::new(), DataLoader::new(create_point_dataset(2), 2)),
        &["different model", "head.weight"],
    );
    assert!(
        create_saving_trainer(&directory)
            .fit(&mut Toy::new(), create_original_loader())
            .unwrap()
            .was_finished
    );

    let mut task = Toy::new();
    let report = create_resuming_trainer()
        .gradient_clip_val(0.5)
        .fit(&mut task, create_original_loader().num_workers(2))
        .unwrap();
    assert_eq!(count_notices(&report, "`trainer.gradient_clip_val` was unset and is now 0.5"), 1);
    assert!((task.weight() + 4.0).abs() < 1e-5);
}

#[test]
fn check_resume_reports_unsaved_task_state() {
    #[derive(Module)]
    struct UnsavedCounter {
        w: nn::Param,
        batches_seen: f64,
    }
    #[fulmen::hooks]
    impl Task for UnsavedCounter {
        type Batch = Tensor;
        fn training_step(&mut self, x: &Tensor, _: &mut TrainContext) -> Result<Outcome> {
            self.batches_seen += 1.0;
            Ok((x * &*self.w * self.batches_seen).sum(Kind::Float).into())
        }
        fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
            Ok(Sgd::new(self.parameters(), 1.0).into())
        }
    }
    let create_task =
        || UnsavedCounter { w: nn::Param::new(Tensor::from(0f32)), batches_seen: 0.0 };
    let result = check_resume(|trainer| {
        apply_test_defaults(trainer).fit(&mut create_task(), create_scalar_loader(&[1.0; 3]))
    });
    assert_fails(result, &["resuming at step 1", "by step 2", "`model.w`", "state_dict"]);
}

#[test]
fn check_resume_reports_state_that_is_saved_but_not_loaded() {
    struct UnrestoredCounter(u64);
    #[fulmen::hooks]
    impl Callback for UnrestoredCounter {
        fn on_train_epoch_end(&mut self, _: &mut dyn Module, _: &mut Context) -> Result<()> {
            self.0 += 1;
            Ok(())
        }
        fn state_dict(&self) -> Result<State> {
            let mut state = State::new();
            state.put("epochs", &self.0).map(|()| state)
        }
        fn load_state_dict(&mut self, _: &State) -> Result<()> {
            Ok(())
        }
    }
    let result = check_resume(|trainer| {
        apply_test_defaults(trainer)
            .max_epochs(2)
            .callback(UnrestoredCounter(0))
            .fit(&mut Toy::new(), create_scalar_loader(&[1.0]))
    });
    assert_fails(result, &["UnrestoredCounter/epochs` was 1 and is now 0"]);
}

#[test]
fn fits_on_parallel_threads_are_independent() {
    let train_weights = || {
        fulmen::seed_everything(5);
        let mut net = Net::new();
        create_bare_trainer()
            .max_epochs(10)
            .fit(&mut net, DataLoader::new(create_noisy_point_dataset(32), 4).num_workers(1))
            .unwrap();
        Vec::<f32>::try_from(net.head.weight.flatten(0, -1)).unwrap()
    };
    let expected = train_weights();
    let threads = [(); 3].map(|()| std::thread::spawn(train_weights));
    threads.into_iter().for_each(|thread| assert_eq!(thread.join().unwrap(), expected));
}
