//! Classification metrics.

use crate::{Device, Kind, Result, Tensor};
use anyhow::{Context as _, ensure};
use fulmen_engine::metrics::{Average, ClassMeasure, ConfusionMatrix, Score};

/// The target value that is ignored, as in the cross-entropy loss.
const IGNORE_INDEX: i64 = -100;
/// A confusion matrix is logged as a dense table, so it must fit in memory and in a file.
const MAX_MATRIX_CLASSES: i64 = 4096;

/// The fraction of predictions that equal their target.
pub fn accuracy(predictions: &Tensor, targets: &Tensor) -> Result<Score> {
    let labels = Labels::read(predictions, targets)?;
    let correct_count =
        labels.pairs.iter().filter(|(target, predicted)| target == predicted).count();
    let correct_count = if labels.has_nan { f64::NAN } else { correct_count as f64 };
    Ok(Score::from_accuracy(1, correct_count, labels.pairs.len()))
}

/// The fraction of targets that are among the `k` highest logits. Ties resolve to the lower class
/// index.
pub fn top_k_accuracy(logits: &Tensor, targets: &Tensor, k: i64) -> Result<Score> {
    ensure!(k >= 1, "`k` must be at least 1, got {k}");
    let (logits, targets) = flatten_samples(logits, targets)?;
    let (target_logits, class_count) = (logits.gather(1, &targets, false), logits.size()[1]);
    let is_lower = Tensor::arange(class_count, (Kind::Int64, logits.device())).lt_tensor(&targets);
    let ranks_higher = logits
        .gt_tensor(&target_logits)
        .logical_or(&logits.eq_tensor(&target_logits).logical_and(&is_lower));
    let correct_count = ranks_higher
        .sum_dim_intlist(1, false, Kind::Int64)
        .lt(k)
        .sum(Kind::Int64)
        .double_value(&[]);
    let correct_count = if has_nan(&logits) { f64::NAN } else { correct_count };
    Ok(Score::from_accuracy(k, correct_count, targets.numel()))
}

/// The fraction of a class's predictions that are correct; 0 for a class that is never predicted.
pub fn precision(predictions: &Tensor, targets: &Tensor, average: Average) -> Result<Score> {
    compute_class_metric(ClassMeasure::Precision, predictions, targets, average)
}

/// The fraction of a class's targets that are predicted correctly; 0 for a class with no targets.
pub fn recall(predictions: &Tensor, targets: &Tensor, average: Average) -> Result<Score> {
    compute_class_metric(ClassMeasure::Recall, predictions, targets, average)
}

/// The harmonic mean of a class's precision and recall.
pub fn f1(predictions: &Tensor, targets: &Tensor, average: Average) -> Result<Score> {
    compute_class_metric(ClassMeasure::F1, predictions, targets, average)
}

/// The count of each pair of target and predicted class. When logged, it is sent to the loggers as
/// a table and returned by [`Context::confusion_matrix`](crate::Context::confusion_matrix).
pub fn confusion_matrix(predictions: &Tensor, targets: &Tensor) -> Result<Score> {
    let matrix = Labels::read(predictions, targets)?.to_matrix();
    let class_count = matrix.class_count();
    ensure!(
        class_count <= MAX_MATRIX_CLASSES,
        "`confusion_matrix` supports at most {MAX_MATRIX_CLASSES} classes, got {class_count}"
    );
    Ok(Score::from_matrix(matrix, None))
}

/// The exponential of the mean cross-entropy of all tokens.
pub fn perplexity(logits: &Tensor, targets: &Tensor) -> Result<Score> {
    let (logits, targets) = flatten_samples(logits, targets)?;
    let negative_log_likelihood = -logits
        .log_softmax(1, Kind::Float)
        .gather(1, &targets, false)
        .to_device(Device::Cpu)
        .sum(Kind::Double);
    Ok(Score::from_perplexity(negative_log_likelihood.double_value(&[]), targets.numel()))
}

/// The exact area under the ROC curve. All scores are stored until the epoch ends.
///
/// With one score per target, the targets must be 0 or 1, and logits and probabilities give the
/// same result. With per-class logits, it is the mean one-vs-rest area over the classes that occur.
pub fn auroc(logits: &Tensor, targets: &Tensor) -> Result<Score> {
    let is_binary = has_same_squeezed_shape(logits, targets);
    let logits = logits.f_detach()?.f_to_device(Device::Cpu)?.f_to_kind(Kind::Double)?;
    let targets = &targets.f_to_device(Device::Cpu)?;
    let (scores, targets) = if is_binary {
        // Expand to two classes, so that `flatten_samples` validates and filters the targets.
        let (two_class_logits, targets) = flatten_samples(
            &logits.reshape([-1, 1]).expand([-1, 2], false),
            &targets.reshape([-1]),
        )?;
        (two_class_logits.narrow(1, 1, 1), targets - 1)
    } else {
        let (logits, targets) = flatten_samples(&logits, targets)?;
        (logits.log_softmax(1, None), targets)
    };
    let column_count = scores.size()[1] as usize;
    Ok(Score::from_ranking(column_count, to_flat_vec(&scores)?, to_flat_vec(&targets)?))
}

