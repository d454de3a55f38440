//! Loaders, data modules, batch transfer, and models whose shapes depend on the data.

use crate::support::*;
use fulmen::data::{ByItem, permutation, random_split};
use fulmen::prelude::*;
use fulmen::testing::check_resume;

define_toy_task!(SampleRecorder with {
    fn training_step(&mut self, x: &Tensor, cx: &mut TrainContext) -> Result<Outcome> {
        Vec::<f32>::try_from(x)?.iter().try_for_each(|value| self.event_log.add(value))?;
        let _ = x.shallow_clone().fill_(0.0);
        self.step(x, cx)
    }
    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(self.create_sgd())
    }
});

fn record_samples(trainer: Trainer, loader: DataLoader) -> Vec<String> {
    let mut task = SampleRecorder::new();
    trainer.max_epochs(2).fit(&mut task, loader).unwrap();
    task.event_log.take()
}

#[test]
fn each_epoch_is_a_new_permutation_even_if_steps_mutate_batches() {
    let make_loader =
        || create_batched_loader(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0], 3).shuffle(true);
    let order = record_samples(create_bare_trainer(), make_loader());
    assert_ne!(order[..7], order[7..]);
    assert_ne!(order, record_samples(create_bare_trainer().seed(1), make_loader()));
    for epoch in order.chunks(7) {
        assert_eq!(epoch.iter().collect::<std::collections::BTreeSet<_>>().len(), 7);
    }
    assert_eq!(record_samples(create_bare_trainer(), make_loader().drop_last(true)).len(), 12);
}

#[test]
fn random_samples_are_independent_of_worker_count_and_batch_size() {
    let noise = ByItem::new(11, |_| Ok(Tensor::rand([], (Kind::Float, Device::Cpu))));
    let record_with = |batch_size, worker_count| {
        record_samples(
            create_bare_trainer(),
            DataLoader::new(noise.clone(), batch_size).shuffle(true).num_workers(worker_count),
        )
    };
    assert_eq!(record_with(2, 0), record_with(2, 3));
    assert_eq!(record_with(2, 0), record_with(5, 1));
    assert_eq!(record_with(2, 0).into_iter().collect::<std::collections::BTreeSet<_>>().len(), 22);
}

#[test]
fn permutation_is_stable_per_seed_and_uniform() {
    // Resuming a stored run depends on this exact permutation.
    assert_eq!(permutation(8, 1), [4, 2, 1, 7, 3, 0, 5, 6]);
    let mut counts = std::collections::BTreeMap::new();
    (0..6000).for_each(|seed| *counts.entry(permutation(3, seed)).or_insert(0) += 1);
    assert!(
        counts.len() == 6 && counts.values().all(|count| (900..1100).contains(count)),
        "{counts:?}"
    );
}

#[test]
fn random_split_is_a_partition() {
    let (remainder, held_out) =
        random_split(ByItem::new(10, |sample| Ok(sample.index as f32)), 0.3, 4).unwrap();
    assert_eq!((remainder.len(), held_out.len()), (7, 3));
    let mut samples = [remainder, held_out]
        .map(|subset| record_samples(create_bare_trainer(), DataLoader::new(subset, 4)))
        .concat();
    samples.sort();
    assert_eq!(samples.concat(), "00112233445566778899");
    assert_fails(random_split(create_point_dataset(1), 0.1, 0), &["too few"]);
}

#[test]
fn predictions_keep_dataset_order_for_each_loader() {
    let shuffled =
        create_batched_loader(&[1.0, 2.0, 3.0, 4.0, 5.0], 2).shuffle(true).num_workers(2);
    let predictions = create_bare_trainer()
        .predict(&mut Toy::new(), Loaders::from(vec![shuffled, create_scalar_loader(&[9.0])]))
        .unwrap();
    assert_eq!(predictions.by_loader.iter().map(Vec::len).collect::<Vec<_>>(), [3, 1]);
    assert_eq!(
        Vec::<f32>::try_from(predictions.concat().unwrap()).unwrap(),
        [2.0, 4.0, 6.0, 8.0, 10.0, 18.0]
    );
}

