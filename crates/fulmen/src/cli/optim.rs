//! Builds the `optimizer` and `lr_scheduler` of a config.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::rc::Rc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::config::{
    Catalog, Class, ConfigDiagnostic, INIT_ARGS, Node, Options, Registry, ResolvedClass,
    build_inline_schema, to_json,
};
use crate::callbacks::Interval;
use crate::nn::Param;
use crate::nn::lr_scheduler::*;
use crate::nn::optim::{Adadelta, Adagrad, Adam, AdamW, Optimizer, RMSprop, Sgd};
use crate::{Context, Optimizers, Result, Schedule, Span, Tensor};

/// Returns the total number of scheduler steps, for schedulers that span the run.
pub type TotalSteps<'a> = &'a dyn Fn() -> Result<u64>;

type BuildOptimizer = Box<dyn Fn(&Node, Vec<Param>) -> Result<Box<dyn Optimizer>>>;
type BuildScheduler = Box<dyn Fn(&Node, &OptimRegistry, TotalSteps) -> Result<Box<dyn Scheduler>>>;

pub(super) struct OptimRegistry {
    pub optimizers: Registry<BuildOptimizer>,
    pub schedulers: Registry<BuildScheduler>,
    pub lambdas: BTreeMap<String, Rc<dyn Fn(u64) -> f64>>,
}

impl OptimRegistry {
    pub fn new() -> Self {
        let mut optim = Self {
            optimizers: Registry::new("optimizer"),
            schedulers: Registry::new("lr_scheduler"),
            lambdas: BTreeMap::new(),
        };
        optim.schedulers.catalog.extras = build_inline_schema(ScheduleOptions::json_schema);
        optim.add_optimizer("SGD", Sgd::with_config);
        optim.add_optimizer("Adam", Adam::with_config);
        optim.add_optimizer("AdamW", AdamW::with_config);
        optim.add_optimizer("RMSprop", RMSprop::with_config);
        optim.add_optimizer("Adagrad", Adagrad::with_config);
        optim.add_optimizer("Adadelta", Adadelta::with_config);
        optim.add_scheduler("StepLR", StepLRConfig::build);
        optim.add_scheduler("MultiStepLR", MultiStepLRConfig::build);
        optim.add_scheduler("ExponentialLR", ExponentialLRConfig::build);
        optim.add_scheduler("LinearLR", LinearLRConfig::build);
        optim.add_scheduler("CosineAnnealingLR", CosineAnnealingLRConfig::build);
        optim
            .add_scheduler("CosineAnnealingWarmRestarts", CosineAnnealingWarmRestartsConfig::build);
        optim.add_scheduler("OneCycleLR", OneCycleLRConfig::build);
        optim.add_scheduler("WarmupCosineLR", WarmupCosineLRConfig::build);
        optim.add_scheduler("ReduceLROnPlateau", ReduceLROnPlateauConfig::build);
        optim.schedulers.add(Class::new::<LambdaConfig>("LambdaLR"), Box::new(build_lambda));
        let sequential =
            Class { resolve: resolve_sequential, ..Class::new::<SequentialConfig>("SequentialLR") };
        optim.schedulers.add(sequential, Box::new(build_sequential));
        optim
    }

    pub fn add_optimizer<C: Options, O: Optimizer>(
        &mut self,
        name: &str,
        build: impl Fn(Vec<Param>, &C) -> Result<O> + 'static,
    ) {
        let build: BuildOptimizer =
            Box::new(move |args, params| Ok(Box::new(build(params, &args.read()?)?)));
        self.optimizers.add(Class::new::<C>(name), build);
    }

    pub fn add_scheduler<C: Options>(
        &mut self,
        name: &str,
        build: impl Fn(&C, TotalSteps) -> Result<Box<dyn Scheduler>> + 'static,
    ) {
        let build: BuildScheduler = Box::new(move |args, _, total| build(&args.read()?, total));
        self.schedulers.add(Class::new::<C>(name), build);
    }

    fn build_scheduler(
        &self,
        resolved_class: &ResolvedClass,
        total: TotalSteps,
    ) -> Result<Box<dyn Scheduler>> {
        self.schedulers.builder(resolved_class)(&resolved_class.args, self, total)
    }

