//! Metrics, outputs, predictions and stop requests across ranks.

use super::get_shared_directory;
use crate::support::*;
use fulmen::callbacks::PredictionWriter;
use fulmen::data::{Stream, StreamLoader};
use fulmen::prelude::*;
use fulmen::{SaveRequest, StopReason, metrics};

fn assert_validation_mean_is_exact(ranks: usize) {
    let report = create_bare_trainer()
        .devices(ranks)
        .validate(&mut Toy::new(), create_scalar_loader(&[10.0, 0.0, 0.0, 0.0, 0.0]));
    assert_eq!(report.unwrap().metrics["val_loss"], 2.0);
}

#[test]
fn mean_of_five_samples_on_two_ranks_is_exact() {
    assert_validation_mean_is_exact(2);
}

#[test]
fn mean_of_five_samples_on_six_ranks_is_exact() {
    assert_validation_mean_is_exact(6);
}

#[test]
fn metrics_combine_by_name_and_weight() {
    define_toy_task!(ByRank with {
        fn validation_step(&mut self, x: &Tensor, cx: &mut Context) -> Result<()> {
            let (rank, mut pairs) = (cx.rank(), [("a", 1.0), ("b", 10.0)]);
            pairs.rotate_left(rank);
            pairs.into_iter().for_each(|(name, value)| drop(cx.log(name, value)));
            cx.log("rank", rank);
            cx.log("samples", x.numel()).reduce(Reduce::Sum);
            cx.log("rmse", metrics::rmse(x, &x.zeros_like())?);
            if rank == 1 {
                cx.log("rank1_only", 7.0);
            }
            self.event_log.add("batch")
        }

        fn on_validation_epoch_end(&mut self, cx: &mut Context) -> Result<()> {
            cx.log("batches", self.event_log.take().len()).reduce(Reduce::Sum);
            Ok(())
        }
    });
    let report = create_bare_trainer()
        .devices(2)
        .validate(&mut ByRank::new(), create_scalar_loader(&[1.0, 1.0, 5.0]))
        .unwrap();
    assert_eq!(
        ["a", "b", "rank1_only", "rank", "samples", "rmse", "batches"]
            .map(|name| report.metrics[name]),
        [1.0, 10.0, 7.0, 1.0 / 3.0, 3.0, 3.0, 3.0]
    );
}

#[derive(Batch)]
pub struct NamedPrediction {
    doubled: Tensor,
    names: Vec<String>,
}

#[test]
fn predictions_and_outputs_keep_the_dataset_order() {
    define_toy_task!(PredictsNames and {
        type Prediction = NamedPrediction;

        fn predict_step(&mut self, x: &Tensor, _: &mut Context) -> Result<NamedPrediction> {
            let names = Vec::<f32>::try_from(x)?.iter().map(f32::to_string).collect();
            Ok(NamedPrediction { doubled: x * 2.0, names })
        }

        fn validation_step(&mut self, x: &Tensor, cx: &mut Context) -> Result<()> {
            cx.output().put_tensor("x", x);
            Ok(())
        }

        fn validation_epoch_end(&mut self, outputs: &[Vec<State>], _: &mut Context) -> Result<()> {
            let all = outputs[0].iter().map(|output| output.tensor("x")).collect::<Result<Vec<_>>>()?;
            self.event_log.add(format!("{:?}", Vec::<i64>::try_from(Tensor::cat(&all, 0))?))
        }

        fn training_epoch_end(&mut self, outputs: &[State], _: &mut Context) -> Result<()> {
            self.event_log.add(outputs.len())
        }
    });
    let values = [1.0, 2.0, 3.0, 4.0, 5.0];
    let doubled = create_bare_trainer()
        .devices(2)
        .predict(&mut Toy::new(), create_scalar_loader(&values))
        .unwrap()
        .concat()
        .unwrap();
    assert_eq!(Vec::<f32>::try_from(doubled).unwrap(), [2.0, 4.0, 6.0, 8.0, 10.0]);

    let mut task = PredictsNames::new();
    let named = create_bare_trainer()
        .devices(2)
        .predict(&mut task, create_batched_loader(&values, 2))
        .unwrap()
        .into_batches();
    assert_eq!(
        Vec::from_iter(named.iter().flat_map(|batch| &batch.names)),
        ["1", "2", "3", "4", "5"]
    );
    assert_eq!(named[1].doubled.double_value(&[1]), 8.0);

    create_bare_trainer()
        .devices(2)
        .num_sanity_val_steps(0)
        .fit(&mut task, (create_scalar_loader(&values), create_batched_loader(&values, 2)))
        .unwrap();
    assert_eq!(task.event_log.take(), ["[1, 2, 3, 4, 5]", "5"]);
}

