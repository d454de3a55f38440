//! The built-in datasets. Each is a [`Source`], and [`Stock`] turns any source into a data module.

mod arrays;
mod digits;
mod idx;
mod image_files;
mod image_folder;
mod leakage;
mod npz;
mod row_history;
mod table;
mod targets;
mod text;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use anyhow::ensure;
use fulmen::cli::{AbsolutePath, FromConfig, Options};
use fulmen::data::{DataInfo, Dataset, Subset};
use fulmen::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

pub use arrays::InputForm;
pub use digits::Digits;
pub use idx::Idx;
pub use image_folder::ImageFolder;
use leakage::{Partition, SampleHashes, TrainingRecord};
pub use npz::Npz;
pub use table::Table;
pub use text::Text;

use crate::error::config_error;
use crate::shapes::{READER_VERSION, Shapes};

/// A dataset of inputs and targets.
pub type Pairs = Arc<dyn Dataset<Batch = (Tensor, Tensor)>>;

/// The options that all built-in data modules share.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Loading {
    /// Samples per batch.
    #[serde(deserialize_with = "deserialize_nonzero")]
    #[schemars(range(min = 1))]
    pub batch_size: usize,
    /// Shuffle the training samples in each epoch.
    pub shuffle: bool,
    /// Drop an epoch's last training batch if it is incomplete.
    pub drop_last: bool,
    /// Threads that prefetch batches. The results do not depend on it.
    #[schemars(extend("x-may-change" = true))]
    pub num_workers: usize,
    /// The fraction of the training samples to validate on, unless the data has its own validation
    /// set. 0 disables validation.
    pub val_fraction: f64,
    /// The seed of the validation split. It is independent of `seed_everything`, so that runs with
    /// different seeds are validated on the same samples.
    pub split_seed: u64,
    /// A file of inputs for `predict`, instead of the test set.
    #[schemars(extend("x-may-change" = true))]
    pub predict_path: Option<AbsolutePath>,
}

fn deserialize_nonzero<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    NonZeroUsize::deserialize(deserializer).map(usize::from)
}

impl Default for Loading {
    fn default() -> Self {
        Self {
            batch_size: 64,
            shuffle: true,
            drop_last: false,
            num_workers: 0,
            val_fraction: 0.1,
            split_seed: 0,
            predict_path: None,
        }
    }
}

/// The datasets that a [`Source`] has read.
#[non_exhaustive]
pub struct Splits {
    /// The input shape and target type from which a model is built.
    pub shapes: Shapes,
    /// The training samples without augmentation. `val_fraction` splits these.
    pub train: Option<Pairs>,
    /// The same samples with augmentation, for training.
    pub augmented: Option<Pairs>,
    /// The source's own validation set.
    pub val: Option<Pairs>,
    /// The test set.
    pub test: Option<Pairs>,
    /// The stages whose dataset is split off the training data, and so changes with it.
    pub held_out: Vec<Stage>,
    /// The inputs to predict instead of the test set. Their targets may be empty.
    pub predict: Option<Pairs>,
    /// The `sample` column of the predictions for those inputs, or empty.
    pub predict_names: Vec<String>,
    /// The shape and scaling of the inputs, if a trained model requires the same.
    pub form: Option<InputForm>,
    /// Messages about the data to print.
    pub notices: Vec<String>,
    row_history: Option<row_history::RowHistory>,
    sample_hashes: Option<SampleHashes>,
    /// Set by [`Stock`] if there are `sample_hashes`.
    record: Option<TrainingRecord>,
    is_val_trained: bool,
}

impl Splits {
    /// Splits without any dataset.
    pub fn new(shapes: Shapes) -> Self {
        Self {
            shapes,
            train: None,
            augmented: None,
            val: None,
            test: None,
            held_out: Vec::new(),
            predict: None,
            predict_names: Vec::new(),
            form: None,
            notices: Vec::new(),
            row_history: None,
            sample_hashes: None,
            record: None,
            is_val_trained: false,
        }
    }

    /// The fingerprint of a stage's samples, if they are split off the training data.
    fn held_out_fingerprint(&self, stage: Stage) -> Option<u64> {
        let dataset = if stage == Stage::Test { &self.test } else { &self.val };
        dataset.as_ref().filter(|_| self.held_out.contains(&stage))?.fingerprint()
    }
}

