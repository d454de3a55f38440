//! Optimizers, loop keys, configs and process settings that must not affect each other.

use crate::support::*;
use fulmen::callbacks::LambdaCallback;
use fulmen::nn::lr_scheduler::WarmupCosineLR;
use fulmen::nn::optim::ParamGroup;
use fulmen::prelude::*;
use fulmen::{Backward, SaveRequest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

fn create_overlapping_optimizers(task: &dyn Module, _: &Context) -> Result<Optimizers> {
    let create_sgd = |learning_rate| Sgd::new(task.parameters(), learning_rate);
    Ok(Optimizers::default().with("a", create_sgd(1.0)).with("b", create_sgd(0.25)))
}

#[test]
fn optimizers_that_share_a_parameter_both_get_its_gradient() {
    for (accumulation, expected) in [(1, -15.0), (2, -11.25)] {
        let mut task = Toy::new();
        let trainer = create_bare_trainer().accumulate_grad_batches(accumulation);
        trainer
            .optimizers(create_overlapping_optimizers)
            .fit(&mut task, create_scalar_loader(&[2.0, 4.0, 6.0]))
            .unwrap();
        assert_eq!(task.weight(), expected);
    }
}

define_toy_task!(TwoLosses with {
    fn training_step(&mut self, x: &Tensor, cx: &mut TrainContext) -> Result<Outcome> {
        let (first, second) = (self.loss(x), self.loss(x) * 16.0);
        cx.optimize(self, "a", first)?;
        cx.optimize(self, "b", second)?;
        Ok(Outcome::Optimized)
    }
});

#[test]
fn optimizers_that_share_a_parameter_accumulate_separately() {
    for device_count in [1usize, 2] {
        let mut task = TwoLosses::new();
        let trainer = create_bare_trainer()
            .devices(device_count)
            .accumulate_grad_batches(4 / device_count as u64);
        trainer
            .optimizers(create_overlapping_optimizers)
            .fit(&mut task, create_scalar_loader(&[2.0, 4.0, 1.0, 5.0]))
            .unwrap();
        assert_eq!(task.weight(), -3.0 - 0.25 * 48.0);
    }
}

#[test]
fn backward_hook_reproduces_the_dropout_masks_of_the_step() {
    fn compute_loss(weight: &Tensor) -> Tensor {
        let inputs = Tensor::arange(64, (Kind::Float, Device::Cpu));
        (inputs.dropout(0.5, true) * weight).mean(Kind::Float)
    }
    define_toy_task!(Recomputing with {
        fn training_step(&mut self, _: &Tensor, cx: &mut TrainContext) -> Result<Outcome> {
            for name in ["a", "b"] {
                let loss = compute_loss(&self.w);
                cx.optimize(self, name, loss)?;
            }
            Ok(Outcome::Optimized)
        }
        fn backward(&mut self, pass: &Backward, _: &mut Context) -> Result<()> {
            (compute_loss(&self.w) * pass.scale).backward();
            Ok(())
        }
    });
    let [recomputed, baseline] =
        [create_bare_trainer(), create_bare_trainer().skip_hooks(["backward"])].map(|trainer| {
            let mut task = Recomputing::new();
            trainer
                .optimizers(create_overlapping_optimizers)
                .fit(&mut task, create_scalar_loader(&[1.0; 3]))
                .unwrap();
            task.weight()
        });
    assert!(baseline < 0.0 && recomputed == baseline, "{recomputed} differs from {baseline}");
}

#[test]
fn loop_keys_with_a_common_prefix_are_independent() {
    let result =
        create_bare_trainer().fit_with(&mut Toy::new(), create_scalar_loader(&[1.0]), |run| {
            run.set("best/acc", &0.5)?;
            assert_eq!((run.saved("best", || 7)?, run.saved("best/acc", || 0.0)?), (7, 0.5));
            for key in ["hidden", "hidden/cell"] {
                run.set_tensor(key, Some(&Tensor::from(1.0)));
            }
            run.set_tensor("hidden", None);
            assert!(
                run.saved_tensor("hidden").is_none() && run.saved_tensor("hidden/cell").is_some()
            );
            Ok(())
        });
    result.unwrap();
}

#[test]
fn num_threads_is_restored_after_the_run() {
    let initial_thread_count = fulmen::tch::get_num_threads();
    let callback = LambdaCallback::new().on_train_start(move |_, _| {
        assert_eq!(fulmen::tch::get_num_threads(), initial_thread_count + 1);
        Ok(())
    });
    let mut trainer =
        create_bare_trainer().num_threads(initial_thread_count as u32 + 1).callback(callback);
    trainer.fit(&mut Toy::new(), create_scalar_loader(&[1.0])).unwrap();
    assert_eq!(fulmen::tch::get_num_threads(), initial_thread_count);
}

#[test]
fn validation_snapshot_waits_for_the_pending_save() {
    let callback = LambdaCallback::new()
        .on_save_checkpoint(|_, checkpoint, cx| {
            // A large tensor keeps the first save in progress during the next step.
            let size = if cx.global_step() == 1 { 1 << 22 } else { 1 };
            checkpoint
                .state
                .put_tensor("payload", &Tensor::zeros([size], (Kind::Float, Device::Cpu)));
            Ok(())
        })
        .on_train_batch_end(|_, _, _, cx| {
            if cx.global_step() == 1 {
                cx.request_checkpoint(SaveRequest::new("large.safetensors"));
            }
            Ok(())
        })
        .on_validation_start(|_, cx| {
            assert!(cx.run_dir()?.join("large.safetensors").exists());
            Ok(())
        });
    let directory = create_temp_dir();
    let mut trainer = create_saving_trainer(&directory).num_sanity_val_steps(0).callback(callback);
    trainer
        .fit(&mut Toy::new(), (create_scalar_loader(&[1.0; 2]), create_scalar_loader(&[0.0])))
        .unwrap();
}

#[test]
fn configured_optimizer_notice_names_what_it_replaces() {
    define_toy_task!(Scheduled with {
        fn training_step(&mut self, x: &Tensor, cx: &mut TrainContext) -> Result<Outcome> {
            self.step(x, cx)
        }
        fn configure_optimizers(&self, cx: &Context) -> Result<Optimizers> {
            self.freeze();
            let mut optimizer = AdamW::new(self.parameters(), 0.1);
            optimizer.add_param_group(ParamGroup::new(Vec::new(), 0.1))?;
            Ok(Optimizers::from(optimizer).schedule(WarmupCosineLR::new(0, cx.total_steps()?)))
        }
    });
    let mut task = Scheduled::new();
    let mut trainer =
        create_bare_trainer().optimizers(|task, _| Ok(Sgd::new(task.parameters(), 1.0).into()));
    let report = trainer.fit(&mut task, create_scalar_loader(&[3.0])).unwrap();
    let expected = "AdamW with its 2 parameter groups and the scheduler WarmupCosineLR";
    assert_eq!((count_notices(&report, expected), task.weight()), (1, -3.0));
}

/// Defines one release of a program, with the `$added` fields in its model and data configs.
macro_rules! define_release {
    ($release:ident { $($added:tt)* }) => {
        mod $release {
            use super::*;

            #[derive(Serialize, Deserialize, schemars::JsonSchema)]
            pub struct Config { $($added)* }

            #[derive(Serialize, Deserialize, schemars::JsonSchema)]
            pub struct Samples { $($added)* }

            #[fulmen::hooks]
            impl DataModule for Samples {
                fn train_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
                    Ok(create_scalar_loader(&[1.0]).into())
                }
            }

            define_toy_task!(Model);

            impl Build for Model {
                type Config = Config;
                type DataInfo = ();

                fn build(_: &Config, _: &()) -> Result<Self> {
                    Ok(Self::new())
                }
            }
        }
    };
}
define_release!(first {});
define_release!(second {
    #[serde(default)]
    pub margin: u32,
});

