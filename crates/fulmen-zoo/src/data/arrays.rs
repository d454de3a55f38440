//! In-memory array datasets. Pixels stay bytes until their batch is fetched.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, bail, ensure};
use fulmen::data::augment::{Augment, augment};
use fulmen::data::table::Goal;
use fulmen::data::{Dataset, Sample};
use fulmen::{Result, Tensor};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};
use zerocopy::IntoBytes;

use super::leakage::SampleHashes;
use super::targets::{Targets, get_trained_task, infer_task};
use super::{Inputs, Pairs, Splits};
use crate::error::config_error;
use crate::formats::{NamedArray, Values, convert_values, idx, npz};
use crate::shapes::{Shapes, Target};

/// The value of white in an 8-bit image.
pub(super) const MAX_PIXEL_VALUE: f32 = 255.0;

/// The inputs of a split, and its targets if it has them.
pub(super) type SplitArrays = (NamedArray, Option<NamedArray>);

/// The shape and scaling of a sample's input. A model gives wrong results on any other form.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputForm {
    shape: Vec<usize>,
    /// Whether the inputs are bytes that are scaled to [0, 1].
    is_scaled: bool,
}

impl InputForm {
    pub(super) fn check_matches(
        &self,
        expected: &Self,
        name: &str,
        expected_name: &str,
    ) -> Result<()> {
        let squeeze = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&n| n != 1));
        let (shape, expected_shape) = (&self.shape, &expected.shape);
        ensure!(
            squeeze(shape) == squeeze(expected_shape),
            "the samples of {name} have the shape {shape:?}, but those of {expected_name} have \
             {expected_shape:?}"
        );
        ensure!(
            self.is_scaled == expected.is_scaled,
            "only one of {name} and {expected_name} holds uint8 pixels, which are scaled: use the \
             same dtype for both"
        );
        Ok(())
    }
}

/// How the arrays of a source are interpreted.
pub(super) struct ArrayOptions<'a> {
    /// The divisor of `uint8` images.
    pub max_pixel_value: f32,
    pub augmentations: &'a [Augment],
    pub task: Option<Goal>,
    pub trained_on: Option<&'a Shapes>,
}

impl ArrayOptions<'_> {
    /// Validates the training, validation and test arrays, and makes datasets of them.
    pub fn build_splits(&self, arrays: [Option<SplitArrays>; 3]) -> Result<Splits> {
        let targets: Vec<_> = arrays.iter().flatten().filter_map(|(_, y)| y.as_ref()).collect();
        let has_integer_targets = targets.first().is_some_and(|y| !y.array.values.is_float());
        let known_task = self.task.or(self.trained_on.map(get_trained_task));
        let task = known_task.map_or_else(|| infer_task(&targets), Ok)?;
        let [train, val, test] = arrays.map(|split| {
            split.map(|split| Samples::new(split, self.max_pixel_value, task)).transpose()
        });
        let mut splits = [train?, val?, test?];

        let mut present = splits.iter_mut().flatten();
        let first = present.next().context("the data has no samples")?;
        let targets =
            first.targets.as_ref().with_context(|| format!("{} has no targets", first.name))?;
        let mut shapes = Shapes::new(first.input_shape().collect(), targets.target());
        for other in present {
            other.conform_to(&first.form(), &first.name)?;
            match (&mut shapes.target, other.targets.as_ref().map(Targets::target)) {
                (Target::Classes(count), Some(Target::Classes(other))) => {
                    *count = other.max(*count)
                }
                (expected, Some(target)) if *expected != target => bail!(
                    "the targets of {} are {expected}, but those of {} are {target}",
                    first.name,
                    other.name
                ),
                _ => {}
            }
        }
        match self.trained_on {
            Some(trained_on) => adopt_trained_targets(&mut shapes, trained_on)?,
            None => shapes.target_scales = targets.fit_scales(has_integer_targets),
        }
        if !self.augmentations.is_empty() {
            shapes.image_shape("`augment`")?;
        }
        let notice = (self.task.is_none() && targets.resemble_classes()).then(|| {
            "The targets are floats, so this is a regression. If they are class indices, pass \
             --data.task classification."
                .to_owned()
        });
        let form = Some(first.form());

        let is_standardised = !shapes.target_scales.is_empty();
        splits.iter_mut().flatten().filter(|_| is_standardised).for_each(Samples::keep_doubles);
        let [train, val, test] = splits
            .each_ref()
            .map(|split| split.as_ref().map_or_else(Vec::new, Samples::hash_inputs));
        let sample_hashes = Some(SampleHashes { train, val, test, train_chunks: None });
        let [train, val, test] = splits.map(|samples| samples.map(Arc::new));
        let to_dataset = |samples: &Option<Arc<Samples>>, augmentations: &[Augment]| {
            let (samples, augmentations) = (samples.clone()?, augmentations.to_vec());
            Some(Arc::new(ArrayDataset { samples, augmentations }) as Pairs)
        };
        let labelled_test = test.clone().filter(|test| test.targets.is_some());
        Ok(Splits {
            train: to_dataset(&train, &[]),
            augmented: to_dataset(&train, self.augmentations),
            val: to_dataset(&val, &[]),
            test: to_dataset(&labelled_test, &[]),
            predict: to_dataset(&test, &[]),
            form,
            notices: Vec::from_iter(notice),
            sample_hashes,
            ..Splits::new(shapes)
        })
    }
}

