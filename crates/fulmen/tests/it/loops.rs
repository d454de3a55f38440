//! Custom loops.

use crate::support::*;
use fulmen::data::{Pass, Stream, StreamLoader};
use fulmen::prelude::*;
use fulmen::testing::check_resume;
use fulmen::{StopReason, loops};

#[test]
fn custom_loop_repeats_batches_with_logging_and_accumulation() {
    let train_each_batch_twice = |run: &mut Run| {
        run.training(|run| {
            while run.next_epoch()? {
                while let Some(batch) = run.next_batch()? {
                    while run.next_index("repeat", 2)?.is_some() {
                        run.train_batch(&*batch)?;
                    }
                }
            }
            Ok(())
        })
    };
    let (directory, mut task) = (create_temp_dir(), Toy::new());
    create_saving_trainer(&directory)
        .accumulate_grad_batches(4)
        .fit_with(&mut task, create_scalar_loader(&[1.0, 2.0, 6.0]), train_each_batch_twice)
        .unwrap();
    assert_eq!(
        (task.weight(), read_logged_metric(&directory, "x")),
        (-7.5, vec![(1, 1.5), (2, 6.0)])
    );
    check_resume(|trainer| {
        let data = (
            DataLoader::new(create_noisy_point_dataset(6), 2).shuffle(true).num_workers(1),
            DataLoader::new(create_point_dataset(2), 2),
        );
        apply_test_defaults(trainer)
            .max_epochs(2)
            .accumulate_grad_batches(3)
            .val_check_interval(2)
            .fit_with(&mut Net::new(), data, train_each_batch_twice)
    })
    .unwrap();
}

#[test]
fn custom_loop_state_validations_and_rng_resume_exactly() {
    let train_three_epochs = |run: &mut Run| {
        run.training(|run| {
            while run.next_epoch()? {
                let scale: f64 = run.context().rng().random();
                let val_loss = run.validate()?["val_loss"];
                while let Some(batch) = run.next_batch()? {
                    run.train_batch(
                        &(batch.downcast::<Tensor>()? * scale * val_loss
                            + Tensor::rand([1], (Kind::Float, Device::Cpu))),
                    )?;
                }
                let epoch_count = run.saved("epoch_count", || 0)? + 1;
                run.set("epoch_count", &epoch_count)?;
                if epoch_count == 3 {
                    break;
                }
            }
            Ok(())
        })
    };
    check_resume(|trainer| {
        let report = apply_test_defaults(trainer).max_epochs(9).fit_with(
            &mut Toy::new(),
            (create_scalar_loader(&[1.0; 2]), create_scalar_loader(&[3.0])),
            train_three_epochs,
        )?;
        assert_eq!((report.global_step, &report.stop_reason), (6, &Some(StopReason::LoopEnded)));
        Ok(report)
    })
    .unwrap();
}

#[test]
fn nested_scopes_have_separate_metric_names_directories_and_callback_states() {
    let run_rounds = |run: &mut Run| {
        while let Some(round) = run.next_index("round", 2)? {
            run.scope(&format!("round{round}"), |run| {
                run.scope("inner", |run| {
                    run.restart(Restart::new().max_epochs(2)).and_then(|()| loops::fit(run))
                })
            })?;
        }
        Ok(())
    };
    let fit = |trainer: Trainer| {
        trainer.callback(create_score_callback(&[5.0, 6.0])).fit_with(
            &mut Toy::new(),
            (create_scalar_loader(&[1.0]), create_scalar_loader(&[0.0])),
            run_rounds,
        )
    };
    let directory = create_temp_dir();
    assert_eq!(fit(create_saving_trainer(&directory)).unwrap().metrics["round1/inner/score"], 6.0);
    assert_eq!(read_logged_metric(&directory, "round1/inner/score"), [(1, 5.0), (2, 6.0)]);
    assert_eq!(
        read_named_checkpoint(&directory, "round1/inner/best").weights["w"].double_value(&[]),
        -3.0
    );
    assert!(fit(create_saving_trainer(&directory)).unwrap().was_finished);
    assert_fails(
        fit(create_saving_trainer(&directory).max_epochs(7)),
        &["`max_epochs` was 1 and is now 7", "already ended"],
    );
    check_resume(|trainer| fit(apply_test_defaults(trainer))).unwrap();
}

