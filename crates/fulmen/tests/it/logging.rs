//! `cx.log`, step outputs, and the CSV logger.

use crate::support::*;
use fulmen::prelude::*;
use fulmen::testing::check_resume;
use std::fs;

#[test]
fn epoch_mean_is_weighted_by_batch_size() {
    let report = create_bare_trainer()
        .validate(&mut Toy::new(), create_batched_loader(&[0.0, 0.0, 0.0, 0.0, 10.0], 2))
        .unwrap();
    assert_eq!(report.metrics["val_loss"], 2.0);
}

#[test]
fn values_accumulate_in_f64_with_the_requested_reduction() {
    define_toy_task!(LogsReductions with {
        fn test_step(&mut self, x: &Tensor, cx: &mut Context) -> Result<()> {
            let one = Tensor::from(1f32).to_kind(Kind::BFloat16);
            cx.log("mean", &one);
            cx.log("count", &one).reduce(Reduce::Sum);
            cx.log("max", x).reduce(Reduce::Max);
            cx.log("min", x).reduce(Reduce::Min);
            let is_first = cx.batch_idx() == 0;
            cx.log("weighted", x).weight(f64::from(is_first));
            Ok(())
        }
    });
    let values: Vec<f32> = [-3.0, -1.0, -2.0].into_iter().cycle().take(1000).collect();
    let metrics = create_bare_trainer()
        .test(&mut LogsReductions::new(), create_scalar_loader(&values))
        .unwrap()
        .metrics;
    assert_eq!(
        ["mean", "count", "max", "min", "weighted"].map(|name| metrics[name]),
        [1.0, 1000.0, -1.0, -3.0, -3.0]
    );
}

#[test]
fn step_and_epoch_values_are_logged_in_separate_rows() {
    define_toy_task!(LogsStepAndEpoch and {
        fn on_train_batch_end(&mut self, _: &Outcome, x: &Tensor, cx: &mut Context) -> Result<()> {
            cx.log("both", x).on_epoch(true);
            Ok(())
        }
    });
    let directory = create_temp_dir();
    let mut trainer =
        create_saving_trainer(&directory).accumulate_grad_batches(2).log_every_n_steps(2);
    trainer
        .fit(&mut LogsStepAndEpoch::new(), create_scalar_loader(&[1.0, 2.0, 3.0, 4.0, 5.0]))
        .unwrap();
    let text = fs::read_to_string(directory.path().join("metrics.csv")).unwrap();
    assert_eq!(text, "epoch,step,both_step,x,both_epoch\n0,2,3.5,3.5,\n0,3,,,3.0\n");
}

#[test]
fn multiple_loaders_add_name_suffixes_to_metrics() {
    let named_loaders = Loaders::none()
        .with("clean", create_scalar_loader(&[1.0]))
        .with("noisy", create_scalar_loader(&[3.0, 5.0]));
    let metrics = create_bare_trainer().validate(&mut Toy::new(), named_loaders).unwrap().metrics;
    assert_eq!(
        Vec::from_iter(metrics),
        [("val_loss/clean".to_owned(), 1.0), ("val_loss/noisy".to_owned(), 4.0)]
    );
    let indexed_loaders =
        Loaders::from(vec![create_scalar_loader(&[1.0]), create_scalar_loader(&[2.0])]);
    assert_eq!(
        create_bare_trainer().validate(&mut Toy::new(), indexed_loaders).unwrap().metrics["val_loss/dataloader_idx_1"],
        2.0
    );
}

#[test]
fn sanity_check_metrics_are_discarded() {
    define_toy_task!(ZeroSanityLoss and {
        fn validation_step(&mut self, _: &Tensor, cx: &mut Context) -> Result<()> {
            let loss = if cx.is_sanity_check() { 0.0 } else { 9.0 - cx.epoch() as f64 };
            cx.log("val_loss", loss);
            self.event_log.add(cx.is_sanity_check())
        }
    });
    let (directory, mut task) = (create_temp_dir(), ZeroSanityLoss::new());
    let mut trainer = create_saving_trainer(&directory)
        .max_epochs(2)
        .callback(EarlyStopping::new("val_loss").patience(1));
    trainer
        .fit(&mut task, (create_scalar_loader(&[1.0]), create_scalar_loader(&[1.0; 3])))
        .unwrap();
    assert_eq!(
        task.event_log.take().iter().filter(|is_sanity_check| *is_sanity_check == "true").count(),
        2
    );
    assert_eq!(read_logged_metric(&directory, "val_loss"), [(1, 9.0), (2, 8.0)]);
    assert_eq!(read_named_checkpoint(&directory, "best").global_step().unwrap(), 2);

    create_bare_trainer()
        .limit_val_batches(0)
        .fit(&mut task, (create_scalar_loader(&[1.0]), create_scalar_loader(&[1.0])))
        .unwrap();
    assert_eq!(task.event_log.take(), [""; 0]);
}