    /// Resolves `optimizer` and `lr_scheduler` and builds them on a dummy parameter, so that an
    /// invalid value is reported before any data is loaded.
    pub fn resolve_class(&self, root: &Node) -> Result<Option<OptimizerConfig>, ConfigDiagnostic> {
        let optimizer = self.optimizers.resolve_at(root, "optimizer")?;
        let scheduler = self.schedulers.resolve_at(root, "lr_scheduler")?;
        let to_diagnostic = |key: &'static str, resolved_class: &ResolvedClass| {
            let entry = resolved_class.entry.clone();
            move |error: crate::Error| {
                ConfigDiagnostic::new(format!("{error:#}")).at_node(&entry).under_key(key)
            }
        };
        let Some(optimizer) = optimizer else {
            let missing_optimizer = anyhow::anyhow!(
                "a scheduler needs an `optimizer` in the config, such as --optimizer Adam"
            );
            return scheduler.map_or(Ok(None), |resolved_class| {
                Err(to_diagnostic("lr_scheduler", &resolved_class)(missing_optimizer))
            });
        };
        let dummy_params = vec![Param::new(Tensor::from_slice(&[0f32]))];
        let mut dummy_optimizer =
            self.optimizers.builder(&optimizer)(&optimizer.args, dummy_params)
                .map_err(to_diagnostic("optimizer", &optimizer))?;

        let Some(mut resolved_class) = scheduler else {
            return Ok(Some(OptimizerConfig { optimizer, scheduler: None }));
        };
        let schedule_options = ScheduleOptions::from_node(&resolved_class.entry)
            .map_err(|diagnostic| diagnostic.under_key("lr_scheduler"))?;
        let mut by_step = false;
        let mut validate_scheduler = || -> Result<()> {
            let mut scheduler = self.build_scheduler(&resolved_class, &|| Ok(u32::MAX.into()))?;
            scheduler.start(&mut *dummy_optimizer)?;
            by_step = schedule_options
                .interval
                .map_or(scheduler.steps_per_update(), |interval| interval == Interval::Step);
            let has_metric = schedule_options.monitor.is_some() || !scheduler.needs_metric();
            anyhow::ensure!(
                has_metric,
                "{} needs a `monitor`, such as `val_loss`",
                scheduler.name()
            );
            Ok(())
        };
        validate_scheduler().map_err(to_diagnostic("lr_scheduler", &resolved_class))?;
        for (key, value) in to_json(&schedule_options)?.as_object().into_iter().flatten() {
            resolved_class.resolved[key] = value.clone();
        }
        Ok(Some(OptimizerConfig {
            optimizer,
            scheduler: Some(SchedulerConfig { resolved_class, schedule_options, by_step }),
        }))
    }

    pub fn build(
        &self,
        config: &OptimizerConfig,
        params: Vec<Param>,
        cx: &Context,
    ) -> Result<Optimizers> {
        let optimizer = self.optimizers.builder(&config.optimizer)(&config.optimizer.args, params)?;
        let optimizers = Optimizers::default().with_boxed("optimizer", optimizer);
        let Some(SchedulerConfig { resolved_class, schedule_options, by_step }) = &config.scheduler
        else {
            return Ok(optimizers);
        };

        let (frequency, by_step) = (schedule_options.frequency.get(), *by_step);
        let total = || {
            let length = match cx.max_epochs() {
                _ if by_step => cx.total_steps()?,
                Some(epochs) => epochs,
                None => Err(ConfigDiagnostic::new(
                    "a scheduler with `interval: epoch` that spans the run needs `max_epochs`",
                ))?,
            };
            Ok(length.div_ceil(frequency))
        };
        let every = if by_step { Span::Steps(frequency) } else { Span::Epochs(frequency) };
        let schedule = Schedule::boxed(self.build_scheduler(resolved_class, &total)?).every(every);
        Ok(optimizers.schedule(match &schedule_options.monitor {
            Some(name) => schedule.monitor(name),
            None => schedule,
        }))
    }
}

#[derive(Clone)]
pub(super) struct OptimizerConfig {
    pub optimizer: ResolvedClass,
    pub scheduler: Option<SchedulerConfig>,
}

