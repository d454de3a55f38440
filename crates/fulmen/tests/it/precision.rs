//! Precision modes and accelerator selection, on the CPU.

use crate::support::*;
use fulmen::nn::lr_scheduler::StepLR;
use fulmen::prelude::*;
use fulmen::testing::check_resume;
use fulmen::{Accelerator, Precision, TrainerOptions};

/// Each precision with its config name, weight dtype and GEMM output dtype.
const PRECISIONS: [(Precision, &str, Kind, Kind); 5] = [
    (Precision::True32, "32-true", Kind::Float, Kind::Float),
    (Precision::True64, "64-true", Kind::Double, Kind::Double),
    (Precision::MixedBf16, "bf16-mixed", Kind::Float, Kind::BFloat16),
    (Precision::Mixed16, "16-mixed", Kind::Float, Kind::Half),
    (Precision::TrueBf16, "bf16-true", Kind::BFloat16, Kind::BFloat16),
];

#[derive(Module)]
struct RecordsOutputKinds {
    body: nn::Sequential,
    head: nn::Linear,
    #[module(skip)]
    output_kinds: Vec<Kind>,
}

#[fulmen::hooks]
impl Task for RecordsOutputKinds {
    type Batch = (Tensor, Tensor);

    fn training_step(&mut self, (x, y): &Self::Batch, cx: &mut TrainContext) -> Result<Outcome> {
        let logits = self.head.forward(&self.body.forward(x));
        cx.optimize(self, "optimizer", nn::functional::cross_entropy(&logits, y))?;
        // Autocast must be enabled again after `cx.optimize` returns.
        self.output_kinds.extend([logits.kind(), self.body.forward(x).kind()]);
        Ok(Outcome::Optimized)
    }

    fn on_before_optimizer_step(&mut self, _: &mut dyn Optimizer, _: &mut Context) -> Result<()> {
        let weight = self.head.weight.detach();
        assert_eq!(
            weight.matmul(&weight.tr()).kind(),
            weight.kind(),
            "autocast is enabled in `on_before_optimizer_step`"
        );
        Ok(())
    }

    fn predict_step(&mut self, (x, _): &Self::Batch, _: &mut Context) -> Result<Tensor> {
        Ok(self.body.forward(x))
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(Sgd::new(self.parameters(), 0.5).into())
    }
}

#[test]
fn each_precision_matches_pytorch_with_accumulation_and_clipping() {
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/precision.safetensors");
    let expected = nn::weights::read(fixture.as_ref()).unwrap();
    for (precision, name, weight_kind, output_kind) in PRECISIONS {
        fulmen::seed_everything(0);
        let Net { body, head } = Net::without_dropout_or_norm();
        let mut task = RecordsOutputKinds { body, head, output_kinds: Vec::new() };
        let mut trainer = create_bare_trainer()
            .precision(precision)
            .accumulate_grad_batches(2)
            .gradient_clip_val(0.5);
        trainer.fit(&mut task, DataLoader::new(create_point_dataset(64), 4)).unwrap();
        assert!(
            task.head.weight.kind() == weight_kind
                && task.output_kinds.iter().all(|kind| *kind == output_kind),
            "{name}"
        );
        assert_eq!(
            trainer
                .predict(&mut task, DataLoader::new(create_point_dataset(4), 4))
                .unwrap()
                .concat()
                .unwrap()
                .kind(),
            output_kind
        );

        let compute_max_error = |reference_name: &str| {
            let differences = task.weights().into_iter().map(|(key, actual)| {
                actual.to_kind(Kind::Double) - &expected[&format!("{reference_name}.{key}")]
            });
            differences
                .map(|difference| difference.abs().max().double_value(&[]))
                .fold(0.0, f64::max)
        };
        // The tolerance must be tight enough to reject a float32 result.
        let tolerance = match precision {
            Precision::True32 | Precision::True64 => 1e-6,
            Precision::TrueBf16 => 2e-2,
            _ => compute_max_error("32-true") / 2.0,
        };
        assert!(
            compute_max_error(name) < tolerance,
            "{name}: maximum error is {} against PyTorch and {} against 32-true",
            compute_max_error(name),
            compute_max_error("32-true")
        );
    }
}

