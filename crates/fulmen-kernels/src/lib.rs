//! f32 and bfloat16 kernels for x86-64 with AVX2 or AVX-512. They operate on slices and run on a
//! [`ThreadPool`] that the caller provides. This crate is internal to fulmen.
//!
//! A result depends only on the inputs, the instruction set and the thread count: work is
//! partitioned statically, and partial sums are reduced in a fixed order.
//!
//! ```
//! use fulmen_kernels::gemm::{Addend, multiply};
//! use fulmen_kernels::{Matrix, MatrixMut};
//!
//! let left = Matrix::dense(&[1.0, 2.0, 3.0, 4.0], [2, 2]);
//! let mut output = [0.0; 4];
//! multiply(left, left.transposed(), Addend::Zero, MatrixMut::dense(&mut output, [2, 2]));
//! assert_eq!(output, [5.0, 11.0, 11.0, 25.0]);
//! ```
#![allow(unsafe_code)]

pub mod adam;
pub mod attention;
pub mod bfloat16;
pub mod conv;
pub mod elementwise;
pub mod embedding;
pub mod gemm;
mod isa;
pub mod layer_norm;
mod matrix;
mod parallel;
pub mod pooling;
mod prefetch;
mod simd;
pub mod softmax;
mod transpose;

pub use isa::Isa;
pub use matrix::{Matrix, MatrixMut};
pub use parallel::ThreadPool;