fn sum_outputs(outputs: &[State], key: &str) -> Result<f64> {
    let values = outputs.iter().map(|output| output.tensor(key)).collect::<Result<Vec<_>>>()?;
    assert!(values.iter().all(|value| !value.requires_grad()));
    Ok(values.iter().map(|value| value.sum(Kind::Double).double_value(&[])).sum())
}

define_toy_task!(CollectsOutputs with {
    fn training_step(&mut self, x: &Tensor, cx: &mut TrainContext) -> Result<Outcome> {
        cx.output().put_tensor("w", &self.w);
        self.step(x, cx)
    }
    fn training_epoch_end(&mut self, outputs: &[State], cx: &mut Context) -> Result<()> {
        cx.log("weights", sum_outputs(outputs, "w")?);
        cx.log("losses", sum_outputs(outputs, "loss")?);
        Ok(())
    }
    fn validation_step(&mut self, x: &Tensor, cx: &mut Context) -> Result<()> {
        cx.output().put_tensor("x", x);
        Ok(())
    }
    fn validation_epoch_end(&mut self, outputs: &[Vec<State>], cx: &mut Context) -> Result<()> {
        cx.log("difference", sum_outputs(&outputs[0], "x")? - sum_outputs(&outputs[1], "x")?);
        Ok(())
    }
    fn test_step(&mut self, _: &Tensor, cx: &mut Context) -> Result<()> {
        cx.output().put("note", "seen")
    }
    fn test_epoch_end(&mut self, outputs: &[Vec<State>], _: &mut Context) -> Result<()> {
        outputs[0].iter().try_for_each(|output| self.event_log.add(output.get::<String>("note")?))
    }
    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(self.create_sgd())
    }
});

fn create_output_test_loaders() -> (DataLoader, Vec<DataLoader>) {
    (
        create_scalar_loader(&[1.0, 2.0, 3.0]),
        vec![create_scalar_loader(&[5.0, 6.0]), create_scalar_loader(&[1.0])],
    )
}

#[test]
fn epoch_end_hooks_receive_detached_copies_of_step_outputs() {
    let mut task = CollectsOutputs::new();
    let metrics =
        create_bare_trainer().fit(&mut task, create_output_test_loaders()).unwrap().metrics;
    assert_eq!(["weights", "losses", "difference"].map(|name| metrics[name]), [-4.0, -11.0, 10.0]);
    create_bare_trainer().test(&mut task, create_scalar_loader(&[1.0; 2])).unwrap();
    assert_eq!(task.event_log.take(), ["seen", "seen"]);
    check_resume(|trainer| {
        apply_test_defaults(trainer)
            .max_epochs(2)
            .fit(&mut CollectsOutputs::new(), create_output_test_loaders())
    })
    .unwrap();
}

#[test]
fn epoch_end_metrics_are_visible_to_checkpointing_and_early_stopping() {
    let directory = create_temp_dir();
    let trainer = create_saving_trainer(&directory)
        .max_epochs(9)
        .callback(EarlyStopping::new("difference").mode(Mode::Min).patience(2));
    let mut trainer = trainer.callback(ModelCheckpoint::new().monitor("weights", Mode::Max));
    assert_eq!(
        trainer.fit(&mut CollectsOutputs::new(), create_output_test_loaders()).unwrap().epochs,
        3
    );
    assert_eq!(read_named_checkpoint(&directory, "best").global_step().unwrap(), 3);

    define_toy_task!(LogsAtEpochEnd and {
        fn on_train_epoch_end(&mut self, cx: &mut Context) -> Result<()> {
            let epoch = cx.epoch();
            cx.log("late", epoch);
            Ok(())
        }
    });
    let mut trainer = create_bare_trainer()
        .max_epochs(9)
        .callback(EarlyStopping::new("late").mode(Mode::Min).patience(1));
    assert_eq!(
        trainer.fit(&mut LogsAtEpochEnd::new(), create_scalar_loader(&[1.0])).unwrap().epochs,
        2
    );
}

#[test]
fn step_outputs_are_dropped_without_an_epoch_end_hook() {
    define_toy_task!(NoEpochEndHook and {
        fn on_train_batch_start(&mut self, x: &Tensor, cx: &mut Context) -> Result<()> {
            assert!(cx.output().is_empty());
            cx.output().put_tensor("payload", x);
            Ok(())
        }
    });
    let directory = create_temp_dir();
    create_saving_trainer(&directory)
        .max_steps(2)
        .fit(&mut NoEpochEndHook::new(), create_scalar_loader(&[1.0; 3]))
        .unwrap();
    assert!(
        !read_named_checkpoint(&directory, "last")
            .state
            .tensors()
            .keys()
            .any(|key| key.contains("payload"))
    );
}

fn log_value(cx: &mut Context, name: &str, value: impl Into<fulmen::LogValue>) -> Result<()> {
    cx.log(name, value);
    Ok(())
}

struct EpochEndLogger(fn(&mut Context) -> Result<()>);

#[fulmen::hooks]
impl Callback for EpochEndLogger {
    fn on_train_epoch_end(&mut self, _: &mut dyn Module, cx: &mut Context) -> Result<()> {
        self.0(cx)
    }
}

