//! Image files, in one directory per class.

use std::collections::BTreeSet;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, ensure};
use fulmen::cli::AbsolutePath;
use fulmen::data::augment::{Augment, augment};
use fulmen::data::images::{read_image, read_image_at_full_depth};
use fulmen::data::{Dataset, Sample, transforms};
use fulmen::rand::RngExt;
use fulmen::tch::kind::Element;
use fulmen::{Kind, Result, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::image_files::{ImageFiles, contains_images, list_subdirectories};
use super::leakage::SampleHashes;
use super::{InputForm, Inputs, Loading, Pairs, Source, Splits};
use crate::error::config_error;
use crate::shapes::{Preparation, Shapes, Target, get_reader_version};

/// The directory names of the training, validation and test sets.
const SPLIT_NAMES: [&[&str]; 3] =
    [&["train", "training"], &["val", "valid", "validation"], &["test", "testing"]];
const SPLIT_HINT: &str = "name the splits train, val and test, with a directory per class in each";
const MAX_PRINTED_CLASSES: usize = 20;

/// Image files in one directory per class. Each is decoded when its batch is fetched, resized,
/// cropped to a square and normalised.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ImageFolder {
    /// The directory with one subdirectory per class, or with train/ and optionally val/ and test/.
    #[schemars(extend("x-may-change" = true))]
    pub path: AbsolutePath,
    /// Confirms that a class directory may group all its images in several subdirectories.
    #[serde(default)]
    #[schemars(extend("x-may-change" = true))]
    pub nested_classes: bool,
    /// The side length of the model's square input, in pixels.
    #[serde(default = "default_size")]
    pub size: NonZeroU16,
    /// The crop and the normalisation.
    #[serde(flatten)]
    pub preparation: Preparation,
    /// Train on a random crop with at least this fraction of the area, instead of the center crop.
    #[serde(default)]
    pub random_resized_crop: Option<f64>,
    /// Augmentations of the training images after the crop, such as `[flip]`.
    #[serde(default)]
    pub augment: Vec<Augment>,
    /// Batching and validation.
    #[serde(flatten)]
    pub loading: Loading,
    /// The `data_info` of the checkpoint's model, if that was trained on image files.
    #[serde(skip)]
    trained_on: Option<Shapes>,
}

fn default_size() -> NonZeroU16 {
    const { NonZeroU16::new(224).unwrap() }
}

impl ImageFolder {
    /// The images in this directory, with the default options.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        Ok(serde_json::from_value(serde_json::json!({ "path": AbsolutePath::new(path)? }))?)
    }

    fn reader_version(&self) -> u32 {
        get_reader_version(self.trained_on.as_ref())
    }

    fn validate_options(&self) -> Result<()> {
        let Preparation { crop_fraction, mean, std } = self.preparation;
        let fractions = [
            ("crop_fraction", Some(crop_fraction)),
            ("random_resized_crop", self.random_resized_crop),
        ];
        for (name, fraction) in fractions {
            if let Some(value) = fraction.filter(|value| !(*value > 0.0 && *value <= 1.0)) {
                return Err(config_error(format!("`data.{name}` must be in (0, 1], got {value}")));
            }
        }
        if !std.iter().all(|std| *std > 0.0) {
            return Err(config_error(format!("`data.std` must be positive, got {std:?}")));
        }
        match self.trained_on.as_ref().and_then(|shapes| shapes.preparation.as_ref()) {
            Some(trained) if (trained.mean, trained.std) != (mean, std) => {
                Err(config_error(format!(
                    "the model was trained with `data.mean` {:?} and `data.std` {:?}, not {mean:?} \
                 and {std:?}",
                    trained.mean, trained.std
                )))
            }
            _ => Ok(()),
        }
    }

    /// Returns the directories of the training, validation and test sets, and the names of the
    /// other subdirectories beside them.
    fn find_split_directories(&self) -> Result<([Option<PathBuf>; 3], BTreeSet<String>)> {
        let mut names = list_subdirectories(&self.path)?;
        let directories = SPLIT_NAMES.map(|spellings| {
            let name =
                names.iter().find(|name| spellings.contains(&&*name.to_lowercase()))?.clone();
            names.remove(&name);
            Some(self.path.join(name))
        });
        // A class can be named `train` too, but then it contains images instead of directories.
        for directory in directories.iter().flatten() {
            if !list_subdirectories(directory)?.is_empty() {
                return Ok((directories, names));
            }
        }
        ensure!(
            directories.iter().flatten().count() < 2,
            "the splits in {} need a subdirectory for each class",
            self.path.display()
        );
        Ok(([Some(self.path.to_path_buf()), None, None], BTreeSet::new()))
    }

    /// Returns the subdirectories of `root`, unless they could be splits instead of classes.
    fn find_classes(&self, root: &Path) -> Result<Vec<String>> {
        let (classes, root_name) = (Vec::from_iter(list_subdirectories(root)?), root.display());
        ensure!(
            classes.len() > 1,
            "{root_name} needs a subdirectory for each of at least two classes, but has {classes:?}"
        );
        let mentions_split = |name: &String| {
            let name = name.to_lowercase();
            let mut words = name.split(|c: char| !c.is_alphabetic());
            words.any(|word| SPLIT_NAMES.iter().any(|spellings| spellings.contains(&word)))
        };
        ensure!(
            !classes.iter().all(mentions_split),
            "the subdirectories {classes:?} of {root_name} are splits, not classes: {SPLIT_HINT}"
        );
        for class in classes.iter().filter(|_| !self.nested_classes) {
            let mut directory = root.join(class);
            // Unpacking an archive often adds a level, as in `a/a/cat`.
            while !contains_images(&directory)? {
                let children = Vec::from_iter(list_subdirectories(&directory)?);
                match &children[..] {
                    [] => break,
                    [child] => directory.push(child),
                    [first, second, ..] => {
                        return Err(config_error(format!(
                            "`{class}` in {root_name} could be a class or a split, because it \
                             contains only subdirectories, such as `{first}` and `{second}`. If \
                             it is a class, pass --data.nested_classes true; otherwise {SPLIT_HINT}"
                        )));
                    }
                }
            }
        }
        Ok(classes)
    }

    fn create_dataset(&self, files: &Arc<ImageFiles>, is_augmented: bool) -> Pairs {
        Arc::new(ImageDataset { files: files.clone(), options: self.clone(), is_augmented })
    }
}

