//! File discovery and metadata access, shared by both Parquet readers.

use crate::{Result, panics};
use anyhow::{Context as _, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use parquet::basic::{LogicalType, TimeUnit};
use parquet::file::metadata::FileMetaData;
use parquet::file::reader::SerializedFileReader;
use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

pub(super) fn with_reader<T>(
    path: &Path,
    read: impl FnOnce(&SerializedFileReader<File>) -> Result<T>,
) -> Result<T> {
    let open_and_read = || read(&SerializedFileReader::new(File::open(path)?)?);
    // The parquet crate panics on some corrupt files and on some unsupported types.
    panics::catch(|| Ok(open_and_read()))
        .unwrap_or_else(|_| Err(anyhow!("the file is corrupt or has an unsupported column type")))
        .with_context(|| format!("in the Parquet file {}", path.display()))
}

/// The file `path`, the `.parquet` files under the directory `path`, or the matches of a glob.
pub(super) fn find_files(path: &Path) -> Result<Vec<PathBuf>> {
    let text = path.to_str().with_context(|| format!("the path {path:?} is not valid UTF-8"))?;
    let pattern = match path.exists() {
        true if path.is_dir() => format!("{}/**/*.parquet", glob::Pattern::escape(text)),
        true => return Ok(vec![path.to_owned()]),
        false => text.to_owned(),
    };
    // Writers prefix temporary and metadata files with `.` or `_`.
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let mut files = glob::glob_with(&pattern, options)?.collect::<Result<Vec<_>, _>>()?;
    files.retain(|file| {
        let mut components = file.strip_prefix(path).into_iter().flatten();
        let is_hidden = components.any(|name| {
            let name = name.as_encoded_bytes();
            name.starts_with(b"_") && !name.contains(&b'=')
        });
        !is_hidden && !file.is_dir()
    });
    ensure!(!files.is_empty(), "there is no Parquet file at {text}");
    Ok(files)
}

/// The declared type of a timestamp, time or duration column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct TimeType {
    pub is_timestamp: bool,
    pub ticks_per_second: u32,
}

/// The time types of a file's columns, by name.
pub(super) fn read_time_types(metadata: &FileMetaData) -> HashMap<String, TimeType> {
    let mut types = read_arrow_durations(metadata).unwrap_or_default();
    for column in metadata.schema_descr().columns() {
        let (is_timestamp, unit) = match column.logical_type_ref() {
            Some(LogicalType::Timestamp(timestamp)) => (true, &timestamp.unit),
            Some(LogicalType::Time(time)) => (false, &time.unit),
            _ => continue,
        };
        let ticks_per_second = match unit {
            TimeUnit::MILLIS => 1_000,
            TimeUnit::MICROS => 1_000_000,
            TimeUnit::NANOS => 1_000_000_000,
        };
        let name = column.path().parts().first().cloned().unwrap_or_default();
        types.insert(name, TimeType { is_timestamp, ticks_per_second });
    }
    types
}

/// Parquet has no duration type. Writers store plain integers and record the unit in an embedded
/// Arrow IPC message, whose field numbers are defined in Arrow's `Message.fbs` and `Schema.fbs`.
fn read_arrow_durations(metadata: &FileMetaData) -> Option<HashMap<String, TimeType>> {
    const MESSAGE_HEADER: usize = 2;
    const SCHEMA_FIELDS: usize = 1;
    const FIELD_NAME: usize = 0;
    const FIELD_TYPE_TAG: usize = 2;
    const FIELD_TYPE: usize = 3;
    const DURATION_TAG: u8 = 18;
    const DURATION_UNIT: usize = 0;

    let entry = metadata.key_value_metadata()?.iter().find(|entry| entry.key == "ARROW:schema")?;
    let bytes = BASE64_STANDARD.decode(entry.value.as_ref()?).ok()?;
    // An optional continuation marker and the message length precede the flatbuffer.
    let buffer = FlatBuffer(bytes.strip_prefix(&[0xff; 4]).unwrap_or(&bytes[..]).get(4..)?);
    let schema = buffer.follow_field(buffer.follow_offset(0)?, MESSAGE_HEADER)?;
    let fields = buffer.follow_field(schema, SCHEMA_FIELDS)?;
    let mut durations = HashMap::new();
    for index in 0..buffer.read_u32(fields)? {
        let field = buffer.follow_offset(fields + 4 + 4 * index)?;
        if *buffer.0.get(buffer.find_field(field, FIELD_TYPE_TAG)?)? != DURATION_TAG {
            continue;
        }
        let name = buffer.follow_field(field, FIELD_NAME)?;
        let name = buffer.0.get(name + 4..)?.get(..buffer.read_u32(name)?)?;
        let unit = buffer.find_field(buffer.follow_field(field, FIELD_TYPE)?, DURATION_UNIT);
        // The units run from seconds (0) to nanoseconds (3). The default is milliseconds.
        let unit = unit.map_or(Some(1), |position| buffer.read_u16(position))?;
        let ticks_per_second = 1000u32.checked_pow(unit as u32)?;
        let time_type = TimeType { is_timestamp: false, ticks_per_second };
        durations.insert(String::from_utf8_lossy(name).into_owned(), time_type);
    }
    Some(durations)
}

/// Bounds-checked access to a flatbuffer. Positions are byte offsets.
struct FlatBuffer<'a>(&'a [u8]);

impl FlatBuffer<'_> {
    fn read_u16(&self, position: usize) -> Option<usize> {
        Some(u16::from_le_bytes(*self.0.get(position..)?.first_chunk()?).into())
    }

    fn read_u32(&self, position: usize) -> Option<usize> {
        Some(u32::from_le_bytes(*self.0.get(position..)?.first_chunk()?) as usize)
    }

    fn follow_offset(&self, position: usize) -> Option<usize> {
        Some(position + self.read_u32(position)?)
    }

    /// The position of field `id` of the table at `table`, or `None` if it has its default value.
    fn find_field(&self, table: usize, id: usize) -> Option<usize> {
        let vtable = table.checked_add_signed(-(self.read_u32(table)? as i32 as isize))?;
        let (entry, vtable_size) = (4 + 2 * id, self.read_u16(vtable)?);
        let offset = self.read_u16(vtable + entry).filter(|_| entry < vtable_size)?;
        (offset > 0).then_some(table + offset)
    }

    fn follow_field(&self, table: usize, id: usize) -> Option<usize> {
        self.follow_offset(self.find_field(table, id)?)
    }
}
