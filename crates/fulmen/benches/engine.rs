//! Measures the trainer's overhead: `cargo x bench --bench engine [-- NAME...]`.

use fulmen::Accelerator;
use fulmen::data::ByItem;
use fulmen::prelude::*;
use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

const CPU: (Kind, Device) = (Kind::Float, Device::Cpu);
const ROW_COUNT: usize = 60_000;
const BATCH_SIZE: usize = 8;

#[derive(Module)]
struct Tiny {
    linear: nn::Linear,
    /// Makes checkpoints large without making steps slow.
    padding: Vec<nn::Buffer>,
}

impl Tiny {
    fn new() -> Self {
        Self { linear: nn::Linear::new(32, 2), padding: Vec::new() }
    }

    fn compute_loss(&self, (x, y): &(Tensor, Tensor)) -> Tensor {
        nn::functional::cross_entropy(&self.linear.forward(x), y)
    }
}

#[fulmen::hooks]
impl Task for Tiny {
    type Batch = (Tensor, Tensor);

    fn training_step(&mut self, batch: &Self::Batch, cx: &mut TrainContext) -> Result<Outcome> {
        let loss = self.compute_loss(batch);
        cx.log("train_loss", &loss);
        Ok(loss.into())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(Adam::new(self.parameters(), 1e-3).into())
    }
}

fn create_dataset() -> Result<TensorDataset> {
    let classes = Tensor::randint(2, [ROW_COUNT as i64], (Kind::Int64, Device::Cpu));
    TensorDataset::new((Tensor::randn([ROW_COUNT as i64, 32], CPU), classes))
}

/// Logging, checkpointing and the progress bar are enabled.
fn create_trainer(root: &Path) -> Trainer {
    Trainer::new().accelerator(Accelerator::Cpu).default_root_dir(root).enable_model_summary(false)
}

/// Records the time and the resident memory in kB at the given step interval.
struct MemorySampler(u64, Rc<RefCell<Vec<(Instant, u64)>>>);

#[fulmen::hooks]
impl Callback for MemorySampler {
    fn on_train_batch_end(
        &mut self,
        _: &mut dyn Module,
        _: &Outcome,
        _: &dyn Batch,
        cx: &mut Context,
    ) -> Result<()> {
        if cx.global_step().is_multiple_of(self.0) {
            let status = std::fs::read_to_string("/proc/self/status")?;
            let kilobytes =
                status.split("VmRSS:").nth(1).and_then(|rest| rest.split_whitespace().next());
            self.1.borrow_mut().push((Instant::now(), kilobytes.unwrap_or("0").parse()?));
        }
        Ok(())
    }
}

fn fit_and_sample(
    trainer: Trainer,
    interval: u64,
    model: &mut impl Task,
    data: DataLoader,
) -> Result<Vec<(Instant, u64)>> {
    let samples = Rc::default();
    trainer.callback(MemorySampler(interval, Rc::clone(&samples))).fit(model, data)?;
    Ok(samples.take())
}

fn format_megabytes(samples: &[(Instant, u64)]) -> String {
    let values = samples.iter().map(|(_, kilobytes)| format!("{:.1}", *kilobytes as f64 / 1e3));
    Vec::from_iter(values).join(" ")
}

struct NoOpCallback;

#[fulmen::hooks]
impl Callback for NoOpCallback {}

fn time_manual_loop(data: &TensorDataset) -> Result<Duration> {
    let (model, started) = (Tiny::new(), Instant::now());
    let mut adam = Adam::new(model.parameters(), 1e-3);
    for indices in fulmen::data::permutation(ROW_COUNT, 0).chunks(BATCH_SIZE) {
        let samples: Vec<_> = indices.iter().map(|&index| Sample { index, seed: 0 }).collect();
        model.compute_loss(&data.fetch(&samples)?).backward();
        adam.step()?;
        adam.zero_grad();
    }
    Ok(started.elapsed())
}

fn measure_overhead(root: &Path) -> Result<()> {
    let (data, steps) = (create_dataset()?, (ROW_COUNT / BATCH_SIZE) as u64);
    let time_trainer = |callback_count: usize| -> Result<Duration> {
        let trainer = (0..callback_count)
            .fold(create_trainer(root).max_epochs(2), |trainer, _| trainer.callback(NoOpCallback));
        let epochs = fit_and_sample(
            trainer,
            steps,
            &mut Tiny::new(),
            DataLoader::new(data.clone(), BATCH_SIZE).shuffle(true),
        )?;
        Ok(epochs[1].0 - epochs[0].0)
    };
    let mut best = [Duration::MAX; 3];
    for _ in 0..9 {
        let round = [time_manual_loop(&data)?, time_trainer(0)?, time_trainer(10)?];
        best = [0, 1, 2].map(|index| best[index].min(round[index]));
    }
    let [manual, plain, no_op] = best.map(|epoch| epoch.as_secs_f64() * 1e6 / steps as f64);
    println!(
        "overhead: a step takes {manual:.1} µs in a manual loop, {plain:.1} in the trainer, {no_op:.1} with ten no-op callbacks"
    );
    Ok(())
}

