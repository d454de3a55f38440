//! Logged values other than numbers.

use crate::{Device, Kind, Result, Tensor};
use anyhow::{bail, ensure};
use std::io::Write;

const HISTOGRAM_BINS: usize = 64;

/// A histogram, image, text or table.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Artifact {
    /// A distribution.
    Histogram(Histogram),
    /// An image.
    Image(Image),
    /// A text.
    Text(String),
    /// A table.
    Table {
        /// The header.
        columns: Vec<String>,
        /// The cells, row by row.
        rows: Vec<Vec<String>>,
    },
}

/// Counts of finite values in bins of equal width.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Histogram {
    /// The smallest finite value, where the first bin starts.
    pub min: f64,
    /// The largest finite value, where the last bin ends.
    pub max: f64,
    /// The sum of the finite values.
    pub sum: f64,
    /// The sum of their squares.
    pub sum_of_squares: f64,
    /// The count in each bin. It is empty if no value is finite.
    pub counts: Vec<u64>,
    /// The number of NaN or infinite values.
    pub non_finite: u64,
}

impl Histogram {
    /// The histogram of a tensor's elements.
    pub fn of(values: &Tensor) -> Result<Self> {
        let values = values.f_detach()?.f_to_device(Device::Cpu)?.f_to_kind(Kind::Double)?;
        let values = Vec::<f64>::try_from(values.f_flatten(0, -1)?)?;
        let finite = || values.iter().copied().filter(|value| value.is_finite());
        let (min, max) = (finite().reduce(f64::min), finite().reduce(f64::max));
        let bins = if min == max { usize::from(min.is_some()) } else { HISTOGRAM_BINS };
        let (min, max) = (min.unwrap_or(0.0), max.unwrap_or(0.0));
        let mut counts = vec![0; bins];
        for value in finite() {
            counts[(((value - min) / (max - min) * bins as f64) as usize).min(bins - 1)] += 1;
        }
        Ok(Self {
            min,
            max,
            sum: finite().sum(),
            sum_of_squares: finite().map(|value| value * value).sum(),
            non_finite: values.len() as u64 - counts.iter().sum::<u64>(),
            counts,
        })
    }

    /// Each bin's lower edge, upper edge and count.
    pub fn bins(&self) -> impl Iterator<Item = (f64, f64, u64)> {
        let edge = |index: usize| {
            self.min + (self.max - self.min) * index as f64 / self.counts.len() as f64
        };
        self.counts
            .iter()
            .enumerate()
            .map(move |(index, count)| (edge(index), edge(index + 1), *count))
    }
}

fn arrange_grid(images: &Tensor, count: i64) -> Result<Tensor> {
    let column_count = count.min(8);
    let padded =
        images.f_constant_pad_nd([0, 0, 0, 0, 0, 0, 0, (-count).rem_euclid(column_count)])?;
    let rows = padded.f_unflatten(0, [-1, column_count])?.f_permute([2, 0, 3, 1, 4])?;
    Ok(rows.f_flatten(3, 4)?.f_flatten(1, 2)?)
}

/// An image with three bytes for each pixel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image {
    width: u32,
    height: u32,
    rgb: Vec<u8>,
}

impl Image {
    /// From red, green and blue bytes, row by row from the top.
    pub fn from_rgb(width: u32, height: u32, rgb: Vec<u8>) -> Result<Self> {
        let expected = 3 * width as usize * height as usize;
        ensure!(expected > 0, "an image needs at least one pixel");
        ensure!(
            rgb.len() == expected,
            "a {width}×{height} image needs {expected} bytes, got {}",
            rgb.len()
        );
        Ok(Self { width, height, rgb })
    }

    /// From a tensor of shape H×W, 1×H×W or 3×H×W, holding bytes or values from 0 to 1. A batch of
    /// the last two becomes a grid with eight images in a row.
    pub fn from_tensor(image: &Tensor) -> Result<Self> {
        let (height, width) = match image.size()[..] {
            [height, width] | [1 | 3, height, width] => (height, width),
            [count @ (1..), 1 | 3, _, _] => return Self::from_tensor(&arrange_grid(image, count)?),
            ref shape => bail!(
                "an image has the shape H×W, C×H×W or N×C×H×W, with 1 or 3 channels, got {shape:?}"
            ),
        };
        let mut pixels = image.f_detach()?.f_to_device(Device::Cpu)?;
        if pixels.kind() != Kind::Uint8 {
            pixels =
                (pixels.to_kind(Kind::Float).clamp(0.0, 1.0) * 255.0).round().to_kind(Kind::Uint8);
        }
        let pixels = pixels.f_expand([3, height, width], false)?.f_permute([1, 2, 0])?;
        Self::from_rgb(width.try_into()?, height.try_into()?, pixels.f_flatten(0, -1)?.try_into()?)
    }

    /// The width and the height.
    pub fn size(&self) -> (u32, u32) {
        (self.width, self.height)
    }

    /// Red, green and blue bytes, row by row from the top.
    pub fn rgb(&self) -> &[u8] {
        &self.rgb
    }

    /// Encodes it as a PNG.
    pub fn write_png(&self, out: impl Write) -> Result<()> {
        let mut encoder = png::Encoder::new(out, self.width, self.height);
        encoder.set_color(png::ColorType::Rgb);
        let mut writer = encoder.write_header()?;
        writer.write_image_data(&self.rgb)?;
        Ok(writer.finish()?)
    }
}
