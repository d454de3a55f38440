//! Renders a tensor as a heat map.

use crate::loggers::Image;
use crate::{Device, Kind, Result, Tensor};
use anyhow::ensure;

type Color = [u8; 3];

/// Five evenly spaced stops of ColorBrewer's diverging palette RdBu, by Cynthia Brewer.
const PALETTE: [Color; 5] =
    [[33, 102, 172], [146, 197, 222], [247, 247, 247], [244, 165, 130], [178, 24, 43]];
const NON_FINITE_COLOR: Color = [0, 200, 0];
const BACKGROUND_COLOR: Color = [48, 48, 48];
const TEXT_COLOR: Color = [255, 255, 255];

/// Cells are scaled up until the longer side of the map approaches this length, in pixels.
const TARGET_SIDE: usize = 768;
/// The maximum number of cells per side. Larger tensors are downsampled.
const MAX_CELLS: usize = 2048;
const MAX_CELL_SIDE: usize = 48;
const MIN_SIDE: usize = 48;
const MARGIN: usize = 12;
const BAR_HEIGHT: usize = 14;
const MIN_BAR_WIDTH: usize = 280;
/// The size of one glyph dot, in pixels.
const DOT_SIZE: usize = 3;

/// Glyphs of 3×5 dots. Each octal digit is a row, from the top.
#[rustfmt::skip]
const GLYPHS: [(char, u16); 14] = [
    ('0', 0o75557), ('1', 0o26227), ('2', 0o71747), ('3', 0o71717), ('4', 0o55711), ('5', 0o74717),
    ('6', 0o74757), ('7', 0o71111), ('8', 0o75757), ('9', 0o75717), ('.', 0o00002), ('-', 0o00700),
    ('+', 0o02720), ('e', 0o74647),
];

/// Renders `tensor` as an image with a color bar below it: blue for negative values, white for
/// zero, red for positive values and green for non-finite values.
///
/// A vector or a matrix is one tile. With more dimensions, the last two form a tile: a convolution
/// weight has one row of tiles per output channel, or a near-square grid if it has one input
/// channel. Above 2,048 cells per side, the map is downsampled, and each cell shows the value with
/// the largest magnitude in its region.
///
/// ```
/// let weight = fulmen::nn::Conv2d::new(1, 32, 3).weight;
/// let (width, height) = fulmen::probes::heat_map(&weight)?.size();
/// assert!(width > 768 && height > 384);
/// # fulmen::Result::<()>::Ok(())
/// ```
pub fn heat_map(tensor: &Tensor) -> Result<Image> {
    ensure!(tensor.numel() > 0, "cannot render an empty tensor of shape {:?}", tensor.size());
    let tiles =
        Tiles::from_tensor(&tensor.f_detach()?.f_to_device(Device::Cpu)?.f_to_kind(Kind::Float)?)?;
    let finite = tiles.values.iter().filter(|value| value.is_finite());
    let max_magnitude =
        f64::from(finite.fold(0f32, |max_magnitude, value| max_magnitude.max(value.abs())));

    let ([rows, columns], [height, width]) = (tiles.grid, tiles.tile);
    let cell_side = (TARGET_SIDE / (rows * height).max(columns * width)).clamp(1, MAX_CELL_SIDE);
    let [cell_height, cell_width] =
        [rows * height, columns * width].map(|cells| cell_side.max(MIN_SIDE.div_ceil(cells)));
    let gap = cell_side.div_ceil(4);
    let (row_stride, column_stride) = (height * cell_height + gap, width * cell_width + gap);
    let (bar_top, bar_width) =
        (rows * row_stride - gap + 2 * MARGIN, (columns * column_stride - gap).max(MIN_BAR_WIDTH));
    let text_top = bar_top + BAR_HEIGHT + 2 * DOT_SIZE;
    let mut canvas = Canvas::new(text_top + 5 * DOT_SIZE + MARGIN, bar_width + 2 * MARGIN);

    for (tile, values) in tiles.values.chunks(height * width).enumerate() {
        let (top, left) =
            (MARGIN + tile / columns * row_stride, MARGIN + tile % columns * column_stride);
        for (cell, value) in values.iter().enumerate() {
            let corner = [top + cell / width * cell_height, left + cell % width * cell_width];
            canvas.fill_rect(
                corner,
                [cell_height, cell_width],
                interpolate_color(f64::from(*value) / max_magnitude.max(f64::MIN_POSITIVE)),
            );
        }
    }
    for x in 0..bar_width {
        canvas.fill_rect(
            [bar_top, MARGIN + x],
            [BAR_HEIGHT, 1],
            interpolate_color(2.0 * x as f64 / (bar_width - 1) as f64 - 1.0),
        );
    }
    let limit_label = if (0.01..100.0).contains(&max_magnitude) {
        format!("{max_magnitude:.3}")
    } else {
        format!("{max_magnitude:.1e}")
    };
    for (label_index, label) in
        [format!("-{limit_label}"), "0".to_owned(), format!("+{limit_label}")].iter().enumerate()
    {
        let label_width = (4 * label.len() - 1) * DOT_SIZE;
        canvas.draw_text([text_top, MARGIN + (bar_width - label_width) * label_index / 2], label);
    }
    Image::from_rgb(
        canvas.width.try_into()?,
        (canvas.pixels.len() / canvas.width).try_into()?,
        canvas.pixels.concat(),
    )
}