#[test]
fn stop_and_checkpoint_requests_apply_to_all_ranks_and_only_rank_0_writes() {
    define_toy_task!(RequestsStop and {
        fn on_train_batch_end(&mut self, _: &Outcome, _: &Tensor, cx: &mut Context) -> Result<()> {
            match (cx.rank(), cx.global_step()) {
                (1, 1) => cx.request_checkpoint(SaveRequest::new("checkpoints/requested.safetensors")),
                (1, 2) => cx.request_stop("requested by rank 1"),
                _ => {}
            }
            Ok(())
        }
    });
    let (root, mut task) = (get_shared_directory(), RequestsStop::new());
    let mut trainer = apply_test_defaults(Trainer::new()).devices(2).default_root_dir(&root);
    let report =
        trainer.fit(&mut task, create_scalar_loader(&[1.0, 3.0, 5.0, 7.0, 9.0, 11.0])).unwrap();
    assert_eq!(report.stop_reason, Some(StopReason::Requested("requested by rank 1".into())));
    let directory = report.run_dir.unwrap();
    assert_eq!(
        (task.weight(), read_named_checkpoint(&directory, "requested").global_step().unwrap()),
        (-8.0, 1)
    );
    assert_eq!(read_logged_metric(&directory, "x"), [(1, 2.0), (2, 6.0)]);
    assert_eq!(std::fs::read_dir(root).unwrap().count(), 1);
}

#[test]
fn hook_collectives_skip_a_rank_with_an_empty_batch() {
    define_toy_task!(CallsCollectives with {
        fn on_validation_start(&mut self, cx: &mut Context) -> Result<()> {
            let (group, rank) = (cx.group(), cx.rank());
            group.barrier()?;
            let length = group.broadcast(&"x".repeat(5000 * rank), 1)?.len();
            let rows = group.gather_tensors(&Tensor::ones([rank as i64], (Kind::Float, Device::Cpu)))?;
            self.event_log.add(format!("{length} {}", Tensor::cat(&rows, 0).numel()))
        }

        fn validation_step(&mut self, x: &Tensor, cx: &mut Context) -> Result<()> {
            self.event_log.add(format!("{:?}", cx.group().gather(&x.int64_value(&[0]))?))
        }
    });
    let mut task = CallsCollectives::new();
    create_bare_trainer()
        .devices(3)
        .validate(&mut task, create_scalar_loader(&[1.0, 2.0, 3.0, 4.0, 5.0]))
        .unwrap();
    assert_eq!(task.event_log.take(), ["5000 3", "[1, 2, 3]", "[4, 5]"]);
}

/// Yields `range`. If `shards_unevenly`, it shards itself: rank 0 gets the value 1 and rank 1 all others.
pub struct CounterStream {
    pub last: i64,
    pub shards_unevenly: bool,
    pub range: std::ops::RangeInclusive<i64>,
}

impl Stream for CounterStream {
    type Batch = Tensor;

    fn shard(&mut self, _: fulmen::data::Shard) -> bool {
        self.shards_unevenly
    }

    fn next(&mut self, _: &mut dyn Module, cx: &mut Context) -> Result<Option<Tensor>> {
        let is_local = |value: &i64| !self.shards_unevenly || (*value == 1) == (cx.rank() == 0);
        self.last = self
            .range
            .clone()
            .filter(is_local)
            .find(|value| *value > self.last)
            .unwrap_or(i64::MAX);
        Ok((self.last < i64::MAX).then(|| Tensor::from_slice(&[self.last as f32])))
    }

    fn state_dict(&self) -> Result<State> {
        let mut state = State::new();
        state.put("last", &self.last).map(|()| state)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        state.get("last").map(|last| self.last = last)
    }
}

#[test]
fn stream_is_split_round_robin_unless_it_shards_itself() {
    let directory = get_shared_directory();
    for (shards_unevenly, expected) in
        [(false, -(1.5 + 3.5 + 5.0)), (true, -(1.5 + 3.0 + 4.0 + 5.0))]
    {
        let mut task = Toy::new();
        let stream = StreamLoader(CounterStream { last: 0, shards_unevenly, range: 1..=5 });
        create_bare_trainer().devices(2).fit(&mut task, stream).unwrap();
        assert_eq!(task.weight(), expected);
        let (stream, path) = (
            CounterStream { last: 0, shards_unevenly, range: 1..=5 },
            directory.join("predictions.csv"),
        );
        let mut trainer = create_bare_trainer().devices(2).callback(PredictionWriter::new(&path));
        trainer.predict(&mut task, StreamLoader(stream)).unwrap();
        assert_eq!(
            std::fs::read_to_string(path).unwrap(),
            "prediction\n2.0\n4.0\n6.0\n8.0\n10.0\n"
        );
    }
}
