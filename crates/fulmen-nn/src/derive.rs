//! Support code for macro expansions. It is not public API.
//!
//! A macro has no type information, so it uses autoref specialization: several traits in
//! [`fallbacks`] define the same method at different reference depths, and method resolution
//! selects the first whose bounds hold.

use std::collections::BTreeMap;
use std::marker::PhantomData;

pub use anyhow::Result;
use anyhow::ensure;
pub use tch::Tensor;

use crate::module::{create_not_callable_error, join_path};
use crate::{Buffer, Kept, Member, Mode, Module, Param};

type Visitor<'v, 'a> = &'v mut dyn FnMut(&str, Member<'a>);

/// A field type that is part of the module tree. `Shape` only prevents overlapping impls.
pub trait Field<Shape> {
    fn walk<'a>(&'a self, name: &str, f: Visitor<'_, 'a>);
}

pub struct Child;
pub struct Leaf;
pub struct Container<Shape>(Shape);

impl<T: Module + ?Sized> Field<Child> for T {
    fn walk<'a>(&'a self, name: &str, f: Visitor<'_, 'a>) {
        f(name, Member::Child(self.as_dyn_module()));
    }
}

macro_rules! impl_leaf_fields {
    ($($ty:ident => $variant:ident),*) => {$(
        impl Field<Leaf> for $ty {
            fn walk<'a>(&'a self, name: &str, f: Visitor<'_, 'a>) {
                f(name, Member::$variant(self));
            }
        }
    )*};
}
impl_leaf_fields!(Param => Parameter, Buffer => Buffer, Mode => Mode, Kept => Kept);

impl<S, T: Field<S> + ?Sized> Field<Container<S>> for Box<T> {
    fn walk<'a>(&'a self, name: &str, f: Visitor<'_, 'a>) {
        T::walk(self, name, f);
    }
}

impl<S, T: Field<S>> Field<Container<S>> for Option<T> {
    fn walk<'a>(&'a self, name: &str, f: Visitor<'_, 'a>) {
        self.iter().for_each(|inner| inner.walk(name, f));
    }
}

impl<S, T: Field<S>> Field<Container<S>> for [T] {
    fn walk<'a>(&'a self, name: &str, f: Visitor<'_, 'a>) {
        for (index, inner) in self.iter().enumerate() {
            inner.walk(&join_path(name, &index.to_string()), f);
        }
    }
}

impl<S, T: Field<S>> Field<Container<S>> for Vec<T> {
    fn walk<'a>(&'a self, name: &str, f: Visitor<'_, 'a>) {
        self.as_slice().walk(name, f);
    }
}

impl<S, T: Field<S>, const N: usize> Field<Container<S>> for [T; N] {
    fn walk<'a>(&'a self, name: &str, f: Visitor<'_, 'a>) {
        self.as_slice().walk(name, f);
    }
}

impl<S, K: AsRef<str>, T: Field<S>> Field<Container<S>> for BTreeMap<K, T> {
    fn walk<'a>(&'a self, name: &str, f: Visitor<'_, 'a>) {
        self.iter().for_each(|(key, inner)| inner.walk(&join_path(name, key.as_ref()), f));
    }
}

macro_rules! impl_tuple_fields {
    ($(($($index:tt $ty:ident $shape:ident),*))*) => {$(
        impl<$($shape, $ty: Field<$shape>),*> Field<Container<($($shape,)*)>> for ($($ty,)*) {
            fn walk<'a>(&'a self, name: &str, f: Visitor<'_, 'a>) {
                $(self.$index.walk(&join_path(name, stringify!($index)), f);)*
            }
        }

        impl<$($ty: crate::tap::Tensors),*> crate::tap::Tensors for ($($ty,)*) {
            fn add_tensors(&self, tensors: &mut Vec<Tensor>) {
                $(self.$index.add_tensors(tensors);)*
            }
        }
    )*};
}
impl_tuple_fields! {
    (0 A S)
    (0 A S, 1 B T)
    (0 A S, 1 B T, 2 C U)
    (0 A S, 1 B T, 2 C U, 3 D V)
    (0 A S, 1 B T, 2 C U, 3 D V, 4 E W)
    (0 A S, 1 B T, 2 C U, 3 D V, 4 E W, 5 F X)
}

/// The receiver for specialization on the type `T`.
pub struct TypeProbe<T: ?Sized>(PhantomData<T>);

impl<T: ?Sized> TypeProbe<T> {
    pub const TYPE: Self = Self(PhantomData);
}

/// The receiver for specialization on a value.
pub struct Value<'a, T>(pub &'a T);

/// Marks a field that is in the tree.
pub struct Visited;
/// Marks a field of type `T` that is not in the tree. `Contents` is [`Data`] or [`Members`].
pub struct Unvisited<T, Contents>(PhantomData<(T, Contents)>);
/// Marks a type that contains no module, parameter or buffer.
pub struct Data;
/// Marks a type that contains a module, parameter or buffer.
pub struct Members;

