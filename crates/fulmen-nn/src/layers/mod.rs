//! The built-in layers. Each `forward` panics on a shape error, with libtorch's message.
//!
//! No layer is zero-sized, because forward hooks identify modules by address.

mod activation;
mod attention;
mod conv;
mod conv_nd;
mod dropout;
mod embedding;
mod flatten;
mod identity;
mod linear;
mod norm;
mod pool;
mod pool_nd;
mod recurrent;
mod sample_norm;
mod sequential;
mod sync_norm;
mod transformer;

pub use activation::*;
pub use attention::{Mask, MultiheadAttention};
pub use conv::Conv2d;
pub use conv_nd::{Conv1d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, Size};
pub use dropout::{Dropout, Dropout2d};
pub use embedding::Embedding;
pub use flatten::Flatten;
pub use identity::Identity;
pub use linear::Linear;
pub use norm::{BatchNorm1d, BatchNorm2d, BatchNorm3d, LayerNorm, SyncBatchNorm};
pub use pool::MaxPool2d;
pub use pool_nd::*;
pub use recurrent::{GRU, LSTM, RecurrentOptions};
pub use sample_norm::{GroupNorm, RMSNorm};
pub use sequential::Sequential;
pub use sync_norm::SharedStatistics;
pub use transformer::*;
