//! The values that a loader yields and a step receives.

use crate::nn::State;
use crate::{Device, Result, Tensor};
use anyhow::anyhow;
use std::any::{Any, TypeId, type_name};
use std::collections::BTreeMap;
use std::fmt;

/// Tensors with their metadata. Tensors, tuples, `Vec`s, `Option`s and maps of
/// them are batches, and [`#[derive(Batch)]`](derive@crate::Batch) makes a struct one.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a batch",
    note = "put `#[derive(Batch)]` on it, or `#[batch(skip)]` on a field that holds no tensors"
)]
pub trait Batch: Any + Send {
    /// Calls `f` on each tensor, with the name of the field that holds it, else with `name`.
    fn visit<'a>(&'a self, name: &str, f: &mut dyn FnMut(&str, &'a Tensor));

    /// Calls `f` on each tensor.
    fn visit_mut(&mut self, f: &mut dyn FnMut(&mut Tensor));

    /// The number of samples, by which losses and metrics are weighted. By default it is the first
    /// dimension of the first tensor.
    fn batch_size(&self) -> Option<usize> {
        let mut size = None;
        self.visit("", &mut |_, tensor| {
            size = size.or_else(|| tensor.size().first().map(|rows| *rows as usize));
        });
        size
    }

    /// Serializes the batch, so that a prediction can be sent to another rank.
    fn to_state(&self) -> Result<State> {
        Err(create_unserializable_error::<Self>())
    }

    /// Deserializes the result of `to_state`.
    fn from_state(_state: &State) -> Result<Self>
    where
        Self: Sized,
    {
        Err(create_unserializable_error::<Self>())
    }

    /// The concrete type.
    fn batch_type(&self) -> BatchType {
        BatchType { id: TypeId::of::<Self>(), name: type_name::<Self>() }
    }
}

impl dyn Batch {
    /// The batch as its concrete type, or an error that names both types.
    pub fn downcast<B: Batch>(&self) -> Result<&B> {
        (self as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| create_mismatch_error::<B>(self.batch_type()))
    }

    /// The batch as its concrete type, or an error that names both types.
    pub fn downcast_mut<B: Batch>(&mut self) -> Result<&mut B> {
        let actual = self.batch_type();
        (self as &mut dyn Any).downcast_mut().ok_or_else(|| create_mismatch_error::<B>(actual))
    }

    /// The batch as its concrete type, or an error that names both types.
    pub fn into_inner<B: Batch>(self: Box<Self>) -> Result<B> {
        let actual = self.batch_type();
        Ok(*(self as Box<dyn Any>).downcast().map_err(|_| create_mismatch_error::<B>(actual))?)
    }

    /// Moves each tensor to a device. A copy to a GPU is asynchronous.
    pub fn move_to(&mut self, device: Device) -> Result<()> {
        let mut result = Ok(());
        self.visit_mut(&mut |tensor| {
            if result.is_ok() && tensor.device() != device {
                result = fulmen_sys::device::upload(tensor, device).map(|moved| *tensor = moved);
            }
        });
        result
    }

    /// Converts each floating-point tensor.
    pub(crate) fn convert_floats(&mut self, kind: crate::Kind) {
        self.visit_mut(&mut |tensor| {
            if tensor.is_floating_point() {
                *tensor = tensor.to_kind(kind);
            }
        });
    }
}

fn create_unserializable_error<B: ?Sized>() -> crate::Error {
    anyhow!(
        "a `{}` cannot be sent to another rank: derive `Batch` for it with no `#[batch(skip)]` field, \
         or implement `to_state` and `from_state`",
        fulmen_engine::base::get_short_type_name::<B>()
    )
}

/// Serializes a composite batch.
fn serialize_parts(parts: &[&dyn Batch]) -> Result<State> {
    let mut state = State::new();
    state.put("parts", &parts.len())?;
    for (index, part) in parts.iter().enumerate() {
        state.put_child(&index.to_string(), part.to_state()?);
    }
    Ok(state)
}

/// Deserializes one part of a composite batch.
fn deserialize_part<B: Batch>(state: &State, index: usize) -> Result<B> {
    B::from_state(&state.child(&index.to_string()))
}

fn serialize_items<'a, B: Batch>(parts: impl IntoIterator<Item = &'a B>) -> Result<State> {
    serialize_parts(&parts.into_iter().map(|part| part as _).collect::<Vec<_>>())
}

