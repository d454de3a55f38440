//! The models that the trainer accepts: a task, or one that is built lazily from its data.

use crate::data::DataInfo;
use crate::nn::{ModuleExt, State};
use crate::pretrained::Export;
use crate::{Checkpoint, DynTask, Result, Task, TaskKey};
use anyhow::Context as _;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::path::Path;

/// A task whose shape depends on its data. Pass it to the trainer as a [`Lazy`].
pub trait Build: Task {
    /// The hyperparameters, such as widths.
    type Config: Serialize + DeserializeOwned + 'static;
    /// The result of [`DataModule::data_info`](crate::DataModule::data_info), such as the number of
    /// classes or a fitted scaling. Use `()` if the task does not depend on the data.
    type DataInfo: Serialize + DeserializeOwned;

    /// Creates the task with new weights.
    fn build(config: &Self::Config, info: &Self::DataInfo) -> Result<Self>;

    /// Creates the task into which a checkpoint will be loaded. `saved` is the result of its
    /// `state_dict`. A task whose `build` reads pretrained files overrides this to avoid reading them.
    fn rebuild(config: &Self::Config, info: &Self::DataInfo, _saved: &State) -> Result<Self> {
        Self::build(config, info)
    }

    /// The files that the `export` command writes. By default, the weights under their own names.
    fn export(&self) -> Result<Export> {
        Ok(Export::new(self.weights_under_all_names()))
    }

    /// Rebuilds a trained task from a checkpoint alone.
    fn load_from_checkpoint(path: impl AsRef<Path>) -> Result<Self> {
        let checkpoint = Checkpoint::read(path)?;
        let blueprint = checkpoint.blueprint().context(
            "this checkpoint's task was not trained through `Lazy`, so it cannot be rebuilt: \
             create the task and call `Checkpoint::load_into`",
        )?;
        let info = blueprint.get::<DataInfo>("data_info")?.read()?;
        let mut task =
            Self::rebuild(&blueprint.get("config")?, &info, &checkpoint.state.child("task"))?;
        checkpoint.load_into(&mut task)?;
        Ok(task)
    }
}

/// A task that the trainer builds once, after its data module's `setup`.
pub struct Lazy<T: Build> {
    config: T::Config,
    built: Option<(T, DataInfo)>,
}

impl<T: Build> Lazy<T> {
    /// A task that will be built with this config.
    pub fn new(config: T::Config) -> Self {
        Self { config, built: None }
    }

    /// The task, once it is built.
    pub fn get(&self) -> Option<&T> {
        self.built.as_ref().map(|(task, _)| task)
    }

    /// The task, once it is built.
    pub fn get_mut(&mut self) -> Option<&mut T> {
        self.built.as_mut().map(|(task, _)| task)
    }

    /// The task, once it is built.
    pub fn into_inner(self) -> Option<T> {
        self.built.map(|(task, _)| task)
    }
}

/// A [`Model`] without its task's type.
pub trait DynModel {
    /// The task, if it is built.
    fn task(&mut self) -> Option<&mut dyn DynTask>;

    /// Builds the task, unless it is built. `start` is the checkpoint that will be loaded into it.
    fn build_from(&mut self, _info: DataInfo, _start: Option<&Checkpoint>) -> Result<()> {
        Ok(())
    }

    /// The result of [`Build::export`] for the built task.
    fn export(&mut self) -> Result<Export>;

    /// The config and data info from which the task was built. Empty for a plain task.
    fn blueprint(&self) -> Result<State> {
        Ok(State::new())
    }

    /// A stored [`blueprint`](Self::blueprint), with the default of each config field that it lacks.
    fn complete_blueprint(&self, stored: &State) -> Result<State> {
        Ok(stored.shallow_clone())
    }
}

/// A [`Task`] or a [`Lazy`] one.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a task",
    note = "write `#[fulmen::hooks] impl Task for {Self} {{ .. }}`"
)]
pub trait Model: DynModel {
    /// The task.
    type Task: Task;
}

impl<T: Task> TaskKey<T> {
    /// The key for the task of `_model`.
    pub fn of(_model: &impl Model<Task = T>) -> Self {
        Self(std::marker::PhantomData)
    }
}

impl<T: Task> DynModel for T {
    fn task(&mut self) -> Option<&mut dyn DynTask> {
        Some(self)
    }

    fn export(&mut self) -> Result<Export> {
        Ok(Export::new(self.weights_under_all_names()))
    }
}

impl<T: Task> Model for T {
    type Task = T;
}

impl<T: Build> DynModel for Lazy<T> {
    fn task(&mut self) -> Option<&mut dyn DynTask> {
        self.get_mut().map(|task| task as _)
    }

    fn build_from(&mut self, info: DataInfo, start: Option<&Checkpoint>) -> Result<()> {
        if self.built.is_none() {
            let task = match start {
                Some(start) => T::rebuild(&self.config, &info.read()?, &start.state.child("task")),
                None => T::build(&self.config, &info.read()?),
            };
            self.built = Some((task?, info));
        }
        Ok(())
    }

    fn export(&mut self) -> Result<Export> {
        self.get().context("the model has not been built")?.export()
    }

    fn blueprint(&self) -> Result<State> {
        let mut blueprint = State::new();
        blueprint.put("config", &self.config)?;
        blueprint.put("data_info", &self.built.as_ref().map(|(_, info)| info))?;
        Ok(blueprint)
    }

    fn complete_blueprint(&self, stored: &State) -> Result<State> {
        let mut blueprint = stored.shallow_clone();
        blueprint.put("config", &stored.get::<T::Config>("config")?).map(|()| blueprint)
    }
}

impl<T: Build> Model for Lazy<T> {
    type Task = T;
}
