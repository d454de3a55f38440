//! The `export` command. It loads no data, because a checkpoint stores the model's `data_info`.

use std::path::PathBuf;

use super::args::Args;
use super::config::Node;
use super::{AbsolutePath, Cli, output, sources};
use crate::pretrained::Export;
use crate::{Checkpoint, DynModel, Result, console, panics};
use fulmen_engine::config_error;

pub(super) fn run(cli: &Cli, args: &Args) -> Result<()> {
    let usage_error = || {
        config_error!(
            "`export` needs --run_dir or --ckpt_path, and --output FILE.safetensors or --output \
             DIRECTORY"
        )
    };
    let output_path = AbsolutePath::new(args.output.as_ref().ok_or_else(usage_error)?)?;
    let read_checkpoint = |path: &AbsolutePath| {
        console::print_line(&format!("Using the checkpoint {}.", path.to_relative().display()));
        Checkpoint::read(path.to_relative())
    };
    let (export, inputs): (Export, Vec<PathBuf>) = if let Some(path) =
        sources::find_checkpoint_without_config(args)?
    {
        (export_without_config(cli, read_checkpoint(&path)?), Vec::new())
    } else {
        let config = sources::load_config(cli, args)?;
        let checkpoint = read_checkpoint(config.top.ckpt_path.as_ref().ok_or_else(usage_error)?)?;
        let model = cli.models.builder(&config.model)(&config.model.args)?;
        (export_model(model, &checkpoint)?, config.input_paths)
    };
    let paths = export.write_guarded(&output_path, &inputs)?;
    paths.iter().for_each(|path| console::print_line(&format!("Wrote {}", path.display())));
    match args.json {
        true => output::print(format!("{}\n", serde_json::json!({ "files": paths }))),
        false => Ok(()),
    }
}

fn export_model(mut model: Box<dyn DynModel>, checkpoint: &Checkpoint) -> Result<Export> {
    let data_info = checkpoint.blueprint().map(|saved| saved.get("data_info")).transpose()?;
    model.build_from(data_info.unwrap_or_default(), Some(checkpoint))?;
    model.task().map_or(Ok(()), |task| checkpoint.load_into(task))?;
    model.export()
}

/// A checkpoint from a program without `Cli` names no model class. Uses the first class that
/// accepts the stored model config and weights, or else exports the weights as they are.
fn export_without_config(cli: &Cli, checkpoint: Checkpoint) -> Export {
    let stored = checkpoint.blueprint().and_then(|saved| saved.get("config").ok());
    let stored = stored.map(|config: serde_json::Value| config.to_string());
    let model_args = stored.and_then(|config| Node::from_yaml(&config, "the checkpoint").ok());
    let export = model_args.and_then(|model_args| {
        let mut builders = cli.models.builders().iter();
        builders
            .find_map(|build| panics::catch(|| export_model(build(&model_args)?, &checkpoint)).ok())
    });
    export.unwrap_or_else(|| {
        console::print_line(
            "No model of this program matches it, so its weights are exported as stored.",
        );
        Export::new(checkpoint.weights)
    })
}
