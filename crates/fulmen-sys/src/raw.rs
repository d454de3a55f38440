//! Tensors as raw pointers for the bridge and as slices for the kernels.

use crate::error::StripTrace;
use crate::ffi;
use anyhow::{Result, ensure};
use fulmen_kernels::bfloat16::bf16;
use std::{marker::PhantomData, mem::ManuallyDrop, ptr, slice};
use tch::Tensor;

/// libtorch's `ScalarType::Float`.
pub(crate) const FLOAT: i8 = 6;
/// libtorch's `ScalarType::Long`.
const LONG: i8 = 4;

/// An element type that the kernels support.
pub(crate) trait Element: Copy + 'static {
    /// The type's value in libtorch's `ScalarType` enum.
    const SCALAR_TYPE: i8;
}

impl Element for f32 {
    const SCALAR_TYPE: i8 = FLOAT;
}

impl Element for bf16 {
    const SCALAR_TYPE: i8 = 15;
}

/// The `at::Tensor` that a tch tensor points to.
pub(crate) fn as_native(tensor: &Tensor) -> &ffi::Tensor {
    // SAFETY: tch's pointer is an `at::Tensor*` that lives as long as the wrapper.
    unsafe { &*tensor.as_ptr().cast() }
}

pub(crate) fn to_tensor_ptr(tensor: Option<&Tensor>) -> ffi::TensorPtr {
    ffi::TensorPtr { tensor: tensor.map_or(ptr::null_mut(), |t| t.as_ptr().cast_mut().cast()) }
}

pub(crate) fn to_tensor_ptrs(tensors: &[&Tensor]) -> Vec<ffi::TensorPtr> {
    tensors.iter().map(|tensor| to_tensor_ptr(Some(tensor))).collect()
}

/// # Safety
/// `tensor` is null, or comes from C++'s `new` and has no other owner.
pub(crate) unsafe fn take_tensor(tensor: *mut ffi::Tensor) -> Option<Tensor> {
    // SAFETY: tch frees its tensors with `delete`.
    (!tensor.is_null()).then(|| unsafe { Tensor::from_ptr(tensor.cast()) })
}

/// # Safety
/// The result must not outlive `tensor`.
pub(crate) unsafe fn borrow_tensor(tensor: &ffi::Tensor) -> ManuallyDrop<Tensor> {
    // SAFETY: the wrapper is never dropped, so the tensor keeps its one owner.
    ManuallyDrop::new(unsafe { Tensor::from_ptr(ptr::from_ref(tensor).cast_mut().cast()) })
}

/// Allocates an uninitialised CPU tensor, which is contiguous if `strides` is empty.
pub(crate) fn allocate_tensor(sizes: &[i64], strides: &[i64], scalar_type: i8) -> Result<Tensor> {
    let tensor = ffi::empty(sizes, strides, scalar_type).strip_trace()?;
    // SAFETY: the shim returns a new tensor, never null.
    Ok(unsafe { Tensor::from_ptr(tensor.cast()) })
}

/// Returns a detached, contiguous copy on the CPU.
pub(crate) fn copy_contiguous(tensor: &Tensor) -> Result<Tensor> {
    ensure!(tensor.defined(), "the tensor is undefined");
    let options = (tensor.f_kind()?, tch::Device::Cpu);
    let mut copy = Tensor::f_empty(tensor.size(), options).strip_trace()?;
    copy.f_copy_(&tensor.f_detach().strip_trace()?).strip_trace()?;
    Ok(copy)
}

/// The memory of a strided CPU tensor. The tensor's shape must not change while it is borrowed.
#[derive(Clone, Copy)]
pub(crate) struct Memory<'a> {
    pub layout: ffi::Layout,
    _tensor: PhantomData<&'a Tensor>,
}

impl<'a> Memory<'a> {
    pub fn from_tensor(tensor: &'a Tensor) -> Option<Self> {
        let layout = ffi::layout(as_native(tensor));
        layout.in_memory.then_some(Self { layout, _tensor: PhantomData })
    }

    /// The memory of a non-empty f32 tensor.
    pub fn from_f32_tensor(tensor: &'a Tensor) -> Option<Self> {
        Self::from_tensor(tensor).filter(|m| m.layout.scalar_type == FLOAT && m.layout.numel > 0)
    }

