//! Tensors in host memory, and the operations that a tensor library must provide.

use anyhow::{Context, Result};
use std::fmt::Debug;

pub use safetensors::tensor::Dtype;

/// The operations on one library's tensors that a [`State`](crate::State) needs.
pub trait TensorOps: 'static {
    /// The library's tensor.
    type Tensor: Debug;

    /// Returns a second handle to `tensor`.
    fn share(tensor: &Self::Tensor) -> Self::Tensor;
    /// Returns a tensor that shares the storage of `tensor` but not its autograd graph.
    fn detach(tensor: &Self::Tensor) -> Self::Tensor;
    /// Returns a copy on the same device.
    fn copy(tensor: &Self::Tensor) -> Self::Tensor;
    /// Copies the elements to host memory.
    fn to_host(tensor: &Self::Tensor) -> Result<HostTensor>;
    /// Creates a CPU tensor.
    fn from_host(tensor: HostTensor) -> Result<Self::Tensor>;
}

/// A tensor's elements in row-major order, which can be sent to another thread.
#[derive(Clone, Debug, PartialEq)]
pub struct HostTensor {
    /// The element type.
    pub dtype: Dtype,
    /// The size of each dimension.
    pub shape: Vec<i64>,
    /// The elements, little-endian.
    pub bytes: Vec<u8>,
}

/// A borrowed [`HostTensor`].
#[derive(Clone, Copy)]
pub struct TensorView<'a> {
    /// The element type.
    pub dtype: Dtype,
    /// The size of each dimension.
    pub shape: &'a [i64],
    /// The elements, little-endian.
    pub bytes: &'a [u8],
}

impl TensorView<'_> {
    /// Returns the shape, or an error if it does not match the number of bytes.
    pub fn check_shape(&self) -> Result<Vec<usize>> {
        let Self { dtype, shape, bytes } = self;
        let sizes = shape.iter().map(|&size| usize::try_from(size).ok());
        let matches_length = |sizes: &Vec<usize>| {
            let bit_count = sizes.iter().copied().try_fold(dtype.bitsize(), usize::checked_mul);
            bit_count == bytes.len().checked_mul(8)
        };
        sizes.collect::<Option<_>>().filter(matches_length).with_context(|| {
            format!("{} bytes do not match dtype {dtype} and shape {shape:?}", bytes.len())
        })
    }
}
