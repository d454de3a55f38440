//! The archives that `numpy.savez` and `numpy.savez_compressed` write.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use npyz::half::f16;
use npyz::{DType, Deserialize, NpyFile, Order, TypeChar};
use zip::ZipArchive;

use super::{Array, Values, allocate_array};

/// numpy pads the header of a plain array to 128 bytes, or 192 for one of many dimensions.
const MAX_HEADER_BYTES: usize = 1024;
const NOT_NUMERIC_MESSAGE: &str = "it must hold real numbers or booleans; convert it with `astype`";

/// The dtype that float64 arrays are read as.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Precision {
    Single,
    Double,
}

pub(crate) struct Archive {
    path: PathBuf,
    zip: ZipArchive<BufReader<File>>,
}

impl Archive {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        let zip = ZipArchive::new(BufReader::new(file)).with_context(|| {
            format!("{} is truncated, or is not a file that numpy.savez wrote", path.display())
        })?;
        Ok(Self { path: path.to_owned(), zip })
    }

    pub fn array_names(&self) -> Vec<String> {
        let files = self.zip.file_names().flatten();
        files.filter_map(|file| Some(file.strip_suffix(".npy")?.to_owned())).collect()
    }

    pub fn read_array(&mut self, name: &str, precision: Precision) -> Result<Array> {
        let mut read = || parse_npy(self.zip.by_name(&format!("{name}.npy"))?, precision);
        read().with_context(|| format!("cannot read `{name}` in {}", self.path.display()))
    }
}

