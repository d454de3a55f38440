//! Stores a trainer's probes between trainer calls.

use super::config::Registry;
use super::{Probe, ProbeConfig, ProbeFn, Probes};
use crate::nn::State;
use crate::{Context, Error, Result, Stage};
use anyhow::anyhow;
use fulmen_engine::config_error;
use std::any::Any;
use std::collections::BTreeSet;

/// The probes added in code, and the function registry for the probes defined in the options.
#[derive(Default)]
pub(crate) struct ProbeList {
    probes: Vec<Probe>,
    /// The state of each probe function when it was added. Restored at the start of every fit.
    initial_states: Vec<Result<State>>,
    pub functions: Registry,
}

impl ProbeList {
    /// Builds the observer for one trainer call. It owns the probes added in code until
    /// [`restore_probes`](Self::restore_probes) is called.
    pub fn take_observer(&mut self, configs: &[ProbeConfig], stage: Stage) -> Result<Probes> {
        let configured = configs
            .iter()
            .map(|config| self.functions.build(config))
            .collect::<Result<Vec<_>>>()?;
        let mut names = BTreeSet::new();
        for probe in self.probes.iter().chain(&configured) {
            probe.validate()?;
            if !names.insert(&probe.name) {
                return Err(config_error!(
                    "two probes are named `{}`: set a unique `name` for each",
                    probe.name
                ));
            }
        }
        for (probe, initial_state) in
            self.probes.iter_mut().zip(&self.initial_states).filter(|_| stage == Stage::Fit)
        {
            let initial_state = initial_state.as_ref().map_err(|error| {
                anyhow!("failed to save the state of probe `{}`: {error:#}", probe.name)
            });
            probe.function.load_state_dict(initial_state?)?;
        }
        Ok(Probes::new(self.probes.drain(..).chain(configured).collect()))
    }

    /// Moves the probes added in code back into this list. `observer` is the result of
    /// `take_observer`.
    pub fn restore_probes(&mut self, observer: Option<Box<dyn Any>>) {
        if let Some(observer) = observer.and_then(|observer| observer.downcast::<Probes>().ok()) {
            self.probes = observer.into_probes().take(self.initial_states.len()).collect();
        }
    }

    pub fn add_probe(&mut self, probe: Probe) {
        self.initial_states.push(probe.function.state_dict().map(|state| state.deep_copy()));
        self.probes.push(probe);
    }

    /// Removes the probe `name` from this list or from `configs`.
    pub fn remove_probe(&mut self, name: &str, configs: &mut Vec<ProbeConfig>) -> Result<()> {
        if let Some(index) = self.probes.iter().position(|probe| probe.name == name) {
            drop((self.probes.remove(index), self.initial_states.remove(index)));
        } else if let Some(index) = configs.iter().position(|config| config.name() == name) {
            configs.remove(index);
        } else {
            let added_names = self.probes.iter().map(|probe| probe.name.as_str());
            return Err(create_unknown_probe_error(
                name,
                added_names.chain(configs.iter().map(ProbeConfig::name)),
            ));
        }
        Ok(())
    }

    pub fn find_function<F: ProbeFn>(&self) -> Option<&F> {
        self.probes.iter().find_map(|probe| (&*probe.function as &dyn Any).downcast_ref())
    }
}

fn create_unknown_probe_error<'a>(name: &str, names: impl Iterator<Item = &'a str>) -> Error {
    config_error!(
        "there is no probe `{name}`; the probes are: [{}]",
        Vec::from_iter(names).join(", ")
    )
}

impl Context {
    /// Detaches the probe `name` for the rest of this run, including after a resume.
    pub fn remove_probe(&mut self, name: &str) -> Result<()> {
        let Some(is_active) = self.0.backend.active_probes.get_mut(name) else {
            return Err(create_unknown_probe_error(
                name,
                self.0.backend.active_probes.keys().map(String::as_str),
            ));
        };
        *is_active = false;
        Ok(())
    }
}
