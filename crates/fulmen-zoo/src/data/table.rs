//! The `Table` data source: a CSV or Parquet table with one target column.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::ensure;
use fulmen::cli::AbsolutePath;
use fulmen::data::table::{ColumnRoles, Format, Frame, Rows, Schema};
use fulmen::data::{Subset, permutation};
use fulmen::{Context, Result, Stage};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::row_history::{RowHistory, RowSet, compute_digest};
use super::{InputForm, Inputs, Loading, Source, Splits};
use crate::error::config_error;
use crate::shapes::{Shapes, Target};

/// A CSV or Parquet table in which one column is predicted from the others. Numbers are
/// standardized and categories are one-hot encoded, both fitted on the training rows.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Table {
    /// A CSV file, optionally gzipped, a Parquet file or a directory of Parquet files.
    #[schemars(extend("x-may-change" = true))]
    pub path: AbsolutePath,
    /// The role and type of each column.
    #[serde(flatten)]
    pub columns: ColumnRoles,
    /// A table to validate on, instead of `val_fraction`.
    #[serde(default)]
    #[schemars(extend("x-may-change" = true))]
    pub val_path: Option<AbsolutePath>,
    /// A table to test on.
    #[serde(default)]
    #[schemars(extend("x-may-change" = true))]
    pub test_path: Option<AbsolutePath>,
    /// The fraction of the rows to hold out as the test set.
    #[serde(default)]
    pub test_fraction: f64,
    /// Accept validation or test data that may contain rows the model was trained on.
    #[serde(default)]
    #[schemars(extend("x-may-change" = true))]
    pub allow_trained_rows: bool,
    /// Parsing options for all tables.
    #[serde(flatten)]
    pub format: Format,
    /// Batching and validation.
    #[serde(flatten)]
    pub loading: Loading,
    #[serde(skip)]
    saved: SavedRun,
}

/// What is known about the training of the model that this data is read for.
#[derive(Clone, Debug, Default)]
struct SavedRun {
    schema: Option<Schema>,
    row_history: Option<RowHistory>,
    /// Checkpoints of fulmen 0.1.0 have no row history, only fingerprints of the held-out sets.
    legacy_fingerprints: Option<BTreeMap<Stage, Option<u64>>>,
    is_init_weights: bool,
    stage: Option<Stage>,
}

impl SavedRun {
    /// Whether a run of fulmen 0.1.0 is resumed or evaluated, so its rows and split must not change.
    fn is_legacy_run(&self) -> bool {
        self.legacy_fingerprints.is_some() && !self.is_init_weights
    }

    /// The history of the run that is resumed or evaluated.
    fn get_own_history(&self) -> Option<&RowHistory> {
        self.row_history.as_ref().filter(|_| !self.is_init_weights)
    }

    fn get_inherited_rows(&self) -> RowSet {
        match &self.row_history {
            Some(history) if self.is_init_weights => history.trained.clone(),
            Some(history) => history.inherited.clone(),
            None => RowSet::default(),
        }
    }
}

impl Table {
    /// Predicts the column `target` of the table at `path`, with the default options.
    pub fn new(path: impl AsRef<Path>, target: impl Into<String>) -> Result<Self> {
        Ok(Self {
            path: AbsolutePath::new(path)?,
            columns: ColumnRoles::new(target),
            val_path: None,
            test_path: None,
            test_fraction: 0.0,
            allow_trained_rows: false,
            format: Format::default(),
            loading: Loading::default(),
            saved: SavedRun::default(),
        })
    }

    fn read_labelled_rows(&self, path: &Path, legacy_rules: bool) -> Result<Frame> {
        let (target, mut format) = (&self.columns.target, self.format.clone());
        format.legacy_rules |= legacy_rules;
        let mut frame = Frame::read(path, &format, &[target])?;
        frame.drop_rows_without(target)?;
        Ok(frame)
    }

