//! From a loss to an optimizer step: backward, accumulation, loss scaling, gradient reduction,
//! schedulers and graph capture.

mod accumulation;
mod distributed;
mod graph;
mod loss_scale;
mod schedulers;
mod shared_parameters;
mod update;

pub use graph::GraphCapture;

use crate::api::{Adapter, Arguments, Context, HookObserver, Loss};
use crate::base::seed;
use crate::dispatch::{Dispatcher, ReceiverId};
use crate::hooks::Hook;
use accumulation::Window;
use anyhow::Result;
use graph::GraphCache;

/// An [`Adapter`] that can train.
pub trait TrainingAdapter: Adapter {
    /// The capture of a step as a device graph.
    type Graph: GraphCapture<Self>;

    /// Calls the task's `training_step`.
    fn run_training_step(
        task: &mut Self::Task,
        batch: &Self::Batch,
        cx: &mut TrainContext<Self>,
    ) -> Result<Self::Outcome>;
}

/// The [`Context`] of a training step, which can also call hooks and optimize.
pub struct TrainContext<B: TrainingAdapter> {
    /// The context that all hooks receive.
    pub cx: Context<B>,
    pub(crate) hooks: Dispatcher<B>,
    pub(crate) window: Window,
    graph: GraphCache<B>,
    /// The latest training step has called [`optimize`](Self::optimize).
    pub(crate) is_step_manual: bool,
}

impl<B: TrainingAdapter> TrainContext<B> {
    pub(crate) fn new(
        cx: Context<B>,
        callbacks: Vec<Box<B::Callback>>,
        observer: Option<Box<dyn HookObserver<B>>>,
    ) -> Self {
        let hooks = Dispatcher::new(callbacks, observer, cx.options.profiler);
        Self {
            cx,
            hooks,
            window: Window::default(),
            graph: GraphCache::default(),
            is_step_manual: false,
        }
    }

    /// Accumulates `loss` for the optimizer `name`, and steps it if the batch closes a window.
    pub fn optimize(&mut self, task: &mut B::Task, name: &str, loss: &Loss<B>) -> Result<()> {
        let index = self.cx.optimizers.find_index(name)?;
        self.is_step_manual = true;
        let _autocast = self.set_autocast(false);
        self.optimize_loss(task, index..index + 1, loss, false)?;
        // The step's later random numbers must not depend on what the hooks have drawn.
        self.hooks.forward_seed = seed::mix([self.cx.get_position_seed()]);
        self.cx.reseed(self.hooks.forward_seed);
        Ok(())
    }

    #[inline]
    fn set_autocast(&self, enabled: bool) -> B::AutocastGuard {
        self.cx.backend.set_autocast(self.cx.options.precision, enabled)
    }

    /// Calls an event or choice hook.
    #[inline]
    pub(crate) fn dispatch(
        &mut self,
        hook: Hook,
        task: &mut B::Task,
        mut arguments: Arguments<B>,
    ) -> Result<()> {
        self.hooks.dispatch(hook, &mut arguments, task, &mut self.cx)
    }

    /// Calls an event hook that has no arguments.
    #[inline]
    pub(crate) fn emit_event(&mut self, hook: Hook, task: &mut B::Task) -> Result<()> {
        self.dispatch(hook, task, Arguments::None)
    }

    /// Calls `hooks` in order, with the same arguments.
    #[inline]
    pub(crate) fn dispatch_all(
        &mut self,
        hooks: &[Hook],
        task: &mut B::Task,
        mut arguments: Arguments<B>,
    ) -> Result<()> {
        hooks
            .iter()
            .try_for_each(|hook| self.hooks.dispatch(*hook, &mut arguments, task, &mut self.cx))
    }

    /// Runs `body` as a core hook of the task. Steps run under autocast.
    pub(crate) fn call_core_hook<R>(
        &mut self,
        hook: Hook,
        task: &mut B::Task,
        body: impl FnOnce(&mut Self, &mut B::Task) -> Result<R>,
    ) -> Result<R> {
        self.hooks.trace_hook(hook, task, &mut self.cx)?;
        let index =
            self.hooks.receivers.entries.iter().position(|entry| entry.id == ReceiverId::Task);
        let _autocast = self.set_autocast(hook == Hook::get_step_hook(self.cx.stage()));
        let call = self.hooks.begin_call(hook, index, &mut self.cx);
        let result = B::catch_panic(|| {
            self.hooks.enter_observer(task, &mut self.cx)?;
            body(self, task)
        });
        self.hooks.end_call(call, result, task, &mut self.cx)
    }
}
