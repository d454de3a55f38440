//! The forms in which the trainer accepts data.

use super::{DataLoader, DataModule, Loaders, Stream, StreamLoader};

/// The data for one call of the trainer: a data module, loaders, or `()` for the task's own.
/// For `fit`, a pair holds the training and validation loaders. Each split that is not given here
/// comes from the task.
#[derive(Default)]
pub struct Data<'a> {
    pub(crate) module: Option<&'a mut dyn DataModule>,
    pub(crate) main: Loaders,
    pub(crate) validation: Loaders,
}

impl From<()> for Data<'_> {
    fn from((): ()) -> Self {
        Self::default()
    }
}

impl<'a, D: DataModule> From<&'a mut D> for Data<'a> {
    fn from(module: &'a mut D) -> Self {
        Self::from(module as &mut dyn DataModule)
    }
}

impl<'a> From<&'a mut dyn DataModule> for Data<'a> {
    fn from(module: &'a mut dyn DataModule) -> Self {
        Self { module: Some(module), ..Self::default() }
    }
}

impl From<Loaders> for Data<'_> {
    fn from(main: Loaders) -> Self {
        Self { main, ..Self::default() }
    }
}

impl From<DataLoader> for Data<'_> {
    fn from(loader: DataLoader) -> Self {
        Loaders::from(loader).into()
    }
}

impl<S: Stream> From<StreamLoader<S>> for Data<'_> {
    fn from(loader: StreamLoader<S>) -> Self {
        Loaders::from(loader).into()
    }
}

impl<T: Into<Loaders>, V: Into<Loaders>> From<(T, V)> for Data<'_> {
    fn from((train, validation): (T, V)) -> Self {
        Self { module: None, main: train.into(), validation: validation.into() }
    }
}
