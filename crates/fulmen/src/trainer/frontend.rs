//! The steps of a session that need libtorch, the built-in callbacks or the report.

use super::hardware;
use crate::api::backend::Torch;
use crate::api::{EngineContext, SingleDevice};
use crate::callbacks::{CallbackRole, ModelCheckpoint, ModelSummary, ProgressBar};
use crate::data::DataInfo;
use crate::nn::{Module, SharedStatistics, State};
use crate::{
    Callback, Checkpoint, Context, DynModel, DynTask, Error, Result, Stage, Task, panics, reports,
    seed,
};
use fulmen_engine::distributed::Topic;
use fulmen_engine::trainer::{Frontend, Model};
use fulmen_sys::threads::{self, ThreadLimit};
use std::mem;

/// The task until the model is built.
#[derive(Module)]
struct Unbuilt {}

#[crate::hooks]
impl Task for Unbuilt {
    type Batch = ();
}

/// Restores the thread's settings when it is dropped.
#[derive(Default)]
pub(super) struct TorchFrontend {
    // In drop order.
    rank_thread_limit: Option<ThreadLimit>,
    thread_limit: Option<ThreadLimit>,
    outer_statistics: Option<Option<SharedStatistics>>,
}

impl Drop for TorchFrontend {
    fn drop(&mut self) {
        self.outer_statistics.take().map(SharedStatistics::install);
        fulmen_sys::rng::follow_device(None);
    }
}

/// Identifies this node and the cores that this process may use.
fn read_cpu_affinity() -> String {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let status = read("/proc/self/status");
    let mask = status.lines().find(|line| line.starts_with("Cpus_allowed:"));
    read("/proc/sys/kernel/random/boot_id") + mask.unwrap_or_default()
}

impl Frontend<Torch> for TorchFrontend {
    fn prepare_device(&mut self, cx: &mut EngineContext) -> Result<()> {
        self.thread_limit = Some(hardware::limit_threads(cx.options()));
        cx.backend.device = hardware::prepare_device(Context::wrap_mut(cx))?;
        fulmen_sys::rng::follow_device(Some(cx.backend.device));
        Ok(())
    }

    fn connect_devices(&mut self, cx: &mut EngineContext) -> Result<()> {
        let affinities = cx.channel().all_gather_checked(Topic::SetUp, &read_cpu_affinity())?;
        let group = cx.strategy.group.clone();
        group.connect_device(cx.backend.device)?;
        if cx.options().num_threads.is_none() && std::env::var_os("OMP_NUM_THREADS").is_none() {
            let ranks_per_cpu_set =
                affinities.iter().filter(|other| **other == affinities[cx.rank()]).count();
            let thread_count = tch::get_num_threads() / ranks_per_cpu_set as i32;
            self.rank_thread_limit = Some(threads::limit_to(thread_count.max(1)));
        }
        let all_reduce = move |local: &_| group.all_reduce_differentiable(local);
        let statistics = SharedStatistics::new(all_reduce, cx.options().sync_batchnorm);
        self.outer_statistics = Some(SharedStatistics::install(Some(statistics)));
        Ok(())
    }

    fn start_strategy(&mut self, cx: &mut EngineContext) -> Result<()> {
        let mut strategy = mem::replace(&mut cx.strategy.inner, Box::new(SingleDevice));
        let result = panics::catch(|| strategy.start(Context::wrap_mut(cx)));
        cx.strategy.inner = strategy;
        result
    }

    fn create_placeholder_task(&self) -> Box<dyn DynTask> {
        Box::new(Unbuilt {})
    }

    fn create_default_callback(&self, role: CallbackRole) -> Option<Box<dyn Callback>> {
        match role {
            CallbackRole::Checkpointing => Some(Box::new(ModelCheckpoint::best_loss())),
            CallbackRole::ModelSummary => Some(Box::new(ModelSummary::default())),
            CallbackRole::ProgressBar => Some(Box::new(ProgressBar::default())),
            _ => None,
        }
    }

    fn get_default_seed(&self) -> u64 {
        seed::get_default_seed()
    }

    fn annotate_error(&self, error: Error) -> Error {
        hardware::add_advice(error)
    }

    /// The report is derived from the run's other files, so its failure does not fail the run.
    fn write_report(&mut self, cx: &mut EngineContext) {
        let has_new_metrics = cx.options().logger && cx.entry_point() != Stage::Predict;
        let run_dir = cx.existing_run_dir().filter(|path| path.join("metrics.csv").exists());
        if let Some(run_dir) = run_dir.filter(|_| has_new_metrics && cx.rank() == 0)
            && let Err(error) = reports::write(&[run_dir], run_dir.join(reports::FILE))
        {
            cx.notice(format!("The report was not written: {error:#}"));
        }
    }
}

pub(super) struct ModelAdapter<'a>(pub &'a mut dyn DynModel);

impl Model<Torch> for ModelAdapter<'_> {
    fn get_task(&mut self) -> Option<&mut dyn DynTask> {
        self.0.task()
    }

    fn build_task(&mut self, info: DataInfo, start: Option<&Checkpoint>, seed: u64) -> Result<()> {
        // The initial weights are those that PyTorch draws after `torch.manual_seed(seed)`.
        let _generator = fulmen_sys::rng::fork(0);
        fulmen_sys::rng::manual_seed(seed);
        self.0.build_from(info, start)
    }

    fn get_blueprint(&self) -> Result<State> {
        self.0.blueprint()
    }

    fn add_blueprint_defaults(&self, stored: &State) -> Result<State> {
        self.0.complete_blueprint(stored)
    }
}