#[test]
fn invalid_log_call_fails_the_calling_hook() {
    let fit_with_hook = |hook| {
        create_bare_trainer()
            .callback(EpochEndLogger(hook))
            .fit(&mut Toy::new(), create_scalar_loader(&[1.0]))
    };
    let log_vector = |cx: &mut Context| log_value(cx, "vector", Tensor::from_slice(&[1, 2]));
    assert_fails(fit_with_hook(log_vector), &["of EpochEndLogger", "`vector`", "shape [2]"]);
    assert_fails(fit_with_hook(|cx| log_value(cx, "step", 1)), &["choose another"]);
}

#[test]
fn artifacts_stay_inside_run_directory_and_formulas_are_escaped() {
    let directory = create_temp_dir();
    let log_all = |cx: &mut Context| {
        cx.log("=cmd()", 1.0);
        cx.log_text("../../note", "hello")?;
        cx.log_table("words", &["word", "n"], vec![vec!["=1+1".into(), "-2".into()]])?;
        cx.log_histogram("histogram", &Tensor::from_slice(&[0.0, 0.0, 64.0, f64::NAN]))?;
        cx.log_image("ramp", &Tensor::from_slice(&[0.0, 0.5, 7.0]).view([1, 3]))
    };
    create_saving_trainer(&directory)
        .callback(EpochEndLogger(log_all))
        .fit(&mut Toy::new(), create_scalar_loader(&[1.0]))
        .unwrap();
    let read_file = |path: &str| fs::read_to_string(directory.path().join(path)).unwrap();
    assert!(read_file("metrics.csv").starts_with("epoch,step,x,'=cmd()\n"));
    assert_eq!(read_file("artifacts/_/_/note/step-000001.txt"), "hello");
    assert_eq!(read_file("artifacts/words/step-000001.csv"), "word,n\n'=1+1,-2\n");
    let histogram = read_file("artifacts/histogram/step-000001.csv");
    assert!(
        histogram.starts_with("from,to,count\n0.0,1.0,2\n")
            && histogram.ends_with("63.0,64.0,1\nNaN,NaN,1\n")
    );

    let png_bytes = fs::read(directory.path().join("artifacts/ramp/step-000001.png")).unwrap();
    let mut pixels = [0; 9];
    png::Decoder::new(std::io::Cursor::new(png_bytes))
        .read_info()
        .unwrap()
        .next_frame(&mut pixels)
        .unwrap();
    assert_eq!(pixels, [0, 0, 0, 128, 128, 128, 255, 255, 255]);
}

#[test]
fn resume_after_crash_writes_no_duplicate_rows_or_headers() {
    let directory = create_temp_dir();
    let create_loader = || create_scalar_loader(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    let create_trainer = || create_saving_trainer(&directory).save_every(Span::Steps(4));
    assert!(
        create_trainer().callback(CrashAfter(6)).fit(&mut Toy::new(), create_loader()).is_err()
    );
    assert_eq!(read_logged_metric(&directory, "x").len(), 5);
    let path = directory.path().join("metrics.csv");
    fs::write(&path, fs::read_to_string(&path).unwrap() + "0,\"6").unwrap();

    create_trainer()
        .callback(EpochEndLogger(|cx| log_value(cx, "new", 7)))
        .fit(&mut Toy::new(), create_loader())
        .unwrap();
    let expected =
        "epoch,step,x,new\n0,1,1.0,\n0,2,2.0,\n0,3,3.0,\n0,4,4.0,\n0,5,5.0,\n0,6,6.0,\n0,6,,7.0\n";
    assert_eq!(fs::read_to_string(path).unwrap(), expected);
}

#[test]
fn evaluations_append_to_a_separate_csv_file() {
    let (directory, mut task) = (create_temp_dir(), Toy::new());
    create_saving_trainer(&directory).fit(&mut task, create_scalar_loader(&[1.0])).unwrap();
    for x in [2.0, 3.0] {
        create_saving_trainer(&directory).test(&mut task, create_scalar_loader(&[x])).unwrap();
    }
    assert_eq!(
        fs::read_to_string(directory.path().join("metrics-test.csv")).unwrap(),
        "epoch,step,test_w\n0,0,-2.0\n0,0,-3.0\n"
    );
    assert_eq!(read_logged_metric(&directory, "x"), [(1, 1.0)]);
}

#[test]
fn image_batch_is_tiled_into_a_grid() {
    let images = Tensor::from_slice(&Vec::from_iter(1..=18u8)).view([9, 1, 2, 1]);
    let grid = fulmen::loggers::Image::from_tensor(&images).unwrap();
    assert_eq!(grid.size(), (8, 4));
    let red_channel = Vec::from_iter(grid.rgb().iter().copied().step_by(3));
    assert_eq!(red_channel[..16], [1, 3, 5, 7, 9, 11, 13, 15, 2, 4, 6, 8, 10, 12, 14, 16]);
    assert_eq!(red_channel[16..], [17, 0, 0, 0, 0, 0, 0, 0, 18, 0, 0, 0, 0, 0, 0, 0]);
}
