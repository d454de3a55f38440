//! The trainer's options, under Lightning's names, and their validation.

mod accumulation;
mod devices;
mod precision;
mod probe;

pub use accumulation::Accumulation;
pub use devices::{Devices, StrategyName};
pub use precision::Precision;
pub use probe::{Direction, Limit, ProbeConfig};

use crate::base::Span;
use crate::config_error;
use crate::hooks::SkipRule;
use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use std::path::PathBuf;
use std::time::Duration;

/// The options of a trainer that a config file can set.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TrainerOptions {
    /// The device type: auto, cpu, cuda or mps.
    pub accelerator: Accelerator,
    /// The floating-point types: 32-true, 64-true, bf16-mixed, 16-mixed or bf16-true.
    #[serde(deserialize_with = "Precision::deserialize_name_or_bits")]
    pub precision: Precision,
    /// On a GPU, use only deterministic kernels, which an exact resume requires.
    pub deterministic: bool,
    /// On an NVIDIA GPU, capture the training step in a CUDA graph and replay it. Its Rust code then no longer runs.
    pub cuda_graphs: bool,
    /// The ranks per node: a count, or a list of GPU indices. By default, those of torchrun, mpirun or srun, else one.
    pub devices: Devices,
    /// The number of nodes. By default, those of torchrun, mpirun or srun, else one.
    pub num_nodes: Option<u32>,
    /// The data-parallel strategy: ddp, dp, zero1 or zero2.
    pub strategy: StrategyName,
    /// Compute the statistics of every batch norm over the batches of all ranks.
    pub sync_batchnorm: bool,
    /// The timeout for a rank that is unresponsive or has not started.
    pub rank_timeout: Span,
    /// Threads for tensor operations. By default, one for each core that the process may use, divided among its ranks.
    pub num_threads: Option<u32>,
    /// Stop after this many epochs; -1 means no limit. If no limit is set, 1000.
    pub max_epochs: Option<i64>,
    /// Ignore early stopping and `max_time` before this many epochs.
    pub min_epochs: Option<u64>,
    /// Stop after this many optimizer steps; -1 means no limit.
    pub max_steps: Option<i64>,
    /// Ignore early stopping and `max_time` before this many optimizer steps.
    pub min_steps: Option<u64>,
    /// Stop after this much training time, over all resumes, such as "12 h".
    pub max_time: Option<Span>,
    /// The limit of each training epoch: a number of batches, or a fraction such as 0.25.
    pub limit_train_batches: Span,
    /// The limit of each validation loader; 0 disables validation.
    pub limit_val_batches: Span,
    /// The limit of each test loader.
    pub limit_test_batches: Span,
    /// The limit of each prediction loader.
    pub limit_predict_batches: Span,
    /// The validation interval: a fraction of an epoch, a number of batches, "500 steps" or "30 min".
    pub val_check_interval: Span,
    /// Validate only in every nth epoch. With null, batches are counted across epochs.
    pub check_val_every_n_epoch: Option<u64>,
    /// Validation batches to run before training, to detect errors early; -1 means all.
    pub num_sanity_val_steps: i64,
    /// Batches per optimizer step, or a map from an epoch to the number that applies from it on.
    pub accumulate_grad_batches: Accumulation,
    /// Clip gradients to this norm or value.
    pub gradient_clip_val: Option<f64>,
    /// Clip by "norm" or by "value".
    pub gradient_clip_algorithm: ClipAlgorithm,
    /// Run this many batches of each kind (true means 1), with no logs and no checkpoints.
    #[serde(deserialize_with = "deserialize_count_or_bool")]
    #[schemars(with = "CountOrBool")]
    pub fast_dev_run: u64,
    /// Recreate the loaders every n epochs; 0 means never.
    pub reload_dataloaders_every_n_epochs: u64,
    /// Send the steps' metrics to the loggers every n optimizer steps.
    pub log_every_n_steps: u64,
    /// Write metrics.csv, TensorBoard's events and report.html. A config may list loggers here, which replace TensorBoard's.
    pub logger: bool,
    /// Write checkpoints, and resume from them.
    pub enable_checkpointing: bool,
    /// The interval of the recovery checkpoint, from which a killed run resumes, such as "20 steps".
    pub save_every: Span,
    /// Show progress: a bar on a terminal, periodic lines elsewhere.
    pub enable_progress_bar: bool,
    /// Print the model's layers before training.
    pub enable_model_summary: bool,
    /// The parent of new run directories.
    pub default_root_dir: PathBuf,
    /// The action on SIGINT, SIGTERM, SIGHUP and SIGUSR1: save and "exit", save and "return" an error, or "leave" them unhandled.
    pub on_signal: OnSignal,
    /// Hooks to disable: "hook" for all receivers, or "receiver.hook" for task, data, callbacks or a type's name.
    pub skip_hooks: Vec<String>,
    /// Write the name of each dispatched hook to hooks.txt.
    pub trace_hooks: bool,
    /// Print the loop with the receivers of each hook before it runs.
    pub print_loop: bool,
    /// Time each hook of each receiver, and write profile.txt and a Chrome trace, profile.json.
    #[serde(deserialize_with = "deserialize_profiler")]
    #[schemars(with = "ProfilerChoice")]
    pub profiler: bool,
    /// Probes on the model's inner modules, such as [{function: dead_units}].
    pub probes: Vec<ProbeConfig>,
}

