use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One value for all parameter groups, or a list with one value per group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a number, or a list with a number for each group")]
#[non_exhaustive]
pub enum PerGroup {
    /// One value for all groups.
    All(f64),
    /// One value per group. Groups that are added later use the last value.
    Each(Vec<f64>),
}

impl PerGroup {
    pub(super) fn get_value(&self, group: usize) -> f64 {
        let values = self.values();
        values.get(group).or(values.last()).copied().unwrap_or_default()
    }

    /// Validates each value and, if `groups` is given, the list's length.
    pub(super) fn check(
        &self,
        name: &str,
        groups: Option<usize>,
        check_value: fn(&str, f64) -> Result<()>,
    ) -> Result<()> {
        if let (Self::Each(values), Some(groups)) = (self, groups) {
            let given = values.len();
            ensure!(
                given == groups,
                "`{name}` has {given} value(s) for {groups} parameter group(s)"
            );
        }
        self.values().iter().try_for_each(|&value| check_value(name, value))
    }

    fn values(&self) -> &[f64] {
        match self {
            Self::All(value) => std::slice::from_ref(value),
            Self::Each(values) => values,
        }
    }
}

impl From<f64> for PerGroup {
    fn from(value: f64) -> Self {
        Self::All(value)
    }
}

impl From<Vec<f64>> for PerGroup {
    fn from(values: Vec<f64>) -> Self {
        Self::Each(values)
    }
}
