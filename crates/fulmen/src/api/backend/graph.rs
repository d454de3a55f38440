//! Captures a training step as a CUDA graph.

use super::Torch;
use crate::api::Batch;
use crate::api::step::{EngineLoss, EngineTrainContext};
use crate::{Device, Kind, Result, Tensor};
use anyhow::bail;
use fulmen_engine::optimization::GraphCapture;
use fulmen_sys::device::CudaGraph;

/// A CUDA graph, and the tensors from which it reads the batch.
pub struct StepGraph {
    graph: CudaGraph,
    inputs: Vec<Tensor>,
}

fn list_tensors(batch: &dyn Batch) -> Vec<&Tensor> {
    let mut tensors = Vec::new();
    batch.visit("", &mut |_, tensor| tensors.push(tensor));
    tensors
}

impl GraphCapture<Torch> for StepGraph {
    type BatchSignature = Vec<(Vec<i64>, Kind, Device)>;

    fn get_signature(batch: &dyn Batch) -> Self::BatchSignature {
        let tensors = list_tensors(batch).into_iter();
        tensors.map(|tensor| (tensor.size(), tensor.kind(), tensor.device())).collect()
    }

    fn capture(
        batch: &dyn Batch,
        engine: &mut EngineTrainContext,
        body: impl FnOnce(&mut EngineTrainContext) -> Result<EngineLoss>,
    ) -> Result<(Self, EngineLoss)> {
        let Device::Cuda(index) = engine.cx.backend.device else {
            bail!("the run is not on a GPU")
        };
        // Replays overwrite the graph's inputs, and the batch may be a view of the user's data.
        let tensors = list_tensors(batch);
        let originals: Vec<_> = tensors.iter().map(|tensor| tensor.detach()).collect();
        let inputs: Vec<_> = originals.iter().map(Tensor::copy).collect();
        let set_storage = |sources: &[Tensor]| {
            let mut pairs = tensors.iter().zip(sources);
            pairs.try_for_each(|(tensor, source)| tensor.shallow_clone().f_set_data(source))
        };
        set_storage(&inputs)?;
        let result = CudaGraph::capture(index, || body(engine));
        set_storage(&originals)?;
        result.map(|(graph, loss)| (Self { graph, inputs }, loss))
    }

    fn replay(&mut self, batch: &dyn Batch) -> Result<()> {
        let mut pairs = self.inputs.iter_mut().zip(list_tensors(batch));
        pairs.try_for_each(|(input, tensor)| input.f_copy_(tensor))?;
        self.graph.replay()
    }
}