fn compute_class_metric(
    measure: ClassMeasure,
    predictions: &Tensor,
    targets: &Tensor,
    average: Average,
) -> Result<Score> {
    let matrix = Labels::read(predictions, targets)?.to_matrix();
    ensure!(
        average != Average::Binary || matrix.class_count() <= 2,
        "`Average::Binary` requires classes 0 and 1, got {} classes: use `Average::Macro`",
        matrix.class_count()
    );
    Ok(Score::from_matrix(matrix, Some((measure, average))))
}

pub(super) fn to_flat_vec<T: tch::kind::Element + Copy>(tensor: &Tensor) -> Result<Vec<T>> {
    Ok(tensor
        .f_detach()?
        .f_to_device(Device::Cpu)?
        .f_to_kind(T::KIND)?
        .f_reshape([-1])?
        .try_into()?)
}

fn has_nan(tensor: &Tensor) -> bool {
    tensor.isnan().any().int64_value(&[]) != 0
}

/// Whether `predictions` and `targets` have the same shape, ignoring dimensions of size 1.
pub(super) fn has_same_squeezed_shape(predictions: &Tensor, targets: &Tensor) -> bool {
    let sizes = |tensor: &Tensor| tensor.size().into_iter().filter(|&size| size != 1);
    sizes(predictions).eq(sizes(targets))
}

/// Converts `targets` to class indices below `class_count`. Integer-valued floats are accepted.
fn read_targets(targets: &Tensor, class_count: i64) -> Result<Vec<i64>> {
    let to_index = |value: f64| {
        ensure!(value.fract() == 0.0, "`targets` must be class indices, got {value}");
        let index = value as i64;
        ensure!(
            index >= 0 || index == IGNORE_INDEX,
            "target {index} is negative: use {IGNORE_INDEX} for ignored targets"
        );
        ensure!(
            index < class_count,
            "target {index} is out of range: the predictions have {class_count} classes"
        );
        Ok(index)
    };
    to_flat_vec(targets)?.into_iter().map(to_index).collect()
}

/// Returns the number of classes, after checking that `logits` has the cross-entropy input shape.
fn infer_class_count(logits: &Tensor, targets: &Tensor) -> Result<i64> {
    let (shape, target_shape) = (logits.size(), targets.size());
    ensure!(
        !has_same_squeezed_shape(logits, targets),
        "predictions of shape {shape:?} have one score per target, which could be a logit or a \
         probability: pass class indices, such as `logits.gt(0.0)` or `one_hot_targets.argmax(1, false)`"
    );
    let is_valid_shape = logits.is_floating_point()
        && shape.len() >= 2
        && shape[1] > 0
        && [&shape[..1], &shape[2..]].concat() == target_shape;
    is_valid_shape.then(|| shape[1]).with_context(|| {
        format!(
            "predictions of shape {shape:?} do not match targets of shape {target_shape:?}: logits must be \
             floats with the classes in dimension 1; for [batch, time, classes], apply \
             `flatten(0, 1)` to the logits and the targets"
        )
    })
}

/// Reshapes `logits` to `[samples, classes]` and `targets` to `[samples, 1]`, dropping ignored
/// samples.
fn flatten_samples(logits: &Tensor, targets: &Tensor) -> Result<(Tensor, Tensor)> {
    let class_count = infer_class_count(logits, targets)?;
    let targets = read_targets(targets, class_count)?;
    let mut logits = logits.f_detach()?.movedim(1, -1).reshape([targets.len() as i64, class_count]);
    let kept = (0..).zip(&targets).filter(|(_, target)| **target != IGNORE_INDEX);
    let (row_indices, kept): (Vec<i64>, Vec<i64>) = kept.unzip();
    let device = logits.device();
    if kept.len() < targets.len() {
        logits = logits.index_select(0, &Tensor::from_slice(&row_indices).to_device(device));
    }
    Ok((logits, Tensor::from_slice(&kept).to_device(device).unsqueeze(1)))
}

struct Labels {
    /// The `(target, predicted class)` pairs.
    pairs: Vec<(i64, i64)>,
    /// The number of classes if the predictions are logits, otherwise 0.
    class_count: i64,
    has_nan: bool,
}

impl Labels {
    fn read(predictions: &Tensor, targets: &Tensor) -> Result<Self> {
        if predictions.is_floating_point() || !has_same_squeezed_shape(predictions, targets) {
            let (logits, targets) = flatten_samples(predictions, targets)?;
            // A NaN is the maximum of its row.
            let (max_logits, predicted) = logits.max_dim(1, false);
            let pairs = to_flat_vec(&targets)?.into_iter().zip(to_flat_vec(&predicted)?).collect();
            return Ok(Self {
                pairs,
                class_count: logits.size()[1],
                has_nan: has_nan(&max_logits),
            });
        }
        let mut pairs: Vec<(i64, i64)> =
            read_targets(targets, i64::MAX)?.into_iter().zip(to_flat_vec(predictions)?).collect();
        pairs.retain(|(target, _)| *target != IGNORE_INDEX);
        ensure!(
            pairs.iter().all(|(_, class)| *class >= 0),
            "`predictions` contains a negative class index"
        );
        Ok(Self { pairs, class_count: 0, has_nan: false })
    }

    fn to_matrix(&self) -> ConfusionMatrix {
        ConfusionMatrix::from_pairs(&self.pairs, self.class_count, self.has_nan)
    }
}
