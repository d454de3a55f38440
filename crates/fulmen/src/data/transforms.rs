//! torchvision's transforms, for one `uint8` or float image of shape `[channels, height, width]`.
//!
//! The random transforms take a generator. With the sample's generator, their result depends on
//! neither the number of workers nor a resume.
//!
//! ```
//! use fulmen::data::{Sample, transforms};
//! use fulmen::{Device, Kind, Tensor};
//!
//! # let sample = Sample { index: 0, seed: 1 };
//! let image = Tensor::ones([3, 300, 400], (Kind::Uint8, Device::Cpu));
//! let mut rng = sample.rng();
//! let crop = transforms::random_resized_crop(&image, [224, 224], 0.08, &mut rng)?;
//! let x = transforms::normalize(&transforms::random_flip(&crop, &mut rng)?, &[0.5], &[0.25])?;
//! assert_eq!((x.size(), x.kind()), (vec![3, 224, 224], Kind::Float));
//! # fulmen::Result::<()>::Ok(())
//! ```

use anyhow::{bail, ensure};
use rand::RngExt;

use crate::{Kind, Result, Rng, Tensor};

/// The maximum aspect ratio of a random crop. The minimum is its inverse.
const MAX_ASPECT_RATIO: f64 = 4.0 / 3.0;
/// Keeps an image with an extreme aspect ratio from exhausting memory when it is resized.
const MAX_PIXELS: i64 = 1 << 28;

fn get_image_size(image: &Tensor) -> Result<[i64; 2]> {
    match image.size()[..] {
        [channels, height, width] if channels * height * width > 0 => Ok([height, width]),
        ref size => bail!("an image must have the shape [channels, height, width], got {size:?}"),
    }
}

/// Resizes to `[height, width]` with antialiased bilinear interpolation.
pub fn resize(image: &Tensor, size: [i64; 2]) -> Result<Tensor> {
    if get_image_size(image)? == size {
        return Ok(image.shallow_clone());
    }
    ensure!(
        (1..=MAX_PIXELS).contains(&size[0].saturating_mul(size[1])),
        "cannot resize an image to {size:?}: the pixel count must be in [1, {MAX_PIXELS}]"
    );
    Ok(image
        .f_unsqueeze(0)?
        .f_internal_upsample_bilinear2d_aa(size, false, None, None)?
        .f_squeeze_dim(0)?)
}

/// Resizes the shorter side to `length`, and preserves the aspect ratio.
pub fn resize_shorter_side(image: &Tensor, length: i64) -> Result<Tensor> {
    let size = get_image_size(image)?;
    resize(image, size.map(|side| side.saturating_mul(length) / size[0].min(size[1])))
}

/// Crops to `size`. `choose_offset` receives the maximum offset of each axis.
fn crop_image(
    image: &Tensor,
    size: [i64; 2],
    mut choose_offset: impl FnMut(i64) -> i64,
) -> Result<Tensor> {
    let image_size = get_image_size(image)?;
    let fits = (0..2).all(|axis| (1..=image_size[axis]).contains(&size[axis]));
    ensure!(fits, "a crop of {size:?} does not fit in an image of {image_size:?}: resize it first");
    let [top, left] = [0, 1].map(|axis| choose_offset(image_size[axis] - size[axis]));
    Ok(image.f_narrow(1, top, size[0])?.f_narrow(2, left, size[1])?)
}

/// Crops the center of the image to `size`.
pub fn center_crop(image: &Tensor, size: [i64; 2]) -> Result<Tensor> {
    crop_image(image, size, |max_offset| (max_offset as f64 / 2.0).round_ties_even() as i64)
}

/// Crops to `size` at a random offset.
pub fn random_crop(image: &Tensor, size: [i64; 2], rng: &mut Rng) -> Result<Tensor> {
    crop_image(image, size, |max_offset| rng.random_range(0..=max_offset))
}

/// Takes a random crop and resizes it to `size`. The crop covers a fraction in `[min_area, 1]` of
/// the image's area, and has an aspect ratio from 3:4 to 4:3.
pub fn random_resized_crop(
    image: &Tensor,
    size: [i64; 2],
    min_area: f64,
    rng: &mut Rng,
) -> Result<Tensor> {
    const MAX_ATTEMPTS: usize = 10;
    ensure!(min_area > 0.0 && min_area <= 1.0, "`min_area` must be in (0, 1], got {min_area}");
    let [height, width] = get_image_size(image)?.map(|side| side as f64);
    let round_sides = |sides: [f64; 2]| sides.map(|side| (side.round() as i64).max(1));
    for _ in 0..MAX_ATTEMPTS {
        let area = height * width * rng.random_range(min_area..=1.0);
        let ratio = MAX_ASPECT_RATIO.powf(rng.random_range(-1.0..=1.0));
        let crop_size = round_sides([(area / ratio).sqrt(), (area * ratio).sqrt()]);
        if crop_size[0] <= height as i64 && crop_size[1] <= width as i64 {
            return resize(&random_crop(image, crop_size, rng)?, size);
        }
    }
    let largest =
        round_sides([height.min(width * MAX_ASPECT_RATIO), width.min(height * MAX_ASPECT_RATIO)]);
    resize(&center_crop(image, largest)?, size)
}

/// Flips horizontally with probability 0.5.
pub fn random_flip(image: &Tensor, rng: &mut Rng) -> Result<Tensor> {
    Ok(if rng.random() { image.f_flip([-1])? } else { image.shallow_clone() })
}

/// Scales `uint8` values to [0, 1], subtracts `mean` and divides by `std`. Each has one value per
/// channel, or one for all. `images` may be a batch, and float values are not scaled.
pub fn normalize(images: &Tensor, mean: &[f32], std: &[f32]) -> Result<Tensor> {
    let channels = images.size().into_iter().rev().nth(2).unwrap_or(0) as usize;
    ensure!(
        [mean, std].iter().all(|values| values.len() == 1 || values.len() == channels),
        "`mean` and `std` must have 1 or {channels} values, got {mean:?} and {std:?}"
    );
    ensure!(std.iter().all(|std| *std > 0.0), "`std` must be positive, got {std:?}");
    let [mean, std] = [mean, std]
        .map(|values| Tensor::from_slice(values).view([-1, 1, 1]).to_device(images.device()));
    let max_value = if images.f_kind()? == Kind::Uint8 { 255.0 } else { 1.0 };
    Ok(images.f_to_kind(Kind::Float)?.f_div_scalar(max_value)?.f_sub_(&mean)?.f_div_(&std)?)
}