/// The inputs that a [`Source`] has read for `predict`. A dataset converts into it.
#[non_exhaustive]
pub struct Inputs {
    /// The inputs. Their targets may be empty.
    pub data: Pairs,
    /// The `sample` column of the predictions, or empty.
    pub names: Vec<String>,
    /// Messages about the file to print.
    pub notices: Vec<String>,
}

impl From<Pairs> for Inputs {
    fn from(data: Pairs) -> Self {
        Self { data, names: Vec::new(), notices: Vec::new() }
    }
}

/// The options and the reader of one data format.
pub trait Source: Options {
    /// The `class_path` that selects it in a config.
    const NAME: &'static str;

    /// How to provide a test set, for the error message when there is none.
    const TEST_SET: &'static str = "";

    /// The options that all sources share.
    fn loading(&self) -> &Loading;

    /// Receives the `data_info` of the checkpoint's model, before anything is read.
    fn remember(&mut self, _trained_on: Shapes) {}

    /// Called in each `setup` of the data module, after [`remember`](Self::remember).
    fn setup(&mut self, _cx: &Context) -> Result<()> {
        Ok(())
    }

    /// Reads the data.
    fn read(&self) -> Result<Splits>;

    /// Reads a file of inputs without targets. They must match `form`, that of the training data.
    fn read_inputs(&self, path: &Path, form: Option<&InputForm>) -> Result<Inputs>;
}

/// The data module of a [`Source`]. `shuffle`, `drop_last` and augmentation apply only to training.
pub struct Stock<S> {
    source: S,
    splits: OnceCell<Splits>,
    /// From a checkpoint, so that `predict` needs no training data.
    saved_form: Option<InputForm>,
    /// From a checkpoint: the fingerprints of its held-out splits.
    saved_held_out: Option<BTreeMap<Stage, Option<u64>>>,
    /// From a checkpoint or `init_weights`: the samples that those weights were trained on.
    saved_record: Option<TrainingRecord>,
    /// Whether this module's training samples count as trained on when another set is scored.
    has_trained: bool,
    is_fitting: bool,
}

impl<S: Source> Stock<S> {
    /// A data module that reads `source` in its first `setup`.
    pub fn new(source: S) -> Self {
        Self {
            source,
            splits: OnceCell::new(),
            saved_form: None,
            saved_held_out: None,
            saved_record: None,
            has_trained: false,
            is_fitting: false,
        }
    }

    fn load_splits(&self) -> Result<&Splits> {
        if let Some(splits) = self.splits.get() {
            return Ok(splits);
        }
        let mut splits = self.source.read()?;
        self.split_off_validation(&mut splits)?;
        Ok(self.splits.get_or_init(|| splits))
    }

    /// Also checks that the inputs have the model's form, and that its held-out split is unchanged.
    fn load_evaluation_splits(&self, cx: &Context) -> Result<&Splits> {
        let (splits, stage) = (self.load_splits()?, cx.entry_point());
        let saved = self.saved_held_out.as_ref().and_then(|fingerprints| fingerprints.get(&stage));
        let current = splits.held_out_fingerprint(stage);
        if current.is_some() && saved.is_some_and(|saved| *saved != current) {
            return Err(config_error(format!(
                "the data or its split has changed since training, so the held-out split for \
                 `{stage}` could contain samples that the model was trained on: restore the data \
                 and the options, or pass new samples as a separate validation or test set"
            )));
        }
        if let (Some(form), Some(expected)) = (&splits.form, &self.saved_form) {
            form.check_matches(expected, "the data", "the training data")?;
        }
        Ok(splits)
    }

    /// Rejects a separate validation or test set that repeats training samples.
    fn check_no_overlap(&self, splits: &Splits, stage: Stage) -> Result<()> {
        let record = splits.record.as_ref().filter(|_| self.has_trained);
        let (Some(hashes), Some(record)) =
            (&splits.sample_hashes, record.or(self.saved_record.as_ref()))
        else {
            return Ok(());
        };
        let (name, samples) =
            if stage == Stage::Test { ("test", &hashes.test) } else { ("validation", &hashes.val) };
        let (fraction, is_significant) = record.all_samples().measure_overlap(samples);
        if is_significant || (fraction > 0.0 && *samples == hashes.train) {
            return Err(config_error(format!(
                "{:.0}% of the {name} set's samples are also training samples of this model: \
                 remove them from the {name} set",
                100.0 * fraction
            )));
        }
        Ok(())
    }

