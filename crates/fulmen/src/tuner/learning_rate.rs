//! The learning-rate range test (Smith, 2015).

use crate::reports::chart::{Chart, Line};
use crate::reports::curves::Point;
use crate::reports::html::format_number;
use crate::{Data, DynModel, Result, Run, Trainer};
use anyhow::Context as _;
use fulmen_engine::base::Diverged;
use fulmen_engine::config_error;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MAX_STEPS: u64 = 100_000;
/// The radius of the loss smoothing window, as a fraction of `num_training`.
const SMOOTHING_FRACTION: f64 = 0.03;

/// The learning rate schedule of the sweep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Sweep {
    /// Multiply by a constant factor at each step.
    Exponential,
    /// Add a constant increment at each step.
    Linear,
}

/// The options of the learning-rate finder, which records the loss at increasing learning rates.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LearningRateFinder {
    /// The learning rate of the first optimizer step.
    pub min_lr: f64,
    /// The learning rate of the last optimizer step.
    pub max_lr: f64,
    /// The number of optimizer steps.
    pub num_training: u64,
    /// The learning rate schedule: "exponential" or "linear".
    pub mode: Sweep,
    /// Stop when the smoothed loss exceeds both this multiple of its minimum and its initial value.
    pub early_stop_threshold: Option<f64>,
}

impl Default for LearningRateFinder {
    fn default() -> Self {
        let (mode, early_stop_threshold) = (Sweep::Exponential, Some(4.0));
        Self { min_lr: 1e-7, max_lr: 10.0, num_training: 100, mode, early_stop_threshold }
    }
}

/// The result of [`Trainer::lr_find`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LrCurve {
    /// The learning rate of the first parameter group at each optimizer step.
    pub rates: Vec<f64>,
    /// The mean loss over the batches of each optimizer step.
    pub losses: Vec<f64>,
    #[serde(skip)]
    options: LearningRateFinder,
}

fn compute_mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

impl LrCurve {
    fn get_smoothing_radius(&self) -> usize {
        (self.options.num_training as f64 * SMOOTHING_FRACTION).ceil() as usize
    }

    /// A centered moving average. A trailing one would shift the curve towards higher learning
    /// rates.
    fn smooth_losses(&self) -> Vec<f64> {
        let (radius, count) = (self.get_smoothing_radius(), self.losses.len());
        let compute_window_mean = |index: usize| {
            compute_mean(&self.losses[index.saturating_sub(radius)..count.min(index + radius + 1)])
        };
        (0..count).map(compute_window_mean).collect()
    }

    /// The learning rate at the steepest decrease of the smoothed loss before its minimum, or
    /// `None` if the decrease is within the batch-to-batch noise.
    pub fn suggestion(&self) -> Option<f64> {
        let (smoothed, radius) = (self.smooth_losses(), self.get_smoothing_radius());
        let min_index = (0..smoothed.len()).min_by(|a, b| smoothed[*a].total_cmp(&smoothed[*b]))?;
        let mut differences: Vec<f64> =
            self.losses[..=min_index].windows(2).map(|pair| (pair[1] - pair[0]).abs()).collect();
        differences.sort_by(f64::total_cmp);
        let (noise, initial_losses) =
            (*differences.get(differences.len() / 2)?, &smoothed[..min_index.div_ceil(4)]);
        if compute_mean(initial_losses) - smoothed[min_index] <= 2.0 * noise {
            return None;
        }
        let compute_decrease = |index: usize| {
            smoothed[index.saturating_sub(radius)] - smoothed[min_index.min(index + radius)]
        };
        (0..=min_index)
            .max_by(|a, b| compute_decrease(*a).total_cmp(&compute_decrease(*b)))
            .map(|index| self.rates[index])
    }

    /// Plots the smoothed loss against the learning rate as an SVG image, with the suggestion
    /// marked.
    pub fn plot(&self) -> String {
        let smoothed = self.smooth_losses();
        // Omit the diverged tail, which would dominate the scale of the y axis.
        let max_plotted_loss = smoothed.first().map_or(0.0, |first| first + first.abs() * 0.5);
        let plotted_count =
            smoothed.iter().rposition(|loss| *loss <= max_plotted_loss).map_or(0, |last| last + 1);
        let points = self.rates.iter().zip(&smoothed[..plotted_count]);
        let points: Vec<_> = points.map(|(lr, loss)| Point::new(*lr, *loss)).collect();
        let chart = Chart {
            lines: vec![Line { label: "loss", style: 0, points: &points }],
            x_title: "training loss by learning rate",
            log_x: self.options.mode == Sweep::Exponential,
            bands: false,
            mark: self
                .suggestion()
                .map(|lr| (lr, format!("suggested: {}", format_learning_rate(lr)))),
        };
        chart.to_svg()
    }

