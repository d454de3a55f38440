//! A command line for your own models and data, in the manner of LightningCLI.
//!
//! [`Cli`] gives a program the commands `fit`, `validate`, `test` and `predict`, YAML configs,
//! dotted flags and `--help`. `docs/command-line.md` is its manual.

mod args;
mod commands;
mod completions;
mod config;
mod credentials;
mod export;
mod help;
mod loggers;
mod optim;
mod output;
mod sources;
mod tools;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;
use std::rc::Rc;

pub use crate::absolute_path::AbsolutePath;
pub use config::Options;
pub use optim::TotalSteps;

use self::args::Request;
use self::config::{Catalogs, Class, ConfigDiagnostic, Node, Registry};
use self::optim::OptimRegistry;
use crate::callbacks::{
    BackboneFinetuning, DeviceStatsMonitor, EMAWeightAveraging, EarlyStopping,
    GradientAccumulationScheduler, LearningRateMonitor, ModelCheckpoint, ModelSummary,
    PredictionWriter, StochasticWeightAveraging, ThroughputMonitor, Timer, WeightAveraging,
};
use crate::exit_status;
use crate::loggers::Logger;
use crate::nn::Param;
use crate::nn::lr_scheduler::Scheduler;
use crate::nn::optim::Optimizer;
use crate::{Build, Callback, DataModule, DynModel, Lazy, Result, Run, Trainer, console, panics};
use fulmen_engine::base::get_short_type_name;

/// A data module, callback or logger that a config can name. It is implemented for every type that
/// derives `Serialize`, `Deserialize` and `JsonSchema`: the fields are the options.
pub trait FromConfig: Sized + 'static {
    /// The type of its `init_args`.
    type Config: Options;

    /// The name that `class_path` refers to.
    fn name() -> &'static str {
        get_short_type_name::<Self>()
    }

    /// Constructs the value. An error is reported as a config error, so read files in `setup`.
    fn from_config(config: Self::Config) -> Result<Self>;
}

impl<T: Options> FromConfig for T {
    type Config = T;

    fn from_config(config: T) -> Result<T> {
        Ok(config)
    }
}

type Builder<T> = fn(&Node) -> Result<Box<T>>;
type FitLoop = Box<dyn Fn(&mut Run) -> Result<()>>;

/// A command-line program that trains and evaluates the registered classes from a config.
///
/// ```
/// use fulmen::prelude::*;
/// use schemars::JsonSchema;
/// use serde::{Deserialize, Serialize};
///
/// #[derive(Serialize, Deserialize, JsonSchema)]
/// struct Size {
///     /// The number of inputs.
///     width: i64,
/// }
///
/// #[derive(Module)]
/// struct Shrinker {
///     layer: nn::Linear,
/// }
///
/// impl Build for Shrinker {
///     type Config = Size;
///     type DataInfo = ();
///
///     fn build(size: &Size, _: &()) -> Result<Self> {
///         Ok(Self { layer: nn::Linear::new(size.width, 1) })
///     }
/// }
///
/// #[fulmen::hooks]
/// impl Task for Shrinker {
///     type Batch = Tensor;
///
///     fn training_step(&mut self, x: &Tensor, _: &mut TrainContext) -> Result<Outcome> {
///         Ok(self.layer.forward(x).square().mean(Kind::Float).into())
///     }
/// }
///
/// #[derive(Serialize, Deserialize, JsonSchema)]
/// struct Noise {}
///
/// #[fulmen::hooks]
/// impl DataModule for Noise {
///     fn train_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
///         let x = Tensor::randn([64, 4], (Kind::Float, Device::Cpu));
///         Ok(DataLoader::new(TensorDataset::new(x)?, 8).into())
///     }
/// }
///
/// // A `main` ends with `.run()`, which reads the program's own arguments.
/// let cli = Cli::new().model::<Shrinker>().data::<Noise>();
/// cli.run_with(["fit", "--model.width=4", "--optimizer=SGD", "--trainer.fast_dev_run"])?;
/// # Result::<()>::Ok(())
/// ```
pub struct Cli {
    models: Registry<Builder<dyn DynModel>>,
    data: Registry<Builder<dyn DataModule>>,
    callbacks: Registry<Builder<dyn Callback>>,
    loggers: Registry<Builder<dyn Logger>>,
    optim: OptimRegistry,
    default_epochs: Option<u32>,
    fit_loop: Option<FitLoop>,
    customize: Vec<Box<dyn Fn(Trainer) -> Trainer>>,
}

impl Default for Cli {
    fn default() -> Self {
        Self::new()
    }
}

impl Cli {
    /// Creates a command line with the built-in callbacks, loggers, optimizers and schedulers.
    pub fn new() -> Self {
        let cli = Self {
            models: Registry::new("model"),
            data: Registry::new("data module"),
            callbacks: Registry::new("callback"),
            loggers: Registry::new("logger"),
            optim: OptimRegistry::new(),
            default_epochs: None,
            fit_loop: None,
            customize: Vec::new(),
        };
        cli.with_builtin_loggers()
            .callback::<EarlyStopping>()
            .callback::<ModelCheckpoint>()
            .callback::<ModelSummary>()
            .callback::<LearningRateMonitor>()
            .callback::<Timer>()
            .callback::<EMAWeightAveraging>()
            .callback::<StochasticWeightAveraging>()
            .callback::<WeightAveraging>()
            .callback::<BackboneFinetuning>()
            .callback::<GradientAccumulationScheduler>()
            .callback::<PredictionWriter>()
            .callback::<ThroughputMonitor>()
            .callback::<DeviceStatsMonitor>()
    }

