//! The transforms between pixel tiles and the 4×4 points of the [Winograd](super::winograd) domain.

use crate::simd::{Vector, vectorized};
use pulp::Simd;

pub const POINTS: usize = 16;

/// The transform to apply, with the pixel indices of each tile in row-major order.
#[derive(Clone, Copy)]
pub enum Transform<'a> {
    Inputs(&'a [[u32; 16]]),
    Filters(&'a [[u32; 9]]),
    Outputs(&'a [[u32; 4]]),
}

/// Applies a 1-D transform to the rows and then the columns of each tile, for each vector of
/// channels. `$read` and `$write` access element `$i`, at channel `$lane`, of tile number `$row`,
/// whose pixel indices are `$tile`.
macro_rules! transform {
    (
        ($simd:ident, $tiles:ident, $stride:ident), [$($x:ident),*] => [$($y:expr),*],
        |$tile:ident, $row:ident, $lane:ident, $i:ident, $value:ident| $read:expr, $write:expr
    ) => {{
        const FROM: usize = [$(stringify!($x)),*].len();
        const TO: usize = [$(stringify!($y)),*].len();
        let zero = Vector::splat($simd, 0.0);
        for ($row, $tile) in $tiles.iter().enumerate() {
            for vector in 0..$stride / S::F32_LANES {
                let $lane = vector * S::F32_LANES;
                let mut row_results = [[zero; FROM]; TO];
                for y in 0..FROM {
                    let mut line = [zero; FROM];
                    for x in 0..FROM {
                        let $i = y * FROM + x;
                        line[x] = $read;
                    }
                    let [$($x),*] = line;
                    let line = [$($y),*];
                    for x in 0..TO {
                        row_results[x][y] = line[x];
                    }
                }
                for x in 0..TO {
                    let [$($x),*] = row_results[x];
                    let line = [$($y),*];
                    for y in 0..TO {
                        let ($i, $value) = (y * TO + x, line[y]);
                        $write;
                    }
                }
            }
        }
    }};
}

impl Transform<'_> {
    /// Checks that all pixels and points are in bounds, and returns the stride between points.
    #[inline(always)]
    fn check_bounds<S: Simd>(self, pixels: &[f32], stride: usize, points: &[f32]) -> usize {
        let (count, indices) = match self {
            Self::Inputs(tiles) => (tiles.len(), tiles.as_flattened()),
            Self::Filters(tiles) => (tiles.len(), tiles.as_flattened()),
            Self::Outputs(tiles) => (tiles.len(), tiles.as_flattened()),
        };
        let last = indices.iter().fold(0, |last, &pixel| pixel.max(last)) as usize;
        assert!(stride.is_multiple_of(S::F32_LANES) && (last + 1) * stride <= pixels.len());
        assert!(count * stride <= points.len() / POINTS);
        points.len() / POINTS
    }
}

vectorized! {
    /// Transforms pixels of `stride` floats into points, each a matrix with one row per tile.
    pub fn transform_to_points(simd; transform: Transform, pixels: &[f32], stride: usize, points: &mut [f32]) {
        let point_stride = transform.check_bounds::<S>(pixels, stride, points);
        let (pixels, points) = (pixels.as_ptr(), points.as_mut_ptr());
        macro_rules! apply_transform {
            ($tiles:ident, $from:tt => $to:tt) => {
                transform!(
                    (simd, $tiles, stride), $from => $to, |tile, row, lane, i, value|
                    Vector::read(simd, pixels.add(tile[i] as usize * stride + lane)),
                    value.write(points.add(i * point_stride + row * stride + lane))
                )
            };
        }
        // SAFETY: `check_bounds` has verified every offset.
        unsafe {
            match transform {
                Transform::Inputs(tiles) => apply_transform!(tiles, [a, b, c, d] => [a - c, b + c, c - b, b - d]),
                Transform::Filters(tiles) => {
                    apply_transform!(tiles, [a, b, c] => [a, (a + c + b) * 0.5, (a + c - b) * 0.5, c])
                }
                Transform::Outputs(tiles) => apply_transform!(tiles, [a, b] => [a, a + b, a - b, b * -1.0]),
            }
        }
    }
}

vectorized! {
    /// The transpose of [`transform_to_points`]. Input tiles overlap, so they are added to
    /// `pixels`.
    pub fn transform_to_pixels(simd; transform: Transform, points: &[f32], stride: usize, pixels: &mut [f32]) {
        let point_stride = transform.check_bounds::<S>(pixels, stride, points);
        let (points, pixels) = (points.as_ptr(), pixels.as_mut_ptr());
        macro_rules! apply_transform {
            ($tiles:ident, $from:tt => $to:tt, $add:literal) => {
                transform!(
                    (simd, $tiles, stride), $from => $to, |tile, row, lane, i, value|
                    Vector::read(simd, points.add(i * point_stride + row * stride + lane)),
                    {
                        let pixel = pixels.add(tile[i] as usize * stride + lane);
                        (if $add { Vector::read(simd, pixel) + value } else { value }).write(pixel)
                    }
                )
            };
        }
        // SAFETY: `check_bounds` has verified every offset.
        unsafe {
            match transform {
                Transform::Inputs(tiles) => {
                    apply_transform!(tiles, [a, b, c, d] => [a, b - c + d, b + c - a, d * -1.0], true)
                }
                Transform::Filters(tiles) => {
                    apply_transform!(tiles, [a, b, c, d] => [a + (b + c) * 0.5, (b - c) * 0.5, d + (b + c) * 0.5], false)
                }
                Transform::Outputs(tiles) => apply_transform!(tiles, [a, b, c, d] => [a + b + c, b - c - d], false),
            }
        }
    }
}
