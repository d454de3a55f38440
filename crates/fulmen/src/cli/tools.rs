//! The commands `lr-find`, `scale-batch-size` and `report`.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::args::Args;
use super::commands::Job;
use super::config::ConfigDiagnostic;
use super::output::print;
use crate::tuner::{BatchSizeFinder, LearningRateFinder, format_learning_rate};
use crate::{Data, Result, console, files, reports};

pub(super) fn find_learning_rate(job: Job, args: &Args) -> Result<()> {
    let options: LearningRateFinder = args.command_options.read()?;
    let Job { trainer, mut model, mut data } = job;
    let data = data.as_deref_mut().map(Data::from).unwrap_or_default();
    let plot = args.output.as_deref().unwrap_or(Path::new("lr_find.svg"));
    let guard = files::Guard::Signature(reports::chart::SIGNATURE.as_bytes());
    guard.check(plot)?;
    let curve = trainer.lr_find(&mut *model, data, &options)?;
    files::replace(plot, guard, |writer| Ok(writer.write_all(curve.plot().as_bytes())?))?;
    console::print_line(&format!(
        "The curve of {} steps is in {}.",
        curve.rates.len(),
        plot.display()
    ));
    let (suggestion, rates, losses) = (curve.suggestion(), &curve.rates, &curve.losses);
    print(match suggestion {
        _ if args.json => {
            format!("{}\n", json!({ "suggestion": suggestion, "rates": rates, "losses": losses }))
        }
        Some(learning_rate) => format!(
            "The loss decreased fastest at a learning rate of {}.\n",
            format_learning_rate(learning_rate)
        ),
        None => "The loss did not decrease significantly: increase --num_training, or change \
                 --min_lr and --max_lr.\n"
            .to_owned(),
    })
}

pub(super) fn scale_batch_size(job: Job, args: &Args) -> Result<()> {
    let options: BatchSizeFinder = args.command_options.read()?;
    let Job { trainer, mut model, mut data } = job;
    let data = data.as_deref_mut().map(Data::from).unwrap_or_default();
    let result = trainer.scale_batch_size(&mut *model, data, &options)?;
    if args.json {
        return print(format!("{}\n", json!(result)));
    }
    let mut table = "batch size  samples/s  peak MiB\n".to_owned();
    for trial in &result.trials {
        let (size, speed, memory) =
            (trial.batch_size, trial.samples_per_sec, trial.peak_memory_mib);
        table += &format!("{size:>10}  {speed:>9.0}  {memory:>8.0}\n");
    }
    print(format!(
        "{table}The largest batch is {}, limited by {}.\n",
        result.batch_size, result.limit
    ))
}

/// `directory` if it is a run directory, or else its child run directories, shorter names first.
fn list_runs(directory: &Path) -> Vec<PathBuf> {
    let is_run = |directory: &Path| directory.join("metrics.csv").exists();
    let children = directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut runs: Vec<_> = children.filter(|path| is_run(path)).collect();
    runs.sort_by_key(|path| (path.as_os_str().len(), path.clone()));
    if is_run(directory) || runs.is_empty() { vec![directory.to_owned()] } else { runs }
}

pub(super) fn write_report(args: &Args) -> Result<()> {
    let mut paths = args.run_dirs.clone();
    for flag in &args.overrides {
        flag.check_keys(&["run_dir"])?;
        paths.extend(flag.read_key::<PathBuf>("run_dir")?.map(files::expand_path).transpose()?);
    }
    let runs: Vec<_> = paths.iter().flat_map(|directory| list_runs(directory)).collect();
    let default = match &runs[..] {
        [] => {
            return Err(ConfigDiagnostic::new(
                "`report` needs run directories, or their parent directory",
            )
            .into());
        }
        [run_dir] => run_dir.join(reports::FILE),
        _ => "comparison.html".into(),
    };
    let output = args.output.clone().unwrap_or(default);
    reports::write(&runs, &output)?;
    print(match args.json {
        true => format!("{}\n", json!({ "output": output, "runs": runs })),
        false => format!("The report is in {}.\n", output.display()),
    })
}
