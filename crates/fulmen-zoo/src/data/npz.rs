//! Arrays in a NumPy `.npz` file.

use std::path::Path;

use anyhow::{bail, ensure};
use fulmen::Result;
use fulmen::cli::AbsolutePath;
use fulmen::data::augment::Augment;
use fulmen::data::table::Goal;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::arrays::{ArrayOptions, MAX_PIXEL_VALUE, SplitArrays, build_inputs, read_input_array};
use super::{InputForm, Inputs, Loading, Source, Splits};
use crate::error::config_error;
use crate::formats::NamedArray;
use crate::formats::npz::{Archive, Precision};
use crate::shapes::Shapes;

/// Arrays from numpy.savez. Inputs are not scaled, except that uint8 images are divided by 255.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Npz {
    /// The file, with x_train and y_train, and optionally x_val, y_val, x_test and y_test.
    #[schemars(extend("x-may-change" = true))]
    pub path: AbsolutePath,
    /// "classification" or "regression". By default, float targets are a regression and small
    /// integers are class indices.
    #[serde(default)]
    pub task: Option<Goal>,
    /// The images are stored as height × width × channels, and are transposed to channels first.
    #[serde(default)]
    pub channels_last: bool,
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

impl Npz {
    /// The arrays in this file, with the default options.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        Ok(serde_json::from_value(serde_json::json!({ "path": AbsolutePath::new(path)? }))?)
    }

    fn move_channels_first(&self, mut x: NamedArray) -> Result<NamedArray> {
        if self.channels_last {
            if x.array.shape.len() != 4 {
                let (name, shape) = (x.name, x.array.shape);
                return Err(config_error(format!(
                    "`channels_last` needs N×H×W×C, but {name} has the shape {shape:?}"
                )));
            }
            x.array = x.array.permute_axes(&[0, 3, 1, 2])?;
        }
        Ok(x)
    }

    /// Reads the arrays of the split that has one of `split_names`, in any letter case.
    fn read_split(
        &self,
        archive: &mut Archive,
        split_names: &[&str],
    ) -> Result<Option<SplitArrays>> {
        let (file, split) = (self.path.display(), split_names[0]);
        let mut read_array = |prefix: &str, precision| -> Result<Option<NamedArray>> {
            let mut names = archive.array_names();
            names.retain(|name| {
                split_names
                    .iter()
                    .any(|split| name.eq_ignore_ascii_case(&format!("{prefix}_{split}")))
            });
            ensure!(names.len() < 2, "{file} has the duplicate arrays {names:?}: keep one");
            let Some(name) = names.pop() else { return Ok(None) };
            let array = archive.read_array(&name, precision)?;
            Ok(Some(NamedArray { array, name: format!("`{name}` in {file}") }))
        };
        match (read_array("x", Precision::Single)?, read_array("y", Precision::Double)?) {
            (None, None) => Ok(None),
            (None, Some(_)) => bail!("{file} has y_{split} but no x_{split}"),
            // `predict` can use a test set without targets.
            (Some(_), None) if split != "test" => bail!("{file} has x_{split} but no y_{split}"),
            (Some(x), y) => Ok(Some((self.move_channels_first(x)?, y))),
        }
    }
}

impl Source for Npz {
    const NAME: &'static str = "Npz";
    const TEST_SET: &'static str = "save x_test and y_test in the file";

    fn loading(&self) -> &Loading {
        &self.loading
    }

    fn remember(&mut self, trained_on: Shapes) {
        self.trained_on = Some(trained_on);
    }

    fn read(&self) -> Result<Splits> {
        let mut archive = Archive::open(&self.path)?;
        let arrays = [
            self.read_split(&mut archive, &["train"])?,
            self.read_split(&mut archive, &["val", "valid", "validation"])?,
            self.read_split(&mut archive, &["test"])?,
        ];
        ensure!(
            arrays.iter().any(Option::is_some),
            "{} has the arrays {:?}: save it with numpy.savez(file, x_train=.., y_train=..)",
            self.path.display(),
            archive.array_names()
        );
        let options = ArrayOptions {
            max_pixel_value: MAX_PIXEL_VALUE,
            augmentations: &self.augment,
            task: self.task,
            trained_on: self.trained_on.as_ref(),
        };
        options.build_splits(arrays)
    }

    fn read_inputs(&self, path: &Path, form: Option<&InputForm>) -> Result<Inputs> {
        build_inputs(self.move_channels_first(read_input_array(path)?)?, MAX_PIXEL_VALUE, form)
    }
}
