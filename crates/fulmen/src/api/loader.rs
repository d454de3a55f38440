//! The trait for sources of batches.

use super::{Batch, BatchType, Context};
use crate::Result;
use crate::nn::{Module, State};
use fulmen_engine::api::Pass;
use fulmen_engine::distributed::Shard;

/// A source of batches. Use [`DataLoader`](crate::data::DataLoader) or
/// [`StreamLoader`](crate::data::StreamLoader), unless you need a custom order or grouping.
pub trait Loader: 'static {
    /// The type of its batches.
    fn batch_type(&self) -> BatchType;

    /// The number of batches in a pass. A loader that knows it must be able to start at any batch.
    fn num_batches(&self) -> Option<u64>;

    /// Returns an error, before the run's first step, if the loader cannot be used.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Restricts it to one rank's part of each step, with a [`NoBatch`](super::NoBatch) where that
    /// is empty, and returns whether it supports this. If not, each rank reads all its batches and
    /// keeps every nth.
    fn shard(&mut self, _shard: Shard) -> bool {
        false
    }

    /// Starts a pass.
    fn start(&mut self, pass: Pass) -> Result<()>;

    /// The next batch, or `None` at the end of the pass.
    fn next(&mut self, task: &mut dyn Module, cx: &mut Context) -> Result<Option<Box<dyn Batch>>>;

    /// Ends a pass, possibly before its last batch, so that it can release threads and buffers.
    fn finish(&mut self) {}

    /// For the batch-size finder: a loader of the same samples in full batches of this size, or of
    /// all samples if they are fewer, and the number of samples.
    fn resized(&self, _batch_size: usize) -> Option<(Box<dyn Loader>, usize)> {
        None
    }

    /// The values that determine its batches. A resume is rejected if they differ.
    fn settings(&self) -> Result<State> {
        Ok(State::new())
    }

    /// The state that it needs, besides a [`Pass`], to resume.
    fn state_dict(&self) -> Result<State> {
        Ok(State::new())
    }

    /// Restores the result of `state_dict`.
    fn load_state_dict(&mut self, _state: &State) -> Result<()> {
        Ok(())
    }
}

/// Zero or more loaders. A loader converts into this.
///
/// With several, a metric's name ends with its loader's name, as in `val_loss/clean`.
#[derive(Default)]
pub struct Loaders(pub(crate) Vec<(String, Box<dyn Loader>)>);

impl Loaders {
    /// No loader.
    pub fn none() -> Self {
        Self::default()
    }

    /// Adds a loader under a name.
    pub fn with(mut self, name: impl Into<String>, loader: impl Loader) -> Self {
        self.0.push((name.into(), Box::new(loader)));
        self
    }

    /// Whether there is no loader.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<L: Loader> From<L> for Loaders {
    fn from(loader: L) -> Self {
        Self::from(vec![loader])
    }
}

impl<L: Loader> From<Option<L>> for Loaders {
    fn from(loader: Option<L>) -> Self {
        Self::from(Vec::from_iter(loader))
    }
}

/// The loaders get Lightning's names: `dataloader_idx_0` and so on.
impl<L: Loader> From<Vec<L>> for Loaders {
    fn from(loaders: Vec<L>) -> Self {
        let add = |all: Self, (index, loader)| all.with(format!("dataloader_idx_{index}"), loader);
        loaders.into_iter().enumerate().fold(Self::none(), add)
    }
}
