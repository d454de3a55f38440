//! The thread-local forward hook that every `#[forward]` method calls.
//!
//! Probes are built on [`observe`]. Without an observer, a call costs one flag check.

use std::any::{Any, TypeId};
use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::rc::Rc;

use tch::Tensor;

use crate::{Module, ModuleExt};

/// Identifies a module by its address and type. It is valid until the module is moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ModuleId {
    address: usize,
    /// A module and its first field share an address.
    type_id: TypeId,
}

impl ModuleId {
    /// The identity under which `module` reports its calls.
    pub fn of(module: &dyn Module) -> Self {
        Self { address: std::ptr::from_ref(module).addr(), type_id: (module as &dyn Any).type_id() }
    }
}

/// A callback that receives the tensors that a `forward` returns.
pub type OnReturn = Box<dyn FnOnce(&[Tensor])>;

/// Receives the `forward` calls of one thread.
pub trait Observer {
    /// Whether to report this call of `module`.
    fn watches(&self, module: ModuleId) -> bool;

    /// Called before `forward` runs. `inputs` are the caller's tensors, attached to the autograd
    /// graph.
    fn enter(&self, module: ModuleId, inputs: &[Tensor]) -> OnReturn;
}

thread_local! {
    /// Set while there is an observer or a recorded panic. The fast path reads only this flag.
    static ACTIVE: Cell<bool> = const { Cell::new(false) };
    static OBSERVER: RefCell<Option<Rc<dyn Observer>>> = const { RefCell::new(None) };
    /// The modules that the last panic unwound through, innermost first.
    static UNWOUND: RefCell<Vec<ModuleId>> = const { RefCell::new(Vec::new()) };
}

/// Installs `observer` for this thread, replacing any other, until the guard is dropped.
pub fn observe(observer: Rc<dyn Observer>) -> Observing {
    ACTIVE.set(true);
    Observing { outer: OBSERVER.replace(Some(observer)) }
}

/// The guard that [`observe`] returns.
#[must_use = "dropping it ends the observation"]
pub struct Observing {
    outer: Option<Rc<dyn Observer>>,
}

impl Drop for Observing {
    fn drop(&mut self) {
        ACTIVE.set(true);
        OBSERVER.set(self.outer.take());
    }
}

/// Whether the next call of `module` would be reported. Fused paths that bypass `forward` check it.
pub(crate) fn is_watched(module: &dyn Module) -> bool {
    let observer = || OBSERVER.with_borrow(Clone::clone);
    ACTIVE.get() && observer().is_some_and(|observer| observer.watches(ModuleId::of(module)))
}

/// After a caught panic, the path in `root` of the innermost `forward` that it unwound through.
pub fn take_failed_path(root: &dyn Module) -> Option<String> {
    let modules = root.named_modules();
    UNWOUND.take().into_iter().find_map(|failed| {
        let found = modules.iter().find(|(_, module)| ModuleId::of(*module) == failed);
        found.map(|(path, _)| path.clone())
    })
}

/// A guard for one `forward` call. It is dropped only during unwinding.
#[doc(hidden)]
pub struct CallGuard<T: 'static> {
    address: usize,
    module_type: PhantomData<fn(T)>,
}

// These methods are inlined into every `forward`, so the slow paths are separate cold functions.
impl<T> CallGuard<T> {
    #[inline]
    pub fn of(module: &T) -> Self {
        Self { address: std::ptr::from_ref(module).addr(), module_type: PhantomData }
    }

    #[inline]
    fn id(&self) -> ModuleId {
        ModuleId { address: self.address, type_id: TypeId::of::<T>() }
    }

    #[inline]
    pub fn enter(&self, inputs: impl Fn(&mut Vec<Tensor>)) -> Option<OnReturn> {
        if ACTIVE.get() { report_call(self.id(), &inputs) } else { None }
    }

    #[inline]
    pub fn leave(self, on_return: Option<OnReturn>, outputs: impl Fn(&mut Vec<Tensor>)) {
        std::mem::forget(self);
        if let Some(on_return) = on_return {
            report_return(on_return, &outputs);
        }
    }
}

impl<T> Drop for CallGuard<T> {
    #[inline]
    fn drop(&mut self) {
        record_panic(self.id());
    }
}

#[cold]
fn record_panic(module: ModuleId) {
    ACTIVE.set(true);
    UNWOUND.with_borrow_mut(|unwound| unwound.push(module));
}

#[cold]
fn report_return(on_return: OnReturn, outputs: &dyn Fn(&mut Vec<Tensor>)) {
    on_return(&collect_tensors(outputs));
}

#[cold]
fn report_call(module: ModuleId, inputs: &dyn Fn(&mut Vec<Tensor>)) -> Option<OnReturn> {
    // A new call implies that any earlier panic has been handled.
    UNWOUND.with_borrow_mut(Vec::clear);
    let observer = OBSERVER.with_borrow(Clone::clone);
    ACTIVE.set(observer.is_some());
    let observer = observer.filter(|observer| observer.watches(module))?;
    Some(observer.enter(module, &collect_tensors(inputs)))
}

fn collect_tensors(add: &dyn Fn(&mut Vec<Tensor>)) -> Vec<Tensor> {
    let mut tensors = Vec::new();
    add(&mut tensors);
    tensors
}

/// An argument or result of `forward` whose tensors are visible to probes. Probes ignore values
/// whose type does not implement it.
pub trait Tensors {
    /// Appends a shallow clone of each tensor, in order.
    fn add_tensors(&self, tensors: &mut Vec<Tensor>);
}

impl Tensors for Tensor {
    fn add_tensors(&self, tensors: &mut Vec<Tensor>) {
        if self.defined() {
            tensors.push(self.shallow_clone());
        }
    }
}

macro_rules! impl_for_pointers {
    ($([$($generics:tt)*] $ty:ty),*) => {$(
        impl<$($generics)*> Tensors for $ty {
            fn add_tensors(&self, tensors: &mut Vec<Tensor>) {
                (**self).add_tensors(tensors);
            }
        }
    )*};
}
impl_for_pointers!(
    [T: Tensors + ?Sized] &T, [T: Tensors + ?Sized] &mut T, [T: Tensors + ?Sized] Box<T>,
    [T: Tensors] Vec<T>, [] crate::Param, [] crate::Buffer
);

macro_rules! impl_for_collections {
    ($([$($generics:tt)*] $ty:ty),*) => {$(
        impl<T: Tensors, $($generics)*> Tensors for $ty {
            fn add_tensors(&self, tensors: &mut Vec<Tensor>) {
                self.iter().for_each(|inner| inner.add_tensors(tensors));
            }
        }
    )*};
}
impl_for_collections!([] [T], [const N: usize] [T; N], [] Option<T>, [E] Result<T, E>);

macro_rules! impl_for_scalars {
    ($($ty:ty),*) => {$(
        impl Tensors for $ty {
            fn add_tensors(&self, _: &mut Vec<Tensor>) {}
        }
    )*};
}
impl_for_scalars!((), bool, i32, i64, u32, u64, usize, f32, f64, str, String);
