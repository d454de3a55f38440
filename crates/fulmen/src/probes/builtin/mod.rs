//! The built-in probes.

mod dead_units;
mod non_finite;
mod render;
mod summary;
mod tensor_map;

pub use dead_units::DeadUnits;
pub use render::heat_map;
pub use summary::Subject;

use super::config::Registry;
use super::{Probe, Selector};
use crate::Hook;
use non_finite::FirstNonFinite;
use serde::Deserialize;
use summary::{Histograms, Stats};
use tensor_map::HeatMap;

impl Probe {
    /// Logs the mean, standard deviation, minimum, maximum and norm, once per epoch.
    pub fn stats(of: Subject) -> Self {
        Self::new("stats", Stats { of }).triggers([Hook::OnTrainEpochStart])
    }

    /// Logs a histogram, once per epoch.
    pub fn histogram(of: Subject) -> Self {
        Self::new("histogram", Histograms { of }).triggers([Hook::OnTrainEpochStart])
    }

    /// Logs, for each `ReLU`, the fraction of its units whose output was zero for an entire epoch.
    pub fn dead_units() -> Self {
        DeadUnits::default().into()
    }

    /// Logs a heat map of each convolution's parameter, buffer or kept tensor named `tensor`, once
    /// per epoch.
    pub fn heat_map(tensor: impl Into<String>) -> Self {
        let probe = Self::new("heat_map", HeatMap { tensor: tensor.into() });
        probe.select(Selector::tag("conv")).triggers([Hook::OnTrainEpochStart])
    }

    /// Reports the first module that produces a NaN or an infinity. Checks every batch.
    pub fn first_non_finite() -> Self {
        use Hook::{
            OnPredictBatchStart, OnTestBatchStart, OnTrainBatchStart, OnValidationBatchStart,
        };
        let triggers =
            [OnTrainBatchStart, OnValidationBatchStart, OnTestBatchStart, OnPredictBatchStart];
        Self::new("first_non_finite", FirstNonFinite::default()).triggers(triggers)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NoArgs {}

pub(super) fn register_functions(registry: &mut Registry) {
    registry.add("stats", |Stats { of }| Ok(Probe::stats(of)));
    registry.add("histogram", |Histograms { of }| Ok(Probe::histogram(of)));
    registry.add("dead_units", |function: DeadUnits| Ok(function.into()));
    registry.add("heat_map", |HeatMap { tensor }| Ok(Probe::heat_map(tensor)));
    registry.add("first_non_finite", |NoArgs {}| Ok(Probe::first_non_finite()));
}
