//! Reading of CSV as spreadsheets export it, with title rows above and footnotes below.

use super::column::{Cells, Column, DeclaredType, Strings};
use super::frame::{Frame, is_same_name, truncate_cell};
use super::limits::{MemoryLimit, check_column_count};
use super::numbers::{is_missing_number, is_number};
use super::options::Format;
use crate::Result;
use anyhow::{Context as _, bail, ensure};
use csv::StringRecord;
use encoding_rs::{Encoding, UTF_8};
use fulmen_engine::base::find_nearest;
use fulmen_engine::config_error;
use std::borrow::Cow;
use std::collections::BTreeSet;

const DELIMITERS: [u8; 4] = *b",;\t|";
const MAX_TITLE_ROWS: usize = 100;
const TOTALS_LABELS: [&str; 7] =
    ["total", "totals", "grand total", "sum", "average", "summe", "gesamt"];
const NO_HEADER_ADVICE: &str = "if the file has no header, set `column_names`";

fn decode_text<'a>(bytes: &'a [u8], format: &Format) -> Result<Cow<'a, str>> {
    let encoding = match &format.encoding {
        Some(label) => Encoding::for_label(label.as_bytes()).ok_or_else(|| {
            config_error!("`encoding` must be a label such as windows-1252, got `{label}`")
        })?,
        None => UTF_8,
    };
    let (text, encoding, is_malformed) = encoding.decode(bytes);
    ensure!(
        !is_malformed && !text.contains('\0'),
        "the file is not valid {} text: save it as CSV in UTF-8, or set `encoding`, for example \
         to windows-1252",
        encoding.name()
    );
    Ok(text)
}

fn create_reader<'a>(text: &'a str, delimiter: u8, format: &Format) -> csv::Reader<&'a [u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).quoting(format.quoting.unwrap_or(true));
    builder.has_headers(false).flexible(true).from_reader(text.as_bytes())
}

/// Trims whitespace, and the quotes that the parser kept because a space precedes them.
fn trim_cell(cell: &str) -> &str {
    let trimmed = cell.trim();
    let unquoted = trimmed.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    unquoted.filter(|_| !cell.starts_with('"')).unwrap_or(trimmed)
}

fn iter_nonempty_cells(record: &StringRecord) -> impl Iterator<Item = &str> {
    record.iter().map(trim_cell).filter(|cell| !cell.is_empty())
}

#[derive(Clone, Copy)]
struct HeaderMatch {
    delimiter: u8,
    record_index: usize,
    /// The number of cells that are expected column names.
    name_count: usize,
}

/// The first record with the most of `names`, and among those with the most cells.
fn find_header(text: &str, format: &Format, names: &[&str]) -> Result<HeaderMatch> {
    let delimiters = match format.delimiter {
        Some(delimiter) if delimiter.is_ascii() => &[delimiter as u8][..],
        Some(other) => return Err(config_error!("`delimiter` must be ASCII, got `{other}`")),
        None => &DELIMITERS,
    };
    let normalize = |name: &str| name.split_whitespace().collect::<String>().to_lowercase();
    let names: BTreeSet<_> = names.iter().map(|name| normalize(name)).collect();
    let mut best = None;
    for &delimiter in delimiters {
        let records = create_reader(text, delimiter, format).into_records().map_while(Result::ok);
        for (record_index, record) in records.take(MAX_TITLE_ROWS + 1).enumerate() {
            let name_count = iter_nonempty_cells(&record)
                .filter(|cell| names.contains(&normalize(cell)))
                .count();
            // A header may leave the name of an index column empty.
            let has_index = name_count > 0 && trim_cell(&record[0]).is_empty();
            let score = (name_count, iter_nonempty_cells(&record).count() + usize::from(has_index));
            if score > best.map_or((0, 0), |(best_score, _)| best_score) {
                best = Some((score, HeaderMatch { delimiter, record_index, name_count }));
            }
        }
    }
    Ok(best.context("the file is empty")?.1)
}

/// Counts lines as an editor does. The parser's count is wrong after empty lines and with CRLF.
struct LineCounter<'a> {
    text: &'a [u8],
    terminator: u8,
    offset: usize,
    line: usize,
}

impl LineCounter<'_> {
    fn advance_to(&mut self, record: &StringRecord) -> usize {
        let start = record.position().map_or(self.offset, |position| position.byte() as usize);
        let start =
            start + self.text[start..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
        self.line +=
            self.text[self.offset..start].iter().filter(|byte| **byte == self.terminator).count();
        self.offset = start;
        self.line
    }
}

