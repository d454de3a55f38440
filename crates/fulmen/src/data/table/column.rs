//! In-memory storage of one column.

use super::dates::TimeKind;
use super::numbers::DecimalEvidence;

/// Strings stored contiguously in one buffer.
#[derive(Default)]
pub(super) struct Strings {
    pub buffer: String,
    end_offsets: Vec<usize>,
}

impl Strings {
    pub fn push(&mut self, cell: &str) {
        self.buffer.push_str(cell);
        self.end_offsets.push(self.buffer.len());
    }

    pub fn get(&self, row: usize) -> &str {
        let start = row.checked_sub(1).map_or(0, |previous| self.end_offsets[previous]);
        &self.buffer[start..self.end_offsets[row]]
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.end_offsets.len()).map(|row| self.get(row))
    }
}

pub(super) enum Cells {
    Strings(Strings),
    /// NaN marks a missing value.
    Numbers(Vec<f64>),
}

/// What a file declares about a column. CSV declares nothing.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum DeclaredType {
    Untyped,
    String,
    /// The unnamed index of a pandas data frame.
    Index,
    /// Numeric cells count `1 / ticks_per_second` seconds.
    Time {
        kind: TimeKind,
        ticks_per_second: f64,
    },
}

pub(super) struct Column {
    pub name: String,
    pub cells: Cells,
    pub declared_type: DeclaredType,
    pub decimal_evidence: DecimalEvidence,
}

impl Column {
    pub fn new(name: String, cells: Cells, declared_type: DeclaredType) -> Self {
        let decimal_evidence = match &cells {
            Cells::Strings(strings) => DecimalEvidence::collect(strings.iter()),
            Cells::Numbers(_) => DecimalEvidence::default(),
        };
        Self { name, cells, declared_type, decimal_evidence }
    }

    pub fn select_rows(self, rows: &[usize]) -> Self {
        let cells = match &self.cells {
            Cells::Numbers(values) => Cells::Numbers(rows.iter().map(|row| values[*row]).collect()),
            Cells::Strings(strings) => {
                let mut selected = Strings::default();
                rows.iter().for_each(|row| selected.push(strings.get(*row)));
                Cells::Strings(selected)
            }
        };
        Self::new(self.name, cells, self.declared_type)
    }
}
