//! Each strategy's updates match those of one process with the same global batch.

use super::make_strategies;
use crate::support::*;
use fulmen::callbacks::{BackboneFinetuning, WeightAveraging};
use fulmen::distributed::{DataParallel, Group};
use fulmen::nn::optim::{ParamGroup, gradients};
use fulmen::prelude::*;
use fulmen::{Backward, ClipAlgorithm, Precision, Reduction, Strategy};

#[track_caller]
fn assert_matches_one_process<T: Task>(
    ranks: usize,
    make_task: impl Fn() -> T,
    configure: impl Fn(Trainer) -> Trainer,
) {
    assert_near_one_process(ranks, 1e-5, make_task, configure);
}

/// Fits a task in one process and under each strategy. A rank's batch is 3, and the last step has
/// one sample, so all ranks but one get an empty batch.
#[track_caller]
fn assert_near_one_process<T: Task>(
    ranks: usize,
    tolerance: f64,
    make_task: impl Fn() -> T,
    configure: impl Fn(Trainer) -> Trainer,
) {
    let fit = |trainer: Trainer, batch_size| {
        fulmen::seed_everything(3);
        let mut task = make_task();
        let train = DataLoader::new(create_point_dataset(9 * ranks + 1), batch_size).shuffle(true);
        let data = (train, DataLoader::new(create_point_dataset(11), batch_size));
        let report = configure(trainer.max_epochs(3)).fit(&mut task, data).unwrap();
        (task, report)
    };
    let (single_process, expected) = fit(create_bare_trainer(), 3 * ranks);
    fulmen::seed_everything(3);
    assert!(
        compute_max_weight_difference(&single_process, &make_task()) > 1e-2f64.max(2.0 * tolerance)
    );
    for strategy in make_strategies() {
        let name = strategy.name().to_owned();
        let batch_size = if name == "dp" { 3 * ranks } else { 3 };
        let (task, report) =
            fit(create_bare_trainer().devices(ranks).strategy(strategy), batch_size);
        assert!(
            compute_max_weight_difference(&task, &single_process) < tolerance,
            "{name}: {}",
            compute_max_weight_difference(&task, &single_process)
        );
        assert_eq!(
            (report.global_step, report.metrics.len()),
            (expected.global_step, expected.metrics.len())
        );
        for (metric, value) in &expected.metrics {
            let difference = (report.metrics[metric] - value).abs();
            assert!(
                difference < tolerance,
                "{name}: {metric} is off by {difference}, not under {tolerance}"
            );
        }
    }
}

#[test]
fn two_ranks_match_one_process() {
    assert_matches_one_process(2, Net::without_dropout_or_norm, |trainer| trainer);
}

#[test]
fn three_ranks_match_one_process() {
    assert_matches_one_process(3, Net::without_dropout_or_norm, |trainer| trainer);
}

#[test]
fn four_ranks_match_one_process() {
    assert_matches_one_process(4, Net::without_dropout_or_norm, |trainer| trainer);
}

#[test]
fn clipping_and_changing_accumulation_match_one_process() {
    for algorithm in [ClipAlgorithm::Norm, ClipAlgorithm::Value] {
        assert_matches_one_process(2, Net::without_dropout_or_norm, |trainer| {
            let trainer = trainer.gradient_clip_val(0.1).gradient_clip_algorithm(algorithm);
            trainer.accumulate_grad_batches([(0, 3), (1, 2), (2, 1)])
        });
    }
}

#[test]
fn weight_averaging_and_staged_fine_tuning_match_one_process() {
    assert_matches_one_process(2, Net::without_dropout_or_norm, |trainer| {
        let backbone = Net::without_dropout_or_norm().named_parameters().remove(0).0;
        let finetuning = BackboneFinetuning::new(1).backbone([backbone]);
        trainer.callback(WeightAveraging::default()).callback(finetuning)
    });
}

#[test]
fn each_precision_on_each_strategy_stays_near_one_process() {
    use Precision::*;
    for (precision, tolerance) in
        [(True64, 1e-6), (Mixed16, 5e-3), (MixedBf16, 4e-2), (TrueBf16, 4e-2)]
    {
        assert_near_one_process(2, tolerance, Net::without_dropout_or_norm, |trainer| {
            trainer.precision(precision).gradient_clip_val(1.0).accumulate_grad_batches(2)
        });
    }
}

