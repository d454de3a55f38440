//! Each example converges, and resumes bit-exactly at every safe point.

use crate::support::*;
use fulmen::prelude::*;
use fulmen::testing::check_resume;
use std::collections::BTreeMap;
use std::path::Path;

macro_rules! examples {
    ($($name:ident: $path:literal,)*) => {
        $(#[allow(dead_code)] #[path = $path] mod $name;)*

        mod resumes_at_every_safe_point {
            use super::*;
            $(#[test]
            fn $name() {
                let check = check_resume(|trainer| super::$name::train(apply_test_defaults(trainer).max_epochs(2).limit_train_batches(3)));
                assert!(check.unwrap().safe_points >= 10);
            })*
        }
    };
}
examples! {
    dqn: "../../examples/dqn.rs",
    gan: "../../examples/gan.rs",
    k_fold: "../../examples/k_fold.rs",
    sized_by_data: "../../examples/sized_by_data.rs",
    staged_fine_tuning: "../../examples/staged_fine_tuning.rs",
    truncated_bptt: "../../examples/truncated_bptt.rs",
}

#[test]
fn gan_sample_mean_converges_to_data_mean() {
    let distance = gan::train(create_bare_trainer().max_epochs(20)).unwrap().metrics["distance"];
    assert!(distance < 0.5, "{distance}");
}

#[test]
fn gan_updates_match_pytorch() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/gan.safetensors");
    let tensors = nn::weights::read(&fixture).unwrap();
    let load_gan = |prefix: &str| {
        let weights = tensors.iter().filter_map(|(name, value)| {
            Some((name.strip_prefix(prefix)?.to_owned(), value.copy()))
        });
        let gan = gan::Gan::default();
        gan.load_weights(&BTreeMap::from_iter(weights)).map(|()| gan).unwrap()
    };
    let (mut gan, expected) = (load_gan("before."), load_gan("after."));
    assert!(compute_max_weight_difference(&gan, &expected) > 1e-2);
    let data = TensorDataset::new((tensors["real"].copy(), tensors["noise"].copy())).unwrap();
    let key = TaskKey::of(&gan);
    let train_on_fixed_noise = |run: &mut Run| {
        run.next_epoch()?;
        while let Some(batch) = run.next_batch()? {
            let (real, noise): &(Tensor, Tensor) = batch.downcast()?;
            run.train_batch_with(key, &*batch, |gan, cx| gan.step(real, noise, cx))?;
        }
        Ok(())
    };
    let mut trainer = create_bare_trainer().accumulate_grad_batches(2);
    let report = trainer
        .fit_with(&mut gan, DataLoader::new(data, 8), |run| run.training(train_on_fixed_noise))
        .unwrap();
    assert_eq!(report.global_step, 6);
    assert!(
        compute_max_weight_difference(&gan, &expected) < 1e-6,
        "{}",
        compute_max_weight_difference(&gan, &expected)
    );
}

#[test]
fn k_fold_models_and_ensemble_are_accurate() {
    let metrics = k_fold::train(create_bare_trainer().max_epochs(8)).unwrap().metrics;
    let folds = [0, 1, 2].map(|fold| metrics[&format!("fold{fold}/val_acc")]);
    assert_eq!(metrics["mean_val_acc"], folds.iter().sum::<f64>() / 3.0);
    assert!(metrics["mean_val_acc"] > 0.93 && metrics["ensemble_acc"] > 0.93, "{metrics:?}");
}

#[test]
fn truncated_bptt_carries_hidden_state_between_chunks() {
    // Without the carried state, 4 of 24 targets are unpredictable and the MSE exceeds 0.16.
    let mse =
        truncated_bptt::train(create_bare_trainer().max_epochs(8)).unwrap().metrics["train_loss"];
    assert!(mse < 0.03, "{mse}");
}

#[test]
fn dqn_converges_to_optimal_start_value() {
    let value = dqn::train(create_bare_trainer().max_epochs(20).limit_train_batches(50))
        .unwrap()
        .metrics["start_value"];
    assert!((value - 0.9f64.powi(4)).abs() < 0.02, "{value}");
}

#[test]
fn staged_fine_tuning_freezes_backbone_then_improves_loss() {
    let directory = create_temp_dir();
    let metrics = staged_fine_tuning::train(create_saving_trainer(&directory).max_epochs(10))
        .unwrap()
        .metrics;
    assert!(metrics["all/val_loss"] < metrics["head/val_loss"] / 2.0, "{metrics:?}");
    let read_batches_tracked = |stage| {
        read_named_checkpoint(&directory, stage).weights["backbone.1.num_batches_tracked"]
            .int64_value(&[])
    };
    assert!(read_batches_tracked("head/best") == 0 && read_batches_tracked("all/best") > 0);
}

#[test]
fn checkpoint_restores_normalization_and_class_names() {
    let directory = create_temp_dir();
    let last = sized_by_data::train(create_saving_trainer(&directory).max_epochs(3))
        .unwrap()
        .last_checkpoint
        .unwrap();
    let model = sized_by_data::Forecaster::load_from_checkpoint(last).unwrap();
    assert_eq!(
        (model.predict_class(&[14.0, 1005.0]), model.predict_class(&[14.0, 1020.0])),
        ("wet", "dry")
    );
}