#[test]
fn data_argument_overrides_task_loaders_per_split() {
    define_toy_task!(HasData and {
        fn validation_step(&mut self, x: &Tensor, cx: &mut Context) -> Result<()> {
            cx.log("v", x);
            Ok(())
        }
        fn train_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
            Ok(create_scalar_loader(&[1.0]).into())
        }
        fn val_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
            Ok(create_scalar_loader(&[2.0]).into())
        }
    });
    struct ValidationOnly;
    #[fulmen::hooks]
    impl DataModule for ValidationOnly {
        fn val_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
            Ok(create_scalar_loader(&[5.0]).into())
        }
    }
    let fit_with_data = |data: fulmen::Data| {
        let metrics = create_bare_trainer().fit(&mut HasData::new(), data).unwrap().metrics;
        (metrics["x"], metrics["v"])
    };
    assert_eq!(fit_with_data(().into()), (1.0, 2.0));
    assert_eq!(fit_with_data(create_scalar_loader(&[3.0]).into()), (3.0, 2.0));
    assert_eq!(fit_with_data((&mut ValidationOnly).into()), (1.0, 5.0));
}

/// Each call of `train_dataloader` returns a loader with one more sample.
struct GrowingData(usize, EventLog);

#[fulmen::hooks]
impl DataModule for GrowingData {
    fn train_dataloader(&mut self, cx: &mut Context) -> Result<Loaders> {
        self.0 += 1;
        self.1.add(cx.epoch())?;
        let values: Vec<f32> = (0..self.0).map(|_| cx.rng().random()).collect();
        Ok(create_scalar_loader(&values).into())
    }

    fn state_dict(&self) -> Result<State> {
        let mut state = State::new();
        state.put("call_count", &self.0)?;
        Ok(state)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        state.get("call_count").map(|call_count| self.0 = call_count)
    }
}

#[test]
fn loaders_reload_at_the_same_epochs_after_resume() {
    let directory = create_temp_dir();
    for (epochs, reload_epochs) in [(2, &["0"][..]), (5, &["2", "4"])] {
        let mut data = GrowingData(0, EventLog::default());
        create_saving_trainer(&directory)
            .max_epochs(epochs)
            .reload_dataloaders_every_n_epochs(2)
            .fit(&mut Toy::new(), &mut data)
            .unwrap();
        assert_eq!(data.1.take(), reload_epochs);
    }
    check_resume(|trainer| {
        let mut trainer =
            apply_test_defaults(trainer).max_epochs(5).reload_dataloaders_every_n_epochs(2);
        trainer.fit(&mut Toy::new(), &mut GrowingData(0, EventLog::default()))
    })
    .unwrap();
}

#[derive(Batch)]
pub struct Sentences {
    /// The layout is time-major, so the batch size comes from `texts`.
    tokens: Tensor,
    #[batch(size)]
    texts: Vec<String>,
    #[batch(skip)]
    hook_calls: std::cell::RefCell<Vec<&'static str>>,
}

fn record_hook(batch: &mut dyn Batch, hook_name: &'static str) -> Result<()> {
    batch.downcast_mut::<Sentences>().map(|batch| batch.hook_calls.get_mut().push(hook_name))
}

#[test]
fn transfer_hooks_run_in_order_on_custom_batch_and_data_module_takes_precedence() {
    struct Corpus;
    #[fulmen::hooks]
    impl DataModule for Corpus {
        fn test_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
            let texts = ByItem::new(3, |sample| Ok("a".repeat(sample.index)));
            let tokenize = |texts: &[String]| {
                Tensor::full(
                    [7, texts.len() as i64],
                    texts[0].len() as f64,
                    (Kind::Float, Device::Cpu),
                )
            };
            let sentences = texts.map(move |texts, _| {
                Ok(Sentences { tokens: tokenize(&texts), texts, hook_calls: Default::default() })
            });
            Ok(DataLoader::new(sentences, 2).into())
        }
        fn on_after_batch_transfer(
            &mut self,
            batch: &mut dyn Batch,
            _: &mut Context,
        ) -> Result<()> {
            record_hook(batch, "data after")
        }
    }
    define_toy_task!(SentenceTask with {
        type EvalBatch = Sentences;
        fn on_before_batch_transfer(&mut self, batch: &mut dyn Batch, _: &mut Context) -> Result<()> {
            record_hook(batch, "task before")
        }
        fn transfer_batch_to_device(&mut self, batch: &mut dyn Batch, cx: &mut Context) -> Result<()> {
            batch.visit_mut(&mut |tensor| *tensor += 1.0);
            record_hook(batch, "task transfer").and(fulmen::hooks::defaults::transfer_batch_to_device(batch, cx))
        }
        fn on_after_batch_transfer(&mut self, batch: &mut dyn Batch, _: &mut Context) -> Result<()> {
            record_hook(batch, "task after")
        }
        fn test_step(&mut self, batch: &Sentences, cx: &mut Context) -> Result<()> {
            assert_eq!(*batch.hook_calls.borrow(), ["task before", "task transfer", "data after"]);
            cx.log("token", batch.tokens.mean(Kind::Float));
            Ok(())
        }
    });
    let report = create_bare_trainer().test(&mut SentenceTask::new(), &mut Corpus).unwrap();
    assert_eq!(report.metrics["token"], (2.0 * 1.0 + 3.0) / 3.0);
    assert_eq!(count_notices(&report, "the data module's is used"), 1);
}

