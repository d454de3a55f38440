//! Finds the largest batch that fits in memory.

use crate::data::Loaders;
use crate::{Data, DynModel, Error, Result, Run, Stage, Trainer, memory};
use fulmen_engine::config_error;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::time::Instant;

/// The maximum fraction of host memory that the estimated peak of a trial may reach.
const MAX_MEMORY_FRACTION: f64 = 0.8;
const NOT_RESIZABLE_MESSAGE: &str = "the batch-size finder requires a training loader that \
    implements `Loader::resized`, such as `DataLoader`";

/// The batch size search strategy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Search {
    /// Double the batch size until it no longer fits in memory.
    Power,
    /// Double the batch size, then bisect between the last successful size and the first failed
    /// one.
    Binsearch,
}

/// The options of the batch-size finder, which trains with increasing batch sizes.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct BatchSizeFinder {
    /// "power" doubles the size; "binsearch" then bisects.
    pub mode: Search,
    /// The initial batch size.
    pub init_val: usize,
    /// The maximum batch size.
    pub max_val: usize,
    /// The number of optimizer steps per trial.
    pub steps_per_trial: u64,
    /// The maximum number of trials.
    pub max_trials: usize,
    /// The host memory budget in MiB. By default, 80% of the memory available to the process.
    pub max_memory_mib: Option<u64>,
}

impl Default for BatchSizeFinder {
    fn default() -> Self {
        let (mode, max_memory_mib) = (Search::Power, None);
        Self {
            mode,
            init_val: 2,
            max_val: 8192,
            steps_per_trial: 3,
            max_trials: 25,
            max_memory_mib,
        }
    }
}

/// The measurements of a successful trial.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BatchSizeTrial {
    /// The batch size of the trial.
    pub batch_size: usize,
    /// The throughput of the fastest batch, including data loading.
    pub samples_per_sec: f64,
    /// The peak resident memory of the process at the end of the trial, in MiB.
    pub peak_memory_mib: f64,
}

/// The result of [`Trainer::scale_batch_size`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BatchSizes {
    /// The largest successful batch size.
    pub batch_size: usize,
    /// The constraint that ended the search.
    pub limit: &'static str,
    /// The successful trials, in ascending order of batch size.
    pub trials: Vec<BatchSizeTrial>,
}

/// libtorch has no typed out-of-memory error for the GPU or the CPU, so this matches the message.
fn is_out_of_memory(error: &Error) -> bool {
    let message = format!("{error:#}");
    ["out of memory", "can't allocate memory", "ALLOC_FAILED"]
        .iter()
        .any(|pattern| message.contains(pattern))
}

fn resize_loaders(loaders: &Loaders, batch_size: usize) -> Result<Loaders> {
    let resize = |(name, loader): &(String, Box<dyn crate::data::Loader>)| {
        let (loader, _) =
            loader.resized(batch_size).ok_or_else(|| config_error!("{NOT_RESIZABLE_MESSAGE}"))?;
        Ok((name.clone(), loader))
    };
    loaders.0.iter().map(resize).collect::<Result<_>>().map(Loaders)
}

/// The measurements of one dry run.
#[derive(Default)]
struct TrialMeasurements {
    sample_count: usize,
    samples_per_sec: f64,
}

impl TrialMeasurements {
    fn run_trial(&mut self, run: &mut Run, batch_size: usize) -> Result<()> {
        let resized = run.0.get_training_loader()?.resized(batch_size);
        let (loader, sample_count) =
            resized.ok_or_else(|| config_error!("{NOT_RESIZABLE_MESSAGE}"))?;
        run.set_loaders(Stage::Fit, Loaders(vec![(String::new(), loader)]))?;
        self.sample_count = sample_count;
        run.training(|run| {
            while run.next_epoch()? {
                let mut start_time = Instant::now();
                while let Some(batch) = run.next_batch()? {
                    run.train_batch(&*batch)?;
                    if let crate::Device::Cuda(index) = run.context().device() {
                        tch::Cuda::synchronize(index as i64);
                    }
                    let seconds =
                        std::mem::replace(&mut start_time, Instant::now()).elapsed().as_secs_f64();
                    self.samples_per_sec =
                        self.samples_per_sec.max(batch_size.min(sample_count) as f64 / seconds);
                }
            }
            Ok(())
        })
    }
}