    pub fn sizes(&self) -> &'a [i64] {
        // SAFETY: `sizes` is non-null and points to `dims` values.
        unsafe { slice::from_raw_parts(self.layout.sizes, self.layout.dims) }
    }

    pub fn strides(&self) -> &'a [i64] {
        // SAFETY: as for the sizes.
        unsafe { slice::from_raw_parts(self.layout.strides, self.layout.dims) }
    }

    /// The memory range from the first to the last element, if the tensor is non-empty and has
    /// `scalar_type`.
    fn extent<T>(&self, scalar_type: i8) -> Option<*mut [T]> {
        let layout = self.layout;
        (layout.scalar_type == scalar_type && layout.numel > 0).then(|| {
            let steps = self.sizes().iter().zip(self.strides());
            let last: i64 = steps.map(|(size, stride)| (size - 1) * stride).sum();
            ptr::slice_from_raw_parts_mut(layout.data.cast(), last as usize + 1)
        })
    }

    /// The f32 memory range from the first to the last element, including gaps between strides.
    pub fn strided_floats(&self) -> Option<&'a [f32]> {
        // SAFETY: strides are never negative, so the extent is inside the tensor's storage.
        self.extent(FLOAT).map(|values| unsafe { &*values })
    }

    /// All values in memory order, if the tensor is f32 and dense.
    pub fn floats(&self) -> Option<&'a [f32]> {
        self.strided_floats().filter(|_| self.layout.dense)
    }

    /// # Safety
    /// The values must not be accessed in any other way during the slice's lifetime.
    pub unsafe fn floats_mut(&self) -> Option<&'a mut [f32]> {
        self.extent(FLOAT).filter(|_| self.layout.dense).map(|values| unsafe { &mut *values })
    }

    /// The values of a contiguous i64 tensor.
    pub fn indices(&self) -> Option<&'a [i64]> {
        // SAFETY: the extent is the tensor's elements.
        self.extent(LONG).filter(|_| self.layout.contiguous).map(|values| unsafe { &*values })
    }
}

/// The values and shape of a non-empty contiguous CPU tensor.
#[derive(Clone, Copy)]
pub(crate) struct Dense<'a, T> {
    pub values: &'a [T],
    pub sizes: &'a [i64],
}

pub(crate) type DenseF32<'a> = Dense<'a, f32>;
pub(crate) type DenseBf16<'a> = Dense<'a, bf16>;

impl<'a, T: Element> Dense<'a, T> {
    pub fn from_tensor(tensor: &'a Tensor) -> Option<Self> {
        let memory = Memory::from_tensor(tensor).filter(|memory| memory.layout.contiguous)?;
        // SAFETY: the extent is the tensor's elements.
        Some(Self { values: unsafe { &*memory.extent(T::SCALAR_TYPE)? }, sizes: memory.sizes() })
    }

    /// Like [`Self::from_tensor`], but returns `Some(None)` if `tensor` is `None`.
    pub fn from_optional(tensor: Option<&'a Tensor>) -> Option<Option<Self>> {
        tensor.map_or(Some(None), |tensor| Self::from_tensor(tensor).map(Some))
    }

    pub fn shape<const N: usize>(&self) -> Option<[usize; N]> {
        Some(<[i64; N]>::try_from(self.sizes).ok()?.map(|size| size as usize))
    }
}

/// An uninitialised tensor that a kernel writes.
pub(crate) struct UninitTensor<T>(Tensor, PhantomData<T>);

pub(crate) type UninitF32 = UninitTensor<f32>;

impl<T: Element> UninitTensor<T> {
    pub fn new(sizes: &[i64]) -> Result<Self> {
        Self::strided(sizes, &[])
    }

    pub fn strided(sizes: &[i64], strides: &[i64]) -> Result<Self> {
        allocate_tensor(sizes, strides, T::SCALAR_TYPE).map(|tensor| Self(tensor, PhantomData))
    }

    pub fn new_if(needed: bool, sizes: &[i64]) -> Result<Option<Self>> {
        needed.then(|| Self::new(sizes)).transpose()
    }

    pub fn values(&mut self) -> &mut [T] {
        let values = Memory::from_tensor(&self.0).and_then(|memory| memory.extent(T::SCALAR_TYPE));
        // SAFETY: the tensor is dense and has no other reference before `finish`.
        values.map(|values| unsafe { &mut *values }).unwrap_or_default()
    }

    pub fn finish(self) -> Tensor {
        self.0
    }
}