#[derive(Clone)]
pub(super) struct SchedulerConfig {
    pub resolved_class: ResolvedClass,
    schedule_options: ScheduleOptions,
    pub by_step: bool,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
struct ScheduleOptions {
    /// Whether the scheduler steps per optimizer step or per epoch. The default is `step` for
    /// OneCycleLR and WarmupCosineLR, and `epoch` for the others.
    interval: Option<Interval>,
    /// The number of intervals between scheduler steps.
    frequency: NonZeroU64,
    /// The metric that ReduceLROnPlateau monitors, such as val_loss.
    monitor: Option<String>,
}

impl Default for ScheduleOptions {
    fn default() -> Self {
        Self { interval: None, frequency: NonZeroU64::MIN, monitor: None }
    }
}

impl ScheduleOptions {
    fn from_node(entry: &Node) -> Result<Self, ConfigDiagnostic> {
        Ok(Self {
            interval: entry.read_key("interval")?,
            frequency: entry.read_key("frequency")?.unwrap_or(NonZeroU64::MIN),
            monitor: entry.read_key("monitor")?,
        })
    }
}

/// Multiplies the initial learning rate by a function of the scheduler step, which starts at 0.
#[derive(Serialize, Deserialize, JsonSchema)]
struct LambdaConfig {
    /// Points for linear interpolation, such as `{0: 0.1, 100: 1, 1000: 0}`, or the name of a
    /// function registered with `Cli::lr_lambda`.
    lr_lambda: Lambda,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a name, or points such as {0: 0.1, 100: 1}")]
enum Lambda {
    Name(String),
    Points(BTreeMap<String, f64>),
}

fn build_lambda(args: &Node, optim: &OptimRegistry, _: TotalSteps) -> Result<Box<dyn Scheduler>> {
    let points = match args.read::<LambdaConfig>()?.lr_lambda {
        Lambda::Name(name) => {
            let function =
                optim.lambdas.get(&name).cloned().ok_or_else(|| match optim.lambdas.len() {
                    0 => ConfigDiagnostic::new(
                        "`lr_lambda` cannot be code: give points, such as {0: 0.1, 100: 1}",
                    ),
                    _ => ConfigDiagnostic::unknown(
                        "lr_lambda",
                        &name,
                        &optim.lambdas.keys().collect::<Vec<_>>(),
                    ),
                })?;
            return Ok(LambdaLR::new(move |position| function(position)).into());
        }
        Lambda::Points(points) => points,
    };
    let point = |(position, factor): (String, f64)| {
        Some((position.parse().ok()?, factor)).filter(|_| factor >= 0.0)
    };
    let points: BTreeMap<u64, f64> = (points
        .into_iter()
        .map(point)
        .collect::<Option<BTreeMap<_, _>>>())
    .filter(|points| !points.is_empty())
    .ok_or_else(|| {
        ConfigDiagnostic::new(
            "`lr_lambda` must map at least one non-negative integer to a non-negative factor",
        )
    })?;
    Ok(LambdaLR::new(move |position| interpolate(&points, position)).into())
}

/// Linear interpolation, constant before the first point and after the last.
fn interpolate(points: &BTreeMap<u64, f64>, position: u64) -> f64 {
    match (points.range(..position).next_back(), points.range(position..).next()) {
        (Some((&from, low)), Some((&to, high))) => {
            high + (low - high) * (to - position) as f64 / (to - from) as f64
        }
        (before, after) => before.or(after).map_or(1.0, |(_, factor)| *factor),
    }
}

/// Runs schedulers in sequence.
#[derive(Serialize, Deserialize, JsonSchema)]
struct SequentialConfig {
    /// The schedulers, each with its own class_path and init_args.
    schedulers: Vec<Json>,
    /// The steps at which the second and each later scheduler starts.
    milestones: Vec<u64>,
}

fn resolve_stages(args: &Node, catalog: &Catalog) -> Result<Vec<ResolvedClass>, ConfigDiagnostic> {
    let stage = |node: &Node| {
        let resolved_class = catalog.resolve_class(node)?;
        match resolved_class.entry.entries().iter().find(|(key, _)| catalog.is_extra(key)) {
            Some((key, value)) => Err(ConfigDiagnostic::new(
                "set this key on the SequentialLR, not on one of its `schedulers`",
            )
            .at_node(value)
            .under_key(key)),
            None => Ok(resolved_class),
        }
    };
    (args.get("schedulers").map_or(&[][..], Node::items).iter().enumerate())
        .map(|(index, node)| {
            stage(node).map_err(|diagnostic| diagnostic.under_key(index).under_key("schedulers"))
        })
        .collect()
}

fn resolve_sequential(args: &Node, catalog: &Catalog) -> Result<Json, ConfigDiagnostic> {
    let milestones = args.read::<SequentialConfig>()?.milestones;
    let schedulers: Vec<Json> =
        resolve_stages(args, catalog)?.into_iter().map(|stage| stage.resolved).collect();
    Ok(json!({ "schedulers": schedulers, "milestones": milestones }))
}

fn build_sequential(
    args: &Node,
    optim: &OptimRegistry,
    total: TotalSteps,
) -> Result<Box<dyn Scheduler>> {
    let milestones = args.read::<SequentialConfig>()?.milestones;
    let stages = resolve_stages(args, &optim.schedulers.catalog)
        .map_err(|diagnostic| diagnostic.under_key(INIT_ARGS))?;
    let build = |(index, stage): (usize, &ResolvedClass)| {
        // A stage's total step count is the length of its own interval.
        let start = milestones.iter().take(index).next_back().copied().unwrap_or(0);
        let end = || milestones.get(index).map_or_else(total, |end| Ok(*end));
        optim.build_scheduler(stage, &|| Ok(end()?.saturating_sub(start).max(1)))
    };
    let schedulers = stages.iter().enumerate().map(build).collect::<Result<_>>()?;
    Ok(SequentialLR::new(schedulers, milestones).into())
}