    /// Adds a model under its type's name. The first is the default.
    pub fn model<M: Build<Config: Options>>(mut self) -> Self {
        let class = Class::new::<M::Config>(get_short_type_name::<M>());
        self.models.add(class, |args| Ok(Box::new(Lazy::<M>::new(args.read()?))));
        self
    }

    /// Adds a data module. The first is the default. Without any, the model provides the loaders.
    pub fn data<D: DataModule + FromConfig>(mut self) -> Self {
        let class = Class::new::<D::Config>(D::name());
        self.data.add(class, |args| Ok(Box::new(D::from_config(args.read()?)?)));
        self
    }

    /// Adds a callback that `trainer.callbacks` can list.
    pub fn callback<C: Callback + FromConfig>(mut self) -> Self {
        let class = Class::new::<C::Config>(C::name());
        self.callbacks.add(class, |args| Ok(Box::new(C::from_config(args.read()?)?)));
        self
    }

    /// Adds a logger that `trainer.logger` can name.
    pub fn logger<L: Logger + FromConfig>(mut self) -> Self {
        let class = Class::new::<L::Config>(L::name());
        self.loggers.add(class, |args| Ok(Box::new(L::from_config(args.read()?)?)));
        self
    }

    /// Adds an optimizer that `optimizer` can name. `build` gets the model's parameters.
    pub fn optimizer<C: Options, O: Optimizer>(
        mut self,
        name: &str,
        build: impl Fn(Vec<Param>, &C) -> Result<O> + 'static,
    ) -> Self {
        self.optim.add_optimizer(name, build);
        self
    }

    /// Adds a scheduler that `lr_scheduler` can name.
    pub fn lr_scheduler<C: Options>(
        mut self,
        name: &str,
        build: impl Fn(&C, TotalSteps) -> Result<Box<dyn Scheduler>> + 'static,
    ) -> Self {
        self.optim.add_scheduler(name, build);
        self
    }

    /// Adds a function that `LambdaLR` can name as its `lr_lambda`.
    pub fn lr_lambda(mut self, name: &str, factor: impl Fn(u64) -> f64 + 'static) -> Self {
        self.optim.lambdas.insert(name.to_owned(), Rc::new(factor));
        self
    }

    /// Sets the number of epochs of a `fit` without `max_epochs`, `max_steps` or `max_time`.
    pub fn default_epochs(self, epochs: u32) -> Self {
        Self { default_epochs: Some(epochs), ..self }
    }

    /// Replaces the loop that `fit` and `check-resume` run.
    pub fn fit_loop(self, fit: impl Fn(&mut Run) -> Result<()> + 'static) -> Self {
        Self { fit_loop: Some(Box::new(fit)), ..self }
    }

    /// Applies `customize` to each trainer built from the config, for settings that need code.
    pub fn trainer(mut self, customize: impl Fn(Trainer) -> Trainer + 'static) -> Self {
        self.customize.push(Box::new(customize));
        self
    }

    /// Runs with the process's arguments, and prints any error to standard error. The exit status
    /// is 0 on success, 2 for a usage or config error, 1 for any other failure, and 128 + n after
    /// signal n.
    #[must_use = "return it from `main`"]
    pub fn run(self) -> ExitCode {
        match self.run_with(std::env::args_os().skip(1)) {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                console::print_line_on_any_rank(&credentials::redact_urls(&format!(
                    "error: {error:#}"
                )));
                exit_status(&error).into()
            }
        }
    }

    /// Runs with `arguments`, the first of which is the command.
    pub fn run_with(self, arguments: impl IntoIterator<Item: Into<OsString>>) -> Result<()> {
        let arguments: Result<Vec<String>, _> =
            arguments.into_iter().map(|argument| argument.into().into_string()).collect();
        let cli = Rc::new(self);
        let result = panics::catch(|| {
            let arguments = arguments.map_err(|argument| {
                ConfigDiagnostic::new(format!("{argument:?} is not valid UTF-8"))
            })?;
            match args::parse(&arguments)? {
                Request::Help { section, class } => {
                    output::print(help::render(&cli, section.as_deref(), class.as_deref())?)
                }
                Request::Completions(shell) => {
                    output::print(completions::generate_script(&cli, &shell)?)
                }
                Request::Version => {
                    let (fulmen, libtorch) =
                        (env!("CARGO_PKG_VERSION"), fulmen_sys::libtorch_version());
                    output::print(format!("fulmen {fulmen} on libtorch {libtorch}\n"))
                }
                Request::Run(args) => commands::run(&cli, &args),
            }
        });
        result.map_err(|error| match error.is::<ConfigDiagnostic>() {
            true => crate::ConfigError(format!("{error:#}")).into(),
            false => error,
        })
    }

    fn catalogs(&self) -> Catalogs<'_> {
        Catalogs {
            model: &self.models.catalog,
            data: &self.data.catalog,
            optimizer: &self.optim.optimizers.catalog,
            lr_scheduler: &self.optim.schedulers.catalog,
            callbacks: &self.callbacks.catalog,
            loggers: &self.loggers.catalog,
        }
    }
}

/// The file name in `argv[0]`.
fn get_program_name() -> String {
    let argv0 = std::env::args_os().next().unwrap_or_default();
    Path::new(&argv0).file_name().unwrap_or_default().to_string_lossy().into_owned()
}