fn create_mismatch_error<B: Batch>(actual: BatchType) -> crate::Error {
    if actual == BatchType::of::<NoBatch>() {
        return anyhow!(
            "this rank has no batch, because the step has fewer samples than there are ranks: \
             test for that with `batch.is_absent()`, or set `drop_last`"
        );
    }
    anyhow!("the batch is a `{actual}`, but a `{}` is expected", BatchType::of::<B>())
}

/// The batch of a rank when a step has fewer samples than there are ranks.
///
/// [`Run::train_batch`](crate::Run::train_batch) accepts it: the task's step is skipped,
/// and the rank takes part in the optimizer step. A loop or callback that reads batches can test for it
/// with `batch.is_absent()`.
#[derive(Clone, Copy, Debug)]
pub struct NoBatch;

impl Batch for NoBatch {
    fn visit<'a>(&'a self, _: &str, _: &mut dyn FnMut(&str, &'a Tensor)) {}

    fn visit_mut(&mut self, _: &mut dyn FnMut(&mut Tensor)) {}

    fn batch_size(&self) -> Option<usize> {
        Some(0)
    }
}

impl dyn Batch {
    /// Whether this is a [`NoBatch`].
    pub fn is_absent(&self) -> bool {
        (self as &dyn Any).is::<NoBatch>()
    }
}

/// A batch type, as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchType {
    id: TypeId,
    name: &'static str,
}

impl BatchType {
    /// The value for `B`.
    pub fn of<B: Batch>() -> Self {
        Self { id: TypeId::of::<B>(), name: type_name::<B>() }
    }
}

impl fmt::Display for BatchType {
    /// Prints the type without module paths.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut segments = self.name.split_inclusive(['(', '<', '[', ' ', ',']);
        segments.try_for_each(|path| f.write_str(path.rsplit("::").next().unwrap_or(path)))
    }
}

impl Batch for Tensor {
    fn visit<'a>(&'a self, name: &str, f: &mut dyn FnMut(&str, &'a Tensor)) {
        f(name, self);
    }

    fn visit_mut(&mut self, f: &mut dyn FnMut(&mut Tensor)) {
        f(self);
    }

    fn to_state(&self) -> Result<State> {
        let mut state = State::new();
        state.put_tensor("tensor", self);
        Ok(state)
    }

    fn from_state(state: &State) -> Result<Self> {
        state.tensor("tensor")
    }
}

/// A list holds one item for each sample.
impl<B: Batch> Batch for Vec<B> {
    fn visit<'a>(&'a self, name: &str, f: &mut dyn FnMut(&str, &'a Tensor)) {
        self.iter().for_each(|item| item.visit(name, f));
    }

    fn visit_mut(&mut self, f: &mut dyn FnMut(&mut Tensor)) {
        self.iter_mut().for_each(|item| item.visit_mut(f));
    }

    fn batch_size(&self) -> Option<usize> {
        Some(self.len())
    }

    fn to_state(&self) -> Result<State> {
        serialize_items(self)
    }

    fn from_state(state: &State) -> Result<Self> {
        (0..state.get("parts")?).map(|index| deserialize_part(state, index)).collect()
    }
}

impl<B: Batch> Batch for Option<B> {
    fn visit<'a>(&'a self, name: &str, f: &mut dyn FnMut(&str, &'a Tensor)) {
        self.iter().for_each(|item| item.visit(name, f));
    }

    fn visit_mut(&mut self, f: &mut dyn FnMut(&mut Tensor)) {
        self.iter_mut().for_each(|item| item.visit_mut(f));
    }

    fn batch_size(&self) -> Option<usize> {
        self.as_ref()?.batch_size()
    }

