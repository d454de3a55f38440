//! A backend without a tensor library, and a front end that runs a fit on it.

mod backend;
mod device;
mod model;
mod ranks;

pub use backend::Fake;
pub use device::{Counts, synchronize_device};
pub use ranks::{ThreadCommunicator, run_on_ranks};

use anyhow::{Error, Result};
use fulmen_engine::api::{Callback, CallbackRole, Context};
use fulmen_engine::backend::DataInfo;
use fulmen_engine::base::Stage;
use fulmen_engine::checkpoint::{Checkpoint, RunDirectory};
use fulmen_engine::distributed::ControlChannel;
use fulmen_engine::hooks::{Hook, HookSet};
use fulmen_engine::options::TrainerOptions;
use fulmen_engine::run::RunSpec;
use fulmen_engine::trainer::{Components, Frontend, Model, Session, StartOptions};
use model::{Loader, Regression, State};
use std::path::Path;
use std::sync::Arc;

/// The inputs of one fit.
pub struct Fit {
    pub options: TrainerOptions,
    pub task: Regression,
    pub samples: Vec<f64>,
    pub batch_size: usize,
    pub is_asynchronous: bool,
    pub communicator: Option<Arc<ThreadCommunicator>>,
}

#[derive(Debug)]
pub struct FitResult {
    pub weight: f64,
    pub metrics: Vec<(String, f64)>,
    pub global_step: u64,
    pub counts: Counts,
    pub notices: Vec<String>,
    pub was_finished: bool,
}

impl FitResult {
    /// The values that equal runs must agree on exactly.
    pub fn get_values(&self) -> (f64, &[(String, f64)], u64) {
        (self.weight, &self.metrics, self.global_step)
    }
}

impl Fit {
    /// Two epochs, in batches of 4.
    pub fn new(sample_count: u32) -> Self {
        let mut options = TrainerOptions::default();
        (options.max_epochs, options.num_sanity_val_steps) = (Some(2), 0);
        options.enable_progress_bar = false;
        let samples = (1..=sample_count).map(|index| f64::from(index).sin()).collect();
        let task = Regression::default();
        Self { options, task, samples, batch_size: 4, is_asynchronous: false, communicator: None }
    }

    /// Calls `handler` in `hooks` and in the training step.
    pub fn set_handler(
        &mut self,
        hooks: &[Hook],
        handler: impl FnMut(Hook, &mut Context<Fake>) -> Result<()> + 'static,
    ) {
        (self.task.hooks, self.task.handler) = (HookSet::of(hooks), Box::new(handler));
    }

    /// Runs without checkpoints.
    pub fn run(mut self) -> Result<FitResult> {
        self.options.enable_checkpointing = false;
        self.run_in(tempfile::tempdir()?.path())
    }

    pub fn run_in(mut self, run_dir: &Path) -> Result<FitResult> {
        device::COUNTS.take();
        let cx = Context::new(
            self.options.resolve(None),
            Stage::Fit,
            Fake { is_asynchronous: self.is_asynchronous, pending_signal: None },
            ranks::MeanStrategy(self.communicator.clone()),
            self.communicator.map(|link| ControlChannel::new(link)).unwrap_or_default(),
            RunDirectory::new(run_dir, Some(run_dir.to_owned())),
        );
        let components = Components { cx, callbacks: Vec::new(), observer: None };
        let (mut spec, mut frontend) = (RunSpec::default(), FakeFrontend);
        let mut session =
            Session::new(components, &mut spec, &mut frontend, StartOptions::default());
        let loaders = [self.samples, vec![0.5, 1.0, 1.5, 2.0, 2.5]]
            .map(|samples| vec![("0".to_owned(), Box::new(Loader::new(samples, self.batch_size)))]);
        let result = session.run(&mut self.task, loaders, None)?;
        let cx = session.into_components().cx;
        let metrics = cx.metrics();
        Ok(FitResult {
            weight: self.task.weight.value.to_scalar(),
            metrics: metrics.iter().map(|(name, value)| (name.to_string(), *value)).collect(),
            global_step: cx.global_step(),
            counts: device::COUNTS.take(),
            notices: result.notices,
            was_finished: result.was_finished,
        })
    }
}

impl Model<Fake> for Regression {
    fn get_task(&mut self) -> Option<&mut Self> {
        Some(self)
    }

    fn build_task(&mut self, _: DataInfo, _: Option<&Checkpoint<Fake>>, _: u64) -> Result<()> {
        Ok(())
    }

    fn get_blueprint(&self) -> Result<State> {
        Ok(State::new())
    }

    fn add_blueprint_defaults(&self, stored: &State) -> Result<State> {
        Ok(stored.shallow_clone())
    }
}

struct FakeFrontend;

impl Frontend<Fake> for FakeFrontend {
    fn prepare_device(&mut self, _: &mut Context<Fake>) -> Result<()> {
        Ok(())
    }

    fn connect_devices(&mut self, _: &mut Context<Fake>) -> Result<()> {
        Ok(())
    }

    fn start_strategy(&mut self, _: &mut Context<Fake>) -> Result<()> {
        Ok(())
    }

    fn create_placeholder_task(&self) -> Box<Regression> {
        Box::default()
    }

    fn create_default_callback(&self, _: CallbackRole) -> Option<Box<dyn Callback<Fake>>> {
        None
    }

    fn get_default_seed(&self) -> u64 {
        7
    }

    fn annotate_error(&self, error: Error) -> Error {
        error
    }

    fn write_report(&mut self, _: &mut Context<Fake>) {}
}

#[track_caller]
pub fn assert_error_contains(result: Result<FitResult>, fragment: &str) {
    let message = format!("{:#}", result.unwrap_err());
    assert!(message.contains(fragment), "`{fragment}` is not in: {message}");
}
