//! Detects units whose output is zero for an entire epoch.

use crate::nn::State;
use crate::probes::firing::format_log_name;
use crate::probes::probe::{load_value, save_value};
use crate::probes::{Capture, Firing, Probe, ProbeFn, Selector};
use crate::{Context, Device, Result, Stage};
use anyhow::ensure;
use serde::Deserialize;
use std::collections::BTreeMap;

/// Maps a module path to one flag per unit: whether the unit has produced a non-zero output.
type UnitActivity = BTreeMap<String, Vec<bool>>;

/// The function of [`Probe::dead_units`], with configurable options. Converts into a [`Probe`].
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DeadUnits {
    dim: Option<i64>,
    threshold: f64,
    /// One entry per stage, because validation can run in the middle of a training epoch.
    #[serde(skip)]
    activity_by_stage: BTreeMap<Stage, UnitActivity>,
}

impl DeadUnits {
    /// Sets the dimension that indexes the units. The default is 1 (channels) for an output with at
    /// least four dimensions, and the last dimension otherwise.
    pub fn dim(self, dim: i64) -> Self {
        Self { dim: Some(dim), ..self }
    }

    /// Sets the largest absolute value that is treated as zero. The default is 0.
    pub fn threshold(self, threshold: f64) -> Self {
        Self { threshold, ..self }
    }
}

impl From<DeadUnits> for Probe {
    fn from(function: DeadUnits) -> Self {
        Self::new("dead_units", function).select(Selector::type_name("ReLU"))
    }
}

fn merge_activity(activity: &mut UnitActivity, path: &str, active: Vec<bool>) -> Result<()> {
    let accumulated = activity.entry(path.to_owned()).or_insert_with(|| vec![false; active.len()]);
    let (previous_count, unit_count) = (accumulated.len(), active.len());
    ensure!(
        previous_count == unit_count,
        "the unit count changed from {previous_count} to {unit_count}: set `dim` to the dimension that indexes the units"
    );
    accumulated.iter_mut().zip(active).for_each(|(accumulated, active)| *accumulated |= active);
    Ok(())
}

impl ProbeFn for DeadUnits {
    fn capture(&self) -> Capture {
        Capture::Outputs
    }

    fn fire(&mut self, firing: &Firing, cx: &mut Context) -> Result<()> {
        let output = firing.output()?.f_atleast_2d()?;
        if output.numel() == 0 {
            return Ok(());
        }
        let rank = output.dim() as i64;
        let dim = self.dim.unwrap_or(if rank >= 4 { 1 } else { -1 });
        ensure!(
            (-rank..rank).contains(&dim),
            "`dim` is {dim}, but the output has {rank} dimensions"
        );
        let reduced_dims: Vec<_> =
            (0..rank).filter(|other| *other != dim.rem_euclid(rank)).collect();
        let max_magnitude = output.f_abs()?.f_amax(&reduced_dims, false)?;
        // A unit that outputs NaN counts as active.
        let active = max_magnitude.le(self.threshold).logical_not().to_device(Device::Cpu);
        merge_activity(
            self.activity_by_stage.entry(cx.stage()).or_default(),
            firing.path,
            active.try_into()?,
        )
    }

    fn end_epoch(&mut self, name: &str, cx: &mut Context) -> Result<()> {
        let local_activity = self.activity_by_stage.remove(&cx.stage()).unwrap_or_default();
        let mut activity = UnitActivity::new();
        for (path, active) in cx.group().gather(&local_activity)?.into_iter().flatten() {
            merge_activity(&mut activity, &path, active)?;
        }
        let mut rows = Vec::new();
        for (path, active) in activity {
            let dead_indices: Vec<_> = (0..active.len())
                .filter(|unit| !active[*unit])
                .map(|unit| unit.to_string())
                .collect();
            cx.log(&format_log_name(name, &path), dead_indices.len() as f64 / active.len() as f64);
            rows.push(vec![
                path,
                active.len().to_string(),
                dead_indices.len().to_string(),
                dead_indices.join(" "),
            ]);
        }
        if rows.is_empty() {
            Ok(())
        } else {
            cx.log_table(name, &["module", "units", "dead", "which"], rows)
        }
    }

    fn state_dict(&self) -> Result<State> {
        save_value(&self.activity_by_stage)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        load_value(state).map(|activity_by_stage| self.activity_by_stage = activity_by_stage)
    }
}
