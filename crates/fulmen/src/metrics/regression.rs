//! Regression metrics. For inputs of shape `[samples, outputs]`, each metric is averaged over the
//! outputs, as in scikit-learn.

use super::classification::{has_same_squeezed_shape, to_flat_vec};
use crate::{Result, Tensor};
use anyhow::ensure;
use fulmen_engine::metrics::{ErrorMeasure, Score};

/// The mean absolute error.
pub fn mae(predictions: &Tensor, targets: &Tensor) -> Result<Score> {
    compute_error_metric(ErrorMeasure::Mae, predictions, targets)
}

/// The mean squared error.
pub fn mse(predictions: &Tensor, targets: &Tensor) -> Result<Score> {
    compute_error_metric(ErrorMeasure::Mse, predictions, targets)
}

/// The root mean squared error. With several outputs, the mean of the per-output RMSE values.
pub fn rmse(predictions: &Tensor, targets: &Tensor) -> Result<Score> {
    compute_error_metric(ErrorMeasure::Rmse, predictions, targets)
}

/// The coefficient of determination: the fraction of the target variance that the predictions
/// explain. For constant targets it is 1 if the predictions are exact, otherwise 0.
pub fn r2(predictions: &Tensor, targets: &Tensor) -> Result<Score> {
    compute_error_metric(ErrorMeasure::R2, predictions, targets)
}

fn compute_error_metric(
    measure: ErrorMeasure,
    predictions: &Tensor,
    targets: &Tensor,
) -> Result<Score> {
    let (prediction_shape, target_shape) = (predictions.size(), targets.size());
    ensure!(
        has_same_squeezed_shape(predictions, targets),
        "predictions of shape {prediction_shape:?} do not match targets of shape {target_shape:?}"
    );
    let output_count =
        if let [_, outputs] = target_shape[..] { outputs.max(1) as usize } else { 1 };
    let pairs = to_flat_vec::<f64>(predictions)?.into_iter().zip(to_flat_vec::<f64>(targets)?);
    Ok(Score::from_errors(measure, output_count, pairs))
}
