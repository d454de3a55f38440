//! Top-k and periodic checkpoints. The trainer itself writes `last.safetensors`.

use super::CallbackRole;
use super::file_name;
use super::monitor::{self, Mode};
use crate::Clock;
use crate::SaveRequest;
use crate::TrainingPhase;
use crate::data::Batch;
use crate::nn::{Module, State};
use crate::{Callback, Context, Outcome, Result, Span, Stage, files};
use fulmen_engine::checkpoint::RunDirectory;
use fulmen_engine::config_error;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

/// Saves checkpoints ranked by a metric, or periodically. By default, a trainer keeps the
/// checkpoint with the lowest `val_loss` as `best.safetensors`.
///
/// A checkpoint's score is always computed at the checkpoint's own step: with an interval and a
/// validation metric, the save is deferred until the next validation.
///
/// ```
/// use fulmen::prelude::*;
/// let top_three = ModelCheckpoint::new().monitor("val_acc", Mode::Max).save_top_k(3);
/// let trainer = Trainer::new().callback(top_three.filename("{epoch}-{val_acc:.3f}"));
/// ```
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ModelCheckpoint {
    /// The metric that ranks checkpoints. If unset, the most recent ones are kept.
    pub monitor: Option<String>,
    /// Whether the metric is minimized or maximized. If unset, inferred from `monitor`.
    #[serde(skip)]
    pub mode: Mode,
    /// Minimize ("min") or maximize ("max") the metric. By default, inferred from `monitor`.
    #[serde(rename = "mode")]
    configured_mode: Option<Mode>,
    /// The number of checkpoints to keep; -1 keeps all.
    pub save_top_k: i64,
    /// Omit the state that is needed only to resume, such as the optimizer state.
    pub save_weights_only: bool,
    /// The output directory. By default, checkpoints/ in the run directory.
    #[serde(deserialize_with = "crate::files::absolute_path")]
    pub dirpath: Option<PathBuf>,
    /// A file name pattern such as "{epoch}-{val_loss:.2f}". By default, "best" if a metric is
    /// monitored and `save_top_k` is 1, else "{epoch}-{step}".
    pub filename: Option<String>,
    /// Prefix each value in the file name with its key, as in "epoch=3".
    pub auto_insert_metric_name: bool,
    /// Save every n optimizer steps.
    pub every_n_train_steps: Option<u64>,
    /// Save every n epochs. If no interval is set, every epoch.
    pub every_n_epochs: Option<u64>,
    /// Save at this interval of training time, such as "30 min".
    pub train_time_interval: Option<Span>,
    /// Has no effect: last.safetensors is always kept.
    pub save_last: Option<bool>,
    /// Print the step and the path of each saved checkpoint.
    pub verbose: bool,
    /// Set for the trainer's default instance, which monitors the total validation loss.
    #[serde(skip)]
    monitors_total_loss: bool,
    #[serde(skip)]
    retention: RetentionState,
    #[serde(skip)]
    last_trigger: Option<Clock>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct RetentionState {
    /// The paths and scores of the retained checkpoints, best first.
    #[serde(rename = "kept")]
    top_k: Vec<(PathBuf, f64)>,
    /// The interval has elapsed, and the save is deferred until a score is available.
    #[serde(rename = "waiting")]
    is_save_pending: bool,
    #[serde(rename = "seen_step")]
    last_seen_step: u64,
    #[serde(rename = "saved_step")]
    last_saved_step: Option<u64>,
}

impl Default for ModelCheckpoint {
    fn default() -> Self {
        Self {
            monitor: None,
            mode: Mode::Min,
            configured_mode: None,
            save_top_k: 1,
            save_weights_only: false,
            dirpath: None,
            filename: None,
            auto_insert_metric_name: true,
            every_n_train_steps: None,
            every_n_epochs: None,
            train_time_interval: None,
            save_last: None,
            verbose: false,
            monitors_total_loss: false,
            retention: RetentionState::default(),
            last_trigger: None,
        }
    }
}

impl ModelCheckpoint {
    /// Creates a callback that keeps the most recent epoch's checkpoint.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn best_loss() -> Self {
        Self { monitors_total_loss: true, filename: Some("best".into()), ..Self::default() }
    }

    /// Ranks checkpoints by a metric.
    pub fn monitor(self, name: impl Into<String>, mode: Mode) -> Self {
        Self { monitor: Some(name.into()), mode, configured_mode: Some(mode), ..self }
    }

    /// Sets [`save_top_k`](Self#structfield.save_top_k).
    pub fn save_top_k(self, save_top_k: i64) -> Self {
        Self { save_top_k, ..self }
    }

    /// Sets [`save_weights_only`](Self#structfield.save_weights_only).
    pub fn save_weights_only(self, save_weights_only: bool) -> Self {
        Self { save_weights_only, ..self }
    }

    /// Sets [`dirpath`](Self#structfield.dirpath).
    pub fn dirpath(self, path: impl Into<PathBuf>) -> Self {
        Self { dirpath: Some(path.into()), ..self }
    }

    /// Sets [`filename`](Self#structfield.filename).
    pub fn filename(self, pattern: impl Into<String>) -> Self {
        Self { filename: Some(pattern.into()), ..self }
    }

    /// Saves at an interval of steps, epochs or time.
    pub fn every(mut self, interval: Span) -> Self {
        match interval {
            Span::Steps(n) => self.every_n_train_steps = Some(n),
            Span::Epochs(n) => self.every_n_epochs = Some(n),
            other => self.train_time_interval = Some(other),
        }
        self
    }

    /// The step or time interval, or `None` for an epoch interval.
    fn get_interval(&self) -> Option<Span> {
        self.every_n_train_steps.filter(|n| *n > 0).map(Span::Steps).or(self.train_time_interval)
    }

    fn resolve_mode(&self) -> Result<Mode> {
        let resolve = |name| self.mode.resolve(self.configured_mode, name);
        self.monitor.as_deref().map_or(Ok(self.configured_mode.unwrap_or(self.mode)), resolve)
    }

    fn is_save_due(&self, cx: &Context) -> bool {
        // The final validation can run after its epoch has ended.
        let has_ended = !cx.is_in_epoch() && cx.stop_reason().is_some();
        let epoch_number = cx.epoch() + u64::from(!has_ended);
        match self.get_interval() {
            Some(_) => self.retention.is_save_pending,
            None => epoch_number.is_multiple_of(self.every_n_epochs.unwrap_or(1)),
        }
    }

    fn save_if_top_k(&mut self, score: Option<f64>, cx: &mut Context) -> Result<()> {
        if !self.is_save_due(cx) || self.save_top_k == 0 || !cx.options().enable_checkpointing {
            return Ok(());
        }
        self.retention.is_save_pending = false;
        // After `on_train_end`, a validation can evaluate other weights at the same step.
        let has_new_weights = cx.training_phase() == TrainingPhase::Done
            && score.is_some_and(|score| {
                self.retention.top_k.iter().all(|(_, saved_score)| *saved_score != score)
            });
        if self.retention.last_saved_step == Some(cx.global_step()) && !has_new_weights {
            return Ok(());
        }
        let (mode, top_k) = (self.resolve_mode()?, &mut self.retention.top_k);
        let insert_index = score.map_or(0, |score| {
            top_k.partition_point(|(_, other)| mode.to_cost(*other) <= mode.to_cost(score))
        });
        let capacity = usize::try_from(self.save_top_k).unwrap_or(usize::MAX);
        if insert_index >= capacity {
            return Ok(());
        }
        let evicted_paths: Vec<_> =
            top_k.drain(top_k.len().min(capacity - 1)..).map(|(path, _)| path).collect();
        let path = self.find_available_path(&evicted_paths, cx)?;
        if self.verbose {
            cx.print(&format!(
                "Saving the checkpoint of step {} to {}.",
                cx.global_step(),
                path.display()
            ));
        }
        // If several callbacks monitor a metric, the first to save owns the run's best checkpoint.
        let owns_best = cx.best_checkpoint_request().is_none_or(|best| {
            evicted_paths.iter().any(|evicted| evicted == best) || self.keeps_checkpoint(best)
        });
        self.retention.top_k.insert(insert_index, (path.clone(), score.unwrap_or(0.0)));
        self.retention.last_saved_step = Some(cx.global_step());
        let mut request = SaveRequest::new(path);
        (request.weights_only, request.replaces) = (self.save_weights_only, evicted_paths);
        cx.request_kept_checkpoint(request, insert_index == 0 && score.is_some() && owns_best);
        Ok(())
    }

    fn find_available_path(&self, evicted_paths: &[PathBuf], cx: &Context) -> Result<PathBuf> {
        let directory = match &self.dirpath {
            Some(dirpath) => files::make_absolute(dirpath)?,
            None => PathBuf::from(RunDirectory::CHECKPOINTS),
        };
        let directory = directory.join(cx.scope());
        let keeps_only_best = self.monitor.is_some() && self.save_top_k == 1;
        let pattern = self.filename.as_deref().unwrap_or(if keeps_only_best {
            "best"
        } else {
            "{epoch}-{step}"
        });
        let name =
            file_name::expand_pattern(pattern, self.auto_insert_metric_name, |key| match key {
                "epoch" => Ok(cx.epoch() as f64),
                "step" => Ok(cx.global_step() as f64),
                metric => cx.metric(metric),
            })?;
        let build_path = |version: usize| {
            let suffix = if version == 0 { String::new() } else { format!("-v{version}") };
            directory.join(files::contained(&format!("{name}{suffix}.safetensors")))
        };
        let is_available = |path: &PathBuf| cx.is_checkpoint_path_available(path, evicted_paths);
        Ok((0..).map(build_path).find(is_available).unwrap_or_default())
    }

    fn find_validation_loss(cx: &mut Context) -> Option<f64> {
        let results = cx.evaluation_metrics()?;
        let loss = monitor::find_total_loss(results, cx.dataloader_name().is_some());
        if loss.is_none() {
            cx.notice(
                "Validation logs no total loss, so no best checkpoint is saved: log `val_loss`, \
                 or add a ModelCheckpoint with a `monitor`.",
            );
        }
        loss
    }
}

