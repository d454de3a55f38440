//! Parses, merges and validates config files and flags.
//!
//! Each source becomes a [`Node`], [`Layers`] combines them, and [`Config::resolve`] reads the
//! result against the registered classes.

mod classes;
mod diagnostic;
mod layers;
mod lightning;
mod node;
mod read;
mod schema;

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value as Json, json};

pub use classes::Options;
pub(super) use classes::{
    CLASS_PATH, Catalog, Class, INIT_ARGS, Registry, ResolvedClass, build_inline_schema,
    get_properties, to_json,
};
pub(super) use diagnostic::ConfigDiagnostic;
pub(super) use layers::{Catalogs, Layers};
pub(super) use node::{Node, Origin, Value};
pub(super) use schema::build_json_schema;

use super::optim::{OptimizerConfig, SchedulerConfig};
use super::{AbsolutePath, Cli};
use crate::TrainerOptions;

const SECTIONS: [&str; 5] = ["trainer", "model", "data", "optimizer", "lr_scheduler"];

/// The schema keyword that marks an option which a resume may change.
const MAY_CHANGE: &str = "x-may-change";

/// The keys at the top of a config that are not sections.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct TopLevel {
    /// The seed of the initial weights, the order of the samples, dropout and augmentation.
    #[schemars(extend("default" = 0))]
    pub seed_everything: Option<u64>,
    /// The run directory. The default is a new runs/version_N. `fit` resumes the run in it, and the
    /// other commands use its config and its best checkpoint.
    pub run_dir: Option<AbsolutePath>,
    /// A checkpoint to resume from or to evaluate.
    pub ckpt_path: Option<AbsolutePath>,
    /// A safetensors file of weights, under PyTorch's names, from which a new run starts.
    pub init_weights: Option<AbsolutePath>,
}

impl TopLevel {
    pub fn from_node(root: &Node) -> Result<Self, ConfigDiagnostic> {
        let mut top = root.clone();
        SECTIONS.iter().for_each(|key| drop(top.take(key)));
        top.read()
    }
}

#[derive(Clone)]
pub(super) struct Config {
    pub top: TopLevel,
    pub trainer: TrainerOptions,
    pub callbacks: Vec<ResolvedClass>,
    /// The loggers in `trainer.logger`. Empty if it is a boolean.
    pub loggers: Vec<ResolvedClass>,
    pub model: ResolvedClass,
    pub data: Option<ResolvedClass>,
    pub optim: Option<OptimizerConfig>,
    /// The config files, and the existing paths that this config or the stored one names.
    pub input_paths: Vec<PathBuf>,
    /// False only if the run's stored config already has plaintext credentials, which a resume
    /// compares with the current ones.
    pub redacts_credentials: bool,
}

impl Config {
    pub fn resolve(mut root: Node, cli: &Cli) -> Result<Self, ConfigDiagnostic> {
        for (key, catalog) in [("model", &cli.models.catalog), ("data", &cli.data.catalog)] {
            if let Some(first) = catalog.classes.first()
                && root.get(key).is_none_or(|entry| entry.get(CLASS_PATH).is_none())
            {
                let name = Node { value: Value::Text(first.name.clone()), ..Node::default() };
                *root.entry(key).entry(CLASS_PATH) = name;
            }
        }
        let section = root.get("trainer").cloned().unwrap_or_default();
        let (trainer, [callbacks, loggers]) =
            read_trainer(section, cli).map_err(|diagnostic| diagnostic.under_key("trainer"))?;
        let model = cli.models.resolve_at(&root, "model")?;
        Ok(Self {
            top: TopLevel::from_node(&root)?,
            trainer,
            callbacks,
            loggers,
            model: model.ok_or_else(|| {
                ConfigDiagnostic::new("this program has no model: call `Cli::model`")
            })?,
            data: cli.data.resolve_at(&root, "data")?,
            optim: cli.optim.resolve_class(&root)?,
            input_paths: Vec::new(),
            redacts_credentials: true,
        })
    }

    pub fn seed(&self) -> u64 {
        self.top.seed_everything.unwrap_or(0)
    }

    /// The complete config, with all defaults filled in.
    pub fn to_document(&self) -> Result<Json, ConfigDiagnostic> {
        let mut trainer = to_json(&self.trainer)?;
        trainer["callbacks"] =
            self.callbacks.iter().map(|resolved_class| resolved_class.resolved.clone()).collect();
        if !self.loggers.is_empty() {
            trainer["logger"] =
                self.loggers.iter().map(|resolved_class| resolved_class.resolved.clone()).collect();
        }
        Ok(json!({
            "seed_everything": self.seed(),
            "init_weights": to_json(&self.top.init_weights)?,
            "trainer": trainer,
            "model": self.model.resolved,
            "data": self.data.as_ref().map(|resolved_class| &resolved_class.resolved),
            "optimizer": self.optim.as_ref().map(|optim| &optim.optimizer.resolved),
            "lr_scheduler": self.scheduler().map(|scheduled| &scheduled.resolved_class.resolved),
        }))
    }