#[test]
fn added_model_config_field_blocks_resume_only_if_not_default() {
    fn fit<T: Build<Config: DeserializeOwned>>(mut trainer: Trainer, config: &str) -> Result<u64> {
        let mut model = Lazy::<T>::new(serde_json::from_str(config)?);
        Ok(trainer.fit(&mut model, create_scalar_loader(&[1.0]))?.global_step)
    }
    let directory = create_temp_dir();
    fit::<first::Model>(create_saving_trainer(&directory), "{}").unwrap();
    let create_extended_trainer = || create_saving_trainer(&directory).max_epochs(2);
    assert_fails(
        fit::<second::Model>(create_extended_trainer(), r#"{"margin": 3}"#),
        &["margin` was 0 and is now 3"],
    );
    assert_eq!(fit::<second::Model>(create_extended_trainer(), "{}").unwrap(), 2);
}

#[test]
fn added_data_config_field_blocks_resume_only_if_not_default() {
    let directory = create_temp_dir();
    let fit = |cli: Cli, flag| {
        let run_dir = format!("--run_dir={}", directory.path().display());
        cli.run_with(["fit", &run_dir, "--trainer.accelerator=cpu", flag])
    };
    let create_second_cli = || Cli::new().model::<second::Model>().data::<second::Samples>();
    fit(Cli::new().model::<first::Model>().data::<first::Samples>(), "--trainer.max_epochs=1")
        .unwrap();
    assert_fails(fit(create_second_cli(), "--data.margin=3"), &["margin` was 0 and is now 3"]);
    fit(create_second_cli(), "--trainer.max_epochs=2").unwrap();
    assert_eq!(read_named_checkpoint(&directory, "last").global_step().unwrap(), 2);
}
