//! Loading weights with another framework's names and layout.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, bail, ensure};
use tch::Tensor;

use crate::{Module, ModuleExt};

type Weights = BTreeMap<String, Tensor>;

/// Rules that map a file's tensors to a module's. Any remaining mismatch is an error.
///
/// A pattern is a name prefix of whole dot-separated segments, where `*` matches one segment:
/// `h.*.attn` matches `h.0.attn.bias`, but `h.*.attn.bias` does not match `h.0.attn.c_attn.bias`.
/// Rules apply in order, each to the output of the previous one.
///
/// ```
/// use fulmen_nn::weights::Rules;
/// use fulmen_nn::{Linear, Sequential};
/// use tch::{Tensor, kind::FLOAT_CPU};
///
/// let file = [("dense.0.kernel", [3, 2]), ("dense.0.mask", [1, 1])]
///     .map(|(name, shape)| (name.to_owned(), Tensor::ones(shape, FLOAT_CPU)));
/// let model = Sequential::new().then(Linear::no_bias(3, 2)).then(Linear::new(2, 1));
/// let rules = Rules::new()
///     .ignore("dense.*.mask")
///     .transpose("dense.*.kernel")
///     .rename("dense.*.kernel", "*.weight")
///     .keep("1");
/// let report = rules.load(&model, &file.into())?;
/// assert_eq!(report.kept, ["1.bias", "1.weight"]);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Rules {
    steps: Vec<Step>,
    kept: Vec<String>,
}

#[derive(Clone, Debug)]
enum Step {
    Rename(String, String),
    Transpose(String),
    Ignore(String),
}

/// The result of [`Rules::load`]. `Display` prints a one-line summary.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadReport {
    /// Maps each loaded name in the module to its name in the file.
    pub loaded: BTreeMap<String, String>,
    /// The file's names of the tensors that were transposed.
    pub transposed: Vec<String>,
    /// The file's names of the tensors that were not used.
    pub ignored: Vec<String>,
    /// The module's names of the tensors that were not modified.
    pub kept: Vec<String>,
}

impl Rules {
    /// Creates an empty rule set, which requires names and shapes to match exactly.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the prefix `from` with `to`. Each `*` in `to` is the segment that the corresponding
    /// `*` in `from` matched. An empty `to` strips a prefix, and an empty `from` adds one.
    pub fn rename(mut self, from: &str, to: &str) -> Self {
        self.steps.push(Step::Rename(from.into(), to.into()));
        self
    }

    /// Transposes the matching tensors, which must be matrices. It is an error if none matches,
    /// because a square matrix would otherwise silently load untransposed.
    pub fn transpose(mut self, pattern: &str) -> Self {
        self.steps.push(Step::Transpose(pattern.into()));
        self
    }

    /// Skips the file's matching tensors, if there are any.
    pub fn ignore(mut self, pattern: &str) -> Self {
        self.steps.push(Step::Ignore(pattern.into()));
        self
    }

    /// Does not load the module's matching tensors, such as a new head, even if the file has them.
    /// It is an error if none matches.
    pub fn keep(mut self, pattern: &str) -> Self {
        self.kept.push(pattern.into());
        self
    }

    /// Copies `file` into `module`. On an error, nothing is copied.
    pub fn load(&self, module: &dyn Module, file: &Weights) -> Result<LoadReport> {
        let mut report = LoadReport::default();
        let mut weights = apply_steps(&self.steps, file, &mut report)?;
        let module_weights = module.weights_under_all_names();
        for pattern in &self.kept {
            let is_used = module_weights.keys().any(|name| match_prefix(pattern, name).is_some());
            ensure!(is_used, "`{}` has no `{pattern}` to keep", module.type_name());
        }
        for (name, tensor) in module_weights {
            let provided = weights.get(&name);
            // Older files have no `num_batches_tracked`, which PyTorch also accepts.
            let is_optional =
                provided.is_none() && name.rsplit('.').next() == Some("num_batches_tracked");
            if is_optional || self.kept.iter().any(|pattern| match_prefix(pattern, &name).is_some())
            {
                report.ignored.extend(report.loaded.remove(&name));
                report.kept.push(name.clone());
                weights.insert(name, tensor);
            } else if let Some(provided) = provided {
                ensure!(
                    provided.is_floating_point() || !tensor.is_floating_point(),
                    "`{name}` holds {:?}, not floats: quantised weights cannot be loaded",
                    provided.kind()
                );
            }
        }
        module.load_weights(&weights)?;
        Ok(report)
    }