#[test]
fn validation_loop_can_be_replaced_within_fit() {
    let validate_first_batch = |run: &mut Run| {
        run.evaluating(Stage::Validate, |run| {
            run.next_eval_batch()?.map_or(Ok(()), |batch| run.eval_batch(&*batch))
        })
    };
    let mut trainer = create_bare_trainer().validation_loop(validate_first_batch);
    assert_eq!(
        trainer
            .fit(&mut Toy::new(), (create_scalar_loader(&[1.0]), create_scalar_loader(&[2.0, 4.0])))
            .unwrap()
            .metrics["val_loss"],
        2.0
    );
    assert_eq!(
        trainer.validate(&mut Toy::new(), create_scalar_loader(&[3.0, 9.0])).unwrap().metrics["val_loss"],
        3.0
    );
    let full_report =
        trainer.validate_with(&mut Toy::new(), create_scalar_loader(&[3.0, 9.0]), loops::validate);
    assert_eq!(full_report.unwrap().metrics["val_loss"], 6.0);
}

#[test]
fn test_and_prediction_loops_can_be_replaced() {
    let mut task = Toy::new();
    let key = TaskKey::of(&task);
    let test_with_shifted_weight = |run: &mut Run| {
        run.task(key)?.w.update(|w| *w += 2.0);
        loops::test(run)
    };
    assert_eq!(
        create_bare_trainer()
            .test_with(&mut task, create_scalar_loader(&[3.0]), test_with_shifted_weight)
            .unwrap()
            .metrics["test_w"],
        6.0
    );

    let predictions =
        create_bare_trainer().predict_with(&mut task, create_scalar_loader(&[1.0, 2.0]), |run| {
            run.evaluating(Stage::Predict, |run| {
                while let Some(batch) = run.next_eval_batch()? {
                    run.eval_batch_with(key, &*batch, |task, _| {
                        Ok(batch.downcast::<Tensor>()? + task.weight())
                    })?;
                }
                Ok(())
            })
        });
    assert_eq!(Vec::<f32>::try_from(predictions.unwrap().concat().unwrap()).unwrap(), [3.0, 4.0]);
}

/// Yields the batches 1 to 5 in each pass.
struct CountingStream(u8);

impl Stream for CountingStream {
    type Batch = Tensor;

    fn start(&mut self, _: Pass) -> Result<()> {
        self.0 = 0;
        Ok(())
    }

    fn next(&mut self, _: &mut dyn Module, _: &mut Context) -> Result<Option<Tensor>> {
        self.0 += 1;
        Ok((self.0 <= 5).then(|| Tensor::from_slice(&[f32::from(self.0)])))
    }

    fn state_dict(&self) -> Result<State> {
        let mut state = State::new();
        state.put("count", &self.0).map(|()| state)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        state.get("count").map(|count| self.0 = count)
    }
}

#[test]
fn stream_flushes_last_accumulation_window_and_resumes_at_its_position() {
    check_resume(|trainer| {
        let mut task = Toy::new();
        let data = (StreamLoader(CountingStream(0)), StreamLoader(CountingStream(0)));
        let report = apply_test_defaults(trainer)
            .max_epochs(2)
            .accumulate_grad_batches(2)
            .fit(&mut task, data)?;
        assert_eq!((task.weight(), report.metrics["val_loss"]), (-2.0 * (1.5 + 3.5 + 5.0), 3.0));
        Ok(report)
    })
    .unwrap();
    assert_fails(
        create_bare_trainer()
            .limit_train_batches(0.5)
            .fit(&mut Toy::new(), StreamLoader(CountingStream(0))),
        &["no length"],
    );
}

#[test]
fn run_api_misuse_errors_name_the_fix() {
    let assert_loop_fails = |body: fn(&mut Run) -> Result<()>, fragment| {
        assert_fails(
            create_bare_trainer().fit_with(&mut Toy::new(), create_scalar_loader(&[1.0]), body),
            &[fragment],
        )
    };
    assert_loop_fails(|run| run.next_epoch().map(drop), "inside `run.training(..)`");
    assert_loop_fails(|run| run.training(|run| run.next_batch().map(drop)), "call `next_epoch`");
    assert_loop_fails(|run| loops::fit(run).and_then(|()| loops::fit(run)), "run.scope");
    assert_loop_fails(|run| (0..2).try_for_each(|_| run.scope("fold", loops::fit)), "already run");
    assert_loop_fails(|run| run.scope("../out", loops::fit), "cannot name a scope");
    assert_loop_fails(|run| run.restore("missing"), "no snapshot");
    assert_loop_fails(
        |run| run.training(|run| run.train_batch(&1u8).map(drop)),
        "the batch is a `u8`, but a `Tensor` is expected",
    );
}

#[test]
fn resume_with_different_loop_is_rejected() {
    let directory = create_temp_dir();
    assert!(
        create_saving_trainer(&directory)
            .save_every(1)
            .callback(CrashAfter(2))
            .fit(&mut Toy::new(), create_scalar_loader(&[1.0; 3]))
            .is_err()
    );
    let result = create_saving_trainer(&directory).fit_with(
        &mut Toy::new(),
        create_scalar_loader(&[1.0; 3]),
        |run| run.scope("new", loops::fit),
    );
    assert_fails(result, &["must be the same loop"]);
}
