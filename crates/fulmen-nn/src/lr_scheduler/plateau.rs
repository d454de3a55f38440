use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rule::add_option_context;
use super::{PerGroup, Scheduler};
use crate::State;
use crate::optim::Optimizer;
use crate::options::{check_below_one, check_non_negative, setters};

/// Whether a metric is minimised or maximised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PlateauMode {
    /// Lower is better.
    Min,
    /// Higher is better.
    Max,
    /// Inferred from the monitored metric's name. With no name, lower is better.
    Auto,
}

const MINIMIZED_METRICS: &str = "bce bpb bpc brier ce cer cost distance divergence eer err error \
    errors fid kl losses mae mape mse msle nll perplexity ppl rmse rmsle smape wer xent";
const MAXIMIZED_METRICS: &str = "acc accuracy ap auc auprc auroc bleu correlation dice f1 fbeta iou \
    jaccard kappa map mcc miou mrr ndcg pearson precision psnr r2 recall reward rouge sensitivity \
    spearman specificity ssim";

impl PlateauMode {
    /// `Min` for the name of a loss or an error, and `Max` for that of a score such as accuracy.
    /// Fails if the name's words indicate neither or both.
    pub fn infer(monitor: &str) -> Result<Self> {
        let name = monitor.to_lowercase();
        let words: Vec<_> = name.split(|c: char| !c.is_alphanumeric()).collect();
        let mentions = |terms: &str| {
            let matches = |word: &str, term: &str| {
                word.strip_prefix(term).is_some_and(|rest| rest.chars().all(char::is_numeric))
            };
            terms.split(' ').any(|term| words.iter().any(|word| matches(word, term)))
        };
        match (mentions(MINIMIZED_METRICS), mentions(MAXIMIZED_METRICS)) {
            _ if mentions("neg negative") => None,
            // A loss may be named after the score that it optimizes, as `dice_loss` is.
            _ if words.iter().any(|word| word.ends_with("loss")) || mentions("loss") => {
                Some(Self::Min)
            }
            (true, false) => Some(Self::Min),
            (false, true) => Some(Self::Max),
            _ => None,
        }
        .with_context(|| {
            format!(
                "`mode` cannot be inferred from the `monitor` `{monitor}`: set it to min or max"
            )
        })
    }
}

/// Whether a threshold is relative or absolute.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ThresholdMode {
    /// Relative to the best value.
    Rel,
    /// Absolute, in the metric's units.
    Abs,
}

/// Reduces the learning rate when a metric stops improving.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ReduceLROnPlateauConfig {
    /// Whether the metric is minimised or maximised.
    // A resume compares the inferred mode, through `Scheduler::settings`.
    #[schemars(extend("x-may-change" = true))]
    pub mode: PlateauMode,
    /// The factor by which the learning rate is multiplied.
    pub factor: f64,
    /// The number of consecutive steps without improvement that do not reduce the learning rate.
    pub patience: u64,
    /// The minimum change that counts as an improvement.
    pub threshold: f64,
    /// Whether `threshold` is relative or absolute.
    pub threshold_mode: ThresholdMode,
    /// The number of steps after a reduction that do not count towards `patience`.
    pub cooldown: u64,
    /// The minimum learning rate.
    pub min_lr: PerGroup,
    /// Reductions of at most this size are skipped.
    pub eps: f64,
}

impl Default for ReduceLROnPlateauConfig {
    fn default() -> Self {
        Self {
            mode: PlateauMode::Auto,
            factor: 0.1,
            patience: 10,
            threshold: 1e-4,
            threshold_mode: ThresholdMode::Rel,
            cooldown: 0,
            min_lr: PerGroup::All(0.0),
            eps: 1e-8,
        }
    }
}

impl ReduceLROnPlateauConfig {
    /// Validates the options and builds the scheduler. `_total_steps` is not called.
    pub fn build(&self, _total_steps: &dyn Fn() -> Result<u64>) -> Result<Box<dyn Scheduler>> {
        self.check(None)?;
        Ok(Box::new(ReduceLROnPlateau { config: self.clone(), ..Default::default() }))
    }

