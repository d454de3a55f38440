//! A tensor that threads can share.

use crate::raw::{self, Memory};
use anyhow::{Context, Result, bail, ensure};
use std::{fmt, ptr, slice, sync::Arc};
use tch::{Kind, Tensor};

/// A read-only, contiguous CPU tensor that is `Send` and `Sync`. Clones share the memory.
///
/// ```
/// use fulmen_sys::{SharedTensor, ops};
///
/// let data = SharedTensor::new(&tch::Tensor::from_slice(&[10_i64, 11, 12]))?;
/// let batch = std::thread::spawn(move || ops::gather_rows(&data, &[2, 0])).join().unwrap()?;
/// assert_eq!(Vec::<i64>::try_from(batch)?, [12, 10]);
/// # anyhow::Ok(())
/// ```
#[derive(Clone)]
pub struct SharedTensor(Arc<ImmutableStorage>);

struct ImmutableStorage {
    _owner: Tensor,
    data: *const u8,
    length: usize,
    size: Vec<i64>,
    kind: Kind,
    scalar_type: i8,
}

// SAFETY: this struct is the only owner of the tensor and its memory, and never writes to them.
unsafe impl Send for ImmutableStorage {}
// SAFETY: as above.
unsafe impl Sync for ImmutableStorage {}

impl SharedTensor {
    /// Copies `tensor`, whatever its device and strides.
    pub fn new(tensor: &Tensor) -> Result<Self> {
        let copy = raw::copy_contiguous(tensor)?;
        let layout =
            Memory::from_tensor(&copy).context("`SharedTensor` requires a dense tensor")?.layout;
        let kind = copy.f_kind()?;
        let length = layout.numel * kind.elt_size_in_bytes();
        let data = if length == 0 { ptr::dangling() } else { layout.data.cast_const() };
        let (size, scalar_type) = (copy.size(), layout.scalar_type);
        Ok(Self(Arc::new(ImmutableStorage { _owner: copy, data, length, size, kind, scalar_type })))
    }

    /// The shape.
    pub fn size(&self) -> &[i64] {
        &self.0.size
    }

    /// The element type.
    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    /// The elements in row-major order and native byte order.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `_owner` keeps these bytes alive and unchanged.
        unsafe { slice::from_raw_parts(self.0.data, self.0.length) }
    }

    /// Returns a mutable copy.
    pub fn to_tensor(&self) -> Tensor {
        Tensor::from_data_size(self.bytes(), self.size(), self.kind())
    }

    pub(crate) fn gather_rows(&self, rows: &[usize]) -> Result<Tensor> {
        let Some(&row_count) = self.size().first() else {
            bail!("cannot gather rows from a 0-dimensional tensor");
        };
        let row_count = row_count as usize;
        let mut size = self.size().to_vec();
        size[0] = rows.len() as i64;
        let batch = raw::allocate_tensor(&size, &[], self.0.scalar_type)?;
        let row_bytes = self.0.length / row_count.max(1);
        let target = batch.data_ptr().cast::<u8>();
        for (index, &row) in rows.iter().enumerate() {
            ensure!(row < row_count, "row {row} is out of range for a tensor of {row_count} rows");
            let source = &self.bytes()[row * row_bytes..][..row_bytes];
            // SAFETY: `batch` is newly allocated with `rows.len()` rows.
            unsafe {
                target.add(index * row_bytes).copy_from_nonoverlapping(source.as_ptr(), row_bytes)
            };
        }
        Ok(batch)
    }
}

impl fmt::Debug for SharedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedTensor[{:?}, {:?}]", self.size(), self.kind())
    }
}