#[test]
fn resume_is_bit_exact_in_each_precision() {
    for (precision, name, ..) in PRECISIONS {
        let result = check_resume(|trainer| {
            let data = (
                DataLoader::new(create_noisy_point_dataset(8), 2).shuffle(true),
                DataLoader::new(create_point_dataset(2), 2),
            );
            let create_adam =
                |task: &dyn Module, _: &Context| Ok(Adam::new(task.parameters(), 0.1).into());
            apply_test_defaults(trainer)
                .precision(precision)
                .max_epochs(2)
                .accumulate_grad_batches(2)
                .optimizers(create_adam)
                .fit(&mut Net::new(), data)
        });
        assert!(result.is_ok(), "{name}: {:#}", result.unwrap_err());
    }
}

define_toy_task!(Float16Task with {
    fn training_step(&mut self, x: &Tensor, _: &mut TrainContext) -> Result<Outcome> {
        Ok((x * self.w.to_kind(Kind::Half)).mean(Kind::Float).into())
    }
    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(self.create_sgd().schedule(Schedule::new(StepLR::new(1, 0.5)).every(Span::Steps(1))))
    }
    fn on_train_end(&mut self, cx: &mut Context) -> Result<()> {
        self.event_log.add(cx.optimizer("optimizer")?.groups()[0].lr)
    }
});

#[test]
fn overflow_skips_optimizer_and_scheduler_steps_across_resumes() {
    // The initial loss scale, 65,536, exceeds the float16 maximum of 65,504.
    check_resume(|trainer| {
        let mut task = Float16Task::new();
        let report = apply_test_defaults(trainer)
            .precision(Precision::Mixed16)
            .fit(&mut task, create_scalar_loader(&[1.0; 4]))?;
        assert_eq!(
            (task.event_log.take(), task.weight(), report.global_step),
            (vec!["0.125".to_owned()], -1.75, 4)
        );
        Ok(report)
    })
    .unwrap();
}

#[test]
fn overflow_at_every_loss_scale_is_an_error() {
    let result = create_bare_trainer()
        .precision(Precision::Mixed16)
        .fit(&mut Float16Task::new(), create_scalar_loader(&[1e30; 40]));
    assert_fails(result, &["in step 33", "bf16-mixed"]);
}

#[test]
fn precision_parses_lightning_names() {
    let parse_options =
        |value| serde_json::from_value::<TrainerOptions>(serde_json::json!({ "precision": value }));
    for (precision, name, ..) in PRECISIONS {
        assert_eq!(parse_options(serde_json::json!(name)).unwrap().precision, precision);
    }
    assert_eq!(parse_options(16.into()).unwrap().precision, Precision::Mixed16);
    assert!(parse_options("16-true".into()).unwrap_err().to_string().contains("bf16-true"));
}

#[test]
fn unsupported_accelerator_is_rejected_with_reason() {
    for accelerator in [Accelerator::Tpu, Accelerator::Ipu] {
        assert_fails(
            create_bare_trainer()
                .accelerator(accelerator)
                .fit(&mut Toy::new(), create_scalar_loader(&[1.0])),
            &["Python", "cpu, cuda or mps"],
        );
    }
    let report = create_bare_trainer()
        .cuda_graphs(true)
        .fit(&mut Toy::new(), create_scalar_loader(&[1.0; 2]))
        .unwrap();
    assert_eq!(count_notices(&report, "`cuda_graphs` has no effect"), 1);
}

#[test]
fn out_of_memory_error_suggests_smaller_batch_size() {
    define_toy_task!(OversizedAllocation with {
        fn test_step(&mut self, _: &Tensor, _: &mut Context) -> Result<()> {
            Ok(Tensor::f_empty([1 << 58], (Kind::Float, Device::Cpu)).map(drop)?)
        }
    });
    let message = format!(
        "{:#}",
        create_bare_trainer()
            .test(&mut OversizedAllocation::new(), create_scalar_loader(&[1.0]))
            .unwrap_err()
    );
    assert!(message.contains("lower `batch_size`") && !message.contains("frame #"), "{message}");
}
