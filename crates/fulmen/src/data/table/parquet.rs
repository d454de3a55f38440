//! Reading of the flat columns of a Parquet file, or of a directory of part files.

use super::column::{Cells, Column, DeclaredType, Strings};
use super::dates::TimeKind;
use super::frame::Frame;
use super::limits::{MemoryLimit, check_column_count};
use crate::Result;
use crate::data::parquet_source::{TimeType, find_files, read_time_types, with_reader};
use anyhow::{Context as _, ensure};
use parquet::basic::{ConvertedType, Type};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::DataType;
use parquet::file::metadata::FileMetaData;
use parquet::file::reader::FileReader;
use parquet::record::Field;
use parquet::schema::types::ColumnDescPtr;
use percent_encoding::percent_decode_str;
use std::collections::{BTreeSet, HashMap};
use std::path::Path;

const ROWS_PER_READ: usize = 8192;
/// Larger integers lose digits as `f64`, so they are kept as strings.
const MAX_EXACT_INTEGER: u64 = 1 << 53;

/// Holds numbers until the first value that is not one, and strings from then on.
struct ColumnBuilder {
    name: String,
    declared_type: DeclaredType,
    numbers: Vec<f64>,
    strings: Option<Strings>,
    row_count: usize,
    keeps_large_integers: bool,
}

impl ColumnBuilder {
    fn push(&mut self, field: Field) -> Result<()> {
        let is_exact =
            |magnitude: u64| magnitude <= MAX_EXACT_INTEGER || !self.keeps_large_integers;
        match field {
            Field::Null => self.push_number(f64::NAN),
            Field::Byte(value) => self.push_number(value.into()),
            Field::Short(value) => self.push_number(value.into()),
            Field::Int(value) => self.push_number(value.into()),
            Field::Long(value) if is_exact(value.unsigned_abs()) => self.push_number(value as f64),
            Field::UByte(value) => self.push_number(value.into()),
            Field::UShort(value) => self.push_number(value.into()),
            Field::UInt(value) => self.push_number(value.into()),
            Field::ULong(value) if is_exact(value) => self.push_number(value as f64),
            Field::Float16(value) => self.push_number(value.into()),
            Field::Float(value) => self.push_number(value.into()),
            Field::Double(value) => self.push_number(value),
            Field::Decimal(_) => self.push_number(field.to_string().parse()?),
            Field::Str(text) => self.push_string(text.trim()),
            Field::Bytes(bytes) => self.push_string(String::from_utf8_lossy(bytes.data()).trim()),
            _ => self.push_string(&field.to_string()),
        }
        Ok(())
    }

    fn push_number(&mut self, value: f64) {
        match &mut self.strings {
            Some(strings) => strings.push(&format_number(value)),
            None => self.numbers.push(value),
        }
        self.row_count += 1;
    }

    fn push_string(&mut self, text: &str) {
        let strings = self.strings.get_or_insert_default();
        std::mem::take(&mut self.numbers)
            .into_iter()
            .for_each(|value| strings.push(&format_number(value)));
        strings.push(text);
        self.row_count += 1;
    }

    fn text_bytes(&self) -> u64 {
        self.strings.as_ref().map_or(0, |strings| strings.buffer.len() as u64)
    }

    fn read_values<T: DataType>(
        &mut self,
        mut reader: ColumnReaderImpl<T>,
        check_growth: &mut dyn FnMut(u64) -> Result<()>,
        convert: impl Fn(T::T) -> parquet::errors::Result<Field>,
    ) -> Result<()> {
        let (mut levels, mut values) = (Vec::new(), Vec::new());
        loop {
            levels.clear();
            let (row_count, ..) =
                reader.read_records(ROWS_PER_READ, Some(&mut levels), None, &mut values)?;
            if row_count == 0 {
                return Ok(());
            }
            let (mut values, previous_bytes) = (values.drain(..), self.text_bytes());
            for row in 0..row_count {
                // A required column has no definition levels.
                let value = (levels.get(row) != Some(&0)).then(|| values.next()).flatten();
                self.push(value.map_or(Ok(Field::Null), &convert)?)?;
            }
            check_growth(self.text_bytes() - previous_bytes)?;
        }
    }

