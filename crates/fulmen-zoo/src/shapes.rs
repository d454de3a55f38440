//! The `data_info` that the built-in data modules pass to the built-in models.

use std::fmt;

use fulmen::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::config_error;

/// Version 0 rounds 16-bit images to 8 bits, skips images in unsupported formats and accepts text
/// that is not UTF-8.
pub(crate) const READER_VERSION: u32 = 1;

/// A run keeps the version that it started with, so that it resumes exactly.
pub(crate) fn get_reader_version(trained_on: Option<&Shapes>) -> u32 {
    trained_on.map_or(READER_VERSION, |shapes| shapes.reader_version)
}

fn is_zero(value: &u32) -> bool {
    *value == 0
}

/// The shapes of a dataset. To train the built-in models on your own data module, return it from
/// `data_info` and yield batches of `(inputs, targets)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shapes {
    /// The shape of one sample's input.
    pub input: Vec<i64>,
    /// The type of the targets.
    pub target: Target,
    /// The name of each class, if they have names.
    #[serde(default)]
    pub class_names: Vec<String>,
    /// The preprocessing of image files.
    #[serde(default)]
    pub preparation: Option<Preparation>,
    /// The tokenizer's source and its JSON.
    #[serde(default)]
    pub tokenizer: Option<(String, String)>,
    /// The encoding of a table's columns.
    #[serde(default)]
    pub table: Option<fulmen::data::table::Schema>,
    /// The mean and standard deviation of each column of [`Target::Values`], or empty. If set, the
    /// targets are `f64` in their own units, and the model is trained on standardised values.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub target_scales: Vec<(f64, f64)>,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) reader_version: u32,
}

/// The preprocessing of image files. The defaults are those of models trained on ImageNet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Preparation {
    /// The fraction of the image's shorter side that the center crop covers.
    pub crop_fraction: f64,
    /// The mean of each RGB channel, for pixel values in [0, 1].
    pub mean: [f64; 3],
    /// The standard deviation of each RGB channel.
    pub std: [f64; 3],
}

impl Default for Preparation {
    fn default() -> Self {
        Self { crop_fraction: 0.875, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225] }
    }
}

/// What a model predicts, and so which loss and metrics apply.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Target {
    /// One of this many classes. Targets are `i64`, one for each sample.
    Classes(i64),
    /// This many numbers. Targets are `f32`, in a row for each sample.
    Values(i64),
    /// One number, given and predicted in its own unit, which the model learns standardised.
    Scaled {
        /// The mean of the training targets.
        mean: f64,
        /// Their standard deviation.
        std: f64,
    },
    /// The next token, one of this many, at each position of the input. Both are `i64`.
    Tokens(i64),
}

impl Shapes {
    /// Samples of the shape `input`, with this type of target.
    pub fn new(input: Vec<i64>, target: Target) -> Self {
        Self {
            input,
            target,
            class_names: Vec::new(),
            preparation: None,
            tokenizer: None,
            table: None,
            target_scales: Vec::new(),
            reader_version: 0,
        }
    }

    /// Channels, height and width. `consumer` names the model or option for the error message.
    pub(crate) fn image_shape(&self, consumer: &str) -> Result<[i64; 3]> {
        match self.input[..] {
            [height, width] => Ok([1, height, width]),
            [first, _, last] if first > 4 && last <= 4 => Err(config_error(format!(
                "{consumer} needs channels × height × width, but the samples have {first} channels \
                 and a width of {last}: if they are stored channels last, pass \
                 --data.channels_last true"
            ))),
            [channels, height, width] => Ok([channels, height, width]),
            _ => Err(config_error(format!(
                "{consumer} needs images, but the samples have the shape {:?}",
                self.input
            ))),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Classes(_) => write!(f, "classes (integers)"),
            Self::Values(count) => write!(f, "rows of {count} floats"),
            Self::Scaled { .. } => write!(f, "one float"),
            Self::Tokens(_) => write!(f, "tokens"),
        }
    }
}
