//! Builds probes from their config entries.

use super::{Probe, ProbeConfig, Selector, builtin};
use crate::{Hook, Result, Stage};
use anyhow::Context as _;
use fulmen_engine::base::find_nearest;
use fulmen_engine::config_error;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::collections::BTreeMap;

fn build_selector(config: &ProbeConfig) -> Result<Option<Selector>> {
    let (by_type, by_tag) =
        (config.type_name.clone().map(Selector::Type), config.tag.clone().map(Selector::Tag));
    let mut selectors =
        [by_type, by_tag, config.path.clone().map(Selector::Path)].into_iter().flatten();
    match (selectors.next(), selectors.next()) {
        (selector, None) => Ok(selector),
        _ => Err(config_error!("set only one of `type`, `tag` and `path`")),
    }
}

fn apply_config(config: &ProbeConfig, probe: Probe) -> Result<Probe> {
    let triggers = config
        .triggers
        .as_ref()
        .map(|names| names.iter().map(|name| parse_trigger(name)).collect());
    Ok(Probe {
        name: config.name().to_owned(),
        direction: config.direction.unwrap_or(probe.direction),
        selector: build_selector(config)?.unwrap_or(probe.selector),
        limit: config.limit.unwrap_or(probe.limit),
        triggers: triggers.unwrap_or(Ok(probe.triggers))?,
        period: config.period.unwrap_or(probe.period),
        stage: config.stage.as_deref().map(parse_stage).transpose()?.or(probe.stage),
        function: probe.function,
    })
}

fn parse_trigger(name: &str) -> Result<Hook> {
    name.parse().map_err(|error| {
        let hooks =
            Hook::ALL.iter().filter(|hook| super::probe::can_trigger(hook)).map(|hook| hook.name());
        config_error!("{error}\nThe triggers are: {}", Vec::from_iter(hooks).join(", "))
    })
}

fn parse_stage(name: &str) -> Result<Stage> {
    Ok(match name {
        "train" | "fit" => Stage::Fit,
        "validate" | "validation" | "val" => Stage::Validate,
        "test" => Stage::Test,
        "predict" => Stage::Predict,
        _ => {
            return Err(config_error!(
                "unknown `stage` `{name}`; expected one of: train, validate, test, predict"
            ));
        }
    })
}

type ProbeFactory = Box<dyn Fn(Value) -> Result<Probe>>;

/// The probe functions that a config can reference by name.
pub(crate) struct Registry(BTreeMap<String, ProbeFactory>);

impl Default for Registry {
    fn default() -> Self {
        let mut registry = Self(BTreeMap::new());
        builtin::register_functions(&mut registry);
        registry
    }
}

impl Registry {
    pub fn add<A: DeserializeOwned>(
        &mut self,
        name: &str,
        build: impl Fn(A) -> Result<Probe> + 'static,
    ) {
        let from_json = move |args: Value| {
            // `()` deserializes from null, but not from an empty map.
            let is_empty = args.as_object().is_some_and(Map::is_empty);
            let unit = is_empty.then(|| A::deserialize(Value::Null).ok()).flatten();
            build(
                unit.map_or_else(|| A::deserialize(args), Ok)
                    .map_err(|error| config_error!("in `args`: {error}"))?,
            )
        };
        self.0.insert(name.to_owned(), Box::new(from_json));
    }

    pub fn build(&self, config: &ProbeConfig) -> Result<Probe> {
        let function = &config.function;
        let Some(build) = self.0.get(function) else {
            let names: Vec<_> = self.0.keys().map(String::as_str).collect();
            return Err(config_error!(
                "unknown probe function `{function}`: did you mean `{}`? The functions are: {}",
                find_nearest(function, names.iter().copied()).unwrap_or_default(),
                names.join(", ")
            ));
        };
        let probe = build(config.args.clone().into()).and_then(|probe| apply_config(config, probe));
        probe.with_context(|| format!("invalid config for probe `{}`", config.name()))
    }
}