    fn has_diverged(&self) -> bool {
        let (Some(threshold), window_size) =
            (self.options.early_stop_threshold, 2 * self.get_smoothing_radius())
        else {
            return false;
        };
        let means: Vec<f64> = self.losses.windows(window_size).map(compute_mean).collect();
        let [first, .., latest] = means[..] else { return false };
        let minimum = means.iter().copied().fold(first, f64::min);
        latest > first && latest - minimum > (threshold - 1.0) * minimum.abs()
    }

    fn compute_lr(&self, step: u64) -> f64 {
        let LearningRateFinder { min_lr, max_lr, num_training, mode, .. } = self.options;
        let progress = step as f64 / (num_training - 1) as f64;
        match mode {
            Sweep::Exponential => min_lr * (max_lr / min_lr).powf(progress),
            Sweep::Linear => min_lr + (max_lr - min_lr) * progress,
        }
    }

    fn run_sweep(&mut self, run: &mut Run) -> Result<()> {
        const REQUIREMENTS_MESSAGE: &str = "the learning-rate finder requires exactly one \
            optimizer and a training step that returns its loss";
        let optimizers = run.context().optimizers();
        optimizers.0.clear_schedules();
        let [(_, optimizer)] = &Vec::from_iter(optimizers.iter_mut())[..] else {
            return Err(config_error!("{REQUIREMENTS_MESSAGE}"));
        };
        // The ratios between the parameter groups' learning rates are preserved.
        let groups = optimizer.groups().iter();
        let base_lrs: Vec<f64> = groups.map(|group| group.initial_lr.unwrap_or(group.lr)).collect();
        let compute_ratio = |lr: &f64| if base_lrs[0] > 0.0 { lr / base_lrs[0] } else { 1.0 };
        let mut step_losses = Vec::new();
        while run.next_epoch()? {
            while let Some(batch) = run.next_batch()? {
                let cx = run.context();
                let (step, lr) = (cx.global_step(), self.compute_lr(cx.global_step()));
                let groups =
                    cx.optimizers().iter_mut().flat_map(|(_, optimizer)| optimizer.groups_mut());
                groups
                    .zip(&base_lrs)
                    .for_each(|(group, base_lr)| group.lr = lr * compute_ratio(base_lr));
                match run.train_batch(&*batch)? {
                    crate::Outcome::Optimized => {
                        return Err(config_error!("{REQUIREMENTS_MESSAGE}"));
                    }
                    outcome => {
                        step_losses.extend(outcome.loss().map(fulmen_sys::ops::item).transpose()?)
                    }
                }
                // On a GPU, the trainer detects a non-finite loss only several steps later.
                if !step_losses.iter().all(|loss| loss.is_finite()) {
                    return Ok(());
                }
                if run.context().global_step() > step && !step_losses.is_empty() {
                    self.rates.push(lr);
                    self.losses.push(compute_mean(&std::mem::take(&mut step_losses)));
                    if self.has_diverged() {
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }
}

/// Formats `lr` with two significant digits, which is the resolution of a sweep.
pub(crate) fn format_learning_rate(lr: f64) -> String {
    format_number(format!("{lr:.1e}").parse().unwrap_or(lr))
}

impl Trainer {
    /// Trains for a few steps at an increasing learning rate, then restores the model and the data
    /// module.
    ///
    /// ```no_run
    /// # fn find(model: &mut impl fulmen::Task, data: &mut impl fulmen::DataModule) -> fulmen::Result<()> {
    /// let curve = fulmen::Trainer::new().lr_find(model, data, &Default::default())?;
    /// std::fs::write("lr_find.svg", curve.plot())?;
    /// println!("suggested learning rate: {:?}", curve.suggestion());
    /// # Ok(()) }
    /// ```
    pub fn lr_find<'a>(
        &self,
        model: &mut dyn DynModel,
        data: impl Into<Data<'a>>,
        options: &LearningRateFinder,
    ) -> Result<LrCurve> {
        let &LearningRateFinder { min_lr, max_lr, num_training, early_stop_threshold, .. } =
            options;
        if !(min_lr > 0.0 && max_lr > min_lr && max_lr.is_finite()) {
            return Err(config_error!(
                "`min_lr` ({min_lr}) must be positive and below `max_lr` ({max_lr}), \
                 which must be finite"
            ));
        }
        if !(2..=MAX_STEPS).contains(&num_training) {
            return Err(config_error!(
                "`num_training` must be from 2 to {MAX_STEPS}, got {num_training}"
            ));
        }
        if let Some(threshold) =
            early_stop_threshold.filter(|value| value.is_nan() || *value <= 1.0)
        {
            return Err(config_error!(
                "`early_stop_threshold` must be greater than 1, got {threshold}"
            ));
        }
        let mut curve = LrCurve { rates: Vec::new(), losses: Vec::new(), options: options.clone() };
        let body = Box::new(|run: &mut Run| run.training(|run| curve.run_sweep(run)));
        match self.execute_dry_run(model, data.into(), num_training, body) {
            Err(error) if error.is::<Diverged>() && !curve.rates.is_empty() => Ok(curve),
            result => result.map(|()| curve).context("the learning-rate finder failed"),
        }
    }
}
