//! Loads the config of a command: the stored config, then the files, then the flags.

use super::args::{Args, Command};
use super::config::{
    Config, ConfigDiagnostic, INIT_ARGS, Layers, Node, TopLevel, Value, check_top_level,
};
use super::{AbsolutePath, Cli, credentials};
use crate::{Checkpoint, Result, console, files};

/// Applied after the config files and before the flags.
const CHECK_RESUME_OVERRIDES: &str = "
trainer:
  max_epochs: 2
  max_steps: null
  max_time: null
  limit_train_batches: 4
  limit_val_batches: 2
  val_check_interval: 0.5
  check_val_every_n_epoch: 1
  log_every_n_steps: 1
  enable_progress_bar: false
  enable_model_summary: false
";

pub(super) fn load_config(cli: &Cli, args: &Args) -> Result<Config> {
    let mut user_layers = Vec::new();
    for path in &args.configs {
        let layer = Node::from_file(path)?;
        if layer.is_null() {
            console::print_line(&format!("{} is empty and is ignored.", path.display()));
        }
        user_layers.push(layer);
    }
    if args.command == Command::CheckResume {
        user_layers.push(Node::from_yaml(CHECK_RESUME_OVERRIDES, "check-resume")?);
    }
    user_layers.extend(args.overrides.iter().cloned());
    let is_training = matches!(
        args.command,
        Command::Fit | Command::CheckResume | Command::LrFind | Command::ScaleBatchSize
    );
    let locations = read_locations(&user_layers)?;
    let stored = read_stored_config(&locations, is_training)?;

    // With --config, `fit` ignores the stored config, so that a deleted line takes effect.
    let base = stored.as_ref().filter(|_| !is_training || args.configs.is_empty());
    let mut layers = Layers::new(cli.catalogs());
    let root = layers.combine(base.into_iter().chain(&user_layers))?;
    check_top_level(&root, cli.catalogs())?;
    let mut config = Config::resolve(root, cli)?;
    layers.warnings.iter().for_each(|warning| console::print_line(warning));
    let mut stored_json = stored.as_ref().map(Node::read).transpose()?.unwrap_or_default();
    let named_paths = [&config.to_document()?, &stored_json].map(files::find_input_paths);
    config.input_paths = [args.configs.clone(), named_paths.concat()].concat();
    let has_plaintext = !credentials::redact_config(&mut stored_json).is_empty();
    let has_checkpoint = || {
        let run_dir = locations.run_dir.as_deref();
        locations.ckpt_path.is_some()
            || run_dir.is_some_and(files::ownership::has_recovery_checkpoint)
    };
    config.redacts_credentials = !(has_plaintext && has_checkpoint());

    if !args.print_config && args.command != Command::CheckResume {
        let stored_init_weights =
            stored.map(|stored| stored.read_key("init_weights")).transpose()?.flatten();
        let has_flag = args.overrides.iter().any(|flag| flag.get("init_weights").is_some());
        if !is_training
            && has_flag
            && stored_init_weights.is_some()
            && stored_init_weights == config.top.init_weights
        {
            Err(ConfigDiagnostic::new(
                "the run began with these `init_weights`: omit the flag to evaluate the run, or \
                 pass only its --config to evaluate them",
            ))?;
        }
        let is_pretrained = config.model.resolved[INIT_ARGS]["pretrained"].is_string();
        // A pretrained model can be evaluated without a checkpoint.
        if !is_pretrained || config.top.run_dir.is_some() || config.top.ckpt_path.is_some() {
            select_weights(&mut config.top, stored_init_weights, is_training)?;
        }
    }
    Ok(config)
}

/// The checkpoint that the flags select, if neither it nor the command line configures a model.
pub(super) fn find_checkpoint_without_config(args: &Args) -> Result<Option<AbsolutePath>> {
    let is_location = |flag: &Node| flag.check_keys(&["run_dir", "ckpt_path"]).is_ok();
    if !args.configs.is_empty() || !args.overrides.iter().all(is_location) {
        return Ok(None);
    }
    let mut locations = read_locations(&args.overrides)?;
    if read_stored_config(&locations, false)?.is_some() {
        return Ok(None);
    }
    select_weights(&mut locations, None, false)?;
    Ok(locations.ckpt_path)
}

/// Reads `run_dir` and `ckpt_path`, which locate the stored config, from the user's layers.
fn read_locations(layers: &[Node]) -> Result<TopLevel, ConfigDiagnostic> {
    let mut locations = Node::default();
    for key in ["run_dir", "ckpt_path"] {
        if let Some(value) = layers.iter().rev().find_map(|layer| layer.get(key)) {
            *locations.entry(key) = value.clone();
        }
    }
    TopLevel::from_node(&locations)
}

/// The config of the run that is being resumed, or of the checkpoint that is being evaluated.
fn read_stored_config(locations: &TopLevel, is_training: bool) -> Result<Option<Node>> {
    let (run_dir, ckpt_path) = (locations.run_dir.as_ref(), locations.ckpt_path.as_ref());
    let file = run_dir.map(|directory| directory.to_relative().join("config.yaml"));
    let mut stored = match file.filter(|file| file.exists() && (is_training || ckpt_path.is_none()))
    {
        Some(file) => Node::from_file(&file)?,
        None => {
            let in_run_dir = || Checkpoint::find_in(run_dir?.to_relative()).ok();
            let Some(path) =
                ckpt_path.map(|path| path.to_relative().to_owned()).or_else(in_run_dir)
            else {
                return Ok(None);
            };
            let Some(config) = Checkpoint::read(&path)?.config() else { return Ok(None) };
            let mut config = Node::from_yaml(&config.to_string(), &path.display().to_string())?;
            remove_destinations(config.entry("trainer"));
            config
        }
    };
    stored.mark_stored();
    Ok(Some(stored))
}

/// Removes loggers and output paths, because the checkpoint may be another user's.
fn remove_destinations(trainer: &mut Node) {
    trainer.take("logger");
    trainer.take("default_root_dir");
    if let Value::List(callbacks) = &mut trainer.entry("callbacks").value {
        for callback in callbacks {
            let args = callback.entry(INIT_ARGS);
            args.take("path");
            args.take("dirpath");
        }
    }
}

/// Selects the source of the weights. A checkpoint supersedes `stored_init_weights`, but a
/// different `init_weights` is an explicit request and is never ignored.
fn select_weights(
    top: &mut TopLevel,
    stored_init_weights: Option<AbsolutePath>,
    is_training: bool,
) -> Result<()> {
    let has_new_weights = top.init_weights.is_some() && top.init_weights != stored_init_weights;
    let in_run_dir =
        top.run_dir.as_ref().map(|directory| Checkpoint::find_in(directory.to_relative()));
    let resumes = top.ckpt_path.is_some() || is_training && matches!(in_run_dir, Some(Ok(_)));
    match (resumes, has_new_weights) {
        (true, true) => Err(ConfigDiagnostic::new(
            "`init_weights` would be replaced by a checkpoint: omit --ckpt_path, and for `fit` \
             choose a new --run_dir",
        ))?,
        (true, false) => top.init_weights = stored_init_weights,
        (false, false) if !is_training => {
            let missing_weights = || {
                ConfigDiagnostic::new(
                    "there are no weights to evaluate: give --run_dir or --ckpt_path",
                )
            };
            top.ckpt_path = Some(AbsolutePath::new(in_run_dir.ok_or_else(missing_weights)??)?);
        }
        (false, _) => {}
    }
    Ok(())
}
