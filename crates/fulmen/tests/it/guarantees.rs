//! Property tests of exact resume, crash safety, batching invariance and side-effect-free
//! instrumentation.

use crate::support::*;
use fulmen::prelude::*;
use fulmen::testing::check_resume;
use fulmen::{Checkpoint, Report};
use proptest::prelude::{Strategy, any, prop_assert, prop_assert_eq, prop_oneof, proptest};
use proptest::test_runner::{Config, RngSeed};
use std::fs;

/// Returns a proptest config with a fixed seed. `PROPTEST_CASES` overrides `case_count`.
pub fn create_proptest_config(case_count: u32) -> Config {
    let case_count =
        std::env::var("PROPTEST_CASES").map_or(case_count, |_| Config::default().cases);
    Config {
        cases: case_count,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 20,
        ..Config::default()
    }
}

#[derive(Clone, Debug)]
struct RunConfig {
    sample_count: usize,
    batch_size: usize,
    accumulation: u64,
    validation_interval: Span,
    log_interval: u64,
    worker_count: usize,
    seed: u64,
}

fn generate_run_configs() -> impl Strategy<Value = RunConfig> {
    let interval = prop_oneof![
        (1..6u64).prop_map(Span::Batches),
        (1..4u64).prop_map(Span::Steps),
        (1..=4u32).prop_map(|quarters| Span::Share(f64::from(quarters) / 4.0)),
    ];
    let fields = (2..20usize, 2..6usize, 1..4u64, interval, 1..4u64, 0..3usize, any::<u64>());
    fields.prop_map(
        |(
            sample_count,
            batch_size,
            accumulation,
            validation_interval,
            log_interval,
            worker_count,
            seed,
        )| {
            // Batch norm rejects a batch of size 1.
            let sample_count = sample_count + usize::from(sample_count % batch_size == 1);
            RunConfig {
                sample_count,
                batch_size,
                accumulation,
                validation_interval,
                log_interval,
                worker_count,
                seed,
            }
        },
    )
}

impl RunConfig {
    fn fit(&self, trainer: Trainer) -> Result<(Net, Report)> {
        fulmen::seed_everything(self.seed);
        let mut net = Net::new();
        let train_loader =
            DataLoader::new(create_noisy_point_dataset(self.sample_count), self.batch_size)
                .shuffle(true)
                .num_workers(self.worker_count);
        let trainer =
            trainer.seed(self.seed).max_epochs(3).accumulate_grad_batches(self.accumulation);
        let mut trainer = trainer
            .val_check_interval(self.validation_interval)
            .log_every_n_steps(self.log_interval);
        let report = trainer
            .fit(&mut net, (train_loader, DataLoader::new(create_noisy_point_dataset(5), 2)))?;
        Ok((net, report))
    }
}

fn add_monitoring_callbacks(trainer: Trainer) -> Trainer {
    let top_k_checkpoint = ModelCheckpoint::new().monitor("val_loss", Mode::Min).save_top_k(2);
    trainer.callback(top_k_checkpoint).callback(EarlyStopping::new("val_loss").patience(4))
}

/// Samples from libtorch's RNG and `cx.rng()` before each backward pass and each validation.
struct RngConsumer;

#[fulmen::hooks]
impl Callback for RngConsumer {
    fn on_before_backward(
        &mut self,
        _: &mut dyn Module,
        _: &Tensor,
        cx: &mut Context,
    ) -> Result<()> {
        let random_value = Tensor::rand([], (Kind::Float, Device::Cpu)) + cx.rng().random::<f64>();
        cx.log("random_value", random_value);
        Ok(())
    }

    fn on_validation_start(&mut self, task: &mut dyn Module, cx: &mut Context) -> Result<()> {
        self.on_before_backward(task, &Tensor::new(), cx)
    }
}

proptest! {
    #![proptest_config(create_proptest_config(12))]

    #[test]
    fn resume_at_every_safe_point_is_bit_exact(config in generate_run_configs()) {
        let result = check_resume(|trainer| Ok(config.fit(add_monitoring_callbacks(apply_test_defaults(trainer)).callback(RngConsumer))?.1));
        prop_assert!(result.is_ok(), "{:#}", result.unwrap_err());
    }

    #[test]
    fn crash_leaves_valid_checkpoints_and_resume_is_bit_exact(
        config in generate_run_configs(), crash_step in 1..8u64, save_every in 1..5u64,
    ) {
        let (uninterrupted, crashed) = (create_temp_dir(), create_temp_dir());
        let create_trainer = |directory| add_monitoring_callbacks(create_saving_trainer(directory)).save_every(Span::Steps(save_every));
        config.fit(create_trainer(&uninterrupted)).unwrap();
        if config.fit(create_trainer(&crashed).callback(CrashAfter(crash_step))).is_err() {
            for file in fs::read_dir(crashed.path().join("checkpoints")).into_iter().flatten() {
                let path = file.unwrap().path();
                let step = Checkpoint::read(&path).unwrap().global_step().unwrap();
                let name = path.file_stem().unwrap().to_string_lossy();
                let name_matches_step = !name.contains("step=") || name.ends_with(&format!("step={step}"));
                prop_assert!(step < crash_step && name_matches_step);
            }
            config.fit(create_trainer(&crashed)).unwrap();
        }
        let files = fs::read_dir(uninterrupted.path().join("checkpoints")).unwrap().map(|file| file.unwrap().path());
        for path in files.filter(|path| !path.ends_with("previous.safetensors")).chain([uninterrupted.path().join("metrics.csv")]) {
            let resumed_path = crashed.path().join(path.strip_prefix(uninterrupted.path()).unwrap());
            prop_assert!(fs::read(&path).ok() == fs::read(resumed_path).ok(), "{} differs", path.display());
        }
    }

    #[test]
    fn updates_and_metrics_are_invariant_to_batch_partitioning(
        sample_count in 1..40usize, batch_size in 1..6usize, accumulation in 1..5usize, eval_batch_size in 1..8usize,
    ) {
        let fit = |batch_size, accumulation, eval_batch_size| {
            fulmen::seed_everything(0);
            let mut net = Net::without_dropout_or_norm();
            let data = (DataLoader::new(create_point_dataset(sample_count), batch_size).shuffle(true), DataLoader::new(create_point_dataset(7), eval_batch_size));
            let report = create_bare_trainer().max_epochs(2).accumulate_grad_batches(accumulation as u64).fit(&mut net, data).unwrap();
            (net, report)
        };
        let ((accumulated_net, accumulated_report), (baseline_net, baseline_report)) = (fit(batch_size, accumulation, eval_batch_size), fit(batch_size * accumulation, 1, 7));
        prop_assert!(compute_max_weight_difference(&accumulated_net, &baseline_net) < 1e-5);
        prop_assert_eq!(accumulated_report.global_step, baseline_report.global_step);
        for (name, value) in baseline_report.metrics {
            prop_assert!((value - accumulated_report.metrics[&name]).abs() < 1e-5, "{name}");
        }
    }

    #[test]
    fn instrumentation_does_not_change_weights(config in generate_run_configs()) {
        let directory = create_temp_dir();
        let instrumented_trainer = create_saving_trainer(&directory).save_every(Span::Steps(1)).profiler(true).trace_hooks(true).callback(RngConsumer);
        let (instrumented_net, _) = config.fit(instrumented_trainer).unwrap();
        let (baseline_net, _) = RunConfig { worker_count: 0, ..config }.fit(create_bare_trainer().limit_val_batches(0)).unwrap();
        prop_assert_eq!(compute_max_weight_difference(&instrumented_net, &baseline_net), 0.0);
    }
}
