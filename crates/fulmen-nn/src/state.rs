//! [`State`] with libtorch's tensors.

use crate::weights::RawTensor;
use anyhow::Result;
use fulmen_state::{FileTensor, HostTensor, TensorOps};
use tch::Tensor;

/// Named serde values and named tensors: the container for everything that a checkpoint saves.
/// [`fulmen_state::State`] lists its methods.
///
/// ```
/// use fulmen_nn::State;
///
/// let mut stopping = State::new();
/// stopping.put("best", &f64::INFINITY)?;
/// let mut all = State::new();
/// all.put_child("stopping", stopping);
/// assert_eq!(all.child("stopping").get::<f64>("best")?, f64::INFINITY);
/// # anyhow::Ok(())
/// ```
pub type State = fulmen_state::State<TchTensors>;

/// Selects `tch::Tensor` as the tensor type of a [`State`].
#[doc(hidden)]
pub enum TchTensors {}

impl TensorOps for TchTensors {
    type Tensor = Tensor;

    fn share(tensor: &Tensor) -> Tensor {
        tensor.shallow_clone()
    }

    fn detach(tensor: &Tensor) -> Tensor {
        tensor.detach()
    }

    fn copy(tensor: &Tensor) -> Tensor {
        tensor.copy()
    }

    fn to_host(tensor: &Tensor) -> Result<HostTensor> {
        let raw = RawTensor::from_tensor(tensor)?;
        Ok(HostTensor { dtype: raw.view()?.dtype, shape: raw.shape, bytes: raw.bytes })
    }

    fn from_host(tensor: HostTensor) -> Result<Tensor> {
        RawTensor::from_host(tensor)?.to_tensor()
    }
}
