//! The counts of classification metrics.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The reduction of per-class precisions, recalls or F1 scores to one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Average {
    /// The value of class 1, where the only other class is 0.
    Binary,
    /// The unweighted mean over the classes that occur among the targets or the predictions.
    Macro,
    /// The mean, with each class weighted by its number of targets.
    Weighted,
    /// The value of the summed counts of all classes. It equals the accuracy.
    Micro,
    /// The value of this class.
    Class(i64),
}

/// A metric that is computed per class.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ClassMeasure {
    /// True positives divided by predictions.
    Precision,
    /// True positives divided by targets.
    Recall,
    /// The harmonic mean of precision and recall.
    F1,
}

/// The number of samples for each pair of a target class and a predicted class.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConfusionMatrix {
    /// By target, then by prediction. It is sparse because a vocabulary can be large.
    counts: BTreeMap<i64, BTreeMap<i64, u64>>,
    #[serde(rename = "classes")]
    class_count: i64,
    has_nan: bool,
}

impl ConfusionMatrix {
    /// Counts `(target, prediction)` pairs.
    #[doc(hidden)]
    pub fn from_pairs(pairs: &[(i64, i64)], min_class_count: i64, has_nan: bool) -> Self {
        let mut matrix = Self { counts: BTreeMap::new(), class_count: min_class_count, has_nan };
        pairs.iter().for_each(|(target, predicted)| matrix.add_count(*target, *predicted, 1));
        matrix
    }

    /// The number of classes.
    pub fn class_count(&self) -> i64 {
        self.class_count
    }

    /// One row per target class, with one count per predicted class.
    pub fn rows(&self) -> Vec<Vec<u64>> {
        let mut rows = vec![vec![0; self.class_count as usize]; self.class_count as usize];
        for (target, predicted, count) in self.iter_cells() {
            rows[target as usize][predicted as usize] = count;
        }
        rows
    }

    fn add_count(&mut self, target: i64, predicted: i64, count: u64) {
        *self.counts.entry(target).or_default().entry(predicted).or_default() += count;
        self.class_count = self.class_count.max(target.max(predicted).saturating_add(1));
    }

    fn iter_cells(&self) -> impl Iterator<Item = (i64, i64, u64)> {
        self.counts.iter().flat_map(|(&target, row)| {
            row.iter().map(move |(&predicted, &count)| (target, predicted, count))
        })
    }

    pub(super) fn merge(&mut self, other: Self) {
        for (target, predicted, count) in other.iter_cells() {
            self.add_count(target, predicted, count);
        }
        self.class_count = self.class_count.max(other.class_count);
        self.has_nan |= other.has_nan;
    }

    /// Returns the header and the rows.
    pub(crate) fn format_table(&self) -> (Vec<String>, Vec<Vec<String>>) {
        let predicted = (0..self.class_count).map(|class| format!("predicted {class}"));
        let format_row = |(class, counts): (u64, Vec<u64>)| {
            [class].iter().chain(&counts).map(u64::to_string).collect()
        };
        let header = ["target".to_owned()].into_iter().chain(predicted).collect();
        (header, (0..).zip(self.rows()).map(format_row).collect())
    }

    pub(super) fn compute_measure(&self, measure: ClassMeasure, average: Average) -> f64 {
        // Per class: the counts of true positives, targets and predictions.
        let mut totals: BTreeMap<i64, [f64; 3]> = BTreeMap::new();
        for (target, predicted, count) in self.iter_cells() {
            let count = count as f64;
            totals.entry(target).or_default()[0] += if target == predicted { count } else { 0.0 };
            totals.entry(target).or_default()[1] += count;
            totals.entry(predicted).or_default()[2] += count;
        }
        if self.has_nan || totals.is_empty() {
            return f64::NAN;
        }
        let compute_value = |&[correct, targets, predictions]: &[f64; 3]| match measure {
            _ if correct == 0.0 => 0.0,
            ClassMeasure::Precision => correct / predictions,
            ClassMeasure::Recall => correct / targets,
            ClassMeasure::F1 => 2.0 * correct / (targets + predictions),
        };
        let sum = |term: &dyn Fn(&[f64; 3]) -> f64| totals.values().map(term).sum::<f64>();
        let target_count = sum(&|class| class[1]);
        match average {
            Average::Binary => totals.get(&1).map_or(0.0, compute_value),
            Average::Class(class) => totals.get(&class).map_or(0.0, compute_value),
            Average::Macro => sum(&compute_value) / totals.len() as f64,
            Average::Weighted => sum(&|class| compute_value(class) * class[1]) / target_count,
            Average::Micro => sum(&|class| class[0]) / target_count,
        }
    }
}

/// One row of `columns` scores per sample, and the column in which each sample is positive.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Ranking {
    pub columns: usize,
    pub scores: Vec<f64>,
    pub targets: Vec<i64>,
}

impl Ranking {
    pub fn merge(&mut self, other: Self) {
        self.scores.extend(other.scores);
        self.targets.extend(other.targets);
    }

    pub fn compute_area(&self) -> f64 {
        if self.scores.iter().any(|score| score.is_nan()) {
            return f64::NAN;
        }
        let areas: Vec<f64> =
            (0..self.columns).filter_map(|column| self.compute_column_area(column)).collect();
        areas.iter().sum::<f64>() / areas.len() as f64
    }

    /// The probability that a positive scores above a negative, counting a tie as one half.
    /// Returns `None` unless both occur.
    fn compute_column_area(&self, column: usize) -> Option<f64> {
        let rows = self.scores.chunks_exact(self.columns).zip(&self.targets);
        let mut samples: Vec<_> =
            rows.map(|(row, target)| (row[column], *target == column as i64)).collect();
        samples.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let (mut ordered_pairs, mut positives, mut negatives) = (0.0, 0.0, 0.0);
        for tied in samples.chunk_by(|a, b| a.0 == b.0) {
            let tied_positives = tied.iter().filter(|(_, is_positive)| *is_positive).count() as f64;
            let tied_negatives = tied.len() as f64 - tied_positives;
            ordered_pairs += tied_positives * (negatives + tied_negatives / 2.0);
            (positives, negatives) = (positives + tied_positives, negatives + tied_negatives);
        }
        (positives * negatives > 0.0).then(|| ordered_pairs / (positives * negatives))
    }
}