/// Reads a single array, as `numpy.save` writes it.
pub(crate) fn read_npy(path: &Path) -> Result<Array> {
    let read = || parse_npy(File::open(path)?, Precision::Single);
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn parse_npy(mut entry: impl Read, precision: Precision) -> Result<Array> {
    let mut prefix = Vec::new();
    entry.by_ref().take(MAX_HEADER_BYTES as u64).read_to_end(&mut prefix)?;
    check_header(&prefix)?;
    let mut reader = BufReader::with_capacity(1 << 16, prefix.as_slice().chain(entry));
    let file = NpyFile::new(&mut reader)?;

    let DType::Plain(dtype) = file.dtype() else { bail!(NOT_NUMERIC_MESSAGE) };
    let mut shape: Vec<usize> = file.shape().iter().map(|&size| size as usize).collect();
    let order = file.order();
    let values = match (dtype.type_char(), dtype.size_field()) {
        (TypeChar::Uint, 1) => Values::Bytes(read_values(file, &shape, |value: u8| value)?),
        (TypeChar::Uint, 2) => Values::Integers(read_values::<u16, _>(file, &shape, i64::from)?),
        (TypeChar::Uint, 4) => Values::Integers(read_values::<u32, _>(file, &shape, i64::from)?),
        (TypeChar::Uint, 8) => {
            let values = read_values(file, &shape, u64::cast_signed)?;
            ensure!(values.iter().all(|&value| value >= 0), "it has values of 2^63 and more");
            Values::Integers(values)
        }
        (TypeChar::Bool, 1) => Values::Integers(read_values::<bool, _>(file, &shape, i64::from)?),
        (TypeChar::Int, 1) => Values::Integers(read_values::<i8, _>(file, &shape, i64::from)?),
        (TypeChar::Int, 2) => Values::Integers(read_values::<i16, _>(file, &shape, i64::from)?),
        (TypeChar::Int, 4) => Values::Integers(read_values::<i32, _>(file, &shape, i64::from)?),
        (TypeChar::Int, 8) => Values::Integers(read_values(file, &shape, |value: i64| value)?),
        (TypeChar::Float, 2) => Values::Floats(read_values(file, &shape, f16::to_f32)?),
        (TypeChar::Float, 4) => Values::Floats(read_values(file, &shape, |value: f32| value)?),
        (TypeChar::Float, 8) if precision == Precision::Double => {
            Values::Doubles(read_values(file, &shape, |value: f64| value)?)
        }
        (TypeChar::Float, 8) => {
            Values::Floats(read_values(file, &shape, |value: f64| value as f32)?)
        }
        _ => bail!("its dtype is {dtype}, but {NOT_NUMERIC_MESSAGE}"),
    };
    // Reading to the end also makes the zip reader verify the checksum.
    ensure!(reader.read(&mut [0])? == 0, "it has more values than its shape {shape:?} holds");

    if order == Order::C {
        return Ok(Array { shape, values });
    }
    shape.reverse();
    let axes: Vec<usize> = (0..shape.len()).rev().collect();
    Array { shape, values }.permute_axes(&axes)
}

/// npyz allocates the header's stated length, recurses into its brackets and multiplies its sizes
/// unchecked, so only short, flat headers with small sizes are passed to it.
fn check_header(prefix: &[u8]) -> Result<()> {
    let text = match prefix.strip_prefix(b"\x93NUMPY") {
        Some([1, _, a, b, text @ ..] | [2 | 3, _, a, b, 0, 0, text @ ..]) => {
            text.get(..usize::from(u16::from_le_bytes([*a, *b])))
        }
        _ => None,
    };
    let text = String::from_utf8_lossy(text.context("it is not a plain NumPy array")?);
    ensure!(text.matches(['{', '(', '[']).count() == 2, NOT_NUMERIC_MESSAGE);
    let sizes = text.split(['(', ')']).nth(1).unwrap_or_default().split(',').map(str::trim);
    (sizes.filter(|size| !size.is_empty()))
        .try_fold(1u64, |count, size| count.checked_mul(size.parse::<u64>().ok()?.max(1)))
        .context("its header declares an invalid shape")?;
    Ok(())
}

fn read_values<S: Deserialize, T>(
    file: NpyFile<impl Read>,
    shape: &[usize],
    convert: impl Fn(S) -> T,
) -> Result<Vec<T>> {
    let (mut values, _) = allocate_array(shape)?;
    for value in file.data::<S>()? {
        values.push(convert(value.context("it is truncated or corrupt")?));
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open_fixture(name: &str) -> Archive {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
        Archive::open(&directory.join(name)).unwrap()
    }

    fn parse_with_header(text: &str) -> Result<Array> {
        let length = u16::try_from(text.len() + 1).unwrap().to_le_bytes();
        parse_npy(
            &[b"\x93NUMPY\x01\x00", &length[..], text.as_bytes(), b"\n12345678"].concat()[..],
            Precision::Single,
        )
    }

    #[test]
    fn all_dtypes_layouts_and_byte_orders_give_the_same_values() {
        let mut archive = open_fixture("dtypes.npz");
        let names: Vec<_> =
            archive.array_names().into_iter().filter(|name| name.contains('_')).collect();
        assert_eq!(names.len(), 11 * 4);
        for name in names {
            let values = match &name[..2] {
                "u1" => Values::Bytes((0..24).collect()),
                "f2" | "f4" | "f8" => Values::Floats((0..24u8).map(f32::from).collect()),
                _ => Values::Integers((0..24).collect()),
            };
            assert_eq!(
                archive.read_array(&name, Precision::Single).unwrap(),
                Array { shape: vec![2, 3, 4], values },
                "{name}"
            );
        }
        assert_eq!(
            archive.read_array("bool", Precision::Single).unwrap().values,
            Values::Integers(vec![1, 0])
        );
    }

    #[test]
    fn non_numeric_arrays_are_rejected() {
        for name in ["strings", "objects", "records", "complex"] {
            let error = format!(
                "{:#}",
                open_fixture("dtypes.npz").read_array(name, Precision::Single).unwrap_err()
            );
            assert!(error.contains("astype") && error.contains(name), "{error}");
        }
    }

    #[test]
    fn inconsistent_header_is_rejected() {
        let parse_with_shape = |shape: &str| {
            parse_with_header(&format!(
                "{{'descr': '<f4', 'fortran_order': True, 'shape': {shape}}}"
            ))
        };
        assert_eq!(parse_with_shape("(2,)").unwrap().shape, [2]);
        let deep = format!("{}{}", "(".repeat(400), ")".repeat(400));
        for (shape, cause) in [
            ("(1,)", "more values"),
            ("(3,)", "truncated"),
            ("(1000000000, 1000000000)", "does not fit"),
            ("(0, 99999999999, 99999999999)", "invalid shape"),
            ("(-1,)", "invalid shape"),
            (&deep, "real numbers"),
        ] {
            let error = parse_with_shape(shape).unwrap_err().to_string();
            assert!(error.contains(cause), "{shape}: {error}");
        }
        assert!(parse_npy(&b"\x93NUMPY\x02\x00\xff\xff\xff\xff{"[..], Precision::Single).is_err());
    }
}
