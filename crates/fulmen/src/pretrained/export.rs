//! Export of a trained model's weights and config files for Python.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, ensure};

use super::WEIGHTS_FILE;
use crate::files::{self, Guard};
use crate::nn::weights::{RawTensor, TensorFile};
use crate::{Result, Tensor};

/// The result of [`Build::export`](crate::Build::export), which the `export` command writes.
#[derive(Debug)]
#[non_exhaustive]
pub struct Export {
    /// A `state_dict` for the model's counterpart in PyTorch.
    pub weights: BTreeMap<String, Tensor>,
    /// The names and contents of the files that go beside the weights, such as `config.json`.
    pub files: BTreeMap<String, String>,
    /// Entries for the safetensors metadata, which a single-file export also has.
    pub metadata: BTreeMap<String, String>,
}

impl Export {
    /// These weights, and no other file.
    pub fn new(weights: BTreeMap<String, Tensor>) -> Self {
        Self { weights, files: BTreeMap::new(), metadata: BTreeMap::new() }
    }

    /// Adds a file.
    pub fn file(mut self, name: &str, contents: impl Into<String>) -> Self {
        self.files.insert(name.to_owned(), contents.into());
        self
    }

    /// Writes only the weights if `path` ends in `.safetensors`. Any other path is a directory, which
    /// receives `model.safetensors` and the other files. Returns the written paths.
    pub fn write(&self, path: &Path) -> Result<Vec<PathBuf>> {
        self.write_guarded(path, &[])
    }

    /// Like [`write`](Self::write), but fails before the first write if one would replace an input.
    pub(crate) fn write_guarded(&self, path: &Path, inputs: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let path = &files::expand_path(path)?;
        let extension = path.extension().and_then(|extension| extension.to_str());
        ensure!(
            !matches!(extension, Some("pt" | "pth" | "bin" | "ckpt" | "onnx")),
            "an export is a safetensors file or a directory: change the extension of {} to .safetensors",
            path.display()
        );
        let is_file = extension == Some("safetensors");
        let file = if is_file { path.to_owned() } else { path.join(WEIGHTS_FILE) };
        let (weights_guard, has_earlier_export) = (Guard::Output { inputs }, file.exists());
        weights_guard.check(&file)?;
        let mut other_files = Vec::new();
        for (name, contents) in self.files.iter().filter(|_| !is_file) {
            let (file, contents) = (path.join(files::contained(name)), contents.as_bytes());
            // Without weights next to it, an existing `config.json` is not from an export.
            let guard = if has_earlier_export { weights_guard } else { Guard::Signature(contents) };
            guard.check(&file)?;
            other_files.push((file, guard, contents));
        }

        let mut tensor_file = TensorFile::default();
        tensor_file.metadata.extend(self.metadata.clone());
        tensor_file.metadata.insert("format".into(), "pt".into());
        for (name, tensor) in &self.weights {
            let raw = RawTensor::from_tensor(tensor)
                .with_context(|| format!("could not export `{name}`"))?;
            tensor_file.tensors.insert(name.clone(), raw);
        }
        files::replace(&file, weights_guard, |writer| tensor_file.write_to(writer))?;
        let mut written = vec![file];
        for (file, guard, contents) in other_files {
            files::replace(&file, guard, |writer| Ok(writer.write_all(contents)?))?;
            written.push(file);
        }
        Ok(written)
    }
}
