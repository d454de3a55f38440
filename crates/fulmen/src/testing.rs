//! Verifies that a task, its callbacks, its data and its loop resume bit-exactly.

use crate::loggers::{SYSTEM_METRIC_PREFIX, TRACKER_DIRECTORY, TensorBoardLogger};
use crate::{Checkpoint, Interrupted, OnSignal, Report, Result, Trainer};
use anyhow::{Context as _, bail, ensure};
use fulmen_engine::checkpoint::compare::find_differences;
use fulmen_engine::run::SafePointObserver;
use fulmen_state::TensorFile;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use xxhash_rust::xxh3::xxh3_128;

/// The result of [`check_resume`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ResumeCheck {
    /// The number of safe points at which the run was stopped and resumed.
    pub safe_points: usize,
}

/// Runs a short fit uninterrupted, then runs it again, stopping and resuming at every safe point.
/// Returns an error that describes the first difference, in the run state at a safe point or in the
/// final files.
///
/// `fit` is called repeatedly. It must construct all its objects on each call, as a new process
/// would, and use the trainer passed to it, which has a temporary run directory and prints nothing.
/// The seed is set to 0 before each call.
///
/// ```
/// # use fulmen::prelude::*;
/// # #[derive(Module)] struct Regressor { line: nn::Linear }
/// # #[fulmen::hooks] impl Task for Regressor {
/// #     type Batch = Tensor;
/// #     fn training_step(&mut self, x: &Tensor, _: &mut TrainContext) -> Result<Outcome> {
/// #         Ok(self.line.forward(x).square().mean(Kind::Float).into())
/// #     }
/// #     fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> { Ok(Adam::new(self.parameters(), 0.1).into()) }
/// # }
/// fulmen::testing::check_resume(|trainer| {
///     let x = Tensor::randn([8, 3], (Kind::Float, Device::Cpu));
///     let loader = DataLoader::new(TensorDataset::new(x)?, 4).shuffle(true);
///     trainer.max_epochs(2).fit(&mut Regressor { line: nn::Linear::new(3, 1) }, loader)
/// })?;
/// # Result::<()>::Ok(())
/// ```
pub fn check_resume(mut fit: impl FnMut(Trainer) -> Result<Report>) -> Result<ResumeCheck> {
    let temp_directory = tempfile::tempdir()?;
    let run_directory = temp_directory.path().join("run");
    let mut fit_with_observer = |observer: SafePointObserver| {
        let mut trainer = Trainer::new()
            .run_dir(&run_directory)
            .enable_progress_bar(false)
            .enable_model_summary(false);
        trainer.spec.safe_point_observer = Some(observer);
        crate::seed_everything(0);
        fit(trainer.on_signal(OnSignal::Leave))
    };

    let expected = Rc::new(RefCell::new(Vec::new()));
    let recorded = expected.clone();
    fit_with_observer(Rc::new(move |file| {
        Digest::from_file(file).map(|digest| recorded.borrow_mut().push(digest))
    }))
    .context("the uninterrupted run failed")?;
    ensure!(
        run_directory.exists() && !expected.borrow().is_empty(),
        "`fit` must use the trainer passed to it, without changing its run directory"
    );
    let reference_directory = temp_directory.path().join("uninterrupted");
    fs::rename(&run_directory, &reference_directory)?;

    let reached_count = Rc::new(Cell::new(0));
    let (count, digests) = (reached_count.clone(), expected.clone());
    let compare_and_stop: SafePointObserver = Rc::new(move |file| {
        let index = count.replace(count.get() + 1);
        let digests = digests.borrow();
        let expected = digests
            .get(index)
            .context("the resumed run has more safe points than the uninterrupted run")?;
        expected.ensure_equal(
            &Digest::from_file(file)?,
            index.checked_sub(1).map(|previous| &digests[previous]),
        )?;
        Err(Interrupted::new(signal_hook::consts::SIGTERM).into())
    });
    loop {
        match fit_with_observer(compare_and_stop.clone()) {
            Ok(_) => break,
            Err(error) if error.is::<Interrupted>() => {}
            Err(error) => return Err(error),
        }
    }
    let (safe_points, reached_count) = (expected.borrow().len(), reached_count.get());
    ensure!(
        reached_count == safe_points,
        "the resumed run ended after {reached_count} of the uninterrupted run's {safe_points} safe points"
    );
    ensure_files_equal(&reference_directory, &run_directory)?;
    Ok(ResumeCheck { safe_points })
}

/// A run's state, with each tensor replaced by its hash.
struct Digest {
    step: u64,
    entries: BTreeMap<String, serde_json::Value>,
}

