//! The layout of a checkpoint in a safetensors file, with its version and checksum.

use super::Checkpoint;
use crate::backend::{Backend, State};
use anyhow::{Context, Result, bail, ensure};
use fulmen_state::{Dtype, HostTensor, TensorFile, TensorOps};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;
use xxhash_rust::xxh3::Xxh3;

const FORMAT_VERSION: u32 = 1;
/// The only metadata key, because several would have no fixed order.
const HEADER_KEY: &str = "fulmen";
const WEIGHT_PREFIX: &str = "model.";
const STATE_PREFIX: &str = "state/";
const VALUES_TENSOR: &str = "state";

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    checksum: String,
}

/// The file is from a later release. It must not be treated as corrupt.
#[derive(Debug, thiserror::Error)]
#[error("it has format version {0}, and this fulmen reads up to {FORMAT_VERSION}: upgrade fulmen")]
pub struct NewerFormat(u32);

impl<B: Backend> Checkpoint<B> {
    /// Copies all tensors to the host, so that training can continue during the write.
    pub(crate) fn encode_file(&self) -> Result<TensorFile> {
        let mut file = TensorFile::default();
        for (prefix, tensors) in
            [(WEIGHT_PREFIX, &self.weights), (STATE_PREFIX, self.state.tensors())]
        {
            for (name, tensor) in tensors {
                let tensor = B::Tensors::to_host(tensor);
                let tensor = tensor.with_context(|| format!("could not save `{name}`"))?;
                file.tensors.insert(format!("{prefix}{name}"), tensor);
            }
        }
        let mut bytes = Vec::new();
        ciborium::into_writer(self.state.values(), &mut bytes)?;
        let values = HostTensor { dtype: Dtype::U8, shape: vec![bytes.len() as i64], bytes };
        file.tensors.insert(VALUES_TENSOR.to_owned(), values);
        Ok(file)
    }

    /// Decodes the file that a safe point observer receives, which has no checksum yet.
    #[doc(hidden)]
    pub fn from_encoded(mut file: TensorFile) -> Result<Self> {
        seal_file(&mut file)?;
        decode_file(file)
    }

    /// Reads a checkpoint, or a plain safetensors file as a checkpoint with an empty state.
    pub fn read_any_weights(path: &Path) -> Result<Self> {
        let file = TensorFile::read(path)?;
        if file.metadata.contains_key(HEADER_KEY) {
            return decode_file(file);
        }
        let tensors = file.tensors.into_iter();
        let weights = tensors.map(|(name, tensor)| Ok((name, B::Tensors::from_host(tensor)?)));
        Ok(Self { weights: weights.collect::<Result<_>>()?, ..Self::default() })
    }
}

pub(super) fn decode_file<B: Backend>(mut file: TensorFile) -> Result<Checkpoint<B>> {
    let header = file.metadata.get(HEADER_KEY).context(
        "it is a plain file of weights, not a fulmen checkpoint: pass it as `init_weights`",
    )?;
    let Header { version, checksum } =
        serde_json::from_str(header).context("its header is corrupt")?;
    if version > FORMAT_VERSION {
        bail!(NewerFormat(version));
    }
    let is_intact = version == FORMAT_VERSION && checksum == compute_checksum(&file);
    ensure!(is_intact, "it is corrupt: its checksum does not match");
    let values = file.tensors.remove(VALUES_TENSOR).context("it has no state")?;
    let values = ciborium::from_reader(&values.bytes[..]).context("its state is corrupt")?;
    let (mut weights, mut tensors) = (BTreeMap::new(), BTreeMap::new());
    for (name, tensor) in file.tensors {
        let tensor = B::Tensors::from_host(tensor)?;
        match (name.strip_prefix(WEIGHT_PREFIX), name.strip_prefix(STATE_PREFIX)) {
            (Some(name), _) => weights.insert(name.to_owned(), tensor),
            (_, Some(name)) => tensors.insert(name.to_owned(), tensor),
            _ => bail!("it has the unknown tensor `{name}`"),
        };
    }
    Ok(Checkpoint { weights, state: State::<B>::from_parts(values, tensors), checksum })
}

/// Adds the format version and the checksum to an encoded checkpoint.
pub(super) fn seal_file(file: &mut TensorFile) -> Result<()> {
    let header = Header { version: FORMAT_VERSION, checksum: compute_checksum(file) };
    file.metadata.insert(HEADER_KEY.to_owned(), serde_json::to_string(&header)?);
    Ok(())
}

fn compute_checksum(file: &TensorFile) -> String {
    let mut hash = Xxh3::new();
    for (name, HostTensor { dtype, shape, bytes }) in &file.tensors {
        let sizes: Vec<String> = shape.iter().map(i64::to_string).collect();
        hash.update(
            format!("{name}\0{}\0{}\0", get_dtype_name(*dtype), sizes.join(",")).as_bytes(),
        );
        hash.update(bytes);
    }
    format!("{:032x}", hash.digest128())
}

/// The names that the checksum of format version 1 hashes.
fn get_dtype_name(dtype: Dtype) -> String {
    let name = match dtype {
        Dtype::BOOL => "Bool",
        Dtype::U8 => "Uint8",
        Dtype::I8 => "Int8",
        Dtype::I16 => "Int16",
        Dtype::I32 => "Int",
        Dtype::I64 => "Int64",
        Dtype::F16 => "Half",
        Dtype::BF16 => "BFloat16",
        Dtype::F32 => "Float",
        Dtype::F64 => "Double",
        Dtype::C64 => "ComplexFloat",
        Dtype::F8_E5M2 => "Float8e5m2",
        Dtype::F8_E4M3 => "Float8e4m3fn",
        Dtype::F8_E5M2FNUZ => "Float8e5m2fnuz",
        Dtype::F8_E4M3FNUZ => "Float8e4m3fnuz",
        other => return other.to_string(),
    };
    name.to_owned()
}
