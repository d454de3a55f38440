//! The `Table` data source.

mod formats;
mod leaks;
mod parquet;
mod rows;
mod trained_models;
mod values;

use std::path::Path;

use anyhow::Result;
use fulmen::data::{Dataset, Sample};
use fulmen_zoo::{Source, Splits, Table};

use crate::shell::Shell;

const WINE: &str = include_str!("../../../../../recipes/wine.csv");
const FIT: &str =
    "fit --data Table --data.target y --model.hidden=[8] --optimizer Adam --optimizer.lr 0.02";

/// Reads a table with no validation split.
fn read_path(path: &Path, target: &str, configure: impl FnOnce(&mut Table)) -> Result<Splits> {
    let mut table = Table::new(path, target)?;
    table.loading.val_fraction = 0.0;
    configure(&mut table);
    table.read()
}

fn read_bytes(
    bytes: impl AsRef<[u8]>,
    target: &str,
    configure: impl FnOnce(&mut Table),
) -> Result<Splits> {
    let shell = Shell::new();
    shell.write("t.csv", bytes);
    read_path(&shell.path("t.csv"), target, configure)
}

/// Reads a table with the target `y` and the default options.
fn read_default(bytes: impl AsRef<[u8]>) -> Result<Splits> {
    read_bytes(bytes, "y", |_| {})
}

/// The inputs and targets of all training rows.
#[track_caller]
fn fetch_all(splits: Result<Splits>) -> (Vec<Vec<f32>>, Vec<f64>) {
    let dataset = splits.unwrap().train.unwrap();
    let samples: Vec<_> = (0..dataset.len()).map(|index| Sample { index, seed: 0 }).collect();
    let (inputs, targets) = dataset.fetch(&samples).unwrap();
    (inputs.try_into().unwrap(), targets.flatten(0, -1).try_into().unwrap())
}

#[track_caller]
fn get_input_names(splits: Result<Splits>) -> Vec<String> {
    splits.unwrap().shapes.table.unwrap().input_names().into_iter().map(String::from).collect()
}

#[track_caller]
fn assert_rejected(splits: Result<Splits>, expected: &str) {
    let message = format!("{:#}", splits.err().expect(expected));
    assert!(
        message.contains(expected) && !message.contains("panic"),
        "no `{expected}` in: {message}"
    );
}

fn build_csv(header: &str, row_count: u64, format_row: impl Fn(u64) -> String) -> String {
    format!("{header}\n") + &(0..row_count).map(|row| format_row(row) + "\n").collect::<String>()
}

/// A deterministic pseudo-random integer below `bound`.
fn hash_below(seed: u64, bound: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&seed.to_le_bytes()) % bound
}

/// The wine table as a German spreadsheet exports it.
fn convert_wine_to_german() -> String {
    let text =
        WINE.replace(',', ";").replace('.', ",").replace(";1065;", ";1.065;").replace('\n', "\r\n");
    format!("\u{feff}Wines by cultivar;;\r\n\r\n{text};;;;\r\nSource: UCI\r\n")
}