    fn split_off_validation(&self, splits: &mut Splits) -> Result<()> {
        let &Loading { val_fraction, split_seed, .. } = self.source.loading();
        let Some(plain) = splits.train.clone() else { return Ok(()) };
        let augmented = splits.augmented.get_or_insert_with(|| plain.clone());
        let sample_count = plain.len();
        let val_count = match splits.val.is_none() && val_fraction > 0.0 {
            true => ((val_fraction * sample_count as f64).round() as usize).max(1),
            false => 0,
        };
        let partition = match &splits.sample_hashes {
            Some(hashes) => {
                let saved = self.saved_record.as_ref();
                let (partition, record) =
                    Partition::continuing(saved, hashes, val_count, split_seed);
                splits.record = Some(record);
                partition
            }
            None => Partition::random(sample_count, val_count, split_seed),
        };
        if val_count == 0 {
            return Ok(());
        }
        ensure!(
            val_count < sample_count,
            "`val_fraction` {val_fraction} leaves none of the {sample_count} samples for training"
        );
        if partition.val.len() < val_count {
            splits.notices.push(format!(
                "Validating on {} samples instead of {val_count}, to exclude those that the \
                 initial weights were trained on.",
                partition.val.len()
            ));
        }
        *augmented = Arc::new(Subset::new(Arc::new(augmented.clone()), partition.train)?);
        splits.val = Some(Arc::new(Subset::new(Arc::new(plain), partition.val)?));
        splits.held_out.push(Stage::Validate);
        splits.is_val_trained = partition.is_val_trained;
        Ok(())
    }

    fn create_loader(&self, dataset: &Pairs) -> DataLoader {
        let loading = self.source.loading();
        DataLoader::new(dataset.clone(), loading.batch_size).num_workers(loading.num_workers)
    }
}

impl<S: Source> FromConfig for Stock<S> {
    type Config = S;

    fn name() -> &'static str {
        S::NAME
    }

    fn from_config(source: S) -> Result<Self> {
        Ok(Self::new(source))
    }
}

const RECORD_KEY: &str = "training_record";
const CONTENT_FINGERPRINT_KEY: &str = "content_fingerprint";

#[fulmen::hooks]
impl<S: Source> DataModule for Stock<S> {
    fn setup(&mut self, stage: Stage, cx: &mut Context) -> Result<()> {
        if let Some(Ok(mut shapes)) = cx.saved_data_info().map(DataInfo::read::<Shapes>) {
            if cx.uses_init_weights() {
                shapes.reader_version = READER_VERSION;
            }
            // Splits that were encoded for another model are read again.
            if self.splits.get().is_some_and(|splits| splits.shapes != shapes) {
                self.splits.take();
            }
            self.source.remember(shapes);
        }
        self.source.setup(cx)?;
        self.is_fitting = stage == Stage::Fit;
        self.has_trained |= self.is_fitting;
        let saved = cx.saved_data_state();
        if saved.contains(RECORD_KEY) {
            self.saved_record = Some(TrainingRecord::from_state(&saved.child(RECORD_KEY))?);
        }
        // Fine-tuning may use another image size than the initial weights were trained on.
        if saved.contains("form") && !self.is_fitting {
            self.saved_form = saved.get("form")?;
        }
        let Loading { val_fraction, predict_path, .. } = self.source.loading();
        if !(0.0..1.0).contains(val_fraction) {
            return Err(config_error(format!(
                "`data.val_fraction` must be in [0, 1), got {val_fraction}"
            )));
        }
        if stage != Stage::Predict || predict_path.is_none() {
            self.load_splits()?.notices.iter().for_each(|notice| cx.notice(notice));
        }
        Ok(())
    }

    fn data_info(&self) -> Result<DataInfo> {
        DataInfo::new(&self.load_splits()?.shapes)
    }

