//! The table of hooks. [`Hook`](super::Hook), the reference page, and the Rust front end's trait
//! methods, adapters and `#[hooks]` checks are all generated from it.
//!
//! A row is `Variant: kind [receivers] signature`, where the kind is one of:
//! - `event`: is called on every receiver that implements it;
//! - `choice`: is called on the data module, else the task, else the default after `=`;
//! - `core`: has its own signature, and cannot be skipped.
//!
//! Events and choices also get `&mut self` and `cx: &mut Context`, and callbacks get the task.
//! `as Batch` means that a task sees that argument as its own `Self::Batch`.

/// Calls the given macro with `{ extra tokens } hooks { rows } retired { name => advice }`.
#[doc(hidden)]
#[macro_export]
macro_rules! __hook_table {
    ($($then:ident)::+ { $($extra:tt)* }) => { $($then)::+! { { $($extra)* } hooks {
        { /// Returns callbacks that belong to the task. They replace the trainer's of the same type.
        ConfigureCallbacks: core [_ _ task]
            fn configure_callbacks(&self) -> Vec<Box<dyn Callback>> { Vec::new() } }
        { /// Downloads or converts data, in one process per node. Do not assign state here.
        PrepareData: event [data _ task] fn prepare_data() }
        { /// Runs in every process, at the start of `fit`, `validate`, `test` and `predict`.
        Setup: event [data callback task] fn setup(stage: Stage) }
        { /// Modifies the module tree before it moves to the device.
        ConfigureModel: event [_ _ task] fn configure_model() }
        { /// Returns the optimizers and their schedulers. It may be called again: on a resume, after
        /// a restart, and when it requests `total_steps` before the loader is known.
        ConfigureOptimizers: core [_ _ task]
            fn configure_optimizers(&self, cx: &Context) -> Result<Optimizers> {
                Ok(Optimizers::default())
            } }
        { /// Runs once in each process, also on a resume.
        OnFitStart: event [_ callback task] fn on_fit_start() }
        { /// Runs before the sanity check, a short validation that precedes training.
        OnSanityCheckStart: event [_ callback _] fn on_sanity_check_start() }
        { /// Runs after the sanity check.
        OnSanityCheckEnd: event [_ callback _] fn on_sanity_check_end() }

        { /// Returns the training loader.
        TrainDataloader: choice [data _ task] fn train_dataloader() -> Loaders = defaults::create_no_loaders }
        { /// Returns the validation loaders.
        ValDataloader: choice [data _ task] fn val_dataloader() -> Loaders = defaults::create_no_loaders }
        { /// Returns the test loaders.
        TestDataloader: choice [data _ task] fn test_dataloader() -> Loaders = defaults::create_no_loaders }
        { /// Returns the prediction loaders.
        PredictDataloader: choice [data _ task]
            fn predict_dataloader() -> Loaders = defaults::create_no_loaders }
        { /// Modifies a batch before it moves to the device.
        OnBeforeBatchTransfer: choice [data _ task]
            fn on_before_batch_transfer(batch: &mut dyn Batch) -> () = defaults::keep_batch }
        { /// Moves a batch to the device.
        TransferBatchToDevice: choice [data _ task]
            fn transfer_batch_to_device(batch: &mut dyn Batch) -> ()
                = defaults::transfer_batch_to_device }
        { /// Modifies a batch once it is on the device.
        OnAfterBatchTransfer: choice [data _ task]
            fn on_after_batch_transfer(batch: &mut dyn Batch) -> () = defaults::keep_batch }

        { /// Runs once for each training, and not again on a resume.
        OnTrainStart: event [_ callback task] fn on_train_start() }
        { /// Runs before an epoch's first batch.
        OnTrainEpochStart: event [_ callback task] fn on_train_epoch_start() }
        { /// Runs before the training step.
        OnTrainBatchStart: event [_ callback task]
            fn on_train_batch_start(batch: &dyn Batch as Batch) }
        { /// Computes a batch's loss, or passes several losses to `cx.optimize`.
        TrainingStep: core [_ _ task]
            fn training_step(&mut self, batch: &Self::Batch, cx: &mut TrainContext) -> Result<Outcome> {
                defaults::report_missing_step(Hook::TrainingStep)
            } }
        { /// Runs before each backward pass.
        OnBeforeBackward: event [_ callback task] fn on_before_backward(loss: &Tensor) }
        { /// Computes the gradients.
        Backward: choice [_ _ task] fn backward(pass: &Backward) -> () = defaults::backward }
        { /// Runs after each backward pass, while gradients may still be accumulating.
        OnAfterBackward: event [_ callback task] fn on_after_backward() }
        { /// Runs when the gradients of an optimizer step are complete, before clipping.
        OnBeforeOptimizerStep: event [_ callback task]
            fn on_before_optimizer_step(optimizer: &mut dyn Optimizer) }
        { /// Clips the gradients.
        ConfigureGradientClipping: choice [_ _ task]
            fn configure_gradient_clipping(optimizer: &mut dyn Optimizer) -> ()
                = defaults::configure_gradient_clipping }
        { /// Updates the parameters.
        OptimizerStep: choice [_ _ task]
            fn optimizer_step(optimizer: &mut dyn Optimizer) -> () = defaults::optimizer_step }
        { /// Runs after an optimizer step, before the gradients are cleared.
        OnAfterOptimizerStep: event [_ callback task]
            fn on_after_optimizer_step(optimizer: &mut dyn Optimizer) }
        { /// Runs before the gradients are cleared.
        OnBeforeZeroGrad: event [_ callback task]
            fn on_before_zero_grad(optimizer: &mut dyn Optimizer) }
        { /// Clears the gradients.
        OptimizerZeroGrad: choice [_ _ task]
            fn optimizer_zero_grad(optimizer: &mut dyn Optimizer) -> ()
                = defaults::optimizer_zero_grad }
        { /// Steps a scheduler, with its monitored value if it has one.
        LrSchedulerStep: choice [_ _ task]
            fn lr_scheduler_step(
                scheduler: &mut dyn Scheduler, optimizer: &mut dyn Optimizer, metric: Option<f64>
            ) -> () = defaults::lr_scheduler_step }
        { /// Runs after the training step and its optimizer step, if any.
        OnTrainBatchEnd: event [_ callback task]
            fn on_train_batch_end(outcome: &Outcome, batch: &dyn Batch as Batch) }
        { /// Receives what each training step of the epoch stored in `cx.output()`, and its `loss`.
        TrainingEpochEnd: event [_ callback task] fn training_epoch_end(outputs: &[State]) }
        { /// Runs after a whole epoch and its validation.
        OnTrainEpochEnd: event [_ callback task] fn on_train_epoch_end() }
        { /// Runs after a finished or early-stopped training, with the loggers still open and all
        /// checkpoints on disk.
        OnTrainEnd: event [_ callback task] fn on_train_end() }

        { /// Runs when validation starts, in evaluation mode and with gradients disabled.
        OnValidationStart: event [_ callback task] fn on_validation_start() }
        { /// Runs before the first validation batch.
        OnValidationEpochStart: event [_ callback task] fn on_validation_epoch_start() }
        { /// Runs before the validation step.
        OnValidationBatchStart: event [_ callback task]
            fn on_validation_batch_start(batch: &dyn Batch as EvalBatch) }
        { /// Logs a validation batch's metrics.
        ValidationStep: core [_ _ task]
            fn validation_step(&mut self, batch: &Self::EvalBatch, cx: &mut Context) -> Result<()> {
                defaults::report_missing_step(Hook::ValidationStep)
            } }
        { /// Runs after the validation step.
        OnValidationBatchEnd: event [_ callback task]
            fn on_validation_batch_end(batch: &dyn Batch as EvalBatch) }
        { /// Receives what each validation step stored in `cx.output()`, one list for each loader.
        ValidationEpochEnd: event [_ callback task] fn validation_epoch_end(outputs: &[Vec<State>]) }
        { /// Runs after the last validation batch, with the steps' metrics reduced.
        OnValidationEpochEnd: event [_ callback task] fn on_validation_epoch_end() }
        { /// Runs when all of a validation's metrics are known.
        OnValidationEnd: event [_ callback task] fn on_validation_end() }

        { /// Runs when testing starts, in evaluation mode and with gradients disabled.
        OnTestStart: event [_ callback task] fn on_test_start() }
        { /// Runs before the first test batch.
        OnTestEpochStart: event [_ callback task] fn on_test_epoch_start() }
        { /// Runs before the test step.
        OnTestBatchStart: event [_ callback task]
            fn on_test_batch_start(batch: &dyn Batch as EvalBatch) }
        { /// Logs a test batch's metrics.
        TestStep: core [_ _ task]
            fn test_step(&mut self, batch: &Self::EvalBatch, cx: &mut Context) -> Result<()> {
                defaults::report_missing_step(Hook::TestStep)
            } }
        { /// Runs after the test step.
        OnTestBatchEnd: event [_ callback task] fn on_test_batch_end(batch: &dyn Batch as EvalBatch) }
        { /// Receives what each test step stored in `cx.output()`, one list for each loader.
        TestEpochEnd: event [_ callback task] fn test_epoch_end(outputs: &[Vec<State>]) }
        { /// Runs after the last test batch, with the steps' metrics reduced.
        OnTestEpochEnd: event [_ callback task] fn on_test_epoch_end() }
        { /// Runs when all of a test's metrics are known.
        OnTestEnd: event [_ callback task] fn on_test_end() }

        { /// Runs when prediction starts, in evaluation mode and with gradients disabled.
        OnPredictStart: event [_ callback task] fn on_predict_start() }
        { /// Runs before the first prediction batch.
        OnPredictEpochStart: event [_ callback task] fn on_predict_epoch_start() }
        { /// Runs before the prediction step.
        OnPredictBatchStart: event [_ callback task]
            fn on_predict_batch_start(batch: &dyn Batch as PredictBatch) }
        { /// Predicts a batch. By default it passes the batch's first tensors to the task's `forward`.
        PredictStep: core [_ _ task]
            fn predict_step(
                &mut self, batch: &Self::PredictBatch, cx: &mut Context
            ) -> Result<Self::Prediction> {
                defaults::predict_step(self, batch)
            } }
        { /// Runs after the prediction step.
        OnPredictBatchEnd: event [_ callback task]
            fn on_predict_batch_end(
                prediction: &dyn Batch as Prediction, batch: &dyn Batch as PredictBatch
            ) }
        { /// Runs after the last prediction batch.
        OnPredictEpochEnd: event [_ callback task] fn on_predict_epoch_end() }
        { /// Runs when prediction ends.
        OnPredictEnd: event [_ callback task] fn on_predict_end() }

        { /// Returns the state that changes during a run, other than parameters and buffers.
        StateDict: core [data callback task]
            fn state_dict(&self) -> Result<State> { Ok(State::new()) } }
        { /// Restores the result of `state_dict`. It may be called more than once.
        LoadStateDict: core [data callback task]
            fn load_state_dict(&mut self, state: &State) -> Result<()> { Ok(()) } }
        { /// Modifies a checkpoint before it is serialized. Not every checkpoint is written to disk.
        OnSaveCheckpoint: event [_ callback task] fn on_save_checkpoint(checkpoint: &mut Checkpoint) }
        { /// Reads or modifies a checkpoint before it is applied.
        OnLoadCheckpoint: event [_ callback task] fn on_load_checkpoint(checkpoint: &mut Checkpoint) }

        { /// Runs at the end of a `fit` that did not fail.
        OnFitEnd: event [_ callback task] fn on_fit_end() }
        { /// Receives the error, panic or signal that ends the run.
        OnException: event [data callback task] fn on_exception(error: &Error) }
        { /// Runs last, also after an error.
        Teardown: event [data callback task] fn teardown(stage: Stage) }
    } retired {
        on_pretrain_routine_start => "use `on_fit_start`",
        on_pretrain_routine_end => "use `on_fit_start`",
        on_keyboard_interrupt => "use `on_exception`",
        on_init_start => "use `setup`",
        on_init_end => "use `setup`",
        on_before_accelerator_backend_setup => "use `setup`",
        on_post_move_to_device => "use `on_fit_start`",
        on_epoch_start => "use `on_train_epoch_start`, `on_validation_epoch_start` or `on_test_epoch_start`",
        on_epoch_end => "use `on_train_epoch_end`, `on_validation_epoch_end` or `on_test_epoch_end`",
        on_batch_start => "use `on_train_batch_start`",
        on_batch_end => "use `on_train_batch_end`",
        on_train_dataloader => "use `train_dataloader`",
        on_val_dataloader => "use `val_dataloader`",
        on_test_dataloader => "use `test_dataloader`",
        on_predict_dataloader => "use `predict_dataloader`",
        training_step_end => "use `on_train_batch_end`",
        validation_step_end => "use `on_validation_batch_end`",
        test_step_end => "use `on_test_batch_end`",
        configure_sharded_model => "use `configure_model`",
        on_configure_sharded_model => "use `setup`",
        on_hpc_save => "use `on_save_checkpoint`",
        on_hpc_load => "use `on_load_checkpoint`",
        get_progress_bar_dict => "use `cx.log(..).prog_bar(true)`",
        tbptt_split_batch => "use a custom loop with `Run::next_index`",
        on_validation_model_eval => "use `on_validation_start`, which runs in evaluation mode",
        on_validation_model_train => "use `on_validation_end`; each module's mode is restored afterwards",
        on_validation_model_zero_grad => "use `on_validation_start`; gradients are already cleared",
        on_test_model_eval => "use `on_test_start`, which runs in evaluation mode",
        on_test_model_train => "use `on_test_end`; each module's mode is restored afterwards",
        on_predict_model_eval => "use `on_predict_start`, which runs in evaluation mode",
    } } };
}