impl Trainer {
    /// Trains for a few steps at increasing batch sizes, then restores the model and the data
    /// module.
    ///
    /// GPU memory exhaustion returns an error, but Linux kills a process that exhausts host memory.
    /// A batch size is therefore skipped if its peak host memory, extrapolated from the previous
    /// trials, exceeds the budget.
    pub fn scale_batch_size<'a>(
        &self,
        model: &mut dyn DynModel,
        data: impl Into<Data<'a>>,
        options: &BatchSizeFinder,
    ) -> Result<BatchSizes> {
        let &BatchSizeFinder { init_val, max_val, steps_per_trial, max_trials, .. } = options;
        if [init_val, steps_per_trial as usize, max_trials].contains(&0) || max_val < init_val {
            return Err(config_error!(
                "`init_val` ({init_val}), `steps_per_trial` ({steps_per_trial}) and `max_trials` \
                 ({max_trials}) must be at least 1, and `max_val` ({max_val}) at least `init_val`"
            ));
        }
        let budget_mib = memory::read_limit_bytes()
            .map_or(f64::INFINITY, |bytes| memory::to_mebibytes(bytes) * MAX_MEMORY_FRACTION);
        let budget_mib = options.max_memory_mib.map_or(budget_mib, |mebibytes| mebibytes as f64);
        let (mut data, mut trials) = (data.into(), Vec::<BatchSizeTrial>::new());
        let (mut size, mut failed_size, mut baseline_mib, mut limit) =
            (init_val, None, None, "`max_trials`");
        for _ in 0..max_trials {
            let estimated_mib =
                trials.last().zip(baseline_mib).map_or(0.0, |(last, baseline_mib): (_, f64)| {
                    baseline_mib
                        + (last.peak_memory_mib - baseline_mib) * size as f64
                            / last.batch_size as f64
                });
            let mut measurements = TrialMeasurements::default();
            let fits_in_memory = estimated_mib <= budget_mib && {
                let module = data.module.as_mut().map(|module| &mut **module as _);
                let data = Data {
                    module,
                    main: resize_loaders(&data.main, size)?,
                    validation: Loaders::none(),
                };
                let body = Box::new(|run: &mut Run| measurements.run_trial(run, size));
                match self.execute_dry_run(model, data, steps_per_trial, body) {
                    Err(error) if is_out_of_memory(&error) && !trials.is_empty() => false,
                    result => result.map(|()| true).map_err(|error| {
                        error.context(format!("the batch-size finder failed at batch size {size}"))
                    })?,
                }
            };
            if fits_in_memory {
                size = size.min(measurements.sample_count);
                let peak_memory_mib = memory::read_peak_bytes().map_or(0.0, memory::to_mebibytes);
                // The first trial measures the memory of the weights and the optimizer state, which
                // is independent of the batch size.
                baseline_mib.get_or_insert(
                    memory::to_mebibytes(memory::read_resident_bytes().unwrap_or(0))
                        .min(peak_memory_mib),
                );
                trials.push(BatchSizeTrial {
                    batch_size: size,
                    samples_per_sec: measurements.samples_per_sec,
                    peak_memory_mib,
                });
                if size == measurements.sample_count || size == max_val {
                    limit = if size == max_val { "`max_val`" } else { "the number of samples" };
                    break;
                }
            } else {
                (failed_size, limit) = (Some(size), "memory");
            }
            let successful_size = trials.last().map_or(0, |last| last.batch_size);
            size = match failed_size {
                None => size.saturating_mul(2).min(max_val),
                Some(failed_size)
                    if options.mode == Search::Binsearch && failed_size - successful_size > 1 =>
                {
                    successful_size.midpoint(failed_size)
                }
                Some(_) => break,
            };
        }
        Ok(BatchSizes {
            batch_size: trials.last().map_or(0, |last| last.batch_size),
            limit,
            trials,
        })
    }
}
