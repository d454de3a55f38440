//! One call of the trainer: joins the ranks, lends the trainer's components to an engine session,
//! and takes them back.

use super::frontend::{ModelAdapter, TorchFrontend};
use super::{Loop, Report, Trainer};
use crate::api::backend::{GroupStrategy, Torch};
use crate::api::{EngineContext, SingleDevice};
use crate::callbacks::CallbackRole;
use crate::distributed::DataParallel;
use crate::loggers::{CsvLogger, Logger, TensorBoardLogger};
use crate::process_group::{Group, Membership, launch};
use crate::{
    Context, Data, DynModel, Hook, Interrupted, OnSignal, Result, Run, Stage, TrainerOptions,
    console, files, signals,
};
use anyhow::anyhow;
use fulmen_engine::checkpoint::RunDirectory;
use fulmen_engine::config_error;
use fulmen_engine::trainer::{Components, Session, StartOptions};
use fulmen_sys::scoped_ref::{self, ScopedRef};
use std::any::Any;
use std::mem;
use std::path::PathBuf;

/// Lightning's epoch limit for a fit that has no other limit.
const DEFAULT_EPOCHS: u32 = 1000;

/// The arguments of one call of the trainer.
pub(super) struct Call<'a, 'b> {
    pub stage: Stage,
    pub model: &'a mut dyn DynModel,
    pub data: Data<'b>,
    pub body: Option<Loop<'a>>,
}

impl Trainer {
    pub(super) fn run_call(&mut self, call: Call) -> Result<Report> {
        fulmen_engine::base::messages::set_handler(console::print_line);
        let options = self.resolve_options()?;
        if call.stage == Stage::Fit {
            self.reset_callbacks()?;
        }
        let (on_signal, checks_resume) =
            (options.on_signal, self.spec.safe_point_observer.is_some());
        // A finder's loop branches on its local losses, so it runs in one process.
        let membership = match self.start.is_dry_run {
            true => None,
            false => Membership::join(&options, call.stage, checks_resume)?,
        };
        let group = membership.as_ref().map(|membership| membership.group.clone());
        let mut result = self.run_on_group(call, options, group);
        if let Some(membership) = membership {
            result = membership.leave(result);
        }
        let interrupted =
            result.as_ref().err().and_then(|error| error.downcast_ref::<Interrupted>());
        if let Some(interrupted) = interrupted.filter(|_| on_signal == OnSignal::Exit) {
            signals::exit_when_all_have_saved(interrupted.signal);
        }
        result
    }

    /// Validates the options and paths, and returns the options of this call.
    fn resolve_options(&mut self) -> Result<TrainerOptions> {
        let is_timed =
            self.callbacks.iter().any(|callback| callback.role() == CallbackRole::TimeLimit);
        let default_epochs = (!is_timed).then_some(self.default_epochs.unwrap_or(DEFAULT_EPOCHS));
        let mut options = self.options.resolve(default_epochs);
        options.skip_hooks.append(&mut self.hooks_to_skip_once);
        self.options.check().and(options.check())?;
        self.strategy.as_ref().map_or(Ok(()), |strategy| strategy.check(&options))?;
        for (option, path) in [
            ("run_dir", &mut self.run_dir),
            ("ckpt_path", &mut self.start.ckpt_path),
            ("init_weights", &mut self.start.init_weights),
        ] {
            let expanded = path.as_ref().map(files::expand_path).transpose();
            *path = expanded.map_err(|error| config_error!("`{option}`: {error}"))?;
        }
        Ok(options)
    }

    fn reset_callbacks(&mut self) -> Result<()> {
        for (callback, state) in self.callbacks.iter_mut().zip(&self.initial_states) {
            let name = callback.receiver_name();
            let state = state
                .as_ref()
                .map_err(|error| anyhow!("`state_dict` of {name} failed: {error:#}"))?;
            if callback.implemented().contains(Hook::StateDict) {
                callback.load_state_dict(state)?;
            }
        }
        Ok(())
    }

