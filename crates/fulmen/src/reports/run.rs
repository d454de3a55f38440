//! Reads the data for a report from a run directory.

use super::curves::Curves;
use crate::loggers::hyperparameters;
use crate::nn::State;
use crate::{Result, Stage};
use anyhow::{Context as _, ensure};
use fulmen_engine::checkpoint::RunDirectory;
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

pub struct Best {
    pub path: PathBuf,
    pub step: u64,
}

pub struct Run {
    pub is_finished: bool,
    pub epochs: Option<u64>,
    pub steps: u64,
    pub best: Option<Best>,
    pub config: BTreeMap<String, String>,
    pub curves: Curves,
    /// The latest value of each metric of the standalone evaluations.
    pub evaluations: Vec<(Stage, String, f64)>,
}

/// Reads the non-tensor state of a checkpoint. Skips the tensors, and therefore the checksum.
fn read_state(path: &Path) -> Option<State> {
    let (mut file, mut length) = (BufReader::new(File::open(path).ok()?), [0; 8]);
    file.read_exact(&mut length).ok()?;
    let header: Value =
        serde_json::from_reader(file.by_ref().take(u64::from_le_bytes(length))).ok()?;
    file.seek_relative(header["state"]["data_offsets"][0].as_i64()?).ok()?;
    Some(State::from_parts(ciborium::from_reader(file).ok()?, BTreeMap::new()))
}

fn read_config(directory: &Path, latest: Option<&State>) -> Result<Value> {
    let path = directory.join("config.yaml");
    if !path.exists() {
        let task_config = latest.and_then(|state| state.child("blueprint").get("config").ok());
        return Ok(task_config.unwrap_or_default());
    }
    let read = || anyhow::Ok(serde_saphyr::from_str(&fs::read_to_string(&path)?)?);
    read().with_context(|| format!("could not read {}", path.display()))
}

impl Run {
    pub fn read(directory: &Path) -> Result<Self> {
        let metrics = directory.join("metrics.csv");
        let latest = [RunDirectory::FINAL, RunDirectory::LAST]
            .iter()
            .find_map(|name| read_state(&directory.join(name)));
        ensure!(
            metrics.exists() || latest.is_some(),
            "{} is not a run directory: it has no metrics.csv",
            directory.display()
        );
        let best = latest.as_ref().and_then(|state| {
            let path: PathBuf = state.get::<Option<_>>("best_checkpoint").ok()??;
            Some(Best { step: read_state(&directory.join(&path))?.get("global_step").ok()?, path })
        });
        let curves = Curves::read(&metrics, best.as_ref().map(|best| best.step))?;
        let mut evaluations = Vec::new();
        for stage in [Stage::Validate, Stage::Test] {
            let curves_by_name =
                Curves::read(&directory.join(format!("metrics-{stage}.csv")), None)?.by_name;
            evaluations
                .extend(curves_by_name.into_iter().map(|(name, curve)| (stage, name, curve.last)));
        }
        let count = |key| latest.as_ref().and_then(|state| state.get::<u64>(key).ok());
        let config = read_config(directory, latest.as_ref())?;
        let config = hyperparameters::flatten(&config).into_iter();
        Ok(Self {
            is_finished: directory.join(RunDirectory::FINAL).exists(),
            epochs: count("epoch"),
            steps: count("global_step").unwrap_or(0).max(curves.last_step),
            best,
            config: config
                .map(|(key, value)| (key, hyperparameters::format_value(value)))
                .collect(),
            curves,
            evaluations,
        })
    }

    pub fn status(&self) -> &'static str {
        match (self.is_finished, self.epochs) {
            (true, _) => "finished",
            (false, Some(_)) => "not finished",
            (false, None) => "no checkpoint",
        }
    }
}
