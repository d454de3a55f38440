//! Probes. `oracles/probe_fixtures.py` generates the reference values with PyTorch.

mod arming;
mod builtin;
mod setup;
mod values;

use crate::support::{EventLog, create_point_dataset};
use fulmen::prelude::*;
use fulmen::probes::Probe;

/// A probe that records each firing as `path stage epoch.batch`.
fn make_recording_probe(event_log: &EventLog) -> Probe {
    let event_log = event_log.clone();
    Probe::from_fn("recording", move |firing, cx| {
        event_log.add(format!("{} {} {}.{}", firing.path, cx.stage(), cx.epoch(), cx.batch_idx()))
    })
}

/// A training loader with `batch_count` batches, and a validation loader with 2.
fn make_loaders(batch_count: usize) -> (DataLoader, DataLoader) {
    (
        DataLoader::new(create_point_dataset(4 * batch_count), 4),
        DataLoader::new(create_point_dataset(8), 4),
    )
}

/// Sets the probes of `trainer` from the list in `yaml`.
fn configure_probes(mut trainer: Trainer, yaml: &str) -> Result<Trainer> {
    trainer.options_mut().probes = serde_saphyr::from_str(yaml)?;
    Ok(trainer)
}

/// A task that wraps a tensor-to-tensor module. The loss is the mean of its output.
#[derive(Module)]
struct Minimize<M: Module>(M);

#[fulmen::hooks]
impl<M: Module> Task for Minimize<M> {
    type Batch = Tensor;

    fn training_step(&mut self, x: &Tensor, _: &mut TrainContext) -> Result<Outcome> {
        Ok(self.0.forward_tensors(&[x])?.mean(Kind::Float).into())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(Sgd::new(self.parameters(), 0.0).into())
    }
}

/// A loader with one row of `rows` in each batch.
fn make_row_loader<const N: usize>(rows: &[[f32; N]]) -> DataLoader {
    DataLoader::new(TensorDataset::new(Tensor::from_slice2(rows)).unwrap(), 1)
}

/// A linear layer whose weight is `diag(factors)`.
fn make_diagonal_linear(factors: &[f32]) -> nn::Linear {
    nn::Linear::from_parameters(nn::Param::new(Tensor::from_slice(factors).diag(0)), None)
}
