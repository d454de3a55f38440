//! Decides whether an existing file may be replaced or deleted.

use super::ownership;
use crate::config_error;
use anyhow::{Result, anyhow};
use serde_json::Value;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The condition under which a writer may replace or delete a file.
#[derive(Clone, Copy)]
pub enum Guard<'a> {
    /// The run in this directory wrote the file, and it is unmodified.
    Run(&'a Path),
    /// The file is empty or starts with these bytes, so it is an earlier output of the same kind.
    Signature(&'a [u8]),
    /// The user chose the path. The file must not be one of `inputs` or inside one, a checkpoint,
    /// part of a run, or read-only.
    Output {
        /// The files and directories that the command reads.
        inputs: &'a [PathBuf],
    },
    /// The name is reserved for the run's internal state, such as `checkpoints/last.safetensors`.
    Reserved,
}

impl Guard<'_> {
    /// Returns an error that names the cause if `path` exists and must be preserved.
    pub fn check(self, path: &Path) -> Result<()> {
        if path.symlink_metadata().is_err() {
            return Ok(());
        }
        let cause = match self {
            Self::Reserved => None,
            Self::Run(run_dir) if ownership::is_owned(run_dir, path) => None,
            Self::Run(run_dir) => {
                return Err(anyhow!(
                    "{} exists, and the run in {} did not write it: move it or choose another path",
                    path.display(),
                    run_dir.display()
                ));
            }
            _ if path.is_dir() => Some("a directory".to_owned()),
            Self::Signature(signature) => (!has_signature(path, signature))
                .then(|| "not an earlier output of this command".to_owned()),
            Self::Output { inputs } => find_output_conflict(path, inputs),
        };
        cause.map_or(Ok(()), |cause| {
            let path = path.display();
            Err(config_error!(
                "cannot replace {path}, which is {cause}: choose another output path"
            ))
        })
    }
}

fn has_signature(path: &Path, signature: &[u8]) -> bool {
    let mut prefix = Vec::new();
    let read = |file: File| file.take(signature.len() as u64).read_to_end(&mut prefix);
    path.is_file()
        && File::open(path).and_then(read).is_ok()
        && (prefix.is_empty() || prefix == signature)
}

fn find_output_conflict(path: &Path, inputs: &[PathBuf]) -> Option<String> {
    let path = path.canonicalize().ok()?;
    let get_identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let identities: Vec<_> = path.ancestors().map(get_identity).collect();
    for input in inputs {
        let Some(identity) = get_identity(input) else { continue };
        match identities.iter().position(|ancestor| *ancestor == Some(identity)) {
            Some(0) => return Some(format!("the input file {}", input.display())),
            Some(_) => return Some(format!("in the input directory {}", input.display())),
            None => {}
        }
    }
    if ownership::is_checkpoint(&path) {
        return Some("a checkpoint".to_owned());
    }
    if let Some(run_dir) = ownership::find_owning_run(&path) {
        return Some(format!("part of the run in {}", run_dir.display()));
    }
    fs::metadata(&path).ok()?.permissions().readonly().then(|| "read-only".to_owned())
}

/// The strings in a config that name existing files or directories. The `trainer` section is
/// skipped, because its paths are outputs.
pub fn find_input_paths(config: &Value) -> Vec<PathBuf> {
    match config {
        Value::String(text) => {
            super::expand_path(text).into_iter().filter(|path| path.exists()).collect()
        }
        Value::Array(items) => items.iter().flat_map(find_input_paths).collect(),
        Value::Object(entries) => {
            let sections = entries.iter().filter(|(key, _)| *key != "trainer");
            sections.flat_map(|(_, value)| find_input_paths(value)).collect()
        }
        _ => Vec::new(),
    }
}
