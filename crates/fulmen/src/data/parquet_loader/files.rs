//! Parquet files as one concatenated table with random access to row ranges.

use super::rows::{Column, ParquetRows, Values};
use crate::Result;
use crate::data::parquet_source::{TimeType, find_files, read_time_types, with_reader};
use anyhow::{Context as _, bail, ensure};
use parquet::basic::{ConvertedType, Type};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::DataType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::{ColumnDescriptor, SchemaDescriptor};
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::Xxh3;

/// Selected columns of a set of Parquet files. Only the files' row counts are kept in memory.
#[derive(Clone, Debug)]
pub struct ParquetFiles {
    /// Each file, with its range of global row indices.
    files: Vec<(PathBuf, Range<usize>)>,
    /// The columns, with no values.
    columns: Vec<Column>,
    fingerprint: u64,
}

/// The index of a column among the schema's leaves.
fn find_leaf(schema: &SchemaDescriptor, name: &str) -> Result<usize> {
    let mut leaves =
        (0..schema.num_columns()).filter(|leaf| schema.get_column_root(*leaf).name() == name);
    let first = leaves.next().with_context(|| {
        let names: Vec<_> =
            schema.root_schema().get_fields().iter().map(|field| field.name()).collect();
        format!("there is no column `{name}`; the columns are {}", names.join(", "))
    })?;
    ensure!(
        leaves.next().is_none() && schema.column(first).max_rep_level() <= 1,
        "column `{name}` is nested deeper than a list: flatten it"
    );
    Ok(first)
}

fn create_empty_column(
    schema: &SchemaDescriptor,
    name: &str,
    time_type: Option<TimeType>,
) -> Result<Column> {
    let leaf = schema.column(find_leaf(schema, name)?);
    let values = match (leaf.physical_type(), leaf.converted_type()) {
        (_, ConvertedType::DECIMAL) => {
            bail!("column `{name}` holds decimals: cast it to floats")
        }
        (Type::BOOLEAN, _) => Values::Bool(Vec::new()),
        (Type::INT32 | Type::INT64, _) => Values::Int(Vec::new()),
        (Type::FLOAT, _) => Values::Float(Vec::new()),
        (Type::DOUBLE, _) => Values::Double(Vec::new()),
        (Type::BYTE_ARRAY, _) => Values::Text(Vec::new()),
        (other, _) => {
            bail!("column `{name}` has the unsupported type {other}: cast it to numbers or strings")
        }
    };
    Ok(Column {
        name: name.to_owned(),
        values,
        time_type,
        offsets: (leaf.max_rep_level() > 0).then(Vec::new),
    })
}

/// Appends a row range of one column chunk.
fn append_values<T: DataType, V>(
    mut reader: ColumnReaderImpl<T>,
    (leaf, rows): (&ColumnDescriptor, Range<usize>),
    (values, offsets): (&mut Vec<V>, &mut Option<Vec<usize>>),
    convert: impl Fn(T::T) -> Result<V>,
) -> Result<()> {
    let (mut definition_levels, mut repetition_levels, mut decoded) =
        (Vec::new(), Vec::new(), Vec::new());
    let skipped_count = reader.skip_records(rows.start)?;
    let (read_count, ..) = reader.read_records(
        rows.len(),
        Some(&mut definition_levels),
        Some(&mut repetition_levels),
        &mut decoded,
    )?;
    let row_count = skipped_count + read_count;
    ensure!(
        row_count == rows.end,
        "the chunk has {row_count} rows, expected at least {}",
        rows.end
    );
    let max_level = leaf.max_def_level();
    let empty_list_level =
        offsets.as_ref().map(|_| max_level - 1 - i16::from(leaf.self_type().is_optional()));
    ensure!(
        definition_levels
            .iter()
            .all(|level| *level == max_level || Some(*level) == empty_list_level),
        "the column has missing values: impute them, or drop those rows"
    );
    let mut start = values.len();
    for (level, repetition) in definition_levels.into_iter().zip(repetition_levels) {
        offsets.iter_mut().filter(|_| repetition == 0).for_each(|offsets| offsets.push(start));
        start += usize::from(level == max_level);
    }
    decoded.into_iter().try_for_each(|value| convert(value).map(|value| values.push(value)))
}

