//! Metrics, compared with scikit-learn's values from `oracles/metric_fixtures.py`.

use crate::support::*;
use fulmen::Metrics;
use fulmen::metrics::{self, Average, Score};
use fulmen::prelude::*;
use proptest::prelude::*;
use serde::Deserialize;
use std::sync::LazyLock;

#[derive(Deserialize)]
struct Fixture {
    logits: Vec<Vec<f64>>,
    labels: Vec<i64>,
    tied: Vec<f64>,
    values: Vec<Vec<f64>>,
    estimates: Vec<Vec<f64>>,
    confusion: Vec<Vec<u64>>,
    expected: Metrics,
}

static FIXTURE: LazyLock<Fixture> =
    LazyLock::new(|| serde_json::from_str(include_str!("../fixtures/metrics.json")).unwrap());

/// Computes every metric on the fixture rows whose indices are in `rows`.
fn compute_scores(rows: &Tensor) -> Result<Vec<(String, Score)>> {
    let select_rows = |column: Tensor| column.index_select(0, rows);
    let [logits, values, estimates] = [&FIXTURE.logits, &FIXTURE.values, &FIXTURE.estimates]
        .map(|column| select_rows(Tensor::from_slice2(column)));
    let (labels, tied) = (
        select_rows(Tensor::from_slice(&FIXTURE.labels)),
        select_rows(Tensor::from_slice(&FIXTURE.tied)),
    );
    let binary_labels = labels.eq(0).to_kind(Kind::Float);
    let mut scores = vec![
        ("accuracy", metrics::accuracy(&logits, &labels)?),
        ("top_2", metrics::top_k_accuracy(&logits, &labels, 2)?),
        ("auroc", metrics::auroc(&logits, &labels)?),
        ("binary_auroc", metrics::auroc(&tied.unsqueeze(1), &binary_labels)?),
        ("perplexity", metrics::perplexity(&logits, &labels)?),
        ("mae", metrics::mae(&estimates, &values)?),
        ("mse", metrics::mse(&estimates, &values)?),
        ("rmse", metrics::rmse(&estimates, &values)?),
        ("r2", metrics::r2(&estimates, &values)?),
        ("r2_of_one", metrics::r2(&estimates.narrow(1, 0, 1), &values.select(1, 0))?),
        ("confusion", metrics::confusion_matrix(&logits, &labels)?),
    ]
    .into_iter()
    .map(|(name, score)| (name.to_owned(), score))
    .collect::<Vec<_>>();
    let averages = [
        ("macro", Average::Macro),
        ("weighted", Average::Weighted),
        ("micro", Average::Micro),
        ("class", Average::Class(2)),
    ];
    for (name, metric) in ["precision", "recall", "f1"].into_iter().zip([
        metrics::precision,
        metrics::recall,
        metrics::f1,
    ]) {
        for (average_name, average) in averages {
            scores.push((format!("{name}_{average_name}"), metric(&logits, &labels, average)?));
        }
        scores.push((
            format!("{name}_binary"),
            metric(&tied.gt(0.0), &binary_labels, Average::Binary)?,
        ));
    }
    Ok(scores)
}

#[track_caller]
fn assert_matches_scikit_learn(actual: &Metrics) {
    assert_eq!(FIXTURE.expected.len(), 25);
    for (name, expected) in &FIXTURE.expected {
        assert!(
            (actual[name] - expected).abs() < 1e-6,
            "{name}: expected {expected}, got {}",
            actual[name]
        );
    }
}

define_toy_task!(Scorer with {
    fn training_step(&mut self, rows: &Tensor, cx: &mut TrainContext) -> Result<Outcome> {
        self.validation_step(rows, cx)?;
        Ok(self.loss(rows).into())
    }

    fn validation_step(&mut self, rows: &Tensor, cx: &mut Context) -> Result<()> {
        let rows = rows.to_kind(Kind::Int64);
        compute_scores(&rows)?.into_iter().for_each(|(name, score)| drop(cx.log(&name, score)));
        Ok(())
    }

    fn on_validation_epoch_end(&mut self, cx: &mut Context) -> Result<()> {
        if !cx.is_sanity_check() {
            assert_matches_scikit_learn(&cx.metrics());
            assert_eq!(cx.confusion_matrix("confusion").unwrap().rows(), FIXTURE.confusion);
        }
        Ok(())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(self.create_sgd())
    }
});

fn make_index_loader(batch_size: usize) -> DataLoader {
    let indices = Tensor::arange(FIXTURE.labels.len() as i64, (Kind::Float, Device::Cpu));
    DataLoader::new(TensorDataset::new(indices).unwrap(), batch_size)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn merged_scores_match_scikit_learn_for_any_batch_split(seed: u64, split_indices in prop::collection::btree_set(0..=41i64, 0..6)) {
        let order: Vec<i64> = fulmen::data::permutation(41, seed).into_iter().map(|row| row as i64).collect();
        let batches = Tensor::from_slice(&order).tensor_split_indices(Vec::from_iter(split_indices), 0);
        let mut merged = compute_scores(&batches[0]).unwrap();
        for batch in &batches[1..] {
            for ((_, total), (_, batch_score)) in merged.iter_mut().zip(compute_scores(batch).unwrap()) {
                total.merge(batch_score).unwrap();
            }
        }
        assert_matches_scikit_learn(&merged.into_iter().map(|(name, score)| (name, score.value())).collect());
    }
}

