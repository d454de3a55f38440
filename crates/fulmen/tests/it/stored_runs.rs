//! Run directories written by earlier releases. Each format version has a fixture, which must
//! never be modified.

use crate::support::*;
use fulmen::Report;
use fulmen::prelude::*;
use std::fs;
use std::path::Path;

const VERSIONS: &[&str] = &["version-1"];
const FILES: [&str; 3] =
    ["metrics.csv", "checkpoints/last.safetensors", "checkpoints/best.safetensors"];

/// Each fixture is the output of this run with `max_steps(5)`.
fn fit(trainer: Trainer) -> (Toy, Report) {
    let make_adam = |task: &dyn Module, _: &Context| {
        Ok(Optimizers::from(Adam::new(task.parameters(), 0.1))
            .schedule(nn::lr_scheduler::StepLR::new(1, 0.5)))
    };
    let mut trainer =
        trainer.max_epochs(3).optimizers(make_adam).callback(EarlyStopping::new("val_loss"));
    let mut toy = Toy::new();
    let report = trainer
        .fit(
            &mut toy,
            (create_scalar_loader(&[1.0, -2.0, 4.0]).shuffle(true), create_scalar_loader(&[3.0])),
        )
        .unwrap();
    (toy, report)
}

#[test]
fn resume_from_each_format_version_matches_uninterrupted_run() {
    let (uninterrupted, stored) = (create_temp_dir(), create_temp_dir());
    let (expected, _) = fit(create_saving_trainer(&uninterrupted));
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/runs");
    for version in VERSIONS {
        let (fixture, directory) = (fixtures.join(version), stored.path().join(version));
        if !fixture.exists() {
            fit(create_saving_trainer(&fixture).max_steps(5));
            panic!("{version} was generated: commit only {FILES:?} from it");
        }
        fs::create_dir_all(directory.join("checkpoints")).unwrap();
        FILES
            .iter()
            .for_each(|file| assert!(fs::copy(fixture.join(file), directory.join(file)).is_ok()));
        let (toy, report) = fit(create_saving_trainer(&directory));
        assert_eq!(count_notices(&report, "Resuming from step 5"), 1);
        assert!((toy.weight() - expected.weight()).abs() < 1e-6);
        assert_eq!(read_logged_metric(&directory, "x"), read_logged_metric(&uninterrupted, "x"));
        assert_eq!(read_named_checkpoint(&directory, "best").global_step().unwrap(), 3);
    }
}