/// A tied weight, one that only some batches use, one that none does, and one that is unfrozen and
/// gets its group in the second epoch. Batches of class 0 single_process are skipped.
#[derive(Module)]
struct IrregularNet {
    first: nn::Linear,
    tied: nn::Linear,
    rare: nn::Param,
    unused: nn::Param,
    late: nn::Linear,
}

impl IrregularNet {
    fn new() -> Self {
        let (first, mut tied, late) =
            (nn::Linear::new(3, 3), nn::Linear::new(3, 3), nn::Linear::new(3, 3));
        tied.weight = first.weight.tie();
        late.freeze();
        let [rare, unused] = [0.5f32, 1.0].map(|value| nn::Param::new(Tensor::from(value)));
        Self { first, tied, rare, unused, late }
    }
}

#[fulmen::hooks]
impl Task for IrregularNet {
    type Batch = (Tensor, Tensor);

    fn training_step(&mut self, (x, y): &Self::Batch, _: &mut TrainContext) -> Result<Outcome> {
        let kept = y.nonzero().squeeze_dim(1);
        if kept.numel() == 0 {
            return Ok(Outcome::Skipped);
        }
        let (x, y) = (x.index_select(0, &kept), y.index_select(0, &kept));
        let logits = self.late.forward(&self.tied.forward(&self.first.forward(&x).tanh()));
        let mut loss = logits.cross_entropy_for_logits(&y);
        if y.max().int64_value(&[]) == 2 {
            loss += y.eq(2).mean(Kind::Float) * self.rare.square();
        }
        Ok(Loss::new(loss).weight(kept.numel() as f64).into())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        let params = self.parameters().into_iter().filter(nn::Param::is_trainable);
        Ok(Sgd::new(params, 0.1).momentum(0.9).weight_decay(0.1).into())
    }

    fn on_train_epoch_start(&mut self, cx: &mut Context) -> Result<()> {
        if cx.epoch() == 1 {
            self.late.unfreeze();
            cx.optimizer("optimizer")?
                .add_param_group(ParamGroup::new(self.late.parameters(), 0.05))?;
        }
        Ok(())
    }
}

#[test]
fn tied_unused_and_unfrozen_parameters_and_skipped_batches_match_one_process() {
    assert_matches_one_process(3, IrregularNet::new, |trainer| trainer);
}

/// Two optimizers, of which the second sees the first one's update, and custom gradient clipping
/// with a random threshold.
#[derive(Module)]
struct Alternating {
    net: Net,
}

#[fulmen::hooks]
impl Task for Alternating {
    type Batch = (Tensor, Tensor);

    fn training_step(&mut self, (x, y): &Self::Batch, cx: &mut TrainContext) -> Result<Outcome> {
        for name in ["head", "body"] {
            cx.optimize(self, name, self.net.forward(x).cross_entropy_for_logits(y))?;
        }
        Ok(Outcome::Optimized)
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        let body = Optimizers::default()
            .with("body", Sgd::new(self.net.body.parameters(), 0.1).momentum(0.5));
        Ok(body.with("head", Sgd::new(self.net.head.parameters(), 0.2)))
    }

    fn configure_gradient_clipping(
        &mut self,
        optimizer: &mut dyn Optimizer,
        cx: &mut Context,
    ) -> Result<()> {
        gradients::clip_by_norm(optimizer, cx.rng().random_range(0.1..0.2))
    }
}

#[test]
fn several_optimizers_and_custom_clipping_match_one_process() {
    for window in [1, 3] {
        let make_task = || Alternating { net: Net::without_dropout_or_norm() };
        assert_matches_one_process(2, make_task, |trainer| trainer.accumulate_grad_batches(window));
    }
}