/// Keeps the class count or the target scaling that the checkpoint's model was trained with.
fn adopt_trained_targets(shapes: &mut Shapes, trained_on: &Shapes) -> Result<()> {
    match (shapes.target, trained_on.target) {
        (Target::Classes(count), Target::Classes(trained)) if count > trained => {
            return Err(config_error(format!(
                "the data has the class index {}, but the model was trained on {trained} classes",
                count - 1
            )));
        }
        (Target::Classes(_), Target::Classes(_)) | (Target::Values(1), Target::Scaled { .. }) => {}
        (target, trained) if target != trained => {
            return Err(config_error(format!(
                "the data's targets are {target}, but the model was trained on {trained}"
            )));
        }
        _ => {}
    }
    shapes.target = trained_on.target;
    shapes.target_scales.clone_from(&trained_on.target_scales);
    Ok(())
}

/// Makes a dataset of inputs without targets, which must match `form`.
pub(super) fn build_inputs(
    array: NamedArray,
    max_pixel_value: f32,
    form: Option<&InputForm>,
) -> Result<Inputs> {
    let mut samples = Samples::new((array, None), max_pixel_value, Goal::Regression)?;
    form.map_or(Ok(()), |form| samples.conform_to(form, "the training data"))?;
    let dataset = ArrayDataset { samples: Arc::new(samples), augmentations: Vec::new() };
    Ok(Inputs::from(Arc::new(dataset) as Pairs))
}

/// Reads an `.npy`, `.npz` or IDX file of inputs without targets.
pub(super) fn read_input_array(path: &Path) -> Result<NamedArray> {
    let array = match path.extension().and_then(OsStr::to_str) {
        Some("npy") => npz::read_npy(path)?,
        Some("npz") => {
            let mut archive = npz::Archive::open(path)?;
            let names = archive.array_names();
            let standard_name = ["x", "x_test"].into_iter().find(|x| names.iter().any(|n| n == x));
            let only_name = names.first().filter(|_| names.len() == 1).map(String::as_str);
            let name = standard_name.or(only_name).with_context(|| {
                format!("{} needs an array `x`, but has {names:?}", path.display())
            })?;
            archive.read_array(name, npz::Precision::Single)?
        }
        _ => idx::read_array(path)?,
    };
    Ok(NamedArray { name: path.display().to_string(), array })
}

enum InputValues {
    Bytes { values: Vec<u8>, divisor: f32 },
    Floats(Vec<f32>),
}

struct Samples {
    name: String,
    len: usize,
    /// The shape of one sample's input.
    shape: Vec<usize>,
    inputs: InputValues,
    targets: Option<Targets>,
    has_double_targets: bool,
    fingerprint: u64,
}

