//! The trainer's builder methods.

use super::Trainer;
use crate::distributed::Devices;
use crate::loggers::Logger;
use crate::nn::Module;
use crate::{Accelerator, Accumulation, ClipAlgorithm, OnSignal, RunConfig, TrainerOptions};
use crate::{Callback, Context, Optimizers, Result, Run, Span, Strategy};
use std::path::PathBuf;
use std::rc::Rc;

macro_rules! option_setters {
    ($($name:ident: $type:ty,)*) => {$(
        #[doc = concat!("Sets [`TrainerOptions::", stringify!($name), "`].")]
        #[allow(clippy::useless_conversion)]
        pub fn $name(mut self, $name: $type) -> Self {
            self.options.$name = $name.into();
            self
        }
    )*};
}

impl Trainer {
    /// A trainer with the default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// A trainer with these options.
    pub fn from_options(options: TrainerOptions) -> Self {
        Self { options, ..Self::default() }
    }

    /// The options, to change between calls.
    pub fn options_mut(&mut self) -> &mut TrainerOptions {
        &mut self.options
    }

    option_setters! {
        accelerator: Accelerator,
        precision: crate::Precision,
        deterministic: bool,
        cuda_graphs: bool,
        devices: impl Into<Devices>,
        num_nodes: u32,
        sync_batchnorm: bool,
        rank_timeout: impl Into<Span>,
        num_threads: u32,
        max_epochs: i64,
        min_epochs: u64,
        max_steps: i64,
        min_steps: u64,
        limit_train_batches: impl Into<Span>,
        limit_val_batches: impl Into<Span>,
        limit_test_batches: impl Into<Span>,
        limit_predict_batches: impl Into<Span>,
        val_check_interval: impl Into<Span>,
        check_val_every_n_epoch: impl Into<Option<u64>>,
        num_sanity_val_steps: i64,
        accumulate_grad_batches: impl Into<Accumulation>,
        gradient_clip_val: f64,
        gradient_clip_algorithm: ClipAlgorithm,
        fast_dev_run: u64,
        reload_dataloaders_every_n_epochs: u64,
        log_every_n_steps: u64,
        logger: bool,
        enable_checkpointing: bool,
        save_every: impl Into<Span>,
        enable_progress_bar: bool,
        enable_model_summary: bool,
        default_root_dir: impl Into<PathBuf>,
        on_signal: OnSignal,
        trace_hooks: bool,
        print_loop: bool,
        profiler: bool,
    }

    /// Sets [`TrainerOptions::max_time`].
    pub fn max_time(mut self, max_time: std::time::Duration) -> Self {
        self.options.max_time = Some(max_time.into());
        self
    }

    /// Adds to [`TrainerOptions::skip_hooks`]. An entry is a [`Hook`](crate::Hook) or a string.
    pub fn skip_hooks(mut self, hooks: impl IntoIterator<Item = impl ToString>) -> Self {
        self.options.skip_hooks.extend(hooks.into_iter().map(|hook| hook.to_string()));
        self
    }

    /// Skips hooks in the next call only.
    pub fn skip_hooks_once(&mut self, hooks: impl IntoIterator<Item = impl ToString>) -> &mut Self {
        self.hooks_to_skip_once.extend(hooks.into_iter().map(|hook| hook.to_string()));
        self
    }

    /// Adds a callback. Callbacks run in the order in which they were added.
    pub fn callback(self, callback: impl Callback) -> Self {
        self.boxed_callback(Box::new(callback))
    }

    /// [`callback`](Self::callback) for one whose type is chosen at run time.
    pub fn boxed_callback(mut self, callback: Box<dyn Callback>) -> Self {
        self.initial_states.push(callback.state_dict().map(|state| state.deep_copy()));
        self.callbacks.push(callback);
        self
    }

    /// Adds a logger to the default ones, which `logger(false)` disables.
    pub fn add_logger(mut self, logger: impl Logger) -> Self {
        self.loggers.push(Box::new(logger));
        self
    }

    /// Uses these loggers instead of TensorBoard's. `metrics.csv` is still written.
    pub fn loggers(mut self, loggers: impl IntoIterator<Item = Box<dyn Logger>>) -> Self {
        self.loggers.extend(loggers);
        Self { has_explicit_loggers: true, ..self }
    }

    /// Uses this strategy, instead of the one that [`TrainerOptions::strategy`] names.
    pub fn strategy(mut self, strategy: impl Strategy) -> Self {
        self.strategy = Some(Box::new(strategy));
        self
    }

    /// Creates the optimizers for each fit, instead of the task's `configure_optimizers`.
    pub fn optimizers(
        mut self,
        configure: impl Fn(&dyn Module, &Context) -> Result<Optimizers> + 'static,
    ) -> Self {
        self.spec.optimizer_factory =
            Some(Rc::new(move |task, cx| Ok(configure(task, Context::wrap(cx))?.0)));
        self
    }

    /// Replaces [`loops::validate`](crate::loops::validate), in `validate` and within `fit`.
    pub fn validation_loop(mut self, body: impl Fn(&mut Run) -> Result<()> + 'static) -> Self {
        self.spec.validation_loop = Some(Rc::new(move |run| body(Run::wrap_mut(run))));
        self
    }

    /// Sets the run's seed. The default is that of [`seed_everything`](crate::seed_everything),
    /// or, for an evaluation, of its checkpoint.
    pub fn seed(mut self, seed: u64) -> Self {
        self.start.seed = Some(seed);
        self
    }

    /// Sets the run directory. A fit that finds a checkpoint there resumes from it.
    pub fn run_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.run_dir = Some(path.into());
        self
    }

    /// Makes the next call resume or evaluate this checkpoint. The file is only read.
    pub fn ckpt_path(mut self, path: impl Into<PathBuf>) -> Self {
        self.start.ckpt_path = Some(path.into());
        self
    }

    /// Makes the next call start from the weights in a safetensors file or a checkpoint, unless it
    /// resumes.
    pub fn init_weights(mut self, path: impl Into<PathBuf>) -> Self {
        self.start.init_weights = Some(path.into());
        self
    }

    /// Records the config from which this trainer was created.
    pub fn config(mut self, config: RunConfig) -> Self {
        self.spec.config = Some(config);
        self
    }
}
