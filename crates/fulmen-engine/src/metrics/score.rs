//! The counts of a metric, in a form that merges exactly. Checkpoints store them.

use super::classification::{Average, ClassMeasure, ConfusionMatrix, Ranking};
use super::regression::{ErrorMeasure, Moments};
use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

/// The counts of a metric on some samples. When it is logged, the trainer merges the counts of all
/// batches and ranks before it computes the value. It can also be merged and serialized directly.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Score(Counts);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Counts {
    Accuracy {
        k: i64,
        #[serde(rename = "right")]
        correct: f64,
        #[serde(rename = "all")]
        count: f64,
    },
    Perplexity {
        #[serde(rename = "surprise")]
        negative_log_likelihood: f64,
        #[serde(rename = "all")]
        count: f64,
    },
    Classes(ClassMeasure, Average, ConfusionMatrix),
    Confusion(ConfusionMatrix),
    Auroc(Ranking),
    Errors(ErrorMeasure, Vec<Moments>),
}

/// Constructors for the metric functions of a front end.
#[doc(hidden)]
impl Score {
    pub fn from_accuracy(k: i64, correct: f64, count: usize) -> Self {
        Self(Counts::Accuracy { k, correct, count: count as f64 })
    }

    pub fn from_perplexity(negative_log_likelihood: f64, count: usize) -> Self {
        Self(Counts::Perplexity { negative_log_likelihood, count: count as f64 })
    }

    /// Without a `measure`, the score is logged as a table.
    pub fn from_matrix(matrix: ConfusionMatrix, measure: Option<(ClassMeasure, Average)>) -> Self {
        match measure {
            Some((measure, average)) => Self(Counts::Classes(measure, average, matrix)),
            None => Self(Counts::Confusion(matrix)),
        }
    }

    /// `scores` has one row of `columns` per sample, and `targets` the positive column of each.
    pub fn from_ranking(columns: usize, scores: Vec<f64>, targets: Vec<i64>) -> Self {
        Self(Counts::Auroc(Ranking { columns, scores, targets }))
    }

    /// `pairs` yields each prediction with its target, row by row.
    pub fn from_errors(
        measure: ErrorMeasure,
        column_count: usize,
        pairs: impl Iterator<Item = (f64, f64)>,
    ) -> Self {
        let mut columns = vec![Moments::default(); column_count];
        for (index, (prediction, target)) in pairs.enumerate() {
            columns[index % column_count].merge(Moments::new(prediction, target));
        }
        Self(Counts::Errors(measure, columns))
    }
}

impl Score {
    /// Adds the samples of another score of the same metric.
    pub fn merge(&mut self, other: Score) -> Result<()> {
        use Counts::*;
        let (kind, other_kind) = (self.describe_kind(), other.describe_kind());
        ensure!(
            kind == other_kind,
            "{kind} cannot be merged with {other_kind}: log them under different names"
        );
        match (&mut self.0, other.0) {
            (
                Accuracy { correct: sum, count, .. },
                Accuracy { correct: term, count: added, .. },
            )
            | (
                Perplexity { negative_log_likelihood: sum, count },
                Perplexity { negative_log_likelihood: term, count: added },
            ) => (*sum, *count) = (*sum + term, *count + added),
            (Classes(.., matrix), Classes(.., other)) | (Confusion(matrix), Confusion(other)) => {
                matrix.merge(other)
            }
            (Auroc(ranking), Auroc(other)) => ranking.merge(other),
            (Errors(_, columns), Errors(_, others)) => {
                columns.iter_mut().zip(others).for_each(|(column, other)| column.merge(other));
            }
            _ => bail!("{kind} cannot be merged"),
        }
        Ok(())
    }

    /// The metric over all its samples. It is NaN if it is undefined, as for zero samples, or if a
    /// prediction was NaN. For a confusion matrix it is the accuracy.
    pub fn value(&self) -> f64 {
        match &self.0 {
            Counts::Accuracy { correct, count, .. } => correct / count,
            Counts::Perplexity { negative_log_likelihood, count } => {
                (negative_log_likelihood / count).exp()
            }
            Counts::Classes(measure, average, matrix) => matrix.compute_measure(*measure, *average),
            Counts::Confusion(matrix) => {
                matrix.compute_measure(ClassMeasure::Recall, Average::Micro)
            }
            Counts::Auroc(ranking) => ranking.compute_area(),
            Counts::Errors(measure, columns) => {
                let values = columns.iter().map(|column| column.compute_measure(*measure));
                values.sum::<f64>() / columns.len() as f64
            }
        }
    }

    /// The counts, if this is the score of `confusion_matrix`.
    pub fn confusion_matrix(&self) -> Option<&ConfusionMatrix> {
        if let Counts::Confusion(matrix) = &self.0 { Some(matrix) } else { None }
    }

    /// Two scores can be merged if their descriptions are equal.
    fn describe_kind(&self) -> String {
        match &self.0 {
            Counts::Accuracy { k, .. } => format!("top-{k} accuracy"),
            Counts::Perplexity { .. } => "perplexity".into(),
            Counts::Classes(measure, average, _) => format!("{measure:?} ({average:?})"),
            Counts::Confusion(_) => "a confusion matrix".into(),
            Counts::Auroc(ranking) => format!("AUROC of {} columns", ranking.columns),
            Counts::Errors(measure, columns) => format!("{measure:?} of {} columns", columns.len()),
        }
    }
}