/// The norm layer sees four values per sample and channel, so it accepts a batch of one sample.
fn make_net_with_norm(norm: impl Module) -> Net {
    #[derive(Module)]
    struct Reshape {
        shape: Vec<i64>,
    }

    #[fulmen::forward]
    impl Reshape {
        fn forward(&self, x: &Tensor) -> Tensor {
            x.reshape(&self.shape[..])
        }
    }

    let body = nn::Sequential::new().then(nn::Linear::new(3, 8)).then(nn::Tanh::new());
    let body = body
        .then(Reshape { shape: vec![-1, 2, 4] })
        .then(norm)
        .then(Reshape { shape: vec![-1, 8] });
    Net { body, head: nn::Linear::new(8, 3) }
}

#[test]
fn synchronised_batch_norms_match_one_process() {
    assert_matches_one_process(
        3,
        || make_net_with_norm(nn::SyncBatchNorm::new(2)),
        |trainer| trainer,
    );
    assert_matches_one_process(
        3,
        || make_net_with_norm(nn::BatchNorm1d::new(2)),
        |trainer| trainer.sync_batchnorm(true).accumulate_grad_batches(2),
    );
}

/// Measures, on each rank, its fraction of the optimizer's state and of the gradients.
struct MeasureStateSize;

#[fulmen::hooks]
impl Callback for MeasureStateSize {
    fn on_train_epoch_end(&mut self, task: &mut dyn Module, cx: &mut Context) -> Result<()> {
        let state = cx.optimizer("optimizer")?.state_dict(task)?;
        let element_count: usize = state.tensors().values().map(Tensor::numel).sum();
        let all = cx.group().gather(&element_count)?;
        (0..all.len()).for_each(|rank| drop(cx.log(&format!("element_count{rank}"), all[rank])));
        Ok(())
    }
}

#[test]
fn under_zero_each_of_four_ranks_holds_a_quarter_of_the_state() {
    for strategy in [DataParallel::zero1(), DataParallel::zero2()] {
        let mut task = Net {
            body: nn::Sequential::new()
                .then(nn::Linear::new(3, 4))
                .then(nn::Linear::new(4, 400))
                .then(nn::Linear::new(400, 4)),
            head: nn::Linear::new(4, 3),
        };
        let trainer =
            create_bare_trainer().devices(4).strategy(strategy).callback(MeasureStateSize);
        let mut trainer =
            trainer.optimizers(|task, _| Ok(Adam::new(task.parameters(), 0.01).into()));
        let metrics =
            trainer.fit(&mut task, DataLoader::new(create_point_dataset(16), 2)).unwrap().metrics;
        // Rank 0 receives the full state, for the checkpoint.
        let full_size = 2 * task.parameters().iter().map(|param| param.numel()).sum::<usize>();
        assert_eq!(metrics["element_count0"], full_size as f64);
        for rank in 1..4 {
            let fraction = metrics[&format!("element_count{rank}")] / full_size as f64;
            assert!((0.25..0.26).contains(&fraction), "{fraction}");
        }
    }
}

/// Wraps DDP and records, for each backward pass, whether an all-reduce has started by its end.
struct RecordOverlap(DataParallel, EventLog);

impl Strategy for RecordOverlap {
    fn name(&self) -> &str {
        "record_overlap"
    }

    fn backward(&mut self, pass: &Backward, group: &Group) -> Result<()> {
        self.0.backward(pass, group)?;
        // A gradient that has moved into a bucket is replaced by a scalar placeholder.
        let is_in_bucket = |param: &nn::Param| param.grad().unwrap().size() != param.size();
        self.1.add(pass.parameters.iter().any(is_in_bucket))
    }

    fn reduce_gradients(
        &mut self,
        optimizer: &mut dyn Optimizer,
        reduction: &Reduction,
        group: &Group,
    ) -> Result<()> {
        self.0.reduce_gradients(optimizer, reduction, group)
    }
}

#[test]
fn all_reduce_overlaps_backward_only_if_every_rank_has_a_batch() {
    let event_log = EventLog::default();
    let strategy = RecordOverlap(DataParallel::ddp().bucket_bytes(16), event_log.clone());
    let loader = DataLoader::new(create_point_dataset(5), 1);
    create_bare_trainer()
        .devices(2)
        .strategy(strategy)
        .fit(&mut Net::without_dropout_or_norm(), loader)
        .unwrap();
    assert_eq!(event_log.take(), ["true", "true", "false"]);
}