/// Whether a multi-line record, whose source text is `source`, is several rows joined by stray quotes.
fn has_stray_quote(record: &StringRecord, source: &str, delimiter: u8, width: usize) -> bool {
    /// Real multi-line text is unlikely to have exactly `width` fields on this many lines.
    const MIN_TEXT_ONLY_LINES: usize = 5;
    let is_well_quoted =
        |cell: &str| source.contains(&format!("\"{}\"", cell.replace('"', "\"\"")));
    let is_malformed = (record.iter().filter(|cell| cell.contains(['\n', '\r'])))
        .any(|cell| !is_well_quoted(cell) && !is_well_quoted(cell.trim_end_matches(' ')));
    let lines = source.split(['\n', '\r']).filter(|line| !line.is_empty());
    let rows: Vec<Vec<_>> = lines.map(|line| line.split(char::from(delimiter)).collect()).collect();
    let is_numeric_column = |index: usize| rows.iter().all(|row| is_number(row[index].trim()));
    is_malformed
        || width > 1
            && rows.iter().all(|row| row.len() == width)
            && (rows.len() >= MIN_TEXT_ONLY_LINES || (0..width).any(is_numeric_column))
}

/// Whether a record is a footnote or a labelled total, provided that no data row follows it.
fn is_footer(record: &StringRecord, width: usize) -> bool {
    let mut cells = iter_nonempty_cells(record);
    let first = cells.next().unwrap_or_default();
    let is_single_cell = width > 1 && cells.next().is_none() && (width > 2 || record.len() == 1);
    is_single_cell && !is_number(first)
        || TOTALS_LABELS.iter().any(|label| label.eq_ignore_ascii_case(first.trim_end_matches(':')))
}

struct TableBuilder {
    header: Vec<String>,
    columns: Vec<Strings>,
    line_numbers: Vec<usize>,
}

impl TableBuilder {
    fn add_row(&mut self, record: &StringRecord, line: usize) -> Result<()> {
        let width = self.header.len();
        ensure!(
            record.len() >= width
                && record.iter().skip(width).all(|cell| trim_cell(cell).is_empty()),
            "line {line} has {} cells, expected {width}: give each row one cell per column, and \
             quote cells that contain the delimiter",
            record.len()
        );
        self.columns.iter_mut().zip(record).for_each(|(column, cell)| column.push(trim_cell(cell)));
        self.line_numbers.push(line);
        Ok(())
    }

    /// Concatenated files repeat their header.
    fn is_repeated_header(&self, record: &StringRecord) -> bool {
        let cells = record.iter().map(|cell| trim_cell(cell).trim_start_matches('\u{feff}'));
        cells.take(self.header.len()).eq(&self.header)
    }

    /// The number of leading `footers` that are data, because their label is a repeated category.
    fn count_data_footers(&self, footers: &[(StringRecord, usize)]) -> usize {
        let is_data = |(record, _): &(StringRecord, usize)| {
            let cells = record.iter().map(trim_cell).zip(&self.columns);
            let mut cells = cells.filter(|(cell, _)| !cell.is_empty());
            let (Some((label, column)), Some(_)) = (cells.next(), cells.next()) else {
                return false;
            };
            let mut same_label = footers
                .iter()
                .filter(|(other, _)| iter_nonempty_cells(other).next() == Some(label));
            same_label.nth(1).is_some() || column.iter().any(|cell| cell == label)
        };
        footers.iter().rposition(is_data).map_or(0, |last| last + 1)
    }

    /// Whether every header cell is a plausible value of its column.
    fn is_header_data(&self, names: &[&str]) -> bool {
        const SAMPLE_SIZE: usize = 100;
        let is_value = |name: &str, column: &Strings| {
            is_number(name) || column.iter().any(|cell| cell == name)
        };
        let is_plausible = |(name, column): (&String, &Strings)| {
            let present = column.iter().filter(|cell| !is_missing_number(cell));
            let sample: Vec<_> = present.take(SAMPLE_SIZE).collect();
            let is_numeric =
                sample.iter().filter(|cell| is_number(cell)).count() * 2 > sample.len();
            let is_free_text = !is_numeric && BTreeSet::from_iter(&sample).len() * 2 > sample.len();
            is_missing_number(name) || is_free_text || is_value(name, column)
        };
        // Consecutive integers are years, or the default column names of pandas.
        let integers: Vec<i32> = self.header.iter().flat_map(|name| name.parse()).collect();
        let is_consecutive = integers.len() > 2
            && integers.windows(2).all(|pair| pair[0].checked_add(1) == Some(pair[1]));
        let mut columns = self.header.iter().zip(&self.columns);
        !is_consecutive
            && columns.clone().all(is_plausible)
            && columns.any(|(name, column)| {
                names.iter().any(|expected| is_same_name(name, expected)) && is_value(name, column)
            })
    }

