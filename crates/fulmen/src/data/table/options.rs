//! Options for reading a table and for fitting its schema.

use super::{DateOrder, DecimalMark};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Parsing options, for what cannot be inferred from a file.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Format {
    /// The field delimiter. By default it is inferred from the header: comma, semicolon, tab or pipe.
    #[schemars(extend("x-may-change" = true))]
    pub delimiter: Option<char>,
    /// The decimal mark, "point" or "comma", for columns in which it is ambiguous, as in 1,234.
    #[schemars(extend("x-may-change" = true))]
    pub decimal: Option<DecimalMark>,
    /// The encoding of a file that is not UTF-8 and has no byte-order mark, such as windows-1252.
    #[schemars(extend("x-may-change" = true))]
    pub encoding: Option<String>,
    /// Additional missing-value markers, such as "unknown".
    pub missing: Vec<String>,
    /// Default missing-value markers, such as "NA", that are categories or classes in this table.
    #[schemars(extend("x-may-change" = true))]
    pub not_missing: Vec<String>,
    /// The column names of a CSV file that has no header.
    #[schemars(extend("x-may-change" = true))]
    pub column_names: Vec<String>,
    /// "day_first" or "month_first", for columns in which every date is ambiguous, as in 01/02/2024.
    #[schemars(extend("x-may-change" = true))]
    pub date_order: Option<DateOrder>,
    /// true accepts any quoted cell that spans lines. false reads quotes as ordinary characters.
    #[schemars(extend("x-may-change" = true))]
    pub quoting: Option<bool>,
    /// Read rows that look like totals or footnotes as data.
    #[schemars(extend("x-may-change" = true))]
    pub keep_totals: bool,
    /// Columns that may be entirely empty or unknown to the model in a file to evaluate or predict.
    #[schemars(extend("x-may-change" = true))]
    pub allow_unknown: Vec<String>,
    /// Read the rows and values that fulmen 0.1.0 read, to continue a run that it stored.
    #[serde(skip)]
    pub legacy_rules: bool,
}

/// The kind of prediction task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Goal {
    /// The target is a class.
    Classification,
    /// The target is a number.
    Regression,
}

/// The role and type of each column.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ColumnRoles {
    /// The column to predict.
    pub target: String,
    /// "classification" or "regression". By default, text or up to 20 distinct integers are classes.
    #[serde(default)]
    pub task: Option<Goal>,
    /// Columns to encode as categories, overriding type inference.
    #[serde(default)]
    pub categorical: Vec<String>,
    /// Columns to encode as numbers, overriding type inference.
    #[serde(default)]
    pub numeric: Vec<String>,
    /// Columns to exclude from the inputs.
    #[serde(default)]
    pub ignore: Vec<String>,
    /// The maximum number of one-hot inputs per column. The most frequent categories are kept.
    #[serde(default = "default_max_categories")]
    pub max_categories: usize,
    /// Whether categories or classes that differ only in letter case are merged.
    #[serde(default)]
    pub ignore_case: Option<bool>,
}

fn default_max_categories() -> usize {
    100
}

impl ColumnRoles {
    /// Predicts the column `target` from all other columns.
    pub fn new(target: impl Into<String>) -> Self {
        Self {
            target: target.into(),
            task: None,
            categorical: Vec::new(),
            numeric: Vec::new(),
            ignore: Vec::new(),
            max_categories: default_max_categories(),
            ignore_case: None,
        }
    }
}
