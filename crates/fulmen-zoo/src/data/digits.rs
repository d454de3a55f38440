//! The embedded digits. `assets/README.md` has their credit and licence.

use std::io::read_to_string;
use std::path::Path;

use flate2::read::GzDecoder;
use fulmen::Result;
use fulmen::data::augment::Augment;
use fulmen::data::permutation;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::arrays::{ArrayOptions, build_inputs, read_input_array};
use super::{InputForm, Inputs, Loading, Source, Splits};
use crate::formats::{Array, NamedArray, Values};

const GZIPPED_CSV: &[u8] = include_bytes!("../../assets/digits.csv.gz");
const IMAGE_SIDE: usize = 8;
const MAX_PIXEL_VALUE: f32 = 16.0;
/// Not the default `split_seed`, so that the two splits are independent.
const TEST_SEED: u64 = 1797;

/// 1,797 handwritten digits of 8×8 pixels, built in; a fixed fifth is the test set. By E. Alpaydin
/// and C. Kaynak, from the UCI Machine Learning Repository, under CC BY 4.0.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Digits {
    /// Augmentations of the training images, such as `[{random_crop: 1}]`.
    pub augment: Vec<Augment>,
    /// Batching and validation.
    #[serde(flatten)]
    pub loading: Loading,
}

impl Source for Digits {
    const NAME: &'static str = "Digits";

    fn loading(&self) -> &Loading {
        &self.loading
    }

    fn read(&self) -> Result<Splits> {
        let text = read_to_string(GzDecoder::new(GZIPPED_CSV))?;
        let rows = text.lines().map(|line| line.split(',').map(str::parse).collect());
        let rows: Vec<Vec<u8>> = rows.collect::<Result<_, _>>()?;
        let select_rows = |indices: &[usize]| {
            let select_columns = |shape: &[usize], range: std::ops::Range<usize>| {
                let bytes = indices.iter().flat_map(|&row| &rows[row][range.clone()]).copied();
                let array = Array { shape: shape.to_vec(), values: Values::Bytes(bytes.collect()) };
                NamedArray { name: "the digits".into(), array }
            };
            let (len, pixels) = (indices.len(), IMAGE_SIDE * IMAGE_SIDE);
            let labels = select_columns(&[len], pixels..pixels + 1);
            Some((select_columns(&[len, 1, IMAGE_SIDE, IMAGE_SIDE], 0..pixels), Some(labels)))
        };
        let order = permutation(rows.len(), TEST_SEED);
        let (test, train) = order.split_at(rows.len() / 5);

        let options = ArrayOptions {
            max_pixel_value: MAX_PIXEL_VALUE,
            augmentations: &self.augment,
            task: None,
            trained_on: None,
        };
        options.build_splits([select_rows(train), None, select_rows(test)])
    }

    fn read_inputs(&self, path: &Path, form: Option<&InputForm>) -> Result<Inputs> {
        build_inputs(read_input_array(path)?, MAX_PIXEL_VALUE, form)
    }
}