/// Maps `value` in `[-1, 1]` to a palette color.
fn interpolate_color(value: f64) -> Color {
    if !value.is_finite() {
        return NON_FINITE_COLOR;
    }
    let position = (value + 1.0) / 2.0 * (PALETTE.len() - 1) as f64;
    let lower_index = (position as usize).min(PALETTE.len() - 2);
    std::array::from_fn(|channel| {
        let [from, to] =
            [lower_index, lower_index + 1].map(|index| f64::from(PALETTE[index][channel]));
        (from + (to - from) * (position - lower_index as f64)).round() as u8
    })
}

/// A grid of equally sized tiles, whose last row may be incomplete. Sizes are `[rows, columns]`.
struct Tiles {
    grid: [usize; 2],
    tile: [usize; 2],
    /// The values of all tiles, concatenated.
    values: Vec<f32>,
}

impl Tiles {
    fn from_tensor(tensor: &Tensor) -> Result<Self> {
        let size: Vec<usize> = tensor.size().iter().map(|&size| size as usize).collect();
        let (grid, tile) = match size[..] {
            [] | [_] => ([1, 1], [1, tensor.numel()]),
            [rows, columns] | [rows, columns, 1, 1] => ([1, 1], [rows, columns]),
            [rows @ (2..), columns @ (2..), height, width] => ([rows, columns], [height, width]),
            [.., height, width] => {
                let tile_count = tensor.numel() / (height * width);
                let square_side =
                    tile_count.isqrt() + usize::from(tile_count.isqrt().pow(2) < tile_count);
                // Prefer a grid up to twice as wide as the square one to an incomplete last row.
                let columns = (square_side..=2 * square_side)
                    .find(|columns| tile_count.is_multiple_of(*columns))
                    .unwrap_or(square_side);
                ([tile_count.div_ceil(columns), columns], [height, width])
            }
        };
        let cells = [grid[0] * tile[0], grid[1] * tile[1]];
        if cells.iter().all(|cells| *cells <= MAX_CELLS) {
            return Ok(Self { grid, tile, values: tensor.f_flatten(0, -1)?.try_into()? });
        }
        let padding = cells[0] * cells[1] - tensor.numel();
        let padded = tensor.f_flatten(0, -1)?.f_constant_pad_nd([0, padding as i64])?;
        let mosaic = padded.f_view([grid[0], grid[1], tile[0], tile[1]].map(|size| size as i64))?;
        let mosaic = mosaic.f_transpose(1, 2)?.f_reshape([1, cells[0] as i64, cells[1] as i64])?;
        let tile = cells.map(|cells| cells.min(MAX_CELLS));
        let (_, max_indices) =
            mosaic.f_abs()?.f_adaptive_max_pool2d(tile.map(|size| size as i64))?;
        Ok(Self {
            grid: [1, 1],
            tile,
            values: mosaic.f_take(&max_indices.f_flatten(0, -1)?)?.try_into()?,
        })
    }
}

struct Canvas {
    width: usize,
    pixels: Vec<Color>,
}

impl Canvas {
    fn new(height: usize, width: usize) -> Self {
        Self { width, pixels: vec![BACKGROUND_COLOR; height * width] }
    }

    fn fill_rect(&mut self, [top, left]: [usize; 2], [height, width]: [usize; 2], color: Color) {
        self.pixels
            .chunks_mut(self.width)
            .skip(top)
            .take(height)
            .for_each(|row| row[left..left + width].fill(color));
    }

    fn draw_text(&mut self, [top, left]: [usize; 2], text: &str) {
        let glyphs =
            text.chars().filter_map(|character| GLYPHS.iter().find(|(key, _)| *key == character));
        for (glyph_index, (_, dots)) in glyphs.enumerate() {
            for dot in (0..15).filter(|dot| dots >> (14 - dot) & 1 == 1) {
                self.fill_rect(
                    [top + dot / 3 * DOT_SIZE, left + (4 * glyph_index + dot % 3) * DOT_SIZE],
                    [DOT_SIZE, DOT_SIZE],
                    TEXT_COLOR,
                );
            }
        }
    }
}
