//! Alternatives to the Lightning flags, classes and arguments that fulmen does not support.

const UNSUPPORTED: [(&str, &str); 27] = [
    ("overfit_batches", "set `limit_train_batches`, and disable the loader's `shuffle`"),
    ("benchmark", "omit it: kernels are not autotuned, so that a resume is bit-exact"),
    ("inference_mode", "omit it: evaluation always runs with gradients disabled"),
    ("use_distributed_sampler", "omit it: the trainer shards the data across ranks"),
    (
        "detect_anomaly",
        "add the probe `first_non_finite`; a non-finite loss or gradient always fails the run",
    ),
    ("barebones", "set `logger`, `enable_checkpointing` and `enable_progress_bar` to false"),
    ("plugins", "set `precision` or `strategy`; launchers are detected automatically"),
    ("enable_autolog_hparams", "omit it: the config is always sent to the loggers"),
    ("model_registry", "run `export`, and upload its files"),
    ("TQDMProgressBar", "omit it: `enable_progress_bar` shows a progress bar"),
    ("RichProgressBar", "omit it: `enable_progress_bar` shows a progress bar"),
    ("RichModelSummary", "use `ModelSummary`"),
    ("BaseFinetuning", "use `BackboneFinetuning`, once for each stage"),
    ("BasePredictionWriter", "use `PredictionWriter`"),
    ("LearningRateFinder", "run `lr-find`"),
    ("BatchSizeFinder", "run `scale-batch-size`"),
    (
        "OnExceptionCheckpoint",
        "omit it: a signal triggers a checkpoint, and `save_every` bounds the steps lost to an error",
    ),
    ("ModelPruning", "write a callback that masks weights in `on_after_optimizer_step`"),
    ("SpikeDetection", "write a callback that monitors the loss in `on_train_batch_end`"),
    ("WandbLogger", "use `TensorBoardLogger` or `MLFlowLogger`, or implement `Logger`"),
    ("CometLogger", "use `TensorBoardLogger` or `MLFlowLogger`, or implement `Logger`"),
    ("LitLogger", "use `TensorBoardLogger` or `MLFlowLogger`, or implement `Logger`"),
    ("check_on_train_epoch_end", "omit it: a metric is checked wherever it is logged"),
    ("save_on_train_epoch_end", "omit it: a metric is checked wherever it is logged"),
    ("log_rank_zero_only", "omit it: only rank 0 prints"),
    (
        "save_on_exception",
        "omit it: a signal triggers a checkpoint, and `save_every` bounds the steps lost to an error",
    ),
    ("enable_version_counter", "omit it: an existing file name always gets a version suffix"),
];

pub(super) fn find_alternative(name: &str) -> Option<&'static str> {
    UNSUPPORTED.iter().find(|(unsupported, _)| *unsupported == name).map(|(_, advice)| *advice)
}

#[test]
fn manual_lists_every_unsupported_name() {
    let manual = std::fs::read_to_string("../../docs/lightning.md").unwrap();
    for (name, advice) in UNSUPPORTED {
        assert!(manual.contains(&format!("| `{name}` | {advice} |")), "{name}");
    }
}