fn append_chunk(
    column: &mut Column,
    reader: ColumnReader,
    source: (&ColumnDescriptor, Range<usize>),
) -> Result<()> {
    use ColumnReader::*;
    let is_unsigned =
        matches!(source.0.converted_type(), ConvertedType::UINT_32 | ConvertedType::UINT_64);
    let offsets = &mut column.offsets;
    match (reader, &mut column.values) {
        (BoolColumnReader(reader), Values::Bool(values)) => {
            append_values(reader, source, (values, offsets), Ok)
        }
        (Int32ColumnReader(reader), Values::Int(values)) => {
            append_values(reader, source, (values, offsets), |value| {
                Ok(if is_unsigned { value.cast_unsigned().into() } else { value.into() })
            })
        }
        (Int64ColumnReader(reader), Values::Int(values)) => {
            append_values(reader, source, (values, offsets), |value| {
                ensure!(
                    !is_unsigned || value >= 0,
                    "{} does not fit a signed 64-bit integer",
                    value.cast_unsigned()
                );
                Ok(value)
            })
        }
        (FloatColumnReader(reader), Values::Float(values)) => {
            append_values(reader, source, (values, offsets), Ok)
        }
        (DoubleColumnReader(reader), Values::Double(values)) => {
            append_values(reader, source, (values, offsets), Ok)
        }
        (ByteArrayColumnReader(reader), Values::Text(values)) => {
            append_values(reader, source, (values, offsets), |value| {
                Ok(value.as_utf8()?.to_owned())
            })
        }
        _ => bail!("the column's type changed after the file was opened"),
    }
}

/// The intersection of `range` and `within`, relative to `within.start`.
fn intersect_ranges(range: &Range<usize>, within: &Range<usize>) -> Range<usize> {
    let clamp = |index: usize| index.clamp(within.start, within.end) - within.start;
    clamp(range.start)..clamp(range.end)
}

impl ParquetFiles {
    /// Opens a file, each `.parquet` file under a directory, or the matches of a glob such as
    /// `data/train-*.parquet`, sorted by path. Under a directory, names that start with `.` or `_`
    /// are skipped.
    ///
    /// A column may hold integers, floats, booleans or strings, or lists of numbers, and must have no
    /// missing value.
    pub fn open(path: impl AsRef<Path>, columns: &[&str]) -> Result<Self> {
        let (mut files, mut first_columns, mut hash) =
            (Vec::<(_, Range<usize>)>::new(), None, Xxh3::new());
        for path in find_files(path.as_ref())? {
            let rows = with_reader(&path, |reader| {
                let metadata = reader.metadata().file_metadata();
                let time_types = read_time_types(metadata);
                let create_column = |name: &&str| {
                    create_empty_column(
                        metadata.schema_descr(),
                        name,
                        time_types.get(*name).copied(),
                    )
                };
                let actual = columns.iter().map(create_column).collect::<Result<Vec<_>>>()?;
                let expected = first_columns.get_or_insert_with(|| actual.clone());
                if let Some((column, _)) = actual.iter().zip(expected).find(|(a, b)| a != b) {
                    bail!(
                        "column `{}` has a different type or time unit than in the first file",
                        column.name
                    );
                }
                Ok(usize::try_from(metadata.num_rows())?)
            })?;
            hash.update(
                format!("{columns:?} {:?} {rows} {}", path.file_name(), path.metadata()?.len())
                    .as_bytes(),
            );
            let start = files.last().map_or(0, |(_, previous)| previous.end);
            files.push((
                path,
                start..start.checked_add(rows).context("the total row count overflows `usize`")?,
            ));
        }
        Ok(Self { files, columns: first_columns.unwrap_or_default(), fingerprint: hash.digest() })
    }

    /// The number of rows in all the files.
    pub fn len(&self) -> usize {
        self.files.last().map_or(0, |(_, rows)| rows.end)
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A hash of the columns' names, and of the files' names and sizes.
    pub(super) fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    pub(super) fn create_empty_rows(&self) -> ParquetRows {
        ParquetRows { columns: self.columns.clone(), len: 0 }
    }

    pub(super) fn read_ranges(&self, ranges: Vec<Range<usize>>) -> Result<ParquetRows> {
        let mut output = self.create_empty_rows();
        for range in ranges {
            let first = self.files.partition_point(|(_, rows)| rows.end <= range.start);
            for (path, rows) in
                self.files[first..].iter().take_while(|(_, rows)| rows.start < range.end)
            {
                with_reader(path, |reader| {
                    read_file(reader, rows.len(), intersect_ranges(&range, rows), &mut output)
                })?;
            }
            output.len += range.len();
        }
        Ok(output)
    }
}

fn read_file(
    reader: &SerializedFileReader<File>,
    row_count: usize,
    requested: Range<usize>,
    output: &mut ParquetRows,
) -> Result<()> {
    let (schema, mut end) = (reader.metadata().file_metadata().schema_descr(), 0);
    for (index, metadata) in reader.metadata().row_groups().iter().enumerate() {
        let start = end;
        end += usize::try_from(metadata.num_rows())?;
        let requested = intersect_ranges(&requested, &(start..end));
        if requested.is_empty() {
            continue;
        }
        let group = reader.get_row_group(index)?;
        for column in &mut output.columns {
            let leaf = find_leaf(schema, &column.name)?;
            let appended = append_chunk(
                column,
                group.get_column_reader(leaf)?,
                (&schema.column(leaf), requested.clone()),
            );
            appended.with_context(|| format!("could not read column `{}`", column.name))?;
        }
    }
    ensure!(end == row_count, "the file has {end} rows, but had {row_count} when it was opened");
    Ok(())
}
