//! The user's tasks, data modules, callbacks, batches, loaders and loggers, as the engine uses them.

use super::{Torch, get_storage_kind};
use crate::api::context::EngineContext;
use crate::api::{
    Artifact, Batch, Callback, Context, DataModule, DynTask, Loader, LogTarget, Logger, NoBatch,
    defaults,
};
use crate::nn::weights::RawTensor;
use crate::nn::{ModuleExt, Param, State};
use crate::{Device, Metrics, Precision, Result, Stage};
use fulmen_engine::api::{self, CallbackRole, LogPosition, Pass};
use fulmen_engine::backend::{self, DataInfo, Weights};
use fulmen_engine::config_error;
use fulmen_engine::distributed::Shard;
use fulmen_engine::hooks::HookSet;
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::Xxh3;

macro_rules! impl_receiver {
    ($($type:ty),*) => {$(
        impl backend::Receiver<Torch> for $type {
            fn name(&self) -> &'static str {
                self.receiver_name()
            }

            fn hooks(&self) -> HookSet {
                self.implemented()
            }

            fn save_state(&self) -> Result<State> {
                self.state_dict()
            }

            fn load_state(&mut self, state: &State) -> Result<()> {
                self.load_state_dict(state)
            }
        }
    )*};
}
impl_receiver!(dyn DynTask, dyn DataModule, dyn Callback);

impl backend::Task<Torch> for dyn DynTask {
    fn get_weights(&self) -> Weights<Torch> {
        self.weights()
    }

    fn set_weights(&mut self, weights: &Weights<Torch>) -> Result<()> {
        self.load_weights(weights)
    }

    fn hash_weights(&self) -> Result<u64> {
        let mut hash = Xxh3::new();
        for tensor in self.weights().values() {
            hash.update(&RawTensor::from_tensor(tensor)?.bytes);
        }
        Ok(hash.digest())
    }

    fn list_parameters(&self) -> Vec<(String, Param)> {
        self.named_parameters()
    }

    fn get_training_modes(&self) -> Vec<(String, bool)> {
        self.modes()
    }

    fn set_training_modes(&mut self, modes: &[(String, bool)]) {
        self.set_modes(modes);
    }

    fn set_evaluation_mode(&mut self) {
        self.eval();
    }

    fn convert(&mut self, precision: Precision) -> Result<()> {
        get_storage_kind(precision).map_or(Ok(()), |kind| self.to_kind(kind))
    }

    fn move_to_device(&mut self, backend: &Torch) -> Result<()> {
        self.to_device(backend.device)
    }

    fn check_default_prediction(&self) -> Result<()> {
        self.forward_arity().map(drop).ok_or_else(|| config_error!("{}", defaults::NO_PREDICT_STEP))
    }

    fn deserialize_prediction(&self, state: &State) -> Result<Box<dyn Batch>> {
        self.prediction_from(state)
    }

    fn take_failed_module_path(&self) -> Option<String> {
        crate::nn::tap::take_failed_path(self)
    }
}

impl backend::DataModule<Torch> for dyn DataModule {
    fn get_info(&self) -> Result<DataInfo> {
        self.data_info()
    }

    fn lacks_stage(&self, stage: Stage) -> bool {
        self.lacks(stage)
    }

    fn prepares_per_node(&self) -> bool {
        self.prepare_data_per_node()
    }

    fn needs_preparation(&self) -> bool {
        !self.is_prepared()
    }
}

impl api::Callback<Torch> for dyn Callback {
    fn get_type_id(&self) -> &str {
        self.type_path()
    }

    fn get_role(&self) -> CallbackRole {
        self.role()
    }

    fn get_state_key(&self) -> String {
        self.state_key()
    }

    fn runs_after_task(&self) -> bool {
        self.observes_metrics()
    }

    fn confirms_stop_request(&self, cx: &EngineContext) -> bool {
        self.confirms_stop(Context::wrap(cx))
    }

    fn keeps_checkpoint_at(&self, path: &Path) -> bool {
        self.keeps_checkpoint(path)
    }

    fn clear_checkpoint_list(&mut self) {
        self.forget_checkpoints();
    }
}

impl backend::Batch<Torch> for dyn Batch {
    fn create_empty() -> Box<Self> {
        Box::new(NoBatch)
    }

    fn is_empty(&self) -> bool {
        self.is_absent()
    }

    fn count_samples(&self) -> usize {
        self.batch_size().unwrap_or(1)
    }

    fn convert(&mut self, precision: Precision) {
        if let Some(kind) = get_storage_kind(precision) {
            self.convert_floats(kind);
        }
    }

    fn move_to_cpu(&mut self) -> Result<()> {
        self.move_to(Device::Cpu)
    }

    fn serialize(&self) -> Result<State> {
        self.to_state()
    }
}

impl api::Loader<Torch> for dyn Loader {
    fn count_batches(&self) -> Option<u64> {
        self.num_batches()
    }

    fn check_settings(&self) -> Result<()> {
        self.check()
    }

    fn find_type_mismatch(&self, task: &dyn DynTask, stage: Stage) -> Option<(String, String)> {
        let (actual, expected) = (self.batch_type(), task.batch_type(stage));
        (actual != expected).then(|| (actual.to_string(), expected.to_string()))
    }

    fn set_shard(&mut self, shard: Shard) -> bool {
        self.shard(shard)
    }

    fn start_pass(&mut self, pass: Pass) -> Result<()> {
        self.start(pass)
    }

    fn fetch_batch(
        &mut self,
        task: &mut dyn DynTask,
        cx: &mut EngineContext,
    ) -> Result<Option<Box<dyn Batch>>> {
        self.next(task, Context::wrap_mut(cx))
    }

    fn finish_pass(&mut self) {
        self.finish();
    }

    fn get_settings(&self) -> Result<State> {
        self.settings()
    }

    fn save_state(&self) -> Result<State> {
        self.state_dict()
    }

    fn load_state(&mut self, state: &State) -> Result<()> {
        self.load_state_dict(state)
    }
}

impl api::Logger<Torch> for dyn Logger {
    fn get_state_key(&self) -> String {
        self.state_key()
    }

    fn open_log(&mut self, target: LogTarget) -> Result<()> {
        self.open(target)
    }

    fn write_metrics(&mut self, position: LogPosition, metrics: &Metrics) -> Result<()> {
        self.log_metrics(position, metrics)
    }

    fn write_artifact(
        &mut self,
        position: LogPosition,
        name: &str,
        artifact: &Artifact,
    ) -> Result<()> {
        self.log_artifact(position, name, artifact)
    }

    fn save_state(&mut self) -> Result<State> {
        self.state_dict()
    }

    fn list_files(&self) -> Vec<PathBuf> {
        self.files()
    }

    fn close_log(&mut self, failed: bool) -> Result<()> {
        self.close(failed)
    }

    fn deliver_backlog(&mut self, run_dir: &Path) -> Result<()> {
        self.catch_up(run_dir)
    }
}