impl Source for ImageFolder {
    const NAME: &'static str = "ImageFolder";
    const TEST_SET: &'static str = "put the class directories in train/ and test/";

    fn loading(&self) -> &Loading {
        &self.loading
    }

    fn remember(&mut self, trained_on: Shapes) {
        self.trained_on = Some(trained_on).filter(|shapes| !shapes.class_names.is_empty());
    }

    fn read(&self) -> Result<Splits> {
        self.validate_options()?;
        let (directories, unused) = self.find_split_directories()?;
        let first = directories.iter().flatten().next().context("the data has no split")?;
        let classes = match &self.trained_on {
            Some(shapes) => shapes.class_names.clone(),
            None => self.find_classes(first)?,
        };
        if self.trained_on.is_none() && directories.iter().flatten().count() == 1 {
            for name in &unused {
                ensure!(
                    !contains_images(&self.path.join(name))?,
                    "{} could be a split or a class beside `{name}`: {SPLIT_HINT}",
                    first.display()
                );
            }
        }
        let list_split = |index: usize| {
            let Some(directory) = &directories[index] else { return Ok(None) };
            let files = match index == 2 && list_subdirectories(directory)?.is_empty() {
                true => ImageFiles::list_unlabelled(directory)?,
                false => ImageFiles::list_labelled(directory, &classes)?,
            };
            if self.reader_version() > 0 {
                files.check_no_image_skipped()?;
            }
            anyhow::Ok(Some(Arc::new(files)))
        };
        let (train, val, test) = (list_split(0)?, list_split(1)?, list_split(2)?);

        let mut notices = Vec::new();
        if let Some(train) = &train {
            let mut counts = vec![0; classes.len()];
            train.labels.iter().for_each(|label| counts[*label as usize] += 1);
            let empty = counts.iter().position(|count| *count == 0);
            if let Some(label) = empty.filter(|_| self.trained_on.is_none()) {
                let directory = first.join(&classes[label]);
                anyhow::bail!("the training class {} contains no image", directory.display());
            }
            notices.push(format_class_counts(&classes, &counts));
        }
        let all_files = [&train, &val, &test];
        notices.extend(all_files.into_iter().flatten().filter_map(|f| f.format_skipped_notice()));
        if !unused.is_empty() {
            let names = Vec::from_iter(unused).join(", ");
            notices.push(format!(
                "Skipped directories that are not named train, val or test: {names}."
            ));
        }
        let hash_split = |files: &Option<Arc<ImageFiles>>| {
            files.as_ref().map_or(Ok(Vec::new()), |f| f.hash_contents())
        };
        let sample_hashes = Some(SampleHashes {
            train: hash_split(&train)?,
            val: hash_split(&val)?,
            test: hash_split(&test)?,
            train_chunks: None,
        });

        let side = i64::from(self.size.get());
        let mut shapes = Shapes::new(vec![3, side, side], Target::Classes(classes.len() as i64));
        (shapes.class_names, shapes.preparation) = (classes, Some(self.preparation.clone()));
        shapes.reader_version = self.reader_version();
        let to_dataset =
            |files: &Option<Arc<ImageFiles>>| Some(self.create_dataset(files.as_ref()?, false));
        Ok(Splits {
            augmented: train.as_ref().map(|files| self.create_dataset(files, true)),
            train: to_dataset(&train),
            val: to_dataset(&val),
            predict: to_dataset(&test),
            predict_names: test.iter().flat_map(|files| files.format_paths()).collect(),
            test: to_dataset(&test.filter(|files| !files.labels.is_empty())),
            notices,
            sample_hashes,
            ..Splits::new(shapes)
        })
    }