    fn into_columns(self, notes: &mut Vec<String>) -> Result<Vec<Column>> {
        let mut columns = Vec::new();
        for (index, (name, strings)) in self.header.into_iter().zip(self.columns).enumerate() {
            if !name.is_empty() {
                columns.push(Column::new(name, Cells::Strings(strings), DeclaredType::Untyped));
            } else if !strings.buffer.is_empty() {
                ensure!(
                    index == 0,
                    "column {} has values but no name: name it in the header",
                    index + 1
                );
                notes.push("Skipped the unnamed first column as a row index.".to_owned());
            }
        }
        Ok(columns)
    }
}

pub(super) fn read_into(
    frame: &mut Frame,
    bytes: &[u8],
    names: &[&str],
    limit: MemoryLimit,
) -> Result<()> {
    let format = &frame.format;
    let text = decode_text(bytes, format)?;
    let given_names: Vec<_> = format.column_names.iter().map(String::as_str).collect();
    let HeaderMatch { delimiter, record_index, name_count } =
        find_header(&text, format, if given_names.is_empty() { names } else { &given_names })?;
    let mut reader = create_reader(&text, delimiter, format);
    // With `column_names`, another file of the same run may still have a header.
    let has_header = given_names.is_empty() || name_count > 1;
    let mut header = format.column_names.clone();
    if has_header {
        let record = reader.records().nth(record_index).context("the file has no header")??;
        header = record.iter().map(|name| trim_cell(name).to_owned()).collect();
        header
            .truncate(header.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1));
    }
    let width = header.len();
    check_column_count(width)?;
    if !header.iter().any(|name| names.iter().any(|expected| is_same_name(name, expected))) {
        let name = names.first().unwrap_or(&"");
        let closest = find_nearest(name, header.iter().map(String::as_str)).unwrap_or_default();
        return Err(config_error!(
            "no header has the column `{name}`; the closest match is `{}`; {NO_HEADER_ADVICE}",
            truncate_cell(closest)
        ));
    }

    let terminator = if text.contains('\n') { b'\n' } else { b'\r' };
    let line_count = text.matches(char::from(terminator)).count() as u64;
    let cell_count = (line_count * width as u64).min(text.len() as u64);
    limit.check(line_count, cell_count, text.len() as u64 * 2)?;

    let mut lines = LineCounter { text: text.as_bytes(), terminator, offset: 0, line: 1 };
    let columns = header.iter().map(|_| Strings::default()).collect();
    let mut builder = TableBuilder { header, columns, line_numbers: Vec::new() };
    let (mut record, mut footers) = (StringRecord::new(), Vec::new());
    let checks_quotes = format.quoting.is_none() && !format.legacy_rules;
    while reader.read_record(&mut record)? {
        if iter_nonempty_cells(&record).next().is_none() || builder.is_repeated_header(&record) {
            continue;
        }
        let line = lines.advance_to(&record);
        if checks_quotes && record.as_slice().contains(char::from(terminator)) {
            let source = &text[lines.offset..reader.position().byte() as usize];
            ensure!(
                !has_stray_quote(&record, source, delimiter, width),
                "a stray quote in line {line} joins it with the following lines: fix the quote, or \
                 set `quoting` to false to read quotes as text, or to true to accept the cell"
            );
        }
        if !format.keep_totals && is_footer(&record, width) {
            footers.push((record.clone(), line));
            continue;
        }
        footers.drain(..).try_for_each(|(record, line)| builder.add_row(&record, line))?;
        builder.add_row(&record, line)?;
    }
    let data_count = builder.count_data_footers(&footers);
    footers.drain(..data_count).try_for_each(|(record, line)| builder.add_row(&record, line))?;
    let is_header_certain = name_count > 1 || !given_names.is_empty() || format.legacy_rules;
    if !is_header_certain && builder.is_header_data(names) {
        bail!(
            "the header `{}` looks like a data row: {NO_HEADER_ADVICE}; otherwise set \
             `column_names` to the names in the header",
            truncate_cell(&builder.header.join(", "))
        );
    }
    if let Some((record, line)) = footers.first() {
        let label = truncate_cell(iter_nonempty_cells(record).next().unwrap_or_default());
        frame.notes.push(format!(
            "Skipped the rows from line {line} (`{label}`) as footnotes or totals. Set \
             `keep_totals` to read them as data."
        ));
    }
    frame.row_numbers = std::mem::take(&mut builder.line_numbers);
    frame.delimiter = Some(delimiter);
    frame.columns = builder.into_columns(&mut frame.notes)?;
    Ok(())
}