    /// The inverse of [`load`](Self::load): returns the module's weights with the file's names and
    /// layout. Ignored tensors are omitted, and a tied tensor appears under each of its names.
    pub fn export(&self, module: &dyn Module) -> Result<Weights> {
        let invert = |step: &Step| match step {
            Step::Rename(from, to) => Some(Step::Rename(to.clone(), from.clone())),
            Step::Transpose(_) => Some(step.clone()),
            Step::Ignore(_) => None,
        };
        let steps: Vec<_> = self.steps.iter().rev().filter_map(invert).collect();
        apply_steps(&steps, &module.weights_under_all_names(), &mut LoadReport::default())
    }
}

fn apply_steps(steps: &[Step], provided: &Weights, report: &mut LoadReport) -> Result<Weights> {
    let mut entries: Vec<_> = provided
        .iter()
        .map(|(name, tensor)| (name, name.clone(), tensor.shallow_clone()))
        .collect();
    for step in steps {
        match step {
            Step::Ignore(pattern) => {
                let ignored =
                    entries.extract_if(.., |(_, name, _)| match_prefix(pattern, name).is_some());
                report.ignored.extend(ignored.map(|(source, ..)| source.clone()));
            }
            Step::Rename(from, to) => {
                let count_wildcards =
                    |pattern| split_segments(pattern).filter(|segment| *segment == "*").count();
                ensure!(
                    count_wildcards(from) == count_wildcards(to),
                    "`{from}` and `{to}` must contain the same number of `*`"
                );
                for (_, name, _) in &mut entries {
                    if let Some(new) = rename_prefix(from, to, name) {
                        *name = new;
                    }
                }
            }
            Step::Transpose(pattern) => {
                let before = report.transposed.len();
                for (source, name, tensor) in &mut entries {
                    if match_prefix(pattern, name).is_some() {
                        let size = tensor.size();
                        ensure!(
                            size.len() == 2,
                            "`{source}` has shape {size:?}, but only a matrix can be transposed"
                        );
                        *tensor = tensor.f_transpose(0, 1)?;
                        report.transposed.push((*source).clone());
                    }
                }
                ensure!(report.transposed.len() > before, "there is no `{pattern}` to transpose");
            }
        }
    }
    let mut weights = Weights::new();
    for (source, name, tensor) in entries {
        if let Some(other) = report.loaded.insert(name.clone(), source.clone()) {
            bail!("the rules rename both `{other}` and `{source}` to `{name}`");
        }
        weights.insert(name, tensor);
    }
    Ok(weights)
}

fn split_segments(name: &str) -> impl Iterator<Item = &str> {
    name.split('.').filter(|segment| !segment.is_empty())
}

/// Returns the segments that each `*` matched, followed by the segments after the pattern.
fn match_prefix<'a>(pattern: &str, name: &'a str) -> Option<Vec<&'a str>> {
    let (mut rest, mut captures) = (split_segments(name), Vec::new());
    for expected in split_segments(pattern) {
        let segment = rest.next().filter(|segment| expected == "*" || expected == *segment)?;
        captures.extend((expected == "*").then_some(segment));
    }
    Some(captures.into_iter().chain(rest).collect())
}

fn rename_prefix(from: &str, to: &str, name: &str) -> Option<String> {
    let mut captures = match_prefix(from, name)?.into_iter();
    let start = split_segments(to)
        .map(|segment| if segment == "*" { captures.next() } else { Some(segment) });
    let start: Vec<_> = start.collect::<Option<_>>()?;
    Some(start.into_iter().chain(captures).collect::<Vec<_>>().join("."))
}

impl fmt::Display for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const MAX_NAMES: usize = 3;
        let renamed = self.loaded.iter().filter(|(name, source)| name != source).count();
        let (loaded, transposed) = (self.loaded.len(), self.transposed.len());
        write!(f, "{loaded} tensors loaded ({renamed} renamed, {transposed} transposed)")?;
        for (label, names) in [("ignored", &self.ignored), ("left as they were", &self.kept)] {
            if !names.is_empty() {
                let more = if names.len() > MAX_NAMES { ", …" } else { "" };
                write!(
                    f,
                    "; {} {label}: {}{more}",
                    names.len(),
                    names[..names.len().min(MAX_NAMES)].join(", ")
                )?;
            }
        }
        Ok(())
    }
}
