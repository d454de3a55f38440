//! A directory of files in MNIST's IDX format.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, bail, ensure};
use fulmen::Result;
use fulmen::cli::AbsolutePath;
use fulmen::data::augment::Augment;
use fulmen::data::table::Goal;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::arrays::{ArrayOptions, MAX_PIXEL_VALUE, SplitArrays, build_inputs, read_input_array};
use super::{InputForm, Inputs, Loading, Source, Splits};
use crate::formats::{NamedArray, idx};
use crate::shapes::Shapes;

/// Images and labels in MNIST's format, gzipped or not. Pixels are divided by 255.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Idx {
    /// The directory with train-images-idx3-ubyte, train-labels-idx1-ubyte and their t10k- pair.
    #[schemars(extend("x-may-change" = true))]
    pub path: AbsolutePath,
    /// Augmentations of the training images, such as `[{random_crop: 2}, flip]`.
    #[serde(default)]
    pub augment: Vec<Augment>,
    /// Batching and validation.
    #[serde(flatten)]
    pub loading: Loading,
    /// The `data_info` of the checkpoint's model.
    #[serde(skip)]
    trained_on: Option<Shapes>,
}

impl Idx {
    /// The files in this directory, with the default options.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self {
            path: AbsolutePath::new(path)?,
            augment: Vec::new(),
            loading: Loading::default(),
            trained_on: None,
        })
    }

    /// Finds the file whose name contains one of `split_names` and `part`. Mirrors vary in spelling:
    /// `train-images.idx3-ubyte`, `emnist-digits-test-images-idx3-ubyte.gz`.
    fn find_file(&self, split_names: &[&str], part: &str) -> Result<Option<PathBuf>> {
        let directory = self.path.display();
        let entries = (self.path.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>))
            .with_context(|| format!("cannot read the directory {directory}"))?;
        let mut names: Vec<String> = (entries.iter().filter(|entry| entry.path().is_file()))
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|name| {
                let words: Vec<&str> = name.split(['-', '_', '.']).collect();
                !name.starts_with('.')
                    && matches!(words.last(), Some(&("ubyte" | "idx" | "gz")))
                    && words.contains(&part)
                    && split_names.iter().any(|split| words.contains(split))
            })
            .collect();
        names.sort();
        // torchvision keeps each archive beside the decompressed file.
        let all_names = names.clone();
        names.retain(|name| !all_names.iter().any(|plain| name.strip_suffix(".gz") == Some(plain)));
        ensure!(
            names.len() < 2,
            "{directory} contains several datasets, {names:?}: move each to its own directory"
        );
        Ok(names.pop().map(|name| self.path.join(name)))
    }

    fn read_split(&self, split_names: &[&str]) -> Result<Option<SplitArrays>> {
        let read_file = |path: PathBuf| -> Result<NamedArray> {
            Ok(NamedArray { array: idx::read_array(&path)?, name: path.display().to_string() })
        };
        let (directory, split) = (self.path.display(), split_names[0]);
        let (mut images, labels) = match (
            self.find_file(split_names, "images")?,
            self.find_file(split_names, "labels")?,
        ) {
            (Some(images), Some(labels)) => (read_file(images)?, read_file(labels)?),
            (Some(_), None) => bail!("{directory} has no {split}-labels-idx1-ubyte[.gz]"),
            (None, Some(_)) => bail!("{directory} has no {split}-images-idx3-ubyte[.gz]"),
            (None, None) => return Ok(None),
        };
        let shape = &mut images.array.shape;
        ensure!(
            shape.len() == 3,
            "{} has the shape {shape:?}, not count × height × width",
            images.name
        );
        shape.insert(1, 1);
        Ok(Some((images, Some(labels))))
    }
}

impl Source for Idx {
    const NAME: &'static str = "Idx";
    const TEST_SET: &'static str = "add t10k-images-idx3-ubyte and t10k-labels-idx1-ubyte";

    fn loading(&self) -> &Loading {
        &self.loading
    }

    fn remember(&mut self, trained_on: Shapes) {
        self.trained_on = Some(trained_on);
    }

    fn read(&self) -> Result<Splits> {
        let (train, test) = (self.read_split(&["train"])?, self.read_split(&["t10k", "test"])?);
        let directory = self.path.display();
        ensure!(
            train.is_some() || test.is_some(),
            "{directory} has no train-images-idx3-ubyte[.gz]"
        );

        let options = ArrayOptions {
            max_pixel_value: MAX_PIXEL_VALUE,
            augmentations: &self.augment,
            task: Some(Goal::Classification),
            trained_on: self.trained_on.as_ref(),
        };
        options.build_splits([train, None, test])
    }

    fn read_inputs(&self, path: &Path, form: Option<&InputForm>) -> Result<Inputs> {
        build_inputs(read_input_array(path)?, MAX_PIXEL_VALUE, form)
    }
}