    /// Splits the shuffled indices `order` into sorted training, validation and test indices. Rows
    /// for which `is_trained` is set are never held out.
    fn split_rows(&self, order: &[usize], is_trained: &[bool]) -> Result<[Vec<usize>; 3]> {
        let row_count = order.len();
        let val_fraction = if self.val_path.is_some() { 0.0 } else { self.loading.val_fraction };
        let [val_count, test_count] = [val_fraction, self.test_fraction].map(|fraction| {
            ((fraction * row_count as f64).round() as usize).max(usize::from(fraction > 0.0))
        });
        let requested_count = val_count + test_count;
        ensure!(
            requested_count < row_count,
            "`val_fraction` {val_fraction} and `test_fraction` {} leave none of the {row_count} \
             rows for training",
            self.test_fraction
        );
        let (mut train, mut untrained): (Vec<usize>, Vec<usize>) =
            order.iter().copied().partition(|row| is_trained[*row]);
        train.extend(untrained.drain(requested_count.min(untrained.len())..));
        let val = untrained.split_off(test_count * untrained.len() / requested_count.max(1));
        let test = untrained;
        ensure!(
            val.is_empty() == (val_count == 0) && test.is_empty() == (test_count == 0),
            "the model in `init_weights` was trained on {} of the {row_count} rows of {}, which \
             leaves too few to hold out: use `val_path` and `test_path` instead of `val_fraction` \
             and `test_fraction`",
            train.len(),
            self.path.display()
        );
        let mut splits = [train, val, test];
        splits.iter_mut().for_each(|rows| rows.sort_unstable());
        Ok(splits)
    }

    fn read_training_file(&self) -> Result<(Schema, Splits)> {
        let mut frame = self.read_labelled_rows(&self.path, self.saved.is_legacy_run())?;
        let order = permutation(frame.row_count(), self.loading.split_seed);
        let mut is_trained = vec![false; order.len()];
        let mut indices = self.split_rows(&order, &is_trained)?;
        let schema = match &self.saved.schema {
            Some(schema) => schema.clone(),
            None => Schema::fit(&mut frame, &self.columns, &indices[0])?,
        };
        if self.saved.is_init_weights && self.saved.schema.is_some() {
            schema.check_reuse(&mut frame, &self.columns)?;
        }
        let (samples, mut splits) = (schema.samples(&frame)?, Splits::new(create_shapes(&schema)));
        splits.notices = frame.notes().to_vec();
        if self.saved.is_init_weights {
            splits.notices.extend_from_slice(samples.notes());
        }

        let (hashes, inherited) = (samples.hash_rows(), self.saved.get_inherited_rows());
        if inherited.overlaps(&hashes) {
            is_trained = inherited.mark_rows(&hashes, &order);
            indices = self.split_rows(&order, &is_trained)?;
            splits.notices.push(format!(
                "Rows that `init_weights` was trained on stay in the training set. The split is \
                 {} training, {} validation and {} test rows.",
                indices[0].len(),
                indices[1].len(),
                indices[2].len()
            ));
        }
        let new_rows = indices[0].iter().filter(|row| !is_trained[**row]);
        let trained = inherited.with_rows(new_rows.map(|row| hashes[*row]));
        splits.row_history =
            Some(RowHistory { inherited, trained, file_digest: compute_digest(&hashes) });

        let samples = Arc::new(samples);
        for (split, rows) in
            [&mut splits.train, &mut splits.val, &mut splits.test].into_iter().zip(indices)
        {
            if !rows.is_empty() {
                *split = Some(Arc::new(Subset::new(samples.clone(), rows)?));
            }
        }
        splits.held_out = vec![Stage::Validate, Stage::Test];
        Ok((schema, splits))
    }

    /// Fails if the table given as `option` repeats the training file or rows that were trained on.
    fn check_held_out(
        &self,
        option: &str,
        frame: &Frame,
        rows: &Rows,
        history: &RowHistory,
    ) -> Result<()> {
        let hashes = rows.hash_rows();
        let is_leaky =
            compute_digest(&hashes) == history.file_digest || history.trained.overlaps(&hashes);
        if !is_leaky || self.allow_trained_rows {
            return Ok(());
        }
        let trained_rows = hashes.iter().zip(frame.places());
        let mut trained_rows = trained_rows.filter(|(hash, _)| history.trained.contains(**hash));
        Err(config_error(format!(
            "{} of the {} rows of `{option}` are training rows, the first at line or row {}: \
             remove them, or set `allow_trained_rows` to score them anyway",
            trained_rows.clone().count(),
            hashes.len(),
            trained_rows.next().map_or(1, |(_, number)| *number)
        )))
    }

