//! What a run does before and after its loop.

use super::{Loop, Resume, Run, Unwind};
use crate::api::{LogTarget, Logger, NamedLoaders};
use crate::backend::State;
use crate::base::Stage;
use crate::base::files::{Guard, Staged, ownership};
use crate::hooks::Hook;
use crate::optimization::TrainingAdapter;
use crate::options::OnSignal;
use anyhow::{Result, ensure};
use std::mem;

/// What a loop leaves besides its effects on the context.
pub(crate) struct LoopResult<B: TrainingAdapter> {
    pub was_finished: bool,
    pub predictions: Vec<Vec<Box<B::Batch>>>,
}

impl<B: TrainingAdapter> Run<'_, B> {
    /// Runs `body` from `start`, if any, with the loaders that were passed to the trainer.
    pub(crate) fn execute(
        mut self,
        loaders: [NamedLoaders<B>; 2],
        start: Option<Resume<B>>,
        body: Loop<B>,
    ) -> Result<LoopResult<B>> {
        let result = self.prepare(loaders, start).and_then(|()| self.run_loop(body));
        // A failed save takes precedence over the signal that requested it.
        self.checkpointer.writer.wait().and(result)?;
        let (cx, was_finished) = (&mut self.engine.cx, self.resume.was_finished);
        if let Some(run_dir) = cx.files.directory.path().filter(|_| was_finished) {
            cx.loggers.all.iter_mut().try_for_each(|logger| logger.deliver_backlog(run_dir))?;
        }
        Ok(LoopResult { was_finished, predictions: mem::take(&mut self.outputs.predictions) })
    }

    fn prepare(
        &mut self,
        [main, validation]: [NamedLoaders<B>; 2],
        start: Option<Resume<B>>,
    ) -> Result<()> {
        let stage = self.engine.cx.entry_point;
        ensure!(
            stage == Stage::Fit || validation.is_empty(),
            "a pair of loaders is for `fit` only: pass one `Loaders` to `{stage}`"
        );
        for (stage, loaders) in [(stage, main), (Stage::Validate, validation)] {
            if !loaders.is_empty() {
                self.set_loaders(stage, loaders)?;
            }
        }
        if stage != Stage::Fit {
            if !self.spec.has_custom_loop {
                self.check_evaluation_step(stage)?;
            }
            start.map_or(Ok(()), |start| self.load_for_evaluation(start.checkpoint))?;
            return self.open_loggers(None);
        }
        if !self.spec.has_custom_loop {
            self.check_fit_requirements()?;
        }
        self.configure_optimizers_early(start.is_some())?;
        match start {
            Some(start) => self.begin_seek(start)?,
            None => self.open_loggers(None)?,
        }
        self.engine.emit_event(Hook::OnFitStart, self.task)
    }

    fn run_loop(&mut self, body: Loop<B>) -> Result<()> {
        let cx = &mut self.engine.cx;
        if cx.options.on_signal != OnSignal::Leave {
            cx.backend.listen_for_interrupts()?;
        }
        self.checkpointer.last_save = cx.clock();
        self.reseed_loop("");
        match B::catch_panic(|| body(self)) {
            Err(error) if error.downcast_ref() == Some(&Unwind::Finished) => {}
            Ok(()) if self.is_resuming() => return Err(self.create_seek_error()),
            result => result?,
        }
        let is_fit = self.engine.cx.entry_point == Stage::Fit;
        let has_trained = is_fit && !self.resume.was_finished;
        if is_fit {
            self.engine.emit_event(Hook::OnFitEnd, self.task)?;
        }
        if has_trained {
            self.validate_changed_weights()?;
        }
        self.engine.cx.write_row()?;
        if has_trained {
            self.write_requested_checkpoints(None)?;
            self.write_final_checkpoint()?;
        }
        self.checkpointer.writer.wait()?;
        self.sync_control_state()?.into_result()
    }

    /// Writes `config.yaml`, and opens the loggers with their `resumed` states.
    pub(super) fn open_loggers(&mut self, resumed: Option<&State<B>>) -> Result<()> {
        let cx = &mut self.engine.cx;
        if cx.writes_run_files() && cx.rank() == 0 {
            let run_dir = cx.run_dir()?;
            if let Some(config) = &self.spec.config {
                let yaml = serde_saphyr::to_string(&config.document)?;
                let path = run_dir.join(ownership::CONFIG_FILE);
                Staged::write(&path, |writer| Ok(writer.write_all(yaml.as_bytes())?))?
                    .commit_with_backup(Guard::Run(run_dir))?;
            }
        }
        let hyperparameters = &match &self.spec.config {
            Some(config) => config.document.clone(),
            None => serde_json::to_value(self.spec.blueprint.values().get("config"))?,
        };
        let run_dir = cx.files.directory.path().filter(|path| path.exists());
        cx.loggers.open(LogTarget { stage: cx.entry_point, run_dir, hyperparameters, resumed })
    }
}