    /// The options that must not change on resume, in addition to those that the trainer checks.
    pub fn get_fixed_options(&self, cli: &Cli) -> Json {
        let fixed = |resolved_class: &ResolvedClass, class: &Class| {
            let (mut entry, schema) =
                (resolved_class.resolved.clone(), build_inline_schema(class.schema_fn));
            if let Some(args) = entry[INIT_ARGS].as_object_mut() {
                args.retain(|key, _| schema["properties"][key][MAY_CHANGE] != true);
            }
            entry
        };
        let lr_scheduler =
            self.scheduler().map(|SchedulerConfig { resolved_class, by_step, .. }| {
                let mut entry = fixed(resolved_class, cli.optim.schedulers.class(resolved_class));
                entry["interval"] = json!(if *by_step { "step" } else { "epoch" });
                // The length of a schedule grows when the run is extended.
                if let Some(args) = entry[INIT_ARGS].as_object_mut() {
                    args.retain(|key, _| !matches!(key.as_str(), "total_steps" | "epochs"));
                }
                entry
            });
        json!({
            "model": fixed(&self.model, cli.models.class(&self.model)),
            "data": self.data.as_ref().map(|resolved_class| fixed(resolved_class, cli.data.class(resolved_class))),
            "optimizer": self.optim.as_ref().map(|optim| &optim.optimizer.resolved),
            "lr_scheduler": lr_scheduler,
        })
    }

    fn scheduler(&self) -> Option<&SchedulerConfig> {
        self.optim.as_ref()?.scheduler.as_ref()
    }
}

pub(super) fn build_top_level_schema() -> Json {
    build_inline_schema(TopLevel::json_schema)
}

pub(super) fn build_trainer_schema() -> Json {
    build_inline_schema(TrainerOptions::json_schema)
}

fn read_trainer(
    mut section: Node,
    cli: &Cli,
) -> Result<(TrainerOptions, [Vec<ResolvedClass>; 2]), ConfigDiagnostic> {
    let schema = build_trainer_schema();
    let known: Vec<&str> =
        get_properties(&schema).map(|(key, _)| key.as_str()).chain(["callbacks"]).collect();
    section.check_keys(&known)?;
    let is_boolean =
        section.get("logger").is_some_and(|logger| matches!(logger.value, Value::Bool(_)));
    let mut resolve_classes =
        |key: &str, catalog: &Catalog| -> Result<Vec<ResolvedClass>, ConfigDiagnostic> {
            let resolve_class = |(index, entry): (usize, &Node)| {
                catalog
                    .resolve_class(entry)
                    .map_err(|diagnostic| diagnostic.under_key(index).under_key(key))
            };
            section
                .take(key)
                .unwrap_or_default()
                .items()
                .iter()
                .enumerate()
                .map(resolve_class)
                .collect()
        };
    let callbacks = resolve_classes("callbacks", &cli.callbacks.catalog)?;
    let loggers =
        if is_boolean { Vec::new() } else { resolve_classes("logger", &cli.loggers.catalog)? };

    let options: TrainerOptions = section.read()?;
    options.check().map_err(|error| {
        // Validating each option separately locates the line that causes the error.
        let fails = |entry: &&(String, Node)| {
            let single_option =
                section.with_value(Value::Map(vec![(*entry).clone()])).read::<TrainerOptions>();
            single_option.is_ok_and(|single_option| {
                single_option.check().is_err_and(|other| other.to_string() == error.to_string())
            })
        };
        let diagnostic = ConfigDiagnostic::new(format!("{error:#}"));
        match section.entries().iter().find(fails) {
            Some((key, value)) => diagnostic.at_node(value).under_key(key),
            None => diagnostic,
        }
    })?;
    Ok((options, [callbacks, loggers]))
}

/// Rejects an unknown top-level key, and names the section that has it, if any.
pub(super) fn check_top_level(root: &Node, catalogs: Catalogs) -> Result<(), ConfigDiagnostic> {
    let schema = build_top_level_schema();
    let known: Vec<&str> =
        get_properties(&schema).map(|(key, _)| key.as_str()).chain(SECTIONS).collect();
    let Some((key, value)) = root.entries().iter().find(|(key, _)| !known.contains(&key.as_str()))
    else {
        return Ok(());
    };
    let has_key =
        |class: &Class| build_inline_schema(class.schema_fn)["properties"].get(key).is_some();
    let section = if key == "callbacks" || build_trainer_schema()["properties"].get(key).is_some() {
        Some("trainer")
    } else {
        let mut sections = catalogs.by_key().into_iter();
        sections
            .find(|(_, catalog)| catalog.classes.iter().any(has_key))
            .map(|(section, _)| section)
    };
    Err(match section {
        Some(section) => {
            ConfigDiagnostic::new(format!("unknown key `{key}`; did you mean `{section}.{key}`?"))
        }
        None => {
            let flags = super::args::FLAGS.map(|(name, ..)| name);
            let flags = flags.into_iter().filter(|_| matches!(value.origin, Origin::Flag(_)));
            ConfigDiagnostic::unknown(
                "key",
                key,
                &known.into_iter().chain(flags).collect::<Vec<_>>(),
            )
        }
    }
    .at_node(value))
}