    fn lacks(&self, stage: Stage) -> bool {
        stage == Stage::Validate && self.splits.get().is_some_and(|splits| splits.val.is_none())
    }

    fn train_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
        let dataset = self.load_splits()?.augmented.as_ref();
        let loader = self.create_loader(dataset.context("the data has no training set")?);
        let loading = self.source.loading();
        Ok(loader.shuffle(loading.shuffle).drop_last(loading.drop_last).into())
    }

    fn val_dataloader(&mut self, cx: &mut Context) -> Result<Loaders> {
        let splits = self.load_evaluation_splits(cx)?;
        if splits.is_val_trained {
            return Err(config_error(
                "the initial weights were trained on all of this data, so `val_fraction` cannot \
                 hold out any sample: set it to 0, add new samples, or use the data options of \
                 the run that produced the weights",
            ));
        }
        // A resumed run keeps the validation set that it started with.
        if !(self.is_fitting && self.saved_held_out.is_some()) {
            self.check_no_overlap(splits, Stage::Validate)?;
        }
        Ok(splits.val.as_ref().map(|dataset| self.create_loader(dataset)).into())
    }

    fn test_dataloader(&mut self, cx: &mut Context) -> Result<Loaders> {
        let splits = self.load_evaluation_splits(cx)?;
        let dataset = (splits.test.as_ref())
            .with_context(|| format!("the data has no test set: {}", S::TEST_SET))?;
        self.check_no_overlap(splits, Stage::Test)?;
        Ok(self.create_loader(dataset).into())
    }

    fn predict_dataloader(&mut self, cx: &mut Context) -> Result<Loaders> {
        if let Some(path) = &self.source.loading().predict_path {
            let form = self.saved_form.as_ref().or_else(|| self.splits.get()?.form.as_ref());
            let Inputs { data, names, notices } = self.source.read_inputs(path, form)?;
            cx.name_samples(names);
            notices.into_iter().for_each(|notice| cx.notice(notice));
            return Ok(self.create_loader(&data).into());
        }
        let splits = self.load_evaluation_splits(cx)?;
        cx.name_samples(splits.predict_names.clone());
        let dataset = (splits.predict.as_ref().or(splits.test.as_ref()))
            .context("the data has no test set to predict: pass --data.predict_path")?;
        Ok(self.create_loader(dataset).into())
    }

    fn state_dict(&self) -> Result<State> {
        let (mut state, splits) = (State::new(), self.splits.get());
        state.put("form", &splits.and_then(|splits| splits.form.as_ref()))?;
        let held_out = [Stage::Validate, Stage::Test]
            .into_iter()
            .filter_map(|stage| Some((stage, splits?.held_out_fingerprint(stage))));
        state.put("held_out", &BTreeMap::from_iter(held_out))?;
        let row_history = splits.and_then(|splits| splits.row_history.as_ref());
        row_history.map_or(Ok(()), |history| history.save(&mut state))?;
        if let Some(Splits { sample_hashes: Some(hashes), record: Some(record), .. }) = splits {
            state.put(CONTENT_FINGERPRINT_KEY, &hashes.compute_fingerprint())?;
            state.put_child(RECORD_KEY, record.to_state()?);
        }
        Ok(state)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        self.saved_form = state.get("form")?;
        self.saved_held_out =
            state.contains("held_out").then(|| state.get("held_out")).transpose()?;
        // Without a record, assume that the checkpoint was trained on the configured data.
        self.has_trained |= !state.contains(RECORD_KEY);
        let hashes = self.splits.get().and_then(|splits| splits.sample_hashes.as_ref());
        if let Some(hashes) = hashes.filter(|_| self.is_fitting)
            && state.contains(CONTENT_FINGERPRINT_KEY)
        {
            let (saved, current) =
                (state.get::<u64>(CONTENT_FINGERPRINT_KEY)?, hashes.compute_fingerprint());
            if saved != current {
                return Err(config_error(format!(
                    "this run cannot resume, because the contents of the data have changed: their \
                     fingerprint was {saved:016x} and is now {current:016x}. Restore the data, or \
                     start a new run directory with the checkpoint as `init_weights`"
                )));
            }
        }
        Ok(())
    }
}
