//! Event file names and TFRecord framing.

use super::proto::Event;
use crate::Result;
use prost::Message;
use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

/// TensorBoard reads the files with `tfevents` in their names, in the order of the names.
const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".fulmen";
/// A 64-bit length and its CRC.
const HEADER_BYTES: usize = 12;
const FOOTER_BYTES: usize = 4;

pub fn format_file_name(number: u64) -> String {
    format!("{PREFIX}{number:06}{SUFFIX}")
}

pub fn parse_file_number(path: &Path) -> Option<u64> {
    path.file_name()?.to_str()?.strip_prefix(PREFIX)?.strip_suffix(SUFFIX)?.parse().ok()
}

/// The event files that fulmen has written in `directory`, oldest first.
pub fn list_event_files(directory: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let paths = fs::read_dir(directory)?.flatten().map(|entry| entry.path());
    let mut files: Vec<_> =
        paths.filter_map(|path| Some((parse_file_number(&path)?, path))).collect();
    files.sort();
    Ok(files)
}

fn compute_masked_crc(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

pub fn encode_record(event: &Event) -> Vec<u8> {
    let body = event.encode_to_vec();
    let length = (body.len() as u64).to_le_bytes();
    [&length[..], &compute_masked_crc(&length), &body, &compute_masked_crc(&body)].concat()
}

/// Iterates over the record bodies of a file, up to the first truncated or corrupt one.
pub struct Records {
    file: BufReader<File>,
    /// The offset after the last valid record.
    pub end: u64,
}

impl Records {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self { file: BufReader::new(File::open(path)?), end: 0 })
    }
}

impl Iterator for Records {
    type Item = Vec<u8>;

    fn next(&mut self) -> Option<Vec<u8>> {
        let (mut header, mut body, mut footer) = ([0; HEADER_BYTES], Vec::new(), [0; FOOTER_BYTES]);
        self.file.read_exact(&mut header).ok()?;
        let (length, _) =
            header.split_first_chunk().filter(|(n, crc)| compute_masked_crc(*n) == **crc)?;
        self.file.by_ref().take(u64::from_le_bytes(*length)).read_to_end(&mut body).ok()?;
        self.file.read_exact(&mut footer).ok().filter(|()| compute_masked_crc(&body) == footer)?;
        self.end += (HEADER_BYTES + body.len() + FOOTER_BYTES) as u64;
        Some(body)
    }
}