    fn check(&self, groups: Option<usize>) -> Result<()> {
        let scalar_checks = check_below_one("factor", self.factor)
            .and(check_non_negative("threshold", self.threshold))
            .and(check_non_negative("eps", self.eps));
        add_option_context(
            "ReduceLROnPlateau",
            scalar_checks.and(self.min_lr.check("min_lr", groups, check_non_negative)),
        )
    }

    fn is_improvement(&self, metric: f64, best: Option<f64>) -> bool {
        let (is_minimized, threshold) = (self.mode != PlateauMode::Max, self.threshold);
        let best = best.unwrap_or(if is_minimized { f64::INFINITY } else { f64::NEG_INFINITY });
        match (is_minimized, self.threshold_mode) {
            (true, ThresholdMode::Rel) => metric < best * (1.0 - threshold),
            (true, ThresholdMode::Abs) => metric < best - threshold,
            (false, ThresholdMode::Rel) => metric > best * (1.0 + threshold),
            (false, ThresholdMode::Abs) => metric > best + threshold,
        }
    }
}

/// Reduces the learning rate when a metric stops improving. NaN is never an improvement.
#[derive(Debug, Default)]
pub struct ReduceLROnPlateau {
    config: ReduceLROnPlateauConfig,
    record: PlateauState,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct PlateauState {
    best: Option<f64>,
    bad_steps: u64,
    cooldown_left: u64,
}

impl ReduceLROnPlateau {
    /// Creates the scheduler with the default options.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Sets whether the metric is minimised or maximised. Default: inferred from its name.
        mode: PlateauMode,
        /// Sets the factor by which the learning rate is multiplied. Default: 0.1.
        factor: f64,
        /// Sets the allowed number of consecutive steps without improvement. Default: 10.
        patience: u64,
        /// Sets the minimum change that counts as an improvement. Default: 1e-4.
        threshold: f64,
        /// Sets whether `threshold` is relative or absolute. Default: `Rel`.
        threshold_mode: ThresholdMode,
        /// Sets the number of steps after a reduction that are not counted. Default: 0.
        cooldown: u64,
        /// Sets the minimum learning rate. Default: 0.
        min_lr: impl Into<PerGroup>,
        /// Sets the size up to which a reduction is skipped. Default: 1e-8.
        eps: f64,
    }
}

impl Scheduler for ReduceLROnPlateau {
    fn name(&self) -> &'static str {
        "ReduceLROnPlateau"
    }

    fn start(&mut self, optimizer: &mut dyn Optimizer) -> Result<()> {
        self.record = PlateauState::default();
        self.config.check(Some(optimizer.groups().len()))
    }

    fn step(&mut self, optimizer: &mut dyn Optimizer, metric: Option<f64>) -> Result<()> {
        let metric = metric.context("ReduceLROnPlateau needs a metric: name one in `monitor`")?;
        let Self { config, record } = self;
        if config.is_improvement(metric, record.best) {
            (record.best, record.bad_steps) = (Some(metric), 0);
        } else {
            record.bad_steps += 1;
        }
        if record.cooldown_left > 0 {
            (record.cooldown_left, record.bad_steps) = (record.cooldown_left - 1, 0);
        }
        if record.bad_steps > config.patience {
            (record.cooldown_left, record.bad_steps) = (config.cooldown, 0);
            for (index, group) in optimizer.groups_mut().iter_mut().enumerate() {
                let reduced_lr = (group.lr * config.factor).max(config.min_lr.get_value(index));
                if group.lr - reduced_lr > config.eps {
                    group.lr = reduced_lr;
                }
            }
        }
        Ok(())
    }

    fn needs_metric(&self) -> bool {
        true
    }

    fn set_monitor(&mut self, name: &str) -> Result<()> {
        if self.config.mode == PlateauMode::Auto {
            self.config.mode = PlateauMode::infer(name).context(self.name())?;
        }
        Ok(())
    }

    fn settings(&self) -> State {
        State::from_fields(&self.config).expect("a config is a struct")
    }

    fn state_dict(&self) -> Result<State> {
        let mut state = State::new();
        state.put("record", &self.record).map(|()| state)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        self.record = state.get("record")?;
        Ok(())
    }
}