#[crate::hooks]
impl Callback for ModelCheckpoint {
    fn state_key(&self) -> String {
        let interval =
            self.get_interval().unwrap_or(Span::Epochs(self.every_n_epochs.unwrap_or(1)));
        format!(
            "ModelCheckpoint({}, {:?}, {interval})",
            self.monitor.as_deref().unwrap_or("-"),
            self.resolve_mode().unwrap_or_default()
        )
    }

    fn observes_metrics(&self) -> bool {
        true
    }

    fn role(&self) -> CallbackRole {
        CallbackRole::Checkpointing
    }

    fn keeps_checkpoint(&self, path: &Path) -> bool {
        self.retention.top_k.iter().any(|(saved_path, _)| saved_path == path)
    }

    fn forget_checkpoints(&mut self) {
        self.retention.top_k.clear();
    }

    fn setup(&mut self, _: &mut dyn Module, _: Stage, _: &mut Context) -> Result<()> {
        self.last_trigger = None;
        let intervals =
            [self.every_n_train_steps, self.every_n_epochs, self.train_time_interval.map(|_| 1)];
        if intervals.iter().flatten().filter(|n| **n > 0).count() > 1 {
            return Err(config_error!(
                "ModelCheckpoint: set only one of `every_n_train_steps` ({}), `every_n_epochs` \
                 ({}) and `train_time_interval` ({})",
                self.every_n_train_steps.map_or("unset".to_owned(), |steps| steps.to_string()),
                self.every_n_epochs.map_or("unset".to_owned(), |epochs| epochs.to_string()),
                self.train_time_interval.map_or("unset".to_owned(), |span| span.to_string())
            ));
        }
        if self.save_top_k < -1 {
            return Err(config_error!(
                "`save_top_k` must be at least 0, or -1 to keep all checkpoints, got {}",
                self.save_top_k
            ));
        }
        file_name::expand_pattern(self.filename.as_deref().unwrap_or(""), false, |_| Ok(0.0))
            .map(drop)
    }

