//! Safetensors files.
//!
//! ```
//! use fulmen_nn::{Linear, ModuleExt, weights};
//!
//! # let directory = tempfile::tempdir()?;
//! # let path = directory.path().join("linear.safetensors");
//! let (trained, fresh) = (Linear::new(3, 2), Linear::new(3, 2));
//! weights::write(&path, &trained.weights())?;
//! fresh.load_weights(&weights::read(&path)?)?;
//! assert!(fresh.weight.equal(&trained.weight));
//! # anyhow::Ok(())
//! ```

mod rules;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fulmen_state::{Dtype, FileTensor, HostTensor, TensorView};
use tch::{Kind, Tensor};

pub use rules::{LoadReport, Rules};

const KINDS: [(Kind, Dtype); 15] = [
    (Kind::Bool, Dtype::BOOL),
    (Kind::Uint8, Dtype::U8),
    (Kind::Int8, Dtype::I8),
    (Kind::Int16, Dtype::I16),
    (Kind::Int, Dtype::I32),
    (Kind::Int64, Dtype::I64),
    (Kind::Half, Dtype::F16),
    (Kind::BFloat16, Dtype::BF16),
    (Kind::Float, Dtype::F32),
    (Kind::Double, Dtype::F64),
    (Kind::ComplexFloat, Dtype::C64),
    (Kind::Float8e5m2, Dtype::F8_E5M2),
    (Kind::Float8e4m3fn, Dtype::F8_E4M3),
    (Kind::Float8e5m2fnuz, Dtype::F8_E5M2FNUZ),
    (Kind::Float8e4m3fnuz, Dtype::F8_E4M3FNUZ),
];

/// A tensor's elements in row-major order, which can be sent to another thread.
#[derive(Clone, Debug, PartialEq)]
pub struct RawTensor {
    /// The element type.
    pub kind: Kind,
    /// The size of each dimension.
    pub shape: Vec<i64>,
    /// The elements.
    pub bytes: Vec<u8>,
}

impl RawTensor {
    /// Copies a tensor with any strides, on any device.
    pub fn from_tensor(tensor: &Tensor) -> Result<Self> {
        ensure!(tensor.defined(), "the tensor is undefined");
        let (kind, count) = (tensor.f_kind()?, tensor.numel());
        let mut bytes = vec![0; count * kind.elt_size_in_bytes()];
        tensor.f_detach()?.f_resolve_conj()?.f_resolve_neg()?.f_copy_data_u8(&mut bytes, count)?;
        Ok(Self { kind, shape: tensor.size(), bytes })
    }

    /// Copies it into a CPU tensor.
    pub fn to_tensor(&self) -> Result<Tensor> {
        let Self { kind, shape, bytes } = self;
        // tch would read past the end of a buffer that is too short.
        let shape_in_bytes = [&shape[..], &[kind.elt_size_in_bytes() as i64]].concat();
        let view = TensorView { dtype: Dtype::U8, shape: &shape_in_bytes, bytes };
        let is_valid = view.check_shape().is_ok();
        ensure!(is_valid, "{} bytes do not match {kind:?} and shape {shape:?}", bytes.len());
        Ok(Tensor::f_from_data_size(bytes, shape, *kind)?)
    }
}

impl FileTensor for RawTensor {
    fn from_host(HostTensor { dtype, shape, bytes }: HostTensor) -> Result<Self> {
        let found = KINDS.iter().find(|(_, other)| *other == dtype);
        let (kind, _) = *found.with_context(|| format!("tch does not support dtype {dtype}"))?;
        Ok(Self { kind, shape, bytes })
    }

    fn view(&self) -> Result<TensorView<'_>> {
        let found = KINDS.iter().find(|(kind, _)| *kind == self.kind);
        let (_, dtype) =
            *found.with_context(|| format!("safetensors does not support {:?}", self.kind))?;
        Ok(TensorView { dtype, shape: &self.shape, bytes: &self.bytes })
    }
}

/// The contents of a safetensors file: `metadata`, and `tensors` by name.
pub type TensorFile = fulmen_state::TensorFile<RawTensor>;

/// The tensors in the safetensors file at `path`, on the CPU.
pub fn read(path: &Path) -> Result<BTreeMap<String, Tensor>> {
    let tensors = TensorFile::read(path)?.tensors.into_iter().map(|(name, raw)| {
        let tensor = raw.to_tensor().with_context(|| format!("`{name}` in {}", path.display()))?;
        Ok((name, tensor))
    });
    tensors.collect()
}

/// Writes `tensors` as a safetensors file. A file at `path` is replaced only by a complete one.
pub fn write(path: &Path, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
    let write = || {
        let mut file = TensorFile::default();
        file.metadata.insert("format".into(), "pt".into());
        for (name, tensor) in tensors {
            let raw = RawTensor::from_tensor(tensor).with_context(|| format!("`{name}`"))?;
            file.tensors.insert(name.clone(), raw);
        }
        let path = std::path::absolute(path)?;
        let directory = path.parent().context("the path has no file name")?;
        let mut temporary = tempfile::Builder::new().make_in(directory, |p| File::create_new(p))?;
        let mut out = BufWriter::new(temporary.as_file_mut());
        file.write_to(&mut out)?;
        out.into_inner().map_err(|error| error.into_error())?.sync_all()?;
        temporary.persist(&path)?;
        anyhow::Ok(File::open(directory)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
