//! A simulated device, one per thread, that counts synchronizations and can record operations.

use anyhow::{Result, ensure};
use fulmen_state::{Dtype, HostTensor, TensorOps};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

pub type Operation = Rc<dyn Fn()>;

thread_local! {
    pub static COUNTS: RefCell<Counts> = RefCell::default();
    pub static RECORDING: RefCell<Option<Vec<Operation>>> = RefCell::default();
    pub static RNG_STATE: Cell<u64> = const { Cell::new(0) };
}

#[derive(Debug, Default, PartialEq)]
pub struct Counts {
    pub synchronizations: usize,
    pub captures: usize,
    pub replays: usize,
}

/// Runs `operation`, or records it during a capture.
pub fn launch_operation(operation: impl Fn() + 'static) {
    RECORDING.with_borrow_mut(|recording| match recording {
        Some(operations) => operations.push(Rc::new(operation)),
        None => operation(),
    });
}

pub fn synchronize_device() -> Result<()> {
    ensure!(RECORDING.with_borrow(Option::is_none), "synchronization during a capture");
    COUNTS.with_borrow_mut(|counts| counts.synchronizations += 1);
    Ok(())
}

pub fn draw_uniform() -> f64 {
    RNG_STATE.set(fulmen_engine::base::seed::mix([RNG_STATE.get()]));
    RNG_STATE.get() as f64 / u64::MAX as f64
}

pub struct RngGuard(pub u64);

impl Drop for RngGuard {
    fn drop(&mut self) {
        RNG_STATE.set(self.0);
    }
}

/// A vector. Clones share its storage.
#[derive(Clone, Debug, Default)]
pub struct Tensor {
    values: Rc<RefCell<Vec<f64>>>,
    /// The derivative of a loss with respect to the model's only parameter.
    pub derivative: Option<Box<Tensor>>,
}

impl Tensor {
    pub fn new(values: Vec<f64>) -> Self {
        Self { values: Rc::new(values.into()), derivative: None }
    }

    pub fn to_vec(&self) -> Vec<f64> {
        self.values.borrow().clone()
    }

    pub fn to_scalar(&self) -> f64 {
        self.values.borrow()[0]
    }

    pub fn set_values(&self, values: Vec<f64>) {
        self.values.replace(values);
    }
}

impl TensorOps for Tensor {
    type Tensor = Self;

    fn share(tensor: &Self) -> Self {
        tensor.clone()
    }

    fn detach(tensor: &Self) -> Self {
        Self { derivative: None, ..tensor.clone() }
    }

    fn copy(tensor: &Self) -> Self {
        Self::new(tensor.to_vec())
    }

    fn to_host(tensor: &Self) -> Result<HostTensor> {
        let values = tensor.to_vec();
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Ok(HostTensor { dtype: Dtype::F64, shape: vec![values.len() as i64], bytes })
    }

    fn from_host(tensor: HostTensor) -> Result<Self> {
        Ok(Self::new(tensor.bytes.as_chunks().0.iter().copied().map(f64::from_le_bytes).collect()))
    }
}