    fn read_inputs(&self, path: &Path, _: Option<&InputForm>) -> Result<Inputs> {
        self.validate_options()?;
        let files = Arc::new(ImageFiles::list_unlabelled(path)?);
        files.check_no_image_skipped()?;
        Ok(Inputs {
            data: self.create_dataset(&files, false),
            names: files.format_paths(),
            notices: Vec::from_iter(files.format_skipped_notice()),
        })
    }
}

fn format_class_counts(classes: &[String], counts: &[usize]) -> String {
    let entries = classes.iter().zip(counts).map(|(class, count)| format!("{class} ({count})"));
    let entries = Vec::from_iter(entries.take(MAX_PRINTED_CLASSES)).join(", ");
    let ending = if classes.len() > MAX_PRINTED_CLASSES { ", …" } else { "." };
    let image_count: usize = counts.iter().sum();
    format!("Found {image_count} images in {} classes: {entries}{ending}", classes.len())
}

struct ImageDataset {
    files: Arc<ImageFiles>,
    options: ImageFolder,
    is_augmented: bool,
}

impl ImageDataset {
    /// Decodes, crops, augments and normalises one image.
    fn load_input(&self, sample: &Sample) -> Result<Tensor> {
        let ImageFolder { size, preparation, random_resized_crop, augment, .. } = &self.options;
        let (path, side) = (&self.files.paths[sample.index], i64::from(size.get()));
        let has_full_depth = self.options.reader_version() > 0;
        let image = if has_full_depth { read_image_at_full_depth(path) } else { read_image(path) }?;
        let mut rng = sample.rng();
        let crop = match random_resized_crop.filter(|_| self.is_augmented) {
            Some(min_area) => {
                transforms::random_resized_crop(&image, [side; 2], min_area, &mut rng)
            }
            None => transforms::resize_shorter_side(
                &image,
                (side as f64 / preparation.crop_fraction) as i64,
            )
            .and_then(|resized| transforms::center_crop(&resized, [side; 2])),
        };
        let crop = crop.with_context(|| format!("cannot crop {}", path.display()))?;
        let crop = match crop.kind() {
            _ if !self.is_augmented || augment.is_empty() => crop.contiguous(),
            Kind::Uint8 => augment_tensor::<u8>(augment, &crop, side, rng.random())?,
            _ => augment_tensor::<f32>(augment, &crop, side, rng.random())?,
        };
        let [mean, std] = [preparation.mean, preparation.std].map(|rgb| rgb.map(|v| v as f32));
        transforms::normalize(&crop, &mean, &std)
    }
}

fn augment_tensor<T: Element + Copy + Default>(
    augmentations: &[Augment],
    image: &Tensor,
    side: i64,
    seed: u64,
) -> Result<Tensor> {
    let mut values = Vec::<T>::try_from(image.flatten(0, -1))?;
    augment(augmentations, &mut values, [side as usize; 2], seed);
    Ok(Tensor::from_slice(&values).view([3, side, side]))
}

impl Dataset for ImageDataset {
    type Batch = (Tensor, Tensor);

    fn len(&self) -> usize {
        self.files.paths.len()
    }

    fn fetch(&self, samples: &[Sample]) -> Result<Self::Batch> {
        let inputs: Vec<_> =
            samples.iter().map(|sample| self.load_input(sample)).collect::<Result<_>>()?;
        let labels = samples.iter().filter_map(|sample| self.files.labels.get(sample.index));
        let y = Tensor::from_slice(&Vec::from_iter(labels.copied()));
        let y = if self.files.labels.is_empty() { y.view([samples.len() as i64, 0]) } else { y };
        Ok((Tensor::f_stack(&inputs, 0)?, y))
    }

    fn fingerprint(&self) -> Option<u64> {
        Some(self.files.fingerprint)
    }
}
