//! Executes the commands.

use std::rc::Rc;

use super::args::{Args, Command};
use super::config::{Config, Node, build_json_schema};
use super::{Cli, credentials, export, output, sources, tools};
use crate::callbacks::PredictionWriter;
use crate::files::Guard;
use crate::nn::ModuleExt;
use crate::{
    Data, DataModule, DynModel, Loop, OnSignal, Report, Result, RunConfig, Stage, Trainer, console,
    testing,
};
use fulmen_engine::config_error;

pub(super) fn run(cli: &Rc<Cli>, args: &Args) -> Result<()> {
    if args.command == Command::Schema {
        return output::print(format!("{:#}\n", build_json_schema(cli.catalogs())));
    }
    if args.command == Command::Report {
        return tools::write_report(args);
    }
    if args.command == Command::Export && !args.print_config {
        return export::run(cli, args);
    }
    let config = sources::load_config(cli, args)?;
    if args.print_config {
        let document = config.to_document()?;
        let text =
            if args.json { format!("{document}\n") } else { serde_saphyr::to_string(&document)? };
        return output::print(text);
    }
    let stage = match args.command {
        Command::Validate => Stage::Validate,
        Command::Test => Stage::Test,
        Command::Predict => Stage::Predict,
        Command::CheckResume => return check_resume(cli, config, args.json),
        _ => Stage::Fit,
    };

    let mut trainer = Trainer::new();
    if let Some(directory) = &config.top.run_dir {
        trainer = trainer.run_dir(directory.to_relative());
    }
    if let Some(path) = &config.top.ckpt_path {
        if stage != Stage::Fit {
            console::print_line(&format!("Using the checkpoint {}.", path.to_relative().display()));
        }
        trainer = trainer.ckpt_path(path.to_relative());
    }
    if let Some(path) = args.output.as_ref().filter(|_| stage == Stage::Predict) {
        // The writer checks input directories, but does not know the config files.
        let input_files = config.input_paths.iter().filter(|input| input.is_file()).cloned();
        if path.is_file() {
            Guard::Output { inputs: &Vec::from_iter(input_files) }.check(path)?;
        }
        trainer = trainer.callback(PredictionWriter::new(path));
    }
    let mut job = Job::new(cli, &config, trainer, stage)?;
    match args.command {
        Command::LrFind => return tools::find_learning_rate(job, args),
        Command::ScaleBatchSize => return tools::scale_batch_size(job, args),
        _ => {}
    }
    let report = job.run(cli, stage)?;
    if !crate::distributed::is_main_process() {
        return Ok(());
    }
    if stage == Stage::Predict {
        let writer = job.trainer.find_callback::<PredictionWriter>();
        return match writer.filter(|writer| !writer.return_predictions) {
            Some(writer) if args.json => {
                let summary = serde_json::json!({ "output": writer.path, "rows": writer.rows() });
                output::print(format!("{summary}\n"))
            }
            Some(_) => Ok(()),
            None => output::print_predictions(&report, args.json),
        };
    }
    output::print_metrics(&report.metrics, args.json)
}

/// The trainer, model and data module built from a config.
pub(super) struct Job {
    pub trainer: Trainer,
    pub model: Box<dyn DynModel>,
    pub data: Option<Box<dyn DataModule>>,
}

