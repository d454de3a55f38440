//! The learning rate finder and the batch size finder.

use crate::support::*;
use fulmen::prelude::*;
use fulmen::tuner::{BatchSizeFinder, LearningRateFinder, Search};

/// Counts the calls of `train_dataloader`, and derives the batch size from that count.
#[derive(Default)]
struct CountingData(usize);

#[fulmen::hooks]
impl DataModule for CountingData {
    fn train_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
        self.0 += 1;
        Ok(DataLoader::new(create_noisy_point_dataset(40), 4 * self.0).shuffle(true).into())
    }

    fn state_dict(&self) -> Result<State> {
        let mut state = State::new();
        state.put("call_count", &self.0).map(|()| state)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        state.get("call_count").map(|call_count| self.0 = call_count)
    }
}

#[test]
fn finders_do_not_affect_subsequent_fit() {
    let fit = |run_finders: bool| {
        fulmen::seed_everything(3);
        let (directory, mut net, mut data) =
            (create_temp_dir(), Net::new(), CountingData::default());
        let mut trainer =
            create_saving_trainer(directory.path().join("run")).callback(CrashAfter(11));
        if run_finders {
            assert!(
                trainer.lr_find(&mut net, &mut data, &Default::default()).unwrap().rates.len() > 50
            );
            let result =
                trainer.scale_batch_size(&mut net, &mut data, &Default::default()).unwrap();
            assert_eq!((result.batch_size, result.limit), (40, "the number of samples"));
            assert_eq!(directory.path().read_dir().unwrap().count(), 0);
        }
        trainer.fit(&mut net, &mut data).unwrap();
        let last =
            std::fs::read(directory.path().join("run/checkpoints/last.safetensors")).unwrap();
        (last, Tensor::rand([1], (Kind::Float, Device::Cpu)).double_value(&[0]))
    };
    assert!(fit(true) == fit(false));
}

// SGD on (w - x)² converges for learning rates below 1, and diverges above 1.
define_toy_task!(Quadratic with {
    fn training_step(&mut self, x: &Tensor, _: &mut TrainContext) -> Result<Outcome> {
        Ok((x - &*self.w).square().mean(Kind::Float).into())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(self.create_sgd())
    }
});

#[test]
fn suggested_learning_rate_is_well_below_divergence() {
    let (mut task, mut options) = (Quadratic::new(), LearningRateFinder::default());
    (options.max_lr, options.early_stop_threshold) = (1e9, None);
    options.num_training = 200;
    let curve = create_bare_trainer()
        .lr_find(&mut task, create_scalar_loader(&[1.0; 7]), &options)
        .unwrap();
    assert!((0.01..0.2).contains(&curve.suggestion().unwrap()), "{:?}", curve.suggestion());
    assert!(curve.rates[0] == 1e-7 && curve.rates.len() < 200, "an infinite loss ends the sweep");
    assert!(curve.plot().starts_with("<svg") && curve.plot().contains("suggested"));
    assert_eq!(task.weight(), 0.0);

    options.early_stop_threshold = Some(4.0);
    let stopped = create_bare_trainer()
        .lr_find(&mut task, create_scalar_loader(&[1.0; 7]), &options)
        .unwrap();
    assert!(stopped.rates.len() < curve.rates.len() && *stopped.rates.last().unwrap() > 1.0);
}

#[test]
fn pure_noise_loss_gives_no_suggestion() {
    // About 2% of pure-noise sweeps show a spurious decrease, so the seed is fixed.
    fulmen::seed_everything(1);
    let mut options = LearningRateFinder::default();
    (options.min_lr, options.max_lr) = (1e-12, 1e-9);
    let data = DataLoader::new(create_noisy_point_dataset(400), 4).shuffle(true);
    assert_eq!(
        create_bare_trainer()
            .lr_find(&mut Net::without_dropout_or_norm(), data, &options)
            .unwrap()
            .suggestion(),
        None
    );
}

define_toy_task!(MemoryLimited with {
    fn training_step(&mut self, x: &Tensor, cx: &mut TrainContext) -> Result<Outcome> {
        if x.size()[0] > 21 {
            // Exceeds any address space, so libtorch raises a real allocation error.
            let _ = Tensor::empty([1 << 55], (Kind::Float, Device::Cpu));
        }
        self.step(x, cx)
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(self.create_sgd())
    }
});

#[test]
fn batch_size_search_stops_below_out_of_memory() {
    let find_batch_size = |configure: fn(&mut BatchSizeFinder)| {
        let (mut task, mut options) = (MemoryLimited::new(), BatchSizeFinder::default());
        configure(&mut options);
        let result = create_bare_trainer()
            .scale_batch_size(&mut task, create_scalar_loader(&[1.0; 100]), &options)
            .unwrap();
        assert_eq!(task.weight(), 0.0);
        (result.batch_size, result.limit)
    };
    assert_eq!(find_batch_size(|_| {}), (16, "memory"));
    assert_eq!(find_batch_size(|options| options.mode = Search::Binsearch), (21, "memory"));
    assert_eq!(find_batch_size(|options| options.max_val = 12), (12, "`max_val`"));
    assert_eq!(find_batch_size(|options| options.max_memory_mib = Some(1)), (2, "memory"));
}