impl Default for TrainerOptions {
    fn default() -> Self {
        let unlimited = Span::Share(1.0);
        Self {
            accelerator: Accelerator::Auto,
            precision: Precision::True32,
            deterministic: true,
            cuda_graphs: false,
            devices: Devices::Auto,
            num_nodes: None,
            strategy: StrategyName::Auto,
            sync_batchnorm: false,
            rank_timeout: Span::Time(Duration::from_secs(30 * 60)),
            num_threads: None,
            max_epochs: None,
            min_epochs: None,
            max_steps: None,
            min_steps: None,
            max_time: None,
            limit_train_batches: unlimited,
            limit_val_batches: unlimited,
            limit_test_batches: unlimited,
            limit_predict_batches: unlimited,
            val_check_interval: unlimited,
            check_val_every_n_epoch: Some(1),
            num_sanity_val_steps: 2,
            accumulate_grad_batches: Accumulation::Fixed(1),
            gradient_clip_val: None,
            gradient_clip_algorithm: ClipAlgorithm::Norm,
            fast_dev_run: 0,
            reload_dataloaders_every_n_epochs: 0,
            log_every_n_steps: 50,
            logger: true,
            enable_checkpointing: true,
            save_every: Span::Time(Duration::from_secs(180)),
            enable_progress_bar: true,
            enable_model_summary: true,
            default_root_dir: "runs".into(),
            on_signal: OnSignal::Exit,
            skip_hooks: Vec::new(),
            trace_hooks: false,
            print_loop: false,
            profiler: false,
            probes: Vec::new(),
        }
    }
}

/// The device type of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Accelerator {
    /// An NVIDIA GPU if there is one, else Apple's, else the CPU.
    Auto,
    /// The CPU.
    Cpu,
    /// The first NVIDIA GPU.
    #[serde(alias = "gpu")]
    Cuda,
    /// The GPU of Apple's processors.
    Mps,
    /// Rejected: libtorch supports TPUs only through Python.
    #[schemars(skip)]
    Tpu,
    /// Rejected: libtorch supports IPUs only through Python.
    #[schemars(skip)]
    Ipu,
}

/// How gradients are clipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ClipAlgorithm {
    /// Scale an optimizer's gradients to a maximum total 2-norm.
    Norm,
    /// Clamp each element.
    Value,
}

/// The action of a run on SIGINT, SIGTERM, SIGHUP or SIGUSR1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OnSignal {
    /// Save, clean up, and exit with status 128 + n.
    Exit,
    /// Save, clean up, and return an `Interrupted` error.
    Return,
    /// Install no handler, for programs that have their own.
    Leave,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected true, false or a number of batches")]
enum CountOrBool {
    Count(u64),
    Bool(bool),
}

fn deserialize_count_or_bool<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    Ok(match CountOrBool::deserialize(deserializer)? {
        CountOrBool::Count(count) => count,
        CountOrBool::Bool(enabled) => enabled.into(),
    })
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase", expecting = "expected true, false or \"simple\"")]
enum ProfilerChoice {
    Simple,
    #[serde(untagged)]
    Bool(Option<bool>),
}