#[derive(Module)]
struct LinearTask {
    linear: nn::Linear,
}

impl Build for LinearTask {
    type Config = i64;
    type DataInfo = i64;

    fn build(out_features: &i64, in_features: &i64) -> Result<Self> {
        Ok(Self { linear: nn::Linear::new(*in_features, *out_features) })
    }
}

#[fulmen::hooks]
impl Task for LinearTask {
    type Batch = Tensor;

    fn training_step(&mut self, x: &Tensor, _: &mut TrainContext) -> Result<Outcome> {
        Ok(self.linear.forward(x).sum(Kind::Float).into())
    }

    fn test_step(&mut self, x: &Tensor, cx: &mut Context) -> Result<()> {
        cx.log("sum", self.linear.forward(x).sum(Kind::Float));
        Ok(())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(Sgd::new(self.parameters(), 1.0).into())
    }
}

#[derive(Default)]
struct OnesData {
    feature_count: i64,
    prepare_count: usize,
}

#[fulmen::hooks]
impl DataModule for OnesData {
    fn prepare_data(&mut self, _: &mut Context) -> Result<()> {
        self.prepare_count += 1;
        Ok(())
    }

    fn is_prepared(&self) -> bool {
        self.prepare_count > 0
    }

    fn setup(&mut self, _: Stage, _: &mut Context) -> Result<()> {
        self.feature_count = 3;
        Ok(())
    }

    fn data_info(&self) -> Result<DataInfo> {
        DataInfo::new(&self.feature_count)
    }

    fn train_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
        Ok(DataLoader::new(
            TensorDataset::new(Tensor::ones([1, self.feature_count], (Kind::Float, Device::Cpu)))?,
            1,
        )
        .into())
    }

    fn test_dataloader(&mut self, cx: &mut Context) -> Result<Loaders> {
        self.train_dataloader(cx)
    }
}

#[test]
fn lazy_model_is_built_once_keeps_weights_and_loads_without_data() {
    let root = create_temp_dir();
    let mut trainer = apply_test_defaults(Trainer::new()).default_root_dir(root.path());
    let (mut model, mut data) = (Lazy::<LinearTask>::new(2), OnesData::default());
    let mut fit_then_test = || {
        let report = trainer.fit(&mut model, &mut data).unwrap();
        (
            trainer.test(&mut model, &mut data).unwrap().metrics["sum"],
            report.last_checkpoint.unwrap(),
        )
    };
    let ((first_sum, first_path), (second_sum, second_path)) = (fit_then_test(), fit_then_test());
    assert!((first_sum - second_sum - 8.0).abs() < 1e-5, "each fit lowers 8 parameters by 1");
    assert!(
        first_path.starts_with(root.path().join("version_0"))
            && second_path.starts_with(root.path().join("version_1"))
    );
    assert_eq!(
        compute_max_weight_difference(
            &LinearTask::load_from_checkpoint(&second_path).unwrap(),
            model.get().unwrap()
        ),
        0.0
    );
    assert_eq!(data.prepare_count, 1);

    let evaluated = create_bare_trainer()
        .ckpt_path(first_path)
        .test(&mut Lazy::<LinearTask>::new(2), &mut data)
        .unwrap();
    assert_eq!(evaluated.metrics["sum"], first_sum);
    let mismatched = create_saving_trainer(root.path().join("version_1"))
        .fit(&mut Lazy::<LinearTask>::new(4), &mut data);
    assert_fails(mismatched, &["`task.config` was 2 and is now 4"]);
}
