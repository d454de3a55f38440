//! Image augmentations, applied in place while a batch is fetched.

use rand::{RngExt, SeedableRng};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One image augmentation. In a config, a list of them is written `[{random_crop: 2}, flip]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Augment {
    /// Pads each side with this many zeros and crops to the original size at a random offset, as
    /// torchvision's `RandomCrop(size, padding)` does.
    RandomCrop(u16),
    /// Flips horizontally with probability 0.5.
    Flip,
}

/// Applies `steps`, in order, to one image of `[height, width]`. The image has any number of
/// channels in planar layout, which are all transformed identically.
///
/// The result depends only on `seed`. Pass the sample's seed, and neither the number of workers
/// nor a resume changes it.
///
/// ```
/// use fulmen::data::augment::{Augment, augment};
///
/// let mut image = [1u8, 2, 3, 4, 5, 6];
/// augment(&[Augment::Flip], &mut image, [2, 3], 7);
/// assert!(image == [1, 2, 3, 4, 5, 6] || image == [3, 2, 1, 6, 5, 4]);
/// ```
pub fn augment<T: Copy + Default>(steps: &[Augment], image: &mut [T], size: [usize; 2], seed: u64) {
    let [height, width] = size;
    if height == 0 || width == 0 {
        return;
    }
    let mut rng = crate::Rng::seed_from_u64(seed);
    for step in steps {
        match *step {
            Augment::RandomCrop(padding) => {
                let max_offset = i32::from(padding);
                let [down, right] =
                    [(); 2].map(|()| rng.random_range(-max_offset..=max_offset) as isize);
                for plane in image.chunks_exact_mut(height * width) {
                    shift_values(plane, down * width as isize);
                    plane.chunks_exact_mut(width).for_each(|row| shift_values(row, right));
                }
            }
            Augment::Flip => {
                if rng.random() {
                    image.chunks_exact_mut(width).for_each(<[T]>::reverse);
                }
            }
        }
    }
}

/// Shifts the values right, or left if `offset` is negative, and fills the gap with zeros.
fn shift_values<T: Copy + Default>(values: &mut [T], offset: isize) {
    let gap = offset.unsigned_abs().min(values.len());
    let kept_count = values.len() - gap;
    if offset > 0 {
        values.copy_within(..kept_count, gap);
        values[..gap].fill(T::default());
    } else if offset < 0 {
        values.copy_within(gap.., 0);
        values[kept_count..].fill(T::default());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use tch::Tensor;

    use super::*;

    /// Counts each result over 5,000 seeds, on an image of 2×3×4 distinct values.
    fn count_results(steps: &[Augment]) -> BTreeMap<Vec<u8>, usize> {
        let mut counts = BTreeMap::new();
        for seed in 0..5000 {
            let mut image: Vec<u8> = (1..=24).collect();
            augment(steps, &mut image, [3, 4], seed);
            *counts.entry(image).or_default() += 1;
        }
        counts
    }

    fn create_image() -> Tensor {
        Tensor::from_slice(&(1..=24).collect::<Vec<u8>>()).view([2, 3, 4])
    }

    fn flatten_to_bytes(image: &Tensor) -> Vec<u8> {
        image.reshape([-1]).try_into().unwrap()
    }

    #[test]
    fn crops_and_flips_match_libtorch_and_are_uniform() {
        let counts = count_results(&[Augment::RandomCrop(2), Augment::Flip]);
        assert_eq!(counts.len(), 50);
        let padded = create_image().constant_pad_nd([2, 2, 2, 2]);
        for (top, left) in (0..5).flat_map(|top| (0..5).map(move |left| (top, left))) {
            let crop = padded.narrow(1, top, 3).narrow(2, left, 4);
            for expected in [crop.flip([2]), crop] {
                assert!((60..140).contains(&counts[&flatten_to_bytes(&expected)]), "{top}, {left}");
            }
        }
    }

    #[test]
    fn crop_outside_the_image_is_zero() {
        assert!(count_results(&[Augment::RandomCrop(u16::MAX)])[&vec![0; 24]] > 4990);
    }
}
