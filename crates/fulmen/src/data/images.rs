//! Decoding of image files.

use std::fs;
use std::io::Cursor;
use std::path::Path;

use anyhow::{Context as _, ensure};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};

use super::check_memory;
use crate::{Result, Tensor};

/// Larger than any camera's output, and small enough to decode in a few gigabytes.
const MAX_PIXELS: u64 = 1 << 28;

/// Whether the file extension, in any letter case, belongs to a format that [`read_image`] supports.
pub fn is_image(path: &Path) -> bool {
    ImageFormat::from_path(path).is_ok_and(|format| format.reading_enabled())
}

/// Reads a JPEG, PNG, WebP, TIFF, BMP, GIF or PNM file as a `uint8` RGB tensor of shape
/// `[3, height, width]`. Grayscale and CMYK are converted to RGB, alpha is composited onto white,
/// and the EXIF orientation is applied.
pub fn read_image(path: &Path) -> Result<Tensor> {
    convert_to_bytes(decode_file(path)?)
}

/// Like [`read_image`], except that an image with more than 8 bits per channel is returned as
/// `float32`, with white at 1. The functions in [`transforms`](super::transforms) accept both dtypes.
pub fn read_image_at_full_depth(path: &Path) -> Result<Tensor> {
    let image = decode_file(path)?;
    if image.color().bytes_per_pixel() == image.color().channel_count() {
        return convert_to_bytes(image);
    }
    let shape = [image.height().into(), image.width().into(), 4];
    let rgba = Tensor::f_from_slice(&image.into_rgba32f().into_raw())?
        .f_view(shape)?
        .f_permute([2, 0, 1])?;
    let (rgb, alpha) = (rgba.f_narrow(0, 0, 3)?, rgba.f_narrow(0, 3, 1)?);
    Ok(rgb.f_mul(&alpha)?.f_add(&alpha.f_neg()?.f_add_scalar(1.0)?)?)
}

fn decode_file(path: &Path) -> Result<DynamicImage> {
    let decode = || {
        check_memory(fs::metadata(path)?.len())?;
        decode_bytes(&fs::read(path)?)
    };
    decode().with_context(|| format!("cannot read the image {}", path.display()))
}

fn decode_bytes(bytes: &[u8]) -> Result<DynamicImage> {
    let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?;
    // The JPEG decoder would fill the missing rows with gray.
    let is_truncated = reader.format() == Some(ImageFormat::Jpeg) && !has_end_marker(bytes);
    ensure!(!is_truncated, "the JPEG file is truncated");
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    ensure!(
        (1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))),
        "it has {width}×{height} pixels, and the limit is {MAX_PIXELS} pixels"
    );
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

fn convert_to_bytes(image: DynamicImage) -> Result<Tensor> {
    let shape = [image.height().into(), image.width().into(), 3];
    let rgb = match image.has_alpha() {
        true => image.into_rgba8().pixels().flat_map(|pixel| composite_on_white(pixel.0)).collect(),
        false => image.into_rgb8().into_raw(),
    };
    Ok(Tensor::f_from_slice(&rgb)?.f_view(shape)?.f_permute([2, 0, 1])?)
}

fn composite_on_white([red, green, blue, alpha]: [u8; 4]) -> [u8; 3] {
    [red, green, blue]
        .map(|value| 255 - ((u16::from(255 - value) * u16::from(alpha) + 127) / 255) as u8)
}

/// Whether an end-of-image marker follows the header segments, whose thumbnail may have its own.
fn has_end_marker(jpeg: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xDA;
    const FILL: u8 = 0xFF;
    let mut rest = jpeg.get(2..).unwrap_or_default();
    while let &[0xFF, marker, high, low, ..] = rest
        && ![START_OF_SCAN, FILL].contains(&marker)
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    rest.windows(2).rev().any(|pair| pair == [0xFF, 0xD9])
}