fn deserialize_profiler<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    let choice = ProfilerChoice::deserialize(deserializer)?;
    Ok(matches!(choice, ProfilerChoice::Simple | ProfilerChoice::Bool(Some(true))))
}

impl TrainerOptions {
    /// Returns an error that names the first invalid option and its value.
    pub fn check(&self) -> Result<()> {
        let is_limit = |limit: Span| match limit {
            Span::Share(fraction) => (0.0..=1.0).contains(&fraction),
            other => matches!(other, Span::Batches(_)),
        };
        let is_interval = |span: Span| {
            !span.is_zero()
                && !matches!(span, Span::Share(fraction) if !(0.0..=1.0).contains(&fraction))
        };
        let limit = "an integer number of batches, or a fraction from 0.0 to 1.0";
        let interval = "a length above zero, such as \"100 steps\"";
        let count = "a count, or -1 for no limit";
        let accumulation = self.accumulate_grad_batches.list_changes();
        let clip = self.gradient_clip_val;
        let rules = [
            ("devices", self.devices.is_valid(), Devices::REQUIREMENT),
            (
                "num_nodes",
                self.num_nodes.is_none_or(|n| (1..=65536).contains(&n)),
                "from 1 to 65536",
            ),
            (
                "rank_timeout",
                matches!(self.rank_timeout, Span::Time(time) if time.as_secs() > 0),
                "a time of 1 s or more, such as \"30 min\"",
            ),
            (
                "num_threads",
                self.num_threads.is_none_or(|n| (1..=4096).contains(&n)),
                "from 1 to 4096",
            ),
            ("max_epochs", self.max_epochs.is_none_or(|n| n >= -1), count),
            ("max_steps", self.max_steps.is_none_or(|n| n >= -1), count),
            (
                "max_time",
                matches!(self.max_time, None | Some(Span::Time(_))),
                "a time, such as \"12 h\"",
            ),
            ("limit_train_batches", is_limit(self.limit_train_batches), limit),
            ("limit_train_batches", !self.limit_train_batches.is_zero(), "above zero"),
            ("limit_val_batches", is_limit(self.limit_val_batches), limit),
            ("limit_test_batches", is_limit(self.limit_test_batches), limit),
            ("limit_predict_batches", is_limit(self.limit_predict_batches), limit),
            ("val_check_interval", is_interval(self.val_check_interval), interval),
            ("save_every", is_interval(self.save_every), interval),
            (
                "check_val_every_n_epoch",
                self.check_val_every_n_epoch != Some(0),
                "at least 1, or null",
            ),
            ("num_sanity_val_steps", self.num_sanity_val_steps >= -1, count),
            ("accumulate_grad_batches", accumulation.iter().all(|(_, n)| *n > 0), "at least 1"),
            (
                "gradient_clip_val",
                clip.is_none_or(|max| max >= 0.0 && max.is_finite()),
                "0 or more",
            ),
            ("log_every_n_steps", self.log_every_n_steps > 0, "at least 1"),
        ];
        if let Some((name, _, requirement)) = rules.iter().find(|(_, is_valid, _)| !is_valid) {
            let value = &serde_json::to_value(self)?[name];
            return Err(config_error!("the trainer's `{name}` must be {requirement}, got {value}"));
        }
        self.skip_hooks.iter().try_for_each(|entry| SkipRule::parse(entry).map(drop))
    }

    /// Returns the options with `fast_dev_run` applied, and `default_epochs` if no limit is set.
    pub fn resolve(&self, default_epochs: Option<u32>) -> Self {
        let mut options = self.clone();
        if self.max_epochs.is_none()
            && self.max_time.is_none()
            && self.max_steps.is_none_or(|n| n < 0)
        {
            options.max_epochs = default_epochs.map(i64::from);
        }
        if self.fast_dev_run > 0 {
            let batches = Span::Batches(self.fast_dev_run);
            options = Self {
                max_epochs: Some(1),
                max_steps: None,
                max_time: None,
                limit_train_batches: batches,
                limit_val_batches: batches,
                limit_test_batches: batches,
                limit_predict_batches: batches,
                val_check_interval: Span::Share(1.0),
                check_val_every_n_epoch: Some(1),
                num_sanity_val_steps: 0,
                logger: false,
                enable_checkpointing: false,
                ..options
            };
        }
        options
    }
}