    /// Without a row history, a held-out set is known to be untrained only if it is unchanged.
    fn check_legacy_init_weights(&self, splits: &Splits) -> Result<()> {
        let Some(saved) = &self.saved.legacy_fingerprints else { return Ok(()) };
        let has_changed = |stage: &Stage| {
            let fingerprint = splits.held_out_fingerprint(*stage);
            fingerprint.is_some() && fingerprint != saved.get(stage).copied().flatten()
        };
        if self.saved.is_init_weights
            && !self.allow_trained_rows
            && splits.held_out.iter().any(has_changed)
        {
            return Err(config_error(
                "`init_weights` does not record its training rows, and the table or its split has \
                 changed: use `val_path` and `test_path` instead of `val_fraction` and \
                 `test_fraction`, or set `allow_trained_rows` if all rows are new",
            ));
        }
        Ok(())
    }
}

fn create_shapes(schema: &Schema) -> Shapes {
    let classes = Target::Classes(schema.class_names().len() as i64);
    let target = schema.target_scale().map_or(classes, |(mean, std)| Target::Scaled { mean, std });
    let mut shapes = Shapes::new(vec![schema.width() as i64], target);
    (shapes.class_names, shapes.table) = (schema.class_names().to_vec(), Some(schema.clone()));
    shapes
}

impl Source for Table {
    const NAME: &'static str = "Table";
    const TEST_SET: &'static str = "give --data.test_path, or train with --data.test_fraction";

    fn loading(&self) -> &Loading {
        &self.loading
    }

    fn remember(&mut self, trained_on: Shapes) {
        self.saved.schema = trained_on.table;
    }

    fn setup(&mut self, cx: &Context) -> Result<()> {
        let (saved, state) = (&mut self.saved, cx.saved_data_state());
        (saved.stage, saved.is_init_weights) = (Some(cx.entry_point()), cx.uses_init_weights());
        saved.row_history = RowHistory::load(state)?;
        let is_legacy = saved.schema.is_some() && saved.row_history.is_none();
        saved.legacy_fingerprints = state.get("held_out").ok().filter(|_| is_legacy);
        Ok(())
    }

    fn read(&self) -> Result<Splits> {
        if !(0.0..1.0).contains(&self.test_fraction) {
            return Err(config_error(format!(
                "`test_fraction` must be at least 0 and below 1, got {}",
                self.test_fraction
            )));
        }
        let has_other_files = self.val_path.is_some() || self.test_path.is_some();
        let (schema, mut splits) = match &self.saved.schema {
            Some(schema) if has_other_files && !self.path.exists() => {
                let mut splits = Splits::new(create_shapes(schema));
                splits.row_history = self.saved.row_history.clone();
                let path = self.path.display();
                splits.notices.push(format!("{path} does not exist, so its rows are not used."));
                (schema.clone(), splits)
            }
            _ => self.read_training_file()?,
        };
        if let Some(history) = self.saved.get_own_history() {
            splits.row_history = Some(history.clone());
        }
        for (stage, option, split, path) in [
            (Stage::Validate, "val_path", &mut splits.val, &self.val_path),
            (Stage::Test, "test_path", &mut splits.test, &self.test_path),
        ] {
            let Some(path) = path else { continue };
            let legacy_rules = self.saved.is_legacy_run() && self.saved.stage != Some(stage);
            let frame = self.read_labelled_rows(path, legacy_rules)?;
            let rows = schema.samples(&frame)?;
            let is_scored = !legacy_rules && self.saved.stage != Some(Stage::Predict);
            if let Some(history) = splits.row_history.as_ref().filter(|_| is_scored) {
                self.check_held_out(option, &frame, &rows, history)?;
            }
            splits.notices.extend(frame.notes().iter().chain(rows.notes()).cloned());
            splits.held_out.retain(|held_out| *held_out != stage);
            *split = Some(Arc::new(rows));
        }
        self.check_legacy_init_weights(&splits)?;
        // The absence of a history identifies the later checkpoints of a legacy run.
        splits.row_history.take_if(|_| self.saved.is_legacy_run());
        Ok(splits)
    }

    fn read_inputs(&self, path: &Path, _: Option<&InputForm>) -> Result<Inputs> {
        let schema = match &self.saved.schema {
            Some(schema) => schema.clone(),
            None => self.read_training_file()?.0,
        };
        let frame = Frame::read(path, &self.format, &schema.input_names())?;
        let rows = schema.inputs(&frame)?;
        Ok(Inputs {
            // Skipped rows shift the indices, so each prediction is named by its line number.
            names: frame.places().iter().map(usize::to_string).collect(),
            notices: [frame.notes(), rows.notes()].concat(),
            data: Arc::new(rows),
        })
    }
}