    /// `check_growth` receives the added bytes of text, which dictionary encoding hides from the footer.
    fn read_chunk(
        &mut self,
        reader: ColumnReader,
        descriptor: &ColumnDescPtr,
        check_growth: &mut dyn FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        use ColumnReader::*;
        macro_rules! read {
            ($reader:ident, $convert:expr) => {
                self.read_values($reader, check_growth, $convert)
            };
        }
        match reader {
            BoolColumnReader(reader) => read!(reader, |v| Ok(Field::Bool(v))),
            Int32ColumnReader(reader) => read!(reader, |v| Ok(Field::convert_int32(descriptor, v))),
            Int64ColumnReader(reader) => read!(reader, |v| Ok(Field::convert_int64(descriptor, v))),
            Int96ColumnReader(reader) => read!(reader, |v| Ok(Field::convert_int96(descriptor, v))),
            FloatColumnReader(reader) => read!(reader, |v| Ok(Field::Float(v))),
            DoubleColumnReader(reader) => read!(reader, |v| Ok(Field::Double(v))),
            ByteArrayColumnReader(reader) => {
                read!(reader, |v| Field::convert_byte_array(descriptor, v))
            }
            FixedLenByteArrayColumnReader(reader) => {
                read!(reader, |v| Field::convert_byte_array(descriptor, v.into()))
            }
        }
    }
}

fn format_number(value: f64) -> String {
    if value.is_nan() { String::new() } else { value.to_string() }
}

/// The columns that pandas' metadata declares as unnamed index levels.
fn find_index_columns(metadata: &FileMetaData) -> Option<Vec<String>> {
    let entry = metadata.key_value_metadata()?.iter().find(|entry| entry.key == "pandas")?;
    let pandas: serde_json::Value = serde_json::from_str(entry.value.as_ref()?).ok()?;
    let unnamed = pandas["columns"].as_array()?.iter().filter(|column| column["name"].is_null());
    Some(unnamed.filter_map(|column| Some(column["field_name"].as_str()?.to_owned())).collect())
}

fn get_declared_type(descriptor: &ColumnDescPtr, time_type: Option<&TimeType>) -> DeclaredType {
    match time_type {
        Some(time) => DeclaredType::Time {
            kind: if time.is_timestamp { TimeKind::Timestamp } else { TimeKind::Duration },
            ticks_per_second: time.ticks_per_second.into(),
        },
        None if descriptor.physical_type() == Type::BYTE_ARRAY
            && descriptor.converted_type() != ConvertedType::DECIMAL =>
        {
            DeclaredType::String
        }
        None => DeclaredType::Untyped,
    }
}

/// The `name=value` directories between `root` and a part file, as Hive partitioning writes them.
fn parse_partitions(root: &Path, file: &Path) -> Vec<(String, String)> {
    let directories = file.strip_prefix(root).ok().and_then(Path::parent).into_iter().flatten();
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    (directories.filter_map(|directory| directory.to_str()?.split_once('=')))
        .map(|(name, value)| {
            (decode(name), decode(value).replace("__HIVE_DEFAULT_PARTITION__", ""))
        })
        .collect()
}

/// Columns by name, in order of first occurrence, across the part files.
struct TableBuilder {
    columns: Vec<ColumnBuilder>,
    indices: HashMap<String, usize>,
    legacy_rules: bool,
}

