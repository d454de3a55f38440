//! `lr_scheduler` from config. The schedulers' own learning rates are compared with PyTorch's in fulmen-nn.

use crate::own_program::{fit, program};

/// Asserts the learning rate of each step in three epochs of two steps, starting from 1.
#[track_caller]
fn assert_learning_rates(scheduler: &str, expected: [f64; 6]) {
    let cli =
        program().default_epochs(3).lr_lambda("harmonic", |position| 1.0 / (position + 1) as f64);
    let yaml =
        format!("optimizer: {{class_path: SGD, lr: 1}}\nlr_scheduler: {{class_path: {scheduler}}}");
    let (_, rates) = fit(cli, &yaml).unwrap();
    assert_eq!(rates.len(), 6);
    assert!(
        rates.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-9),
        "{scheduler}: {rates:?}"
    );
}

#[test]
fn schedulers_step_by_epoch_under_pytorch_names() {
    assert_learning_rates(
        "torch.optim.lr_scheduler.StepLR, step_size: 2, gamma: 0.5",
        [1.0, 1.0, 1.0, 1.0, 0.5, 0.5],
    );
    assert_learning_rates("MultiStepLR, milestones: [1]", [1.0, 1.0, 0.1, 0.1, 0.1, 0.1]);
    assert_learning_rates("ExponentialLR, gamma: 0.5", [1.0, 1.0, 0.5, 0.5, 0.25, 0.25]);
    assert_learning_rates(
        "LinearLR, start_factor: 0.5, total_iters: 2",
        [0.5, 0.5, 0.75, 0.75, 1.0, 1.0],
    );
    assert_learning_rates("CosineAnnealingLR, T_max: 3", [1.0, 1.0, 0.75, 0.75, 0.25, 0.25]);
    assert_learning_rates("CosineAnnealingWarmRestarts, T_0: 2", [1.0, 1.0, 0.5, 0.5, 1.0, 1.0]);
}

#[test]
fn interval_frequency_and_monitor_control_stepping() {
    assert_learning_rates(
        "ExponentialLR, gamma: 0.5, interval: step, frequency: 3",
        [1.0, 1.0, 1.0, 0.5, 0.5, 0.5],
    );
    assert_learning_rates(
        "ExponentialLR, gamma: 0.5, frequency: 2",
        [1.0, 1.0, 1.0, 1.0, 0.5, 0.5],
    );
    assert_learning_rates(
        "ReduceLROnPlateau, patience: 0, mode: min, monitor: level",
        [1.0, 1.0, 1.0, 1.0, 0.1, 0.1],
    );
}

#[test]
fn fixed_length_schedule_spans_the_run_in_its_interval() {
    let cycle = "OneCycleLR, max_lr: 1, pct_start: 0.5, div_factor: 2, final_div_factor: 5, \
                 anneal_strategy: linear";
    assert_learning_rates(cycle, [0.5, 0.75, 1.0, 0.7, 0.4, 0.1]);
    assert_learning_rates(
        "WarmupCosineLR, warmup_steps: 0, interval: epoch",
        [1.0, 1.0, 0.75, 0.75, 0.25, 0.25],
    );
    assert_learning_rates(
        "WarmupCosineLR, warmup_steps: 0, frequency: 2",
        [1.0, 1.0, 0.75, 0.75, 0.25, 0.25],
    );
}

#[test]
fn sequential_takes_nested_entries_that_each_span_their_own_stage() {
    let stages = "[{class_path: LinearLR, init_args: {start_factor: 0.25, total_iters: 3}}, \
                  {class_path: WarmupCosineLR, warmup_steps: 0}]";
    let sequential = format!("SequentialLR, interval: step, milestones: [3], schedulers: {stages}");
    assert_learning_rates(&sequential, [0.25, 0.5, 0.75, 1.0, 0.75, 0.25]);
}

#[test]
fn lambda_takes_points_or_a_registered_name() {
    assert_learning_rates(
        "LambdaLR, interval: step, lr_lambda: {1: 0.5, 3: 1, 4: 0.1}",
        [0.5, 0.5, 0.75, 1.0, 0.1, 0.1],
    );
    assert_learning_rates(
        "LambdaLR, lr_lambda: harmonic",
        [1.0, 1.0, 0.5, 0.5, 1.0 / 3.0, 1.0 / 3.0],
    );
    let error =
        fit(program(), "optimizer: SGD\nlr_scheduler: {class_path: LambdaLR, lr_lambda: f}")
            .unwrap_err();
    assert!(error.to_string().contains("give points"), "{error}");
}
