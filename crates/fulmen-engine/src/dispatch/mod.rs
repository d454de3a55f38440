//! The only path from the engine into hooks. Every call is seeded, traced and profiled, and its
//! error or panic is annotated with the hook, the receiver and the position.

mod profiler;
mod receivers;

pub(crate) use profiler::Profiler;
pub(crate) use receivers::{ReceiverId, Receivers};

use crate::api::{Adapter, Arguments, Context, HookObserver, RngScope, Target};
use crate::backend::{Batch, Task};
use crate::base::seed;
use crate::hooks::{Hook, HookKind, HookSet};
use anyhow::{Context as _, Result};
use std::fs::File;
use std::io::{LineWriter, Write};
use std::time::Instant;

pub(crate) struct Dispatcher<B: Adapter> {
    pub receivers: Receivers<B>,
    /// The hooks that have a receiver, trigger the observer, or are traced.
    active_hooks: HookSet,
    pub observer: Option<Box<dyn HookObserver<B>>>,
    pub trace: Option<LineWriter<File>>,
    pub profiler: Option<Profiler>,
    /// The seed of the code that computes the next loss.
    pub forward_seed: u64,
}

/// A call between [`Dispatcher::begin_call`] and [`Dispatcher::end_call`].
pub(crate) struct ActiveCall<B: Adapter> {
    hook: Hook,
    receiver_name: &'static str,
    rng: RngScope<B>,
    started: Option<Instant>,
}

impl<B: Adapter> Dispatcher<B> {
    pub fn new(
        callbacks: Vec<Box<B::Callback>>,
        observer: Option<Box<dyn HookObserver<B>>>,
        is_profiled: bool,
    ) -> Self {
        Self {
            receivers: Receivers::new(callbacks),
            active_hooks: HookSet::default(),
            observer,
            trace: None,
            profiler: is_profiled.then(Profiler::new),
            forward_seed: 0,
        }
    }

    pub fn get_observer_triggers(&self) -> HookSet {
        self.observer.as_ref().map_or_else(HookSet::default, |observer| observer.triggers())
    }

    /// Whether a receiver implements `hook`, or it triggers the observer.
    pub fn is_observed(&self, hook: Hook) -> bool {
        self.receivers.has_receiver(hook) || self.get_observer_triggers().contains(hook)
    }

    /// Must be called after each change to the receivers.
    pub fn update_active_hooks(&mut self) {
        let implemented = self.receivers.entries.iter().map(|entry| entry.hooks);
        let hooks = match self.trace {
            Some(_) => HookSet::of(Hook::ALL),
            None => implemented.fold(self.get_observer_triggers(), HookSet::union),
        };
        self.active_hooks = hooks.without(self.receivers.skipped_hooks);
    }

    /// Writes `hook` to the trace and triggers the observer, once per dispatch.
    pub fn trace_hook(&mut self, hook: Hook, task: &B::Task, cx: &mut Context<B>) -> Result<()> {
        if !self.active_hooks.contains(hook) {
            return Ok(());
        }
        if let Some(trace) = &mut self.trace {
            writeln!(trace, "{hook}").context("could not write hooks.txt")?;
        }
        self.observer.as_mut().map_or(Ok(()), |observer| observer.trigger(hook, task, cx))
    }

    /// Seeds a call of the receiver at `entry_index`, or of the default implementation. The caller
    /// runs [`enter_observer`](Self::enter_observer) and the hook, then [`end_call`](Self::end_call).
    pub fn begin_call(
        &mut self,
        hook: Hook,
        entry_index: Option<usize>,
        cx: &mut Context<B>,
    ) -> ActiveCall<B> {
        let entry = entry_index.map(|index| &self.receivers.entries[index]);
        let (receiver_name, receiver_seed) =
            entry.map_or(("fulmen", 0), |entry| (entry.name, entry.seed));
        let mut seed =
            seed::mix([cx.get_position_seed(), seed::hash_name(hook.name()), receiver_seed]);
        match hook {
            Hook::TrainingStep => self.forward_seed = seed,
            // A `backward` hook that recomputes the forward pass must draw the step's dropout masks.
            Hook::Backward if entry.is_some() => seed = self.forward_seed,
            _ => {}
        }
        let started = self.profiler.is_some().then(Instant::now);
        ActiveCall { hook, receiver_name, rng: cx.fork_rng(seed), started }
    }

    pub fn enter_observer(&mut self, task: &B::Task, cx: &mut Context<B>) -> Result<()> {
        self.observer.as_mut().map_or(Ok(()), |observer| observer.enter_call(task, cx))
    }

