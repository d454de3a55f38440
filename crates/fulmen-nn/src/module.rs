//! The trait that every module implements.

use std::any::Any;

use anyhow::{Error, Result, anyhow};
use tch::Tensor;

use crate::{Buffer, Kept, Mode, Param};

/// A named tree of parameters, buffers and child modules. Implement it with `derive(Module)`.
/// [`ModuleExt`](crate::ModuleExt) provides the operations on the tree.
///
/// ```
/// use fulmen_nn::{Linear, Module, ModuleExt};
/// use tch::Tensor;
///
/// #[derive(Module)]
/// struct Stack {
///     layers: Vec<Linear>,
///     #[module(rename = "fc")]
///     head: Linear,
///     scale: f64,
/// }
///
/// #[fulmen_nn::forward]
/// impl Stack {
///     fn forward(&self, x: &Tensor) -> Tensor {
///         let x = self.layers.iter().fold(x * self.scale, |x, layer| layer.forward(&x).relu());
///         self.head.forward(&x)
///     }
/// }
///
/// let stack = Stack { layers: vec![Linear::new(4, 8)], head: Linear::no_bias(8, 2), scale: 0.5 };
/// let names: Vec<_> = stack.named_parameters().into_iter().map(|(name, _)| name).collect();
/// assert_eq!(names, ["layers.0.weight", "layers.0.bias", "fc.weight"]);
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a module",
    label = "add `#[derive(Module)]` to this type"
)]
pub trait Module: Any + AsDynModule {
    /// Calls `f` with each direct member and its name, such as `layers.0`, in declaration order.
    fn visit<'a>(&'a self, f: &mut dyn FnMut(&str, Member<'a>));

    /// The type's name, without its path or generic arguments.
    fn type_name(&self) -> &'static str;

    /// The type's tags, such as `conv`, by which probes select modules.
    fn tags(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether the type has a `forward` under `#[forward]`.
    fn is_probeable(&self) -> bool {
        false
    }

    /// `Some(n)` if that `forward` takes `&self` and n `&Tensor`, and returns `Tensor` or
    /// `Result<Tensor>`.
    fn forward_arity(&self) -> Option<usize> {
        None
    }

    /// Calls `forward` through dynamic dispatch. The input count must equal
    /// [`forward_arity`](Self::forward_arity).
    fn forward_tensors(&self, _inputs: &[&Tensor]) -> Result<Tensor> {
        Err(create_not_callable_error(self.type_name()))
    }
}

pub(crate) fn create_not_callable_error(type_name: &str) -> Error {
    anyhow!(
        "`{type_name}` cannot be called on tensors: it needs a `fn forward(&self, x: &Tensor, ..)` \
         that returns `Tensor` or `Result<Tensor>`, in an `impl` marked `#[fulmen::forward]`"
    )
}

/// A direct member of a module.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Member<'a> {
    /// A trainable tensor.
    Parameter(&'a Param),
    /// A tensor that is saved but not trained.
    Buffer(&'a Buffer),
    /// A child module.
    Child(&'a dyn Module),
    /// The module's own training or evaluation mode.
    Mode(&'a Mode),
    /// An intermediate tensor that `forward` stores.
    Kept(&'a Kept),
}

/// Upcasts a module, or a trait object of a subtrait of [`Module`], to `dyn Module`. It has a
/// blanket implementation.
pub trait AsDynModule {
    /// This module with its type erased.
    fn as_dyn_module(&self) -> &dyn Module;
}

#[diagnostic::do_not_recommend]
impl<T: Module> AsDynModule for T {
    fn as_dyn_module(&self) -> &dyn Module {
        self
    }
}

impl dyn Module {
    /// The module as a `T`, if that is its type.
    pub fn downcast_ref<T: Module>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }

    /// The module as a mutable `T`, if that is its type.
    pub fn downcast_mut<T: Module>(&mut self) -> Option<&mut T> {
        (self as &mut dyn Any).downcast_mut()
    }
}

/// Joins two path segments with a dot. Either may be empty.
pub(crate) fn join_path(prefix: &str, name: &str) -> String {
    let dot = if prefix.is_empty() || name.is_empty() { "" } else { "." };
    [prefix, dot, name].concat()
}