fn measure_million_steps(root: &Path) -> Result<()> {
    let data = DataLoader::new(create_dataset()?, BATCH_SIZE).shuffle(true);
    let trainer = create_trainer(root).max_steps(1_000_000).save_every(Span::Steps(20_000));
    let samples = fit_and_sample(trainer, 100_000, &mut Tiny::new(), data)?;
    println!("million_steps: resident MB after each 100,000 steps: {}", format_megabytes(&samples));
    Ok(())
}

fn measure_late_resume(root: &Path) -> Result<()> {
    struct Zeros;
    impl Dataset for Zeros {
        type Batch = (Tensor, Tensor);

        fn len(&self) -> usize {
            10_000_000
        }

        fn fetch(&self, samples: &[Sample]) -> Result<Self::Batch> {
            let row_count = samples.len() as i64;
            Ok((
                Tensor::zeros([row_count, 32], CPU),
                Tensor::zeros([row_count], (Kind::Int64, Device::Cpu)),
            ))
        }
    }
    let fit = |steps| -> Result<Duration> {
        let (mut trainer, started) =
            (create_trainer(root).run_dir(root.join("late")).max_steps(steps), Instant::now());
        trainer.fit(&mut Tiny::new(), DataLoader::new(Zeros, 100).shuffle(true))?;
        Ok(started.elapsed())
    };
    let (initial, resumed) = (fit(99_999)?, fit(100_000)?);
    println!(
        "late_resume: all but one batch of 10 million samples take {initial:.2?}; resuming for the last, {resumed:.2?}"
    );
    Ok(())
}

fn measure_large_save(root: &Path) -> Result<()> {
    let mut stalls = Vec::new();
    for _ in 0..3 {
        let padding = (0..125).map(|_| nn::Buffer::new(Tensor::randn([1000, 1000], CPU))).collect();
        let data = DataLoader::new(ByItem::new(3, |_| Ok((Tensor::zeros([32], CPU), 0))), 1);
        let directory = tempfile::tempdir_in(root)?;
        let trainer = create_trainer(directory.path()).max_epochs(1).save_every(Span::Steps(2));
        let steps = fit_and_sample(trainer, 1, &mut Tiny { padding, ..Tiny::new() }, data)?;
        stalls.push(steps[2].0 - steps[1].0);
    }
    stalls.sort();
    println!("large_save: a 500 MB checkpoint stalls training for {} ms", stalls[1].as_millis());
    Ok(())
}

/// A transformer layer on batches whose size and sequence length change at every step.
fn measure_varying_shapes(root: &Path) -> Result<()> {
    #[derive(Module)]
    struct Encoder(nn::TransformerEncoderLayer);

    #[fulmen::hooks]
    impl Task for Encoder {
        type Batch = Tensor;

        fn training_step(&mut self, _: &Tensor, cx: &mut TrainContext) -> Result<Outcome> {
            let shape = [cx.rng().random_range(1..=32), cx.rng().random_range(1..=128), 64];
            Ok(self
                .0
                .forward(&Tensor::ones(shape, CPU), nn::Mask::none())
                .square()
                .mean(None)
                .into())
        }

        fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
            Ok(Adam::new(self.parameters(), 1e-3).into())
        }
    }
    let data = DataLoader::new(ByItem::new(2000, |_| Ok(Tensor::zeros([1], CPU))), 1);
    let mut model = Encoder(nn::TransformerEncoderLayer::new(
        nn::TransformerOptions::new(64, 2).dim_feedforward(512),
    ));
    let samples = fit_and_sample(create_trainer(root).max_epochs(1), 200, &mut model, data)?;
    println!("varying_shapes: resident MB after each 200 steps: {}", format_megabytes(&samples));
    Ok(())
}

type Benchmark = fn(&Path) -> Result<()>;

fn main() -> Result<()> {
    let filters: Vec<String> =
        std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let benchmarks: [(&str, Benchmark); 5] = [
        ("overhead", measure_overhead),
        ("million_steps", measure_million_steps),
        ("varying_shapes", measure_varying_shapes),
        ("late_resume", measure_late_resume),
        ("large_save", measure_large_save),
    ];
    let mut benchmarks = benchmarks
        .into_iter()
        .filter(|(name, _)| filters.is_empty() || filters.iter().any(|arg| arg == name));
    benchmarks.try_for_each(|(_, benchmark)| benchmark(tempfile::tempdir()?.path()))
}