impl Visited {
    pub fn with<Part>(self, _: Part) -> Self {
        self
    }
}

impl<T, Contents> Unvisited<T, Contents> {
    pub fn with<Part: Combine<Contents>>(self, _: Part) -> Unvisited<T, Part::Output> {
        Unvisited(PhantomData)
    }
}

pub trait Combine<Other> {
    type Output;
}

impl<Other> Combine<Other> for Data {
    type Output = Other;
}

impl<Other> Combine<Other> for Members {
    type Output = Members;
}

#[diagnostic::on_unimplemented(
    message = "this field may hold modules or parameters that would never be trained or saved",
    label = "`derive(Module)` cannot traverse this type",
    note = "hold them in a Vec, array, Option, Box, tuple, BTreeMap<String, _> or a type that derives `Module`, and bound a type parameter by `Module`",
    note = "or exclude the field with `#[module(skip)]`"
)]
pub trait NoHiddenMembers {}

#[diagnostic::do_not_recommend]
impl NoHiddenMembers for Visited {}
#[diagnostic::do_not_recommend]
impl<T> NoHiddenMembers for Unvisited<T, Data> {}

pub fn assert_no_hidden_members(_: impl NoHiddenMembers) {}

/// `#[forward]` implements this.
pub trait Forward: Module + Sized {
    const ERASED: Option<ErasedForward<Self>>;
}

/// A `forward` from `arity` tensors to one.
pub struct ErasedForward<T: ?Sized> {
    pub arity: usize,
    pub call: fn(&T, &[&Tensor]) -> Result<Tensor>,
}

pub fn call<T: Module + ?Sized>(
    forward: Option<ErasedForward<T>>,
    module: &T,
    inputs: &[&Tensor],
) -> Result<Tensor> {
    let name = module.type_name();
    let ErasedForward { arity, call } = forward.ok_or_else(|| create_not_callable_error(name))?;
    let input_count = inputs.len();
    ensure!(
        input_count == arity,
        "`{name}::forward` takes {arity} tensor(s), but got {input_count}"
    );
    call(module, inputs)
}

pub mod fallbacks {
    use super::*;
    use crate::tap::Tensors;

    pub trait __VisitField<T, S> {
        fn __visit<'a>(&self, field: &'a T, name: &str, f: Visitor<'_, 'a>) -> Visited;
    }
    impl<S, T: Field<S>> __VisitField<T, S> for TypeProbe<T> {
        fn __visit<'a>(&self, field: &'a T, name: &str, f: Visitor<'_, 'a>) -> Visited {
            field.walk(name, f);
            Visited
        }
    }

    pub trait __VisitPlain<T> {
        fn __visit(&self, _: &T, _: &str, _: Visitor<'_, '_>) -> Unvisited<T, Data> {
            Unvisited(PhantomData)
        }
    }
    impl<T> __VisitPlain<T> for &TypeProbe<T> {}

    /// Declares one specialization of a method that classifies a type's contents.
    macro_rules! classification {
        ($name:ident $(<$shape:ident>)?, $method:ident -> $classification:ident, for $of:ty $(where T: $bound:path)?) => {
            pub trait $name$(<$shape>)? {
                fn $method(&self) -> $classification {
                    $classification
                }
            }
            impl<T: ?Sized $(+ $bound)?, $($shape)?> $name$(<$shape>)? for $of {}
        };
    }
    classification!(__IsField<S>, __contents -> Members, for &TypeProbe<T> where T: Field<S>);
    classification!(__IsUnpin, __contents -> Data, for &&TypeProbe<T> where T: Unpin);
    classification!(__IsPinned, __contents -> Members, for TypeProbe<T>);
    classification!(__IsModuleObject, __object_contents -> Members, for TypeProbe<T> where T: Module);
    classification!(__IsOtherObject, __object_contents -> Data, for &TypeProbe<T>);

    pub trait __HasForward<T> {
        fn __forward(&self) -> Option<Option<ErasedForward<T>>>;
    }
    impl<T: Forward> __HasForward<T> for TypeProbe<T> {
        fn __forward(&self) -> Option<Option<ErasedForward<T>>> {
            Some(T::ERASED)
        }
    }

    pub trait __NoForward<T> {
        fn __forward(&self) -> Option<Option<ErasedForward<T>>> {
            None
        }
    }
    impl<T> __NoForward<T> for &TypeProbe<T> {}

    pub trait __CollectTensors {
        fn __collect_tensors(&self, tensors: &mut Vec<Tensor>);
    }
    impl<T: Tensors> __CollectTensors for Value<'_, T> {
        fn __collect_tensors(&self, tensors: &mut Vec<Tensor>) {
            self.0.add_tensors(tensors);
        }
    }

    pub trait __CollectNothing {
        fn __collect_tensors(&self, _: &mut Vec<Tensor>) {}
    }
    impl<T> __CollectNothing for &Value<'_, T> {}
}