impl Digest {
    fn from_file(file: TensorFile) -> Result<Self> {
        let mut entries = BTreeMap::new();
        for (name, raw) in file.tensors.iter().filter(|(name, _)| *name != "state") {
            let description =
                format!("a {:?} tensor with hash {:08x}", raw.shape, xxh3_128(&raw.bytes) as u32);
            entries.insert(name.trim_start_matches("state/").to_owned(), description.into());
        }
        let checkpoint = Checkpoint::from_encoded(file)?;
        for (key, value) in checkpoint
            .state
            .values()
            .iter()
            .filter(|(key, _)| !["resume/time", "finished/time"].contains(&key.as_str()))
        {
            entries.insert(
                key.clone(),
                serde_json::to_value(value).unwrap_or_else(|_| format!("{value:?}").into()),
            );
        }
        Ok(Self { step: checkpoint.global_step()?, entries })
    }

    fn ensure_equal(&self, resumed: &Self, resumed_from: Option<&Self>) -> Result<()> {
        let keys: BTreeSet<_> = self.entries.keys().chain(resumed.entries.keys()).collect();
        let null = serde_json::Value::Null;
        let get_value = |digest: &Self, key| digest.entries.get(key).unwrap_or(&null).clone();
        // Report user state first, because a difference there causes the other differences.
        let is_user_state = |key: &&String| {
            ["task/", "data/", "resume/callbacks/", "resume/store/"]
                .iter()
                .any(|prefix| key.starts_with(prefix))
        };
        let (user_keys, other_keys): (Vec<_>, Vec<_>) = keys.into_iter().partition(is_user_state);
        let mut differences = user_keys
            .into_iter()
            .chain(other_keys)
            .flat_map(|key| find_differences(key, &get_value(self, key), &get_value(resumed, key)));
        let Some(first) = differences.next() else { return Ok(()) };
        let Some(from) = resumed_from else {
            bail!(
                "two fresh runs differ: {first}. Create all random values inside the `fit` closure, from the seed"
            );
        };
        bail!(
            "resuming at step {} changed the run state by step {}: {first}, and {} more values differ. State \
             that changes during training is missing from a `state_dict` or `load_state_dict`, or from `run.set`",
            from.step,
            self.step,
            differences.count()
        )
    }
}

fn collect_files(root: &Path, directory: &Path, files: &mut BTreeSet<PathBuf>) -> Result<()> {
    for entry in fs::read_dir(root.join(directory))? {
        let path = directory.join(entry?.file_name());
        if root.join(&path).is_dir() {
            collect_files(root, &path, files)?;
        } else {
            files.insert(path);
        }
    }
    Ok(())
}

fn ensure_files_equal(reference_directory: &Path, resumed_directory: &Path) -> Result<()> {
    let mut files = BTreeSet::new();
    collect_files(reference_directory, Path::new(""), &mut files)?;
    collect_files(resumed_directory, Path::new(""), &mut files)?;
    // The recovery checkpoints depend on where the run stopped; every safe point was compared
    // already.
    let is_process_specific = |path: &Path| {
        ["last.safetensors", "previous.safetensors", "hooks.txt", "profile.txt", "profile.json"]
            .iter()
            .any(|name| path.ends_with(name))
    };
    // Event files and tracker journals contain timestamps. The report is derived from the other
    // files.
    files.retain(|path| {
        !(TensorBoardLogger::is_event_file(path)
            || path.starts_with(TRACKER_DIRECTORY)
            || path.starts_with(crate::files::ownership::RECORD_DIRECTORY)
            || path == crate::reports::FILE)
    });
    for path in files.iter().filter(|path| !is_process_specific(path)) {
        let [expected, actual] =
            [reference_directory, resumed_directory].map(|root| match path == "metrics.csv" {
                true => read_without_system_metrics(&root.join(path)).ok(),
                false => fs::read(root.join(path)).ok(),
            });
        if let (Some(expected), Some(actual), true) =
            (&expected, &actual, path.extension() == Some("safetensors".as_ref()))
            && let (Ok(expected), Ok(actual)) =
                (TensorFile::from_bytes(expected), TensorFile::from_bytes(actual))
            && let (Ok(expected), Ok(actual)) =
                (Digest::from_file(expected), Digest::from_file(actual))
        {
            let comparison = expected.ensure_equal(&actual, Some(&expected));
            comparison.with_context(|| {
                format!("{} differs from the uninterrupted run's", path.display())
            })?;
        } else {
            ensure!(expected == actual, "{} differs from the uninterrupted run's", path.display());
        }
    }
    let are_events_equal = TensorBoardLogger::read_events(reference_directory)?
        == TensorBoardLogger::read_events(resumed_directory)?;
    ensure!(are_events_equal, "TensorBoard's events differ from the uninterrupted run's");
    Ok(())
}

/// Reads the metrics file at `path`, with the values of system metrics cleared.
fn read_without_system_metrics(path: &Path) -> Result<Vec<u8>> {
    let mut reader = csv::Reader::from_path(path)?;
    let (names, mut writer) = (reader.headers()?.clone(), csv::Writer::from_writer(Vec::new()));
    writer.write_record(&names)?;
    for row in reader.records() {
        let row = row?;
        let cells = names.iter().zip(&row);
        writer.write_record(
            cells.map(
                |(name, cell)| {
                    if name.starts_with(SYSTEM_METRIC_PREFIX) { "" } else { cell }
                },
            ),
        )?;
    }
    Ok(writer.into_inner()?)
}
