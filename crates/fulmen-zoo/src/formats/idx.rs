//! The IDX format of MNIST: two zero bytes, a type, a rank, big-endian sizes, the values.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flate2::bufread::MultiGzDecoder;

use super::{Array, Values, allocate_array};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const UNSIGNED_BYTE: u8 = 0x08;

pub(crate) fn read_array(path: &Path) -> Result<Array> {
    let read = || from_reader(BufReader::with_capacity(1 << 16, File::open(path)?));
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Detects gzip by its magic number, because browsers decompress `.gz` files without renaming them.
fn from_reader(mut file: impl BufRead) -> Result<Array> {
    if file.fill_buf()?.starts_with(&GZIP_MAGIC) {
        parse_array(MultiGzDecoder::new(file))
    } else {
        parse_array(file)
    }
}

fn parse_array(mut file: impl Read) -> Result<Array> {
    const CORRUPT_MESSAGE: &str = "the file is truncated or corrupt; download it again";
    let mut read_word = || {
        let mut bytes = [0; 4];
        file.read_exact(&mut bytes).context(CORRUPT_MESSAGE).map(|()| bytes)
    };
    let [first, second, dtype, rank] = read_word()?;
    ensure!([first, second] == [0, 0] && rank > 0, "it is not an IDX file");
    ensure!(
        dtype == UNSIGNED_BYTE,
        "its values have type {dtype:#04x}; only unsigned bytes (0x08) are supported"
    );
    let shape: Vec<usize> =
        (0..rank).map(|_| Ok(u32::from_be_bytes(read_word()?) as usize)).collect::<Result<_>>()?;

    let (mut values, count) = allocate_array(&shape)?;
    file.by_ref().take(count as u64).read_to_end(&mut values).context(CORRUPT_MESSAGE)?;
    ensure!(values.len() == count, "{CORRUPT_MESSAGE}: it has {} of {count} values", values.len());
    // Reading to the end also makes the gzip decoder verify the checksum.
    let extra_byte_count = file.read(&mut [0]).context(CORRUPT_MESSAGE)?;
    ensure!(extra_byte_count == 0, "it has more than the {count} values that its header declares");
    Ok(Array { shape, values: Values::Bytes(values) })
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::{Compression, write::GzEncoder};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const PLAIN_FILE: [u8; 18] = [0, 0, 8, 2, 0, 0, 0, 2, 0, 0, 0, 3, 1, 2, 3, 4, 5, 6];

    fn compress_plain_file() -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(&PLAIN_FILE).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn plain_and_gzipped_files_give_the_same_array() {
        let expected = Array { shape: vec![2, 3], values: Values::Bytes(vec![1, 2, 3, 4, 5, 6]) };
        assert_eq!(from_reader(&PLAIN_FILE[..]).unwrap(), expected);
        assert_eq!(from_reader(&compress_plain_file()[..]).unwrap(), expected);
    }

    #[test]
    fn truncation_at_any_byte_is_reported() {
        for file in [PLAIN_FILE.to_vec(), compress_plain_file()] {
            for length in 0..file.len() {
                let error = from_reader(&file[..length]).unwrap_err().to_string();
                assert!(error.contains("truncated"), "{length}: {error}");
            }
        }
    }

    #[test]
    fn oversized_shape_is_rejected() {
        let file = [&[0, 0, 8, 3][..], &[0xff; 12]].concat();
        assert!(from_reader(&file[..]).unwrap_err().to_string().contains("does not fit"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn gzip_corruption_never_changes_the_array(index: prop::sample::Index, byte: u8) {
            let mut file = compress_plain_file();
            *index.get_mut(&mut file) = byte;
            if let Ok(array) = from_reader(&file[..]) {
                prop_assert_eq!(array, from_reader(&PLAIN_FILE[..]).unwrap());
            }
        }
    }
}