    pub fn end_call<R>(
        &mut self,
        call: ActiveCall<B>,
        result: Result<R>,
        task: &B::Task,
        cx: &mut Context<B>,
    ) -> Result<R> {
        let ActiveCall { hook, receiver_name, rng, started } = call;
        cx.restore_rng(rng);
        if let (Some(profiler), Some(started)) = (&mut self.profiler, started) {
            profiler.record(hook.name(), receiver_name, started);
        }
        let failed_module = result.is_err().then(|| task.take_failed_module_path()).flatten();
        let observed =
            self.observer.as_mut().map_or(Ok(()), |observer| observer.exit_call(task, cx));
        let result = result.and_then(|value| observed.and(cx.metrics.take_error()).map(|()| value));
        result.map_err(|error| {
            let error = match failed_module.filter(|path| !path.is_empty()) {
                Some(path) => error.context(format!("in the module `{path}`")),
                None => error,
            };
            error.context(format!("`{hook}` of {receiver_name} failed{}", cx.format_position()))
        })
    }

    /// Calls an event on all its receivers, or a choice on the first.
    #[inline]
    pub fn dispatch(
        &mut self,
        hook: Hook,
        arguments: &mut Arguments<B>,
        task: &mut B::Task,
        cx: &mut Context<B>,
    ) -> Result<()> {
        if hook.kind() == HookKind::Event && !self.active_hooks.contains(hook) {
            return Ok(());
        }
        self.call_receivers(hook, arguments, task, cx)
    }

    fn call_receivers(
        &mut self,
        hook: Hook,
        arguments: &mut Arguments<B>,
        task: &mut B::Task,
        cx: &mut Context<B>,
    ) -> Result<()> {
        self.trace_hook(hook, task, cx)?;
        if hook.kind() == HookKind::Choice {
            let index = self.receivers.entries.iter().position(|entry| entry.hooks.contains(hook));
            return self.call_receiver(hook, index, arguments, task, cx);
        }
        // The failure of one receiver must not prevent the clean-up of the others.
        let is_clean_up = matches!(hook, Hook::OnException | Hook::Teardown);
        let mut result = Ok(());
        for index in 0..self.receivers.entries.len() {
            if self.receivers.entries[index].hooks.contains(hook) && (is_clean_up || result.is_ok())
            {
                result = result.and(self.call_receiver(hook, Some(index), arguments, task, cx));
            }
        }
        result
    }

    fn call_receiver(
        &mut self,
        hook: Hook,
        entry_index: Option<usize>,
        arguments: &mut Arguments<B>,
        task: &mut B::Task,
        cx: &mut Context<B>,
    ) -> Result<()> {
        let call = self.begin_call(hook, entry_index, cx);
        let result = B::catch_panic(|| {
            self.enter_observer(task, cx)?;
            let Some(entry) = entry_index.map(|index| &self.receivers.entries[index]) else {
                return B::call_hook(hook, Target::Default, arguments, task, cx);
            };
            let index = match entry.id {
                ReceiverId::DataModule => {
                    return B::call_hook(hook, Target::DataModule, arguments, task, cx);
                }
                ReceiverId::Task => return B::call_hook(hook, Target::Task, arguments, task, cx),
                ReceiverId::Callback(index) => index,
            };
            // Records which callback requests a stop, so that a resume can ask it again.
            let earlier_request = cx.progress.stop_request.take();
            let target = Target::Callback(&mut *self.receivers.callbacks[index]);
            let result = B::call_hook(hook, target, arguments, task, cx);
            match cx.progress.stop_request {
                Some(_) => drop(cx.progress.stop_requesters.insert(entry.key.clone())),
                None => cx.progress.stop_request = earlier_request,
            }
            result
        });
        self.end_call(call, result, task, cx)
    }

    /// Converts a batch to the run's precision, and calls the transfer hooks.
    pub fn transfer_batch(
        &mut self,
        batch: &mut B::Batch,
        task: &mut B::Task,
        cx: &mut Context<B>,
    ) -> Result<()> {
        batch.convert(cx.options.precision);
        let hooks = B::HOOK_ORDER.transfer;
        if self.profiler.is_none() && !hooks.iter().any(|hook| self.active_hooks.contains(*hook)) {
            let arguments = &mut Arguments::Transfer(batch);
            return B::call_hook(Hook::TransferBatchToDevice, Target::Default, arguments, task, cx);
        }
        cx.position.batch_size = Some(batch.count_samples() as f64);
        let arguments = &mut Arguments::Transfer(batch);
        hooks.iter().try_for_each(|hook| self.dispatch(*hook, arguments, task, cx))?;
        cx.position.batch_size = None;
        Ok(())
    }
}
