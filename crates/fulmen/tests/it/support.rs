//! Shared test fixtures and helpers.

use fulmen::prelude::*;
use fulmen::{Accelerator, Checkpoint, Report};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

/// Defines a task with one scalar weight `w`, initialized to 0, and SGD with learning rate 1. The
/// loss is the batch mean of w·x, so an optimizer step subtracts the mean of x. `with { hooks }`
/// replaces `training_step` and `configure_optimizers`; `and { hooks }` adds hooks to them.
macro_rules! define_toy_task {
    ($name:ident) => { define_toy_task!($name and {}); };
    ($name:ident and { $($hooks:tt)* }) => {
        define_toy_task!($name with {
            fn training_step(&mut self, x: &Tensor, cx: &mut TrainContext) -> Result<Outcome> {
                self.step(x, cx)
            }
            fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
                Ok(self.create_sgd())
            }
            $($hooks)*
        });
    };
    ($name:ident with { $($hooks:tt)* }) => {
        #[derive(Module)]
        pub struct $name {
            pub w: nn::Param,
            #[module(skip)]
            #[allow(dead_code)]
            pub event_log: $crate::support::EventLog,
        }

        #[allow(dead_code)]
        impl $name {
            pub fn new() -> Self {
                Self { w: nn::Param::new(Tensor::from(0f32)), event_log: Default::default() }
            }

            pub fn weight(&self) -> f64 {
                self.w.double_value(&[])
            }

            fn loss(&self, x: &Tensor) -> Tensor {
                (x * &*self.w).mean(Kind::Float)
            }

            fn step(&self, x: &Tensor, cx: &mut TrainContext) -> Result<Outcome> {
                cx.log("x", x.mean(Kind::Float));
                Ok(self.loss(x).into())
            }

            fn create_sgd(&self) -> Optimizers {
                Sgd::new(self.parameters(), 1.0).into()
            }
        }

        #[fulmen::hooks]
        impl Task for $name {
            type Batch = Tensor;
            $($hooks)*
        }
    };
}

define_toy_task!(Toy and {
    fn validation_step(&mut self, x: &Tensor, cx: &mut Context) -> Result<()> {
        cx.log("val_loss", x.mean(Kind::Float));
        Ok(())
    }

    fn test_step(&mut self, x: &Tensor, cx: &mut Context) -> Result<()> {
        cx.log("test_w", x.mean(Kind::Float) * &*self.w);
        Ok(())
    }

    fn predict_step(&mut self, x: &Tensor, _: &mut Context) -> Result<Tensor> {
        Ok(x * 2.0)
    }
});

/// An event log whose buffer is shared between clones.
#[derive(Clone, Default)]
pub struct EventLog(Arc<Mutex<Vec<String>>>);

impl EventLog {
    pub fn add(&self, event: impl ToString) -> Result<()> {
        self.0.lock().unwrap().push(event.to_string());
        Ok(())
    }

    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

/// Logs the next value of a fixed sequence as `score` in each validation epoch.
pub struct ScoreSequence(pub Vec<f64>, pub usize);

pub fn create_score_callback(values: &[f64]) -> ScoreSequence {
    ScoreSequence(values.to_vec(), 0)
}

#[fulmen::hooks]
impl Callback for ScoreSequence {
    fn on_validation_epoch_end(&mut self, _: &mut dyn Module, cx: &mut Context) -> Result<()> {
        if !cx.is_sanity_check() {
            cx.log("score", self.0[self.1]);
            self.1 += 1;
        }
        Ok(())
    }

    fn state_dict(&self) -> Result<State> {
        let mut state = State::new();
        state.put("next_index", &self.1)?;
        Ok(state)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        state.get("next_index").map(|next_index| self.1 = next_index)
    }
}

/// Simulates a crash by returning an error after the given global step.
pub struct CrashAfter(pub u64);

#[fulmen::hooks]
impl Callback for CrashAfter {
    fn on_train_batch_end(
        &mut self,
        _: &mut dyn Module,
        _: &Outcome,
        _: &dyn Batch,
        cx: &mut Context,
    ) -> Result<()> {
        fulmen::ensure!(cx.global_step() != self.0, "injected crash");
        Ok(())
    }
}

/// A classifier with dropout and batch norm, to cover RNG state and running statistics.
#[derive(Module)]
pub struct Net {
    pub body: nn::Sequential,
    pub head: nn::Linear,
}

impl Net {
    pub fn new() -> Self {
        Self::from_body(
            nn::Sequential::new()
                .then(nn::Linear::new(3, 8))
                .then(nn::BatchNorm1d::new(8))
                .then(nn::Dropout::new(0.3)),
        )
    }

    /// A variant without dropout or batch norm, so its gradients do not depend on the batching.
    pub fn without_dropout_or_norm() -> Self {
        Self::from_body(nn::Sequential::new().then(nn::Linear::new(3, 8)).then(nn::Tanh::new()))
    }