    fn on_train_batch_end(
        &mut self,
        _: &mut dyn Module,
        _: &Outcome,
        _: &dyn Batch,
        cx: &mut Context,
    ) -> Result<()> {
        let Some(interval) =
            self.get_interval().filter(|_| cx.global_step() != self.retention.last_seen_step)
        else {
            return Ok(());
        };
        let now = cx.clock();
        let previous_clock =
            Clock { steps: self.retention.last_seen_step, ..*self.last_trigger.get_or_insert(now) };
        self.retention.last_seen_step = now.steps;
        if interval.has_passed(previous_clock, now, cx.num_batches()) {
            (self.retention.is_save_pending, self.last_trigger) = (true, Some(now));
            match self.monitor.as_deref() {
                None => self.save_if_top_k(None, cx)?,
                Some(name) => cx
                    .monitored_value(name)?
                    .map_or(Ok(()), |score| self.save_if_top_k(Some(score), cx))?,
            }
        }
        Ok(())
    }

    fn on_validation_end(&mut self, _: &mut dyn Module, cx: &mut Context) -> Result<()> {
        if cx.is_sanity_check() && self.monitor.as_ref().is_some_and(|name| cx.has_metric(name)) {
            self.resolve_mode()?;
        }
        if !monitor::is_training(cx) {
            return Ok(());
        }
        let score = match &self.monitor {
            Some(name) => cx.monitored_value(name)?,
            None if self.monitors_total_loss => Self::find_validation_loss(cx),
            None => return self.save_if_top_k(None, cx),
        };
        score.map_or(Ok(()), |score| self.save_if_top_k(Some(score), cx))
    }

    fn on_train_epoch_end(&mut self, _: &mut dyn Module, cx: &mut Context) -> Result<()> {
        match &self.monitor {
            Some(name) => cx
                .monitored_value(name)?
                .map_or(Ok(()), |score| self.save_if_top_k(Some(score), cx)),
            None if self.monitors_total_loss => Ok(()),
            None => self.save_if_top_k(None, cx),
        }
    }

    fn state_dict(&self) -> Result<State> {
        let mut state = State::new();
        state.put("memory", &self.retention)?;
        Ok(state)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        self.retention = state.get("memory")?;
        Ok(())
    }
}