    fn to_state(&self) -> Result<State> {
        serialize_items(self)
    }

    fn from_state(state: &State) -> Result<Self> {
        Ok(Vec::from_state(state)?.pop())
    }
}

impl<B: Batch> Batch for BTreeMap<String, B> {
    fn visit<'a>(&'a self, _: &str, f: &mut dyn FnMut(&str, &'a Tensor)) {
        self.iter().for_each(|(name, item)| item.visit(name, f));
    }

    fn visit_mut(&mut self, f: &mut dyn FnMut(&mut Tensor)) {
        self.values_mut().for_each(|item| item.visit_mut(f));
    }

    fn batch_size(&self) -> Option<usize> {
        self.values().find_map(Batch::batch_size)
    }

    fn to_state(&self) -> Result<State> {
        let mut state = serialize_items(self.values())?;
        state.put("names", &Vec::from_iter(self.keys())).map(|()| state)
    }

    fn from_state(state: &State) -> Result<Self> {
        Ok(state.get::<Vec<String>>("names")?.into_iter().zip(Vec::from_state(state)?).collect())
    }
}

macro_rules! plain_batches {
    ($($type:ty),*) => {$(
        impl Batch for $type {
            fn visit<'a>(&'a self, _: &str, _: &mut dyn FnMut(&str, &'a Tensor)) {}
            fn visit_mut(&mut self, _: &mut dyn FnMut(&mut Tensor)) {}

            fn to_state(&self) -> Result<State> {
                let mut state = State::new();
                state.put("value", self).map(|()| state)
            }

            fn from_state(state: &State) -> Result<Self> {
                state.get("value")
            }
        }
    )*};
}
plain_batches!((), bool, u8, u32, u64, usize, i32, i64, f32, f64, String, std::path::PathBuf);

/// One sample, of which a list can be collated into a batch. See [`ByItem`](crate::data::ByItem).
pub trait Collate: Sized {
    /// The batch.
    type Batch: Batch;

    /// Combines samples into a batch.
    fn collate(items: Vec<Self>) -> Result<Self::Batch>;
}

impl Collate for Tensor {
    type Batch = Tensor;

    fn collate(items: Vec<Self>) -> Result<Tensor> {
        Ok(Tensor::f_stack(&items, 0)?)
    }
}

impl Collate for String {
    type Batch = Vec<String>;

    fn collate(items: Vec<Self>) -> Result<Vec<String>> {
        Ok(items)
    }
}

macro_rules! collated_numbers {
    ($($type:ty),*) => {$(
        impl Collate for $type {
            type Batch = Tensor;

            fn collate(items: Vec<Self>) -> Result<Tensor> {
                Ok(Tensor::f_from_slice(&items)?)
            }
        }
    )*};
}
collated_numbers!(bool, i64, f32, f64);

macro_rules! tuple_batches {
    ($(($($item:ident $index:tt),+))*) => {$(
        impl<$($item: Batch),+> Batch for ($($item,)+) {
            fn visit<'a>(&'a self, name: &str, f: &mut dyn FnMut(&str, &'a Tensor)) {
                $(self.$index.visit(name, f);)+
            }

            fn visit_mut(&mut self, f: &mut dyn FnMut(&mut Tensor)) {
                $(self.$index.visit_mut(f);)+
            }

            fn batch_size(&self) -> Option<usize> {
                None$(.or_else(|| self.$index.batch_size()))+
            }

            fn to_state(&self) -> Result<State> {
                serialize_parts(&[$(&self.$index),+])
            }

            fn from_state(state: &State) -> Result<Self> {
                Ok(($(deserialize_part(state, $index)?,)+))
            }
        }

        impl<$($item: Collate),+> Collate for ($($item,)+) {
            type Batch = ($($item::Batch,)+);

            fn collate(items: Vec<Self>) -> Result<Self::Batch> {
                let columns: ($(Vec<$item>,)+) = items.into_iter().collect();
                Ok(($($item::collate(columns.$index)?,)+))
            }
        }
    )*};
}
tuple_batches! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}