    fn from_body(body: nn::Sequential) -> Self {
        Self { body, head: nn::Linear::new(8, 3) }
    }
}

#[fulmen::forward]
impl Net {
    pub fn forward(&self, x: &Tensor) -> Tensor {
        self.head.forward(&self.body.forward(x))
    }
}

#[fulmen::hooks]
impl Task for Net {
    type Batch = (Tensor, Tensor);

    fn training_step(&mut self, (x, y): &Self::Batch, cx: &mut TrainContext) -> Result<Outcome> {
        let loss = self.forward(x).cross_entropy_for_logits(y);
        cx.log("train_loss", &loss).on_epoch(true);
        Ok(loss.into())
    }

    fn validation_step(&mut self, (x, y): &Self::Batch, cx: &mut Context) -> Result<()> {
        cx.log("val_loss", self.forward(x).cross_entropy_for_logits(y));
        Ok(())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        let schedule = Schedule::new(nn::lr_scheduler::StepLR::new(1, 0.5)).every(Span::Steps(5));
        Ok(Optimizers::from(Sgd::new(self.parameters(), 0.1).momentum(0.9)).schedule(schedule))
    }
}

/// A dataset of 3D points for [`Net`], each labeled with the index of its largest coordinate.
pub fn create_point_dataset(sample_count: usize) -> TensorDataset {
    let x = (Tensor::arange(3 * sample_count as i64, (Kind::Float, Device::Cpu)) * 1.7)
        .sin()
        .view([-1, 3]);
    let y = x.argmax(1, false);
    TensorDataset::new((x, y)).unwrap()
}

/// [`create_point_dataset`] with noise from both libtorch's RNG and the per-sample RNG.
pub fn create_noisy_point_dataset(sample_count: usize) -> impl Dataset<Batch = (Tensor, Tensor)> {
    create_point_dataset(sample_count).map(|(x, y), samples| {
        let offsets: Vec<f32> = samples.iter().map(|sample| sample.rng().random()).collect();
        Ok((x.randn_like() * 0.1 + Tensor::from_slice(&offsets).unsqueeze(1) + x, y))
    })
}

pub fn create_batched_loader(values: &[f32], batch_size: usize) -> DataLoader {
    DataLoader::new(TensorDataset::new(Tensor::from_slice(values)).unwrap(), batch_size)
}

pub fn create_scalar_loader(values: &[f32]) -> DataLoader {
    create_batched_loader(values, 1)
}

/// A one-epoch CPU trainer without logger, checkpoints or console output.
pub fn create_bare_trainer() -> Trainer {
    apply_test_defaults(Trainer::new()).logger(false).enable_checkpointing(false)
}

/// A one-epoch CPU trainer that writes checkpoints and per-step metrics to `run_dir`.
pub fn create_saving_trainer(run_dir: impl AsRef<Path>) -> Trainer {
    apply_test_defaults(Trainer::new()).run_dir(run_dir.as_ref())
}

pub fn apply_test_defaults(trainer: Trainer) -> Trainer {
    let trainer = trainer.accelerator(Accelerator::Cpu).seed(0).max_epochs(1).log_every_n_steps(1);
    // Tests run in parallel, and idle OpenMP threads busy-wait.
    trainer.num_threads(1).enable_progress_bar(false).enable_model_summary(false)
}

pub fn create_temp_dir() -> tempfile::TempDir {
    tempfile::tempdir().unwrap()
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, fragments: &[&str]) {
    let message = format!("{:#}", result.err().expect("expected an error, got `Ok`"));
    assert!(
        fragments.iter().all(|fragment| message.contains(fragment)),
        "expected all of {fragments:?} in: {message}"
    );
}

pub fn count_notices(report: &Report, fragment: &str) -> usize {
    report.notices.iter().filter(|notice| notice.contains(fragment)).count()
}

pub fn read_named_checkpoint(run_dir: impl AsRef<Path>, name: &str) -> Checkpoint {
    Checkpoint::read(run_dir.as_ref().join(format!("checkpoints/{name}.safetensors"))).unwrap()
}

/// Returns `(step, value)` for each non-empty cell of the column `name` in `metrics.csv`.
pub fn read_logged_metric(run_dir: impl AsRef<Path>, name: &str) -> Vec<(u64, f64)> {
    let mut reader = csv::Reader::from_path(run_dir.as_ref().join("metrics.csv")).unwrap();
    let rows = reader.deserialize::<BTreeMap<String, Option<f64>>>().map(Result::unwrap);
    rows.filter_map(|row| Some((row["step"]? as u64, row[name]?))).collect()
}

/// Returns the maximum absolute difference between the weights of `a` and `b`.
pub fn compute_max_weight_difference(a: &dyn Module, b: &dyn Module) -> f64 {
    let pairs = a.weights().into_values().zip(b.weights().into_values());
    pairs.map(|(a, b)| (a - b).abs().max().double_value(&[])).max_by(f64::total_cmp).unwrap()
}
