use tch::Tensor;

use crate::failure::OrPanic;
use crate::{Conv2d, Module, forward};

/// Modules that each take one tensor and return one, applied in order and named `0`, `1`, …
///
/// ```
/// use fulmen_nn::{Linear, ModuleExt, ReLU, Sequential};
///
/// let net = Sequential::new().then(Linear::new(4, 8)).then(ReLU::new()).then(Linear::new(8, 2));
/// assert!(net.weights().contains_key("2.bias"));
/// ```
#[derive(Default, Module)]
pub struct Sequential(Vec<Box<dyn Module>>);

#[forward]
impl Sequential {
    /// Creates an empty sequence, which returns its input.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends `module`, whose `forward` must be under `#[forward]`.
    pub fn then(mut self, module: impl Module) -> Self {
        self.0.push(Box::new(module));
        self
    }

    /// Passes `x` through each module.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let (mut x, mut rest) = (x.shallow_clone(), &self.0[..]);
        while let [module, after @ ..] = rest {
            (x, rest) = if let [relu, pool, after @ ..] = after
                && let Some(conv) = module.downcast_ref::<Conv2d>()
                && let (Some(relu), Some(pool)) = (relu.downcast_ref(), pool.downcast_ref())
            {
                (conv.forward_pooled(&x, relu, pool), after)
            } else {
                (module.forward_tensors(&[&x]).or_panic(), after)
            };
        }
        x
    }
}