impl TableBuilder {
    fn get_column(
        &mut self,
        name: &str,
        declared_type: DeclaredType,
    ) -> Result<&mut ColumnBuilder> {
        let index = *self.indices.entry(name.to_owned()).or_insert(self.columns.len());
        if index == self.columns.len() {
            let is_time = matches!(declared_type, DeclaredType::Time { .. });
            self.columns.push(ColumnBuilder {
                name: name.to_owned(),
                declared_type,
                numbers: Vec::new(),
                strings: None,
                row_count: 0,
                keeps_large_integers: !is_time && !self.legacy_rules,
            });
        }
        let column = &mut self.columns[index];
        ensure!(
            column.declared_type == declared_type,
            "column `{name}` has a different type than in the first part file"
        );
        Ok(column)
    }
}

pub(super) fn read_into(frame: &mut Frame) -> Result<()> {
    let (files, limit) = (find_files(frame.path())?, MemoryLimit::detect());
    let (mut total_rows, mut total_cells, mut text_bytes) = (0u64, 0u64, 0u64);
    for path in &files {
        with_reader(path, |reader| {
            let column_count = reader.metadata().file_metadata().schema_descr().num_columns();
            let row_count = u64::try_from(reader.metadata().file_metadata().num_rows())?;
            total_rows = total_rows.saturating_add(row_count);
            total_cells = total_cells.saturating_add(row_count.saturating_mul(column_count as u64));
            check_column_count(column_count)
        })?;
    }
    let mut check_growth = |added_bytes: u64| {
        text_bytes += added_bytes;
        limit.check(total_rows, total_cells, text_bytes)
    };
    check_growth(0)?;

    let legacy_rules = frame.format.legacy_rules;
    let mut table = TableBuilder { columns: Vec::new(), indices: HashMap::new(), legacy_rules };
    let (mut row_count, mut nested_names) = (0usize, BTreeSet::new());
    for path in &files {
        with_reader(path, |reader| {
            let metadata = reader.metadata().file_metadata();
            let time_types = read_time_types(metadata);
            let index_columns = find_index_columns(metadata).unwrap_or_default();
            row_count += usize::try_from(metadata.num_rows())?;
            for (index, descriptor) in metadata.schema_descr().columns().iter().enumerate() {
                let name = descriptor.path().parts().first().map_or("", String::as_str);
                if descriptor.path().parts().len() > 1 || descriptor.max_rep_level() > 0 {
                    nested_names.insert(name.to_owned());
                    continue;
                }
                let declared_type = match index_columns.iter().any(|index| index == name) {
                    true => DeclaredType::Index,
                    false => get_declared_type(descriptor, time_types.get(name)),
                };
                let column = table.get_column(name.trim(), declared_type)?;
                for group in 0..reader.num_row_groups() {
                    let chunk = reader.get_row_group(group)?.get_column_reader(index)?;
                    (column.read_chunk(chunk, descriptor, &mut check_growth))
                        .with_context(|| format!("in column `{name}`"))?;
                }
            }
            for (name, value) in parse_partitions(frame.path(), path) {
                let is_stored = metadata.schema().get_fields().iter().any(|f| f.name() == name);
                if !is_stored {
                    let column = table.get_column(&name, DeclaredType::Untyped)?;
                    (0..metadata.num_rows()).for_each(|_| column.push_string(&value));
                }
            }
            // pandas stores an index only in the parts where it is not a range.
            table.columns.iter_mut().filter(|c| c.declared_type == DeclaredType::Index).for_each(
                |column| (column.row_count..row_count).for_each(|_| column.push_number(f64::NAN)),
            );
            table.columns.iter().try_for_each(
                |ColumnBuilder { name, row_count: actual, .. }| {
                    ensure!(
                        *actual == row_count,
                        "column `{name}` has {actual} values for {row_count} rows: every part file \
                     must have each column exactly once"
                    );
                    Ok(())
                },
            )
        })?;
    }
    frame
        .notes
        .extend(nested_names.iter().map(|name| format!("Skipped the nested column `{name}`.")));
    frame.row_numbers = (1..=row_count).collect();
    frame.columns.extend(table.columns.into_iter().map(|column| {
        let cells = column.strings.map_or(Cells::Numbers(column.numbers), Cells::Strings);
        Column::new(column.name, cells, column.declared_type)
    }));
    Ok(())
}
