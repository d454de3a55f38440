//! Parses the command line. Dotted keys are open-ended, so a static flag table cannot parse it.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde_json::Value as Json;

use super::config::{ConfigDiagnostic, Node, Value, build_inline_schema};
use crate::tuner::{BatchSizeFinder, LearningRateFinder};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Command {
    Fit,
    Validate,
    Test,
    Predict,
    Export,
    CheckResume,
    LrFind,
    ScaleBatchSize,
    Report,
    Schema,
}

impl Command {
    /// The schema of the flags that only this command takes.
    pub fn command_options(self) -> Json {
        match self {
            Self::LrFind => build_inline_schema(LearningRateFinder::json_schema),
            Self::ScaleBatchSize => build_inline_schema(BatchSizeFinder::json_schema),
            _ => Json::Null,
        }
    }
}

pub(super) const COMMANDS: [(Command, &str, &str); 10] = [
    (Command::Fit, "fit", "Train a model, or resume the run in --run_dir"),
    (Command::Validate, "validate", "Evaluate a checkpoint on the validation set"),
    (Command::Test, "test", "Evaluate a checkpoint on the test set"),
    (Command::Predict, "predict", "Write a checkpoint's predictions as CSV, one row per sample"),
    (Command::Export, "export", "Write a checkpoint's weights for PyTorch, to --output"),
    (Command::CheckResume, "check-resume", "Check on a short run that every resume is bit-exact"),
    (Command::LrFind, "lr-find", "Sweep the learning rate, plot the loss, and suggest a value"),
    (Command::ScaleBatchSize, "scale-batch-size", "Find the largest batch that fits in memory"),
    (Command::Report, "report", "Write an HTML report on the given run directories"),
    (Command::Schema, "schema", "Print the JSON schema of the config, for editors"),
];

/// The flags that are not config keys, as (name, value placeholder, description).
pub(super) const FLAGS: [(&str, &str, &str); 6] = [
    ("config", "FILE", "A YAML config. Later ones override earlier ones, and flags override all."),
    ("print_config", "", "Prints the config with every default filled in, and exits."),
    ("json", "", "Prints the metrics as one JSON object, and nothing else, on standard output."),
    (
        "output",
        "FILE",
        "Where `predict` writes its CSV, `export` its .safetensors file or directory, `lr-find` its plot and `report` its HTML.",
    ),
    (
        "help",
        "",
        "Prints this help. `--model.help` prints one section, `--model.help NAME` one class.",
    ),
    ("version", "", "Prints the versions of fulmen and libtorch."),
];

pub(super) enum Request {
    Help {
        section: Option<String>,
        class: Option<String>,
    },
    Version,
    /// Holds the name of the shell.
    Completions(String),
    Run(Args),
}

pub(super) struct Args {
    pub command: Command,
    pub configs: Vec<PathBuf>,
    /// One config layer per flag that sets a key.
    pub overrides: Vec<Node>,
    /// The command-specific flags, which are not config keys.
    pub command_options: Node,
    /// The positional arguments of `report`.
    pub run_dirs: Vec<PathBuf>,
    pub print_config: bool,
    pub json: bool,
    pub output: Option<PathBuf>,
}

pub(super) fn parse(arguments: &[String]) -> Result<Request, ConfigDiagnostic> {
    let (mut command, mut configs, mut overrides) = (None, Vec::new(), Vec::new());
    let (mut print_config, mut json, mut output) = (false, false, None);
    let mut run_dirs = Vec::new();
    let mut arguments = arguments.iter().peekable();
    while let Some(argument) = arguments.next() {
        let flag = match argument.as_str() {
            "-h" => "help",
            "help" if command.is_none() => "help",
            "completions" if command.is_none() => {
                return Ok(Request::Completions(arguments.next().cloned().unwrap_or_default()));
            }
            "-V" => "version",
            "-c" => "config",
            argument if let Some(flag) = argument.strip_prefix("--") => flag,
            argument if command.is_none() => {
                command = Some(find_command(argument)?);
                continue;
            }
            argument if command == Some(Command::Report) => {
                run_dirs.push(parse_path(argument)?);
                continue;
            }
            argument => {
                return Err(ConfigDiagnostic::new(format!(
                    "unexpected argument `{argument}`: pass a config file with --config, and quote \
                     a value that contains spaces: --key \"[1, 2]\""
                )));
            }
        };
        let (key, inline_value) = flag.split_once('=').map_or((flag, None), |(k, v)| (k, Some(v)));
        let key = if key.contains('.') { key.to_owned() } else { key.replace('-', "_") };
        let mut value = || {
            inline_value.or_else(|| {
                arguments.next_if(|argument| !argument.starts_with("--")).map(String::as_str)
            })
        };
        let missing_path = || ConfigDiagnostic::new(format!("--{key} needs a path"));
        let parse_switch =
            || inline_value.map_or(Ok(true), |text| Node::from_flag(&key, text).read());
        match key.as_str() {
            "help" => return Ok(Request::Help { section: None, class: None }),
            "version" => return Ok(Request::Version),
            "config" => configs.push(parse_path(value().ok_or_else(missing_path)?)?),
            "output" => output = Some(parse_path(value().ok_or_else(missing_path)?)?),
            "print_config" => print_config = parse_switch()?,
            "json" => json = parse_switch()?,
            key if let Some(section) = key.strip_suffix(".help") => {
                let (section, class) = (Some(section.to_owned()), value().map(str::to_owned));
                return Ok(Request::Help { section, class });
            }
            key => {
                let node = match value() {
                    Some(text) => Node::from_flag(key, text),
                    // A flag without a value is `true`. It has no `source_text`, so it cannot be
                    // read as a path.
                    None => Node { source_text: None, ..Node::from_flag(key, "true") },
                };
                overrides.push(node.with_value(Value::Map(vec![(key.to_owned(), node.clone())])));
            }
        }
    }

    let names = COMMANDS.map(|(_, name, _)| name).join(", ");
    let command = command.ok_or_else(|| {
        ConfigDiagnostic::new(format!("missing command: expected one of {names}, or --help"))
    })?;
    if output.is_some()
        && !matches!(
            command,
            Command::Predict | Command::Export | Command::LrFind | Command::Report
        )
    {
        return Err(ConfigDiagnostic::new(
            "--output applies only to `predict`, `export`, `lr-find` and `report`; redirect other output with `>`",
        ));
    }
    let (schema, mut command_options) = (command.command_options(), Node::default());
    overrides.retain(|flag: &Node| match flag.entries() {
        [(key, value)] if schema["properties"].get(key).is_some() => {
            *command_options.entry(key) = value.clone();
            false
        }
        _ => true,
    });
    Ok(Request::Run(Args {
        command,
        configs,
        overrides,
        command_options,
        run_dirs,
        print_config,
        json,
        output,
    }))
}

fn parse_path(text: &str) -> Result<PathBuf, ConfigDiagnostic> {
    crate::files::expand_path(text).map_err(|error| ConfigDiagnostic::new(error.to_string()))
}

fn find_command(argument: &str) -> Result<Command, ConfigDiagnostic> {
    let entry = COMMANDS.iter().find(|(_, name, _)| *name == argument.replace('_', "-"));
    let names = COMMANDS.map(|(_, name, _)| name);
    entry
        .map(|(command, ..)| *command)
        .ok_or_else(|| ConfigDiagnostic::unknown("command", argument, &names))
}
