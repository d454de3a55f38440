//! Reads and writes the safetensors format.

use crate::tensor::{HostTensor, TensorView};
use anyhow::{Context, Result, ensure};
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Serialize;
use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::Path;

/// The limit of the format. Other readers reject a larger header.
const MAX_HEADER_BYTES: usize = 100_000_000;
/// The header length is a little-endian `u64`, and the data is aligned to that size.
const LENGTH_BYTES: usize = size_of::<u64>();

/// A type that a [`TensorFile`] can hold.
pub trait FileTensor: Sized {
    /// Converts a tensor that was read from a file.
    fn from_host(tensor: HostTensor) -> Result<Self>;
    /// Borrows the tensor for writing.
    fn view(&self) -> Result<TensorView<'_>>;
}

impl FileTensor for HostTensor {
    fn from_host(tensor: HostTensor) -> Result<Self> {
        Ok(tensor)
    }

    fn view(&self) -> Result<TensorView<'_>> {
        Ok(TensorView { dtype: self.dtype, shape: &self.shape, bytes: &self.bytes })
    }
}

/// The contents of a safetensors file.
#[derive(Debug, PartialEq)]
pub struct TensorFile<T = HostTensor> {
    /// The header's `__metadata__`.
    pub metadata: BTreeMap<String, String>,
    /// The tensors, by name.
    pub tensors: BTreeMap<String, T>,
}

impl<T> Default for TensorFile<T> {
    fn default() -> Self {
        Self { metadata: BTreeMap::new(), tensors: BTreeMap::new() }
    }
}

/// The safetensors crate writes metadata in hash order, and only to a buffer or a path.
#[derive(Serialize)]
struct Header<'a> {
    #[serde(rename = "__metadata__", skip_serializing_if = "BTreeMap::is_empty")]
    metadata: &'a BTreeMap<String, String>,
    #[serde(flatten)]
    tensors: BTreeMap<&'a str, TensorInfo>,
}

impl<T: FileTensor> TensorFile<T> {
    /// Reads the file at `path`.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            ensure!(fs::metadata(path)?.is_file(), "it is not a file");
            Self::from_bytes(&fs::read(path)?)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Parses a whole file. The header is validated against `bytes` before any data is copied.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (header, data) =
            split_header(bytes).context("it is not a safetensors file, or it is truncated")?;
        let tensors = header.tensors().into_iter().map(|(name, info)| {
            let shape = info.shape.iter().map(|&size| size.try_into()).collect::<Result<_, _>>();
            let shape = shape
                .with_context(|| format!("`{name}` has an invalid shape, {:?}", info.shape))?;
            let bytes = data[info.data_offsets.0..info.data_offsets.1].to_vec();
            let tensor = T::from_host(HostTensor { dtype: info.dtype, shape, bytes });
            let tensor = tensor.with_context(|| format!("cannot load `{name}`"))?;
            Ok((name, tensor))
        });
        Ok(Self {
            tensors: tensors.collect::<Result<_>>()?,
            metadata: header.metadata().clone().into_iter().flatten().collect(),
        })
    }

    /// Writes the file without a second copy in memory. Equal contents give equal bytes.
    pub fn write_to(&self, writer: &mut dyn Write) -> Result<()> {
        let mut views = Vec::new();
        for (name, tensor) in &self.tensors {
            ensure!(name != "__metadata__", "safetensors reserves the name `{name}`");
            let checked = tensor.view().and_then(|view| Ok((name, view, view.check_shape()?)));
            views.push(checked.with_context(|| format!("cannot write `{name}`"))?);
        }
        // Descending element size keeps every tensor aligned.
        views.sort_by_key(|(_, view, _)| std::cmp::Reverse(view.dtype.bitsize()));
        let mut header = Header { metadata: &self.metadata, tensors: BTreeMap::new() };
        let mut offset = 0;
        for (name, view, shape) in &views {
            let data_offsets = (offset, offset + view.bytes.len());
            let info = TensorInfo { dtype: view.dtype, shape: shape.clone(), data_offsets };
            header.tensors.insert(name, info);
            offset = data_offsets.1;
        }
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
        ensure!(
            header.len() <= MAX_HEADER_BYTES,
            "the safetensors header has {} bytes, above the limit of 100 MB: store bulk data as tensors",
            header.len()
        );
        writer.write_all(&(header.len() as u64).to_le_bytes())?;
        writer.write_all(&header)?;
        Ok(views.iter().try_for_each(|(_, view, _)| writer.write_all(view.bytes))?)
    }
}

/// Returns the validated header and the data. `SafeTensors::read_metadata` is not used because it
/// overflows on offsets near `usize::MAX`.
fn split_header(bytes: &[u8]) -> Result<(Metadata, &[u8])> {
    let (length, rest) = bytes.split_first_chunk().context("it has no header")?;
    let length = usize::try_from(u64::from_le_bytes(*length))?;
    let parts = rest.split_at_checked(length).filter(|_| length <= MAX_HEADER_BYTES);
    let (header, data) = parts.with_context(|| format!("the header length {length} is invalid"))?;
    let header: Metadata = serde_json::from_slice(header)?;
    let (expected, actual) = (header.data_len(), data.len());
    ensure!(expected == actual, "the header describes {expected} bytes, but {actual} follow it");
    Ok((header, data))
}