#[test]
fn validation_matches_scikit_learn_after_sanity_check_and_on_multiple_ranks() {
    let mut trainer = create_bare_trainer().num_sanity_val_steps(2).max_epochs(2);
    trainer.fit(&mut Scorer::new(), (create_scalar_loader(&[0.0]), make_index_loader(8))).unwrap();
    let report = create_bare_trainer()
        .devices(3)
        .validate(&mut Scorer::new(), make_index_loader(8))
        .unwrap();
    assert_matches_scikit_learn(&report.metrics);
}

#[test]
fn training_epoch_scores_resume_exactly_at_every_step() {
    let mut last_metrics = None;
    fulmen::testing::check_resume(|trainer| {
        let report =
            trainer.max_epochs(2).fit(&mut Scorer::new(), make_index_loader(16).shuffle(true))?;
        last_metrics = Some(report.metrics.clone());
        Ok(report)
    })
    .unwrap();
    assert_matches_scikit_learn(&last_metrics.unwrap());
}

#[test]
fn confusion_matrix_is_written_to_run_directory_as_csv() {
    let directory = tempfile::tempdir().unwrap();
    let mut trainer =
        Trainer::new().run_dir(directory.path()).enable_progress_bar(false).max_epochs(1);
    trainer.fit(&mut Scorer::new(), make_index_loader(8)).unwrap();
    let mut tables =
        glob::glob(&format!("{}/**/confusion/*.csv", directory.path().display())).unwrap();
    let table = std::fs::read_to_string(tables.next().unwrap().unwrap()).unwrap();
    let expected_first_row =
        FIXTURE.confusion[0].iter().fold("0".to_owned(), |row, count| format!("{row},{count}"));
    assert!(
        table.starts_with("target,predicted 0,")
            && table.lines().nth(1) == Some(&expected_first_row),
        "{table}"
    );
}

#[test]
fn ignored_targets_are_excluded_for_logits_of_any_rank() {
    // [batch, classes, time]: the predictions are 0, 1 and 1.
    let logits = Tensor::from_slice2(&[[1f32, 0.0, 0.0], [0.0, 1.0, 1.0]]).unsqueeze(0);
    let targets = Tensor::from_slice2(&[[0i64, -100, 0]]);
    assert_eq!(metrics::accuracy(&logits, &targets).unwrap().value(), 0.5);
    assert_eq!(metrics::accuracy(&logits.argmax(1, false), &targets).unwrap().value(), 0.5);
    let loss = nn::functional::cross_entropy(&logits, &targets).double_value(&[]);
    assert!((metrics::perplexity(&logits, &targets).unwrap().value() - loss.exp()).abs() < 1e-6);
}

#[test]
fn nan_prediction_propagates_to_score() {
    let (logits, y) =
        (Tensor::from_slice2(&[[f32::NAN, 0.0], [0.0, 1.0]]), Tensor::from_slice(&[0i64, 1]));
    let scores = [
        metrics::accuracy(&logits, &y),
        metrics::top_k_accuracy(&logits, &y, 1),
        metrics::f1(&logits, &y, Average::Macro),
        metrics::auroc(&logits, &y),
        metrics::r2(&logits.select(1, 0), &y.ones_like()),
    ];
    assert!(scores.into_iter().all(|score| score.unwrap().value().is_nan()));
}

#[test]
fn ambiguous_inputs_are_rejected() {
    let zeros = |shape: &[i64]| Tensor::zeros(shape, (Kind::Float, Device::Cpu));
    let y = Tensor::from_slice(&[0i64, 2]);
    assert_fails(metrics::accuracy(&zeros(&[2]), &y), &["logits.gt(0.0)"]);
    assert_fails(metrics::accuracy(&zeros(&[2, 3, 5]), &zeros(&[2, 3])), &["flatten(0, 1)"]);
    assert_fails(
        metrics::accuracy(&zeros(&[2, 2]), &y),
        &["target 2 is out of range", "2 classes"],
    );
    assert_fails(metrics::auroc(&zeros(&[2]), &y), &["target 2 is out of range"]);
    assert_fails(metrics::f1(&zeros(&[2, 3]), &y, Average::Binary), &["Macro"]);
    assert_fails(metrics::mae(&zeros(&[2, 3]), &y), &["do not match"]);
    let mut mae = metrics::mae(&y, &y).unwrap();
    assert_fails(mae.merge(metrics::rmse(&y, &y).unwrap()), &["log them under different names"]);
}