    fn run_on_group(
        &mut self,
        call: Call,
        options: TrainerOptions,
        group: Option<Group>,
    ) -> Result<Report> {
        let Call { stage, model, data: Data { module, main, validation }, body } = call;
        let observer = self.probes.take_observer(&options.probes, stage)?;
        let (has_custom_strategy, logger_count) = (self.strategy.is_some(), self.loggers.len());
        let run_session = |data_module| {
            let mut cx = self.create_context(stage, options, group, data_module)?;
            cx.backend.active_probes = observer.list_names().map(|name| (name, true)).collect();
            let observer = (!cx.backend.active_probes.is_empty()).then(|| Box::new(observer) as _);
            let components = Components { cx, callbacks: mem::take(&mut self.callbacks), observer };
            let start = StartOptions {
                ckpt_path: self.start.ckpt_path.take(),
                init_weights: self.start.init_weights.take(),
                ..self.start
            };
            // The run reseeds this thread's generator. The caller's is restored afterwards.
            let _generator = fulmen_sys::rng::fork(0);
            let mut frontend = TorchFrontend::default();
            let mut session = Session::new(components, &mut self.spec, &mut frontend, start);
            let body = body.map(|body| {
                Box::new(|run: &mut fulmen_engine::run::Run<Torch>| body(Run::wrap_mut(run))) as _
            });
            let result = session.run(&mut ModelAdapter(model), [main.0, validation.0], body);
            anyhow::Ok((result, session.into_components()))
        };
        let (result, Components { mut cx, callbacks, observer }) = match module {
            Some(module) => scoped_ref::with_scoped_ref(module, run_session)?,
            None => run_session(ScopedRef::default())?,
        };

        let report = result.map(|result| Report::new(Context::wrap(&cx), result));
        self.callbacks = callbacks;
        self.probes.restore_probes(observer.map(|observer| observer as Box<dyn Any>));
        self.loggers.extend(cx.loggers_mut().drain(..).take(logger_count));
        if stage == Stage::Fit {
            self.latest_run_dir = cx.existing_run_dir().map(PathBuf::from);
        }
        self.strategy = has_custom_strategy.then_some(cx.strategy.inner);
        report
    }

    /// Moves the strategy and the loggers into a new context.
    fn create_context(
        &mut self,
        stage: Stage,
        mut options: TrainerOptions,
        group: Option<Group>,
        data_module: ScopedRef<dyn crate::DataModule>,
    ) -> Result<EngineContext> {
        let mut run_dir =
            self.run_dir.clone().or(self.latest_run_dir.clone().filter(|_| stage != Stage::Fit));
        let read_only_dir =
            run_dir.take_if(|path| stage != Stage::Fit && RunDirectory::is_read_only(path));
        options.trace_hooks &= read_only_dir.is_none();
        // A worker process repeats its parent's single-process calls until it reaches a distributed one.
        let is_repeated_call = launch::is_worker() && group.is_none();
        let directory = match is_repeated_call {
            true => RunDirectory::new(launch::get_scratch_directory()?, None),
            false => RunDirectory::new(&options.default_root_dir, run_dir),
        };
        let inner = self.strategy.take().unwrap_or_else(|| match group {
            Some(_) => Box::new(DataParallel::named(options.strategy)),
            None => Box::new(SingleDevice),
        });
        let group = group.unwrap_or_default();
        let (backend, channel) = (Torch::new(data_module), group.channel());
        let mut cx = EngineContext::new(
            options,
            stage,
            backend,
            GroupStrategy { inner, group },
            channel,
            directory,
        );
        if cx.rank() == 0 && !is_repeated_call && cx.options().fast_dev_run == 0 {
            *cx.loggers_mut() = mem::take(&mut self.loggers);
            if cx.options().logger {
                add_default_logger::<CsvLogger>(&mut cx);
                if !self.has_explicit_loggers {
                    add_default_logger::<TensorBoardLogger>(&mut cx);
                }
            }
        }
        if let Some(path) = read_only_dir {
            cx.notice(format!("{} is read-only, so nothing is logged there.", path.display()));
        }
        Ok(cx)
    }
}

fn add_default_logger<L: Logger + Default>(cx: &mut EngineContext) {
    if Context::wrap_mut(cx).logger::<L>().is_none() {
        cx.loggers_mut().push(Box::new(L::default()));
    }
}