impl Job {
    fn new(cli: &Rc<Cli>, config: &Config, mut trainer: Trainer, stage: Stage) -> Result<Self> {
        trainer.options_mut().clone_from(&config.trainer);
        // Not stored in the config, so that it does not limit a resume with a higher `max_steps`.
        trainer.default_epochs = cli.default_epochs;
        trainer = trainer.config(create_run_config(cli, config)?);
        let parser = cli.clone();
        trainer.spec.fixed_config_parser = Some(Rc::new(move |document| {
            let mut root = Node::from_yaml(&document.to_string(), "the checkpoint's config")?;
            root.take("trainer");
            Ok(Config::resolve(root, &parser)?.get_fixed_options(&parser))
        }));
        if stage == Stage::Fit || config.top.seed_everything.is_some() {
            trainer = trainer.seed(config.seed());
        }
        if let Some(path) = &config.top.init_weights {
            trainer = trainer.init_weights(path.to_relative());
        }
        if let Some(optimizer_config) = config.optim.clone() {
            let cli = cli.clone();
            trainer = trainer.optimizers(move |task, cx| {
                cli.optim.build(&optimizer_config, task.parameters(), cx)
            });
        }

        // Constructors may draw random numbers too.
        crate::seed_everything(config.seed());
        let wrap_error = |key: &'static str| move |error| config_error!("{key}: {error:#}");
        for resolved_class in &config.callbacks {
            let callback = cli.callbacks.builder(resolved_class)(&resolved_class.args);
            trainer = trainer.boxed_callback(callback.map_err(wrap_error("trainer.callbacks"))?);
        }
        for resolved_class in &config.loggers {
            let logger = cli.loggers.builder(resolved_class)(&resolved_class.args);
            #[cfg_attr(not(feature = "mlflow"), allow(unused_mut))]
            let mut logger = logger.map_err(wrap_error("trainer.logger"))?;
            #[cfg(feature = "mlflow")]
            if let Some(mlflow) = (&mut *logger as &mut dyn std::any::Any)
                .downcast_mut::<crate::loggers::MLFlowLogger>()
            {
                let uri = resolved_class.args.get("tracking_uri").filter(|uri| !uri.is_null());
                mlflow.is_uri_stored = uri.is_some_and(|uri| uri.is_stored);
            }
            trainer = trainer.loggers([logger]);
        }
        let data = config
            .data
            .as_ref()
            .map(|resolved_class| cli.data.builder(resolved_class)(&resolved_class.args));
        let data = data.transpose().map_err(wrap_error("data"))?;
        let model = cli.models.builder(&config.model)(&config.model.args)?;

        let trainer = cli.customize.iter().fold(trainer, |trainer, customize| customize(trainer));
        Ok(Self { trainer, model, data })
    }

    fn run(&mut self, cli: &Cli, stage: Stage) -> Result<Report> {
        let body = cli
            .fit_loop
            .as_ref()
            .filter(|_| stage == Stage::Fit)
            .map(|body| Box::new(body) as Loop);
        let data = self.data.as_deref_mut().map(Data::from).unwrap_or_default();
        self.trainer.run(stage, &mut *self.model, data, body)
    }
}

/// The config as it is stored with the run and sent to loggers: without credentials.
fn create_run_config(cli: &Cli, config: &Config) -> Result<RunConfig> {
    let (mut document, mut fixed) = (config.to_document()?, config.get_fixed_options(cli));
    if let Some(key) = credentials::find_redacted_key(document.clone()) {
        return Err(config_error!(
            "`{key}` is a credential, so its value was not stored with the run: give it with --{key}"
        ));
    }
    if config.redacts_credentials {
        credentials::redact_config(&mut fixed);
        let keys = credentials::redact_config(&mut document);
        if let Some(key) = keys.iter().find(|key| key.starts_with("model.")) {
            return Err(config_error!(
                "`{key}` is a credential, and every checkpoint stores the model's options: read it \
                 from an environment variable instead"
            ));
        }
    }
    Ok(RunConfig { document, fixed })
}

fn check_resume(cli: &Rc<Cli>, mut config: Config, as_json: bool) -> Result<()> {
    config.trainer.on_signal = OnSignal::Leave;
    // The check must write only to its temporary directory.
    config.callbacks.iter_mut().for_each(|callback| drop(callback.args.take("dirpath")));
    config.loggers.clear();
    let count = testing::check_resume(|trainer| {
        Job::new(cli, &config, trainer, Stage::Fit)?.run(cli, Stage::Fit)
    })?
    .safe_points;
    output::print(match as_json {
        true => format!("{}\n", serde_json::json!({ "safe_points": count })),
        false => {
            format!("Resuming was bit-exact at all {count} safe points.\n")
        }
    })
}
