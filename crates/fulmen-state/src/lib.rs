//! The state container and safetensors files of fulmen. They are generic over the tensor type, so
//! this crate links no tensor library.

mod file;
mod state;
mod tensor;

pub use file::{FileTensor, TensorFile};
pub use state::State;
pub use tensor::{Dtype, HostTensor, TensorOps, TensorView};