impl Samples {
    fn new((x, y): SplitArrays, max_pixel_value: f32, task: Goal) -> Result<Self> {
        let NamedArray { name, array } = x;
        let Some((&len, shape)) = array.shape.split_first().filter(|_| !array.shape.contains(&0))
        else {
            bail!("{name} is empty: its shape is {:?}", array.shape);
        };
        let shape = if shape.is_empty() { vec![1] } else { shape.to_vec() };
        let mut hasher = Xxh3::new();
        array.values.hash_into(&mut hasher);
        if let Some(y) = &y {
            let count = y.array.shape.first().copied().unwrap_or(0);
            ensure!(count == len, "{} has {count} targets, but {name} has {len} samples", y.name);
            y.array.values.hash_into(&mut hasher);
        }
        let floats = match array.values {
            Values::Bytes(values) => {
                let divisor = if shape.len() > 1 { max_pixel_value } else { 1.0 };
                Ok(InputValues::Bytes { values, divisor })
            }
            Values::Integers(values) => {
                convert_values(&values, |v| v as f32).map(InputValues::Floats)
            }
            Values::Doubles(values) => {
                convert_values(&values, |v| v as f32).map(InputValues::Floats)
            }
            Values::Floats(values) => Ok(InputValues::Floats(values)),
        };
        let inputs = floats.with_context(|| format!("cannot convert {name} to float32"))?;
        if let InputValues::Floats(values) = &inputs
            && let Some(index) = values.iter().position(|value| !value.is_finite())
        {
            let (value, row) = (values[index], index / (values.len() / len));
            bail!(
                "{name} has {value} (as float32) in row {row}: remove the row or impute the value"
            );
        }
        let targets = y.map(|y| Targets::new(y, task)).transpose()?;
        let fingerprint = hasher.digest();
        Ok(Self { name, len, shape, inputs, targets, has_double_targets: false, fingerprint })
    }

    fn input_shape(&self) -> impl Iterator<Item = i64> {
        self.shape.iter().map(|&size| size as i64)
    }

    fn form(&self) -> InputForm {
        let is_scaled = matches!(self.inputs, InputValues::Bytes { divisor, .. } if divisor != 1.0);
        InputForm { shape: self.shape.clone(), is_scaled }
    }

    fn conform_to(&mut self, form: &InputForm, form_name: &str) -> Result<()> {
        self.form().check_matches(form, &self.name, form_name)?;
        self.shape.clone_from(&form.shape);
        Ok(())
    }

    /// Makes batches, and the fingerprint, use the targets at float64 precision.
    fn keep_doubles(&mut self) {
        let mut hasher = Xxh3::with_seed(self.fingerprint);
        self.targets.iter().for_each(|targets| targets.hash_doubles_into(&mut hasher));
        (self.has_double_targets, self.fingerprint) = (true, hasher.digest());
    }

    fn hash_inputs(&self) -> Vec<u64> {
        let bytes = match &self.inputs {
            InputValues::Bytes { values, .. } => &values[..],
            InputValues::Floats(values) => values.as_bytes(),
        };
        bytes.chunks_exact(bytes.len() / self.len).map(xxh3_64).collect()
    }
}

struct ArrayDataset {
    samples: Arc<Samples>,
    augmentations: Vec<Augment>,
}

impl ArrayDataset {
    fn gather_inputs<T: Copy + Default>(&self, values: &[T], batch: &[Sample]) -> Vec<T> {
        let width = values.len() / self.samples.len;
        let image_size = self.samples.shape.last_chunk().filter(|_| !self.augmentations.is_empty());
        let mut rows = Vec::with_capacity(batch.len() * width);
        for (row, sample) in batch.iter().enumerate() {
            rows.extend_from_slice(&values[sample.index * width..][..width]);
            if let Some(&size) = image_size {
                augment(&self.augmentations, &mut rows[row * width..], size, sample.seed);
            }
        }
        rows
    }
}

impl Dataset for ArrayDataset {
    type Batch = (Tensor, Tensor);

    fn len(&self) -> usize {
        self.samples.len
    }

    fn fetch(&self, batch: &[Sample]) -> Result<Self::Batch> {
        let x = match &self.samples.inputs {
            InputValues::Bytes { values, divisor } => {
                let bytes = self.gather_inputs(values, batch);
                bytes.iter().map(|&byte| f32::from(byte) / divisor).collect()
            }
            InputValues::Floats(values) => self.gather_inputs(values, batch),
        };
        let row_count = batch.len() as i64;
        let shape: Vec<i64> = [row_count].into_iter().chain(self.samples.input_shape()).collect();
        let rows = batch.iter().map(|sample| sample.index);
        let y = match &self.samples.targets {
            Some(targets) => targets.gather(rows, self.samples.has_double_targets),
            None => Tensor::from_slice::<f32>(&[]).view([row_count, 0]),
        };
        Ok((Tensor::from_slice(&x).view(shape.as_slice()), y))
    }

    fn fingerprint(&self) -> Option<u64> {
        Some(self.samples.fingerprint)
    }
}
