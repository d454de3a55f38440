//! Size limits, checked before a table's cells are allocated.

use crate::{Result, memory};
use anyhow::{bail, ensure};

const MAX_COLUMNS: usize = 20_000;
/// A parsed value or text offset, plus its `f32` encoding.
const BYTES_PER_CELL: u64 = 12;
/// The line number, split indices, target and hashes of one row.
const BYTES_PER_ROW: u64 = 64;

pub(super) fn check_column_count(column_count: usize) -> Result<()> {
    ensure!(
        column_count <= MAX_COLUMNS,
        "the table has {column_count} columns, and the limit is {MAX_COLUMNS}"
    );
    Ok(())
}

/// The memory limit of this process, in bytes.
#[derive(Clone, Copy)]
pub(super) struct MemoryLimit(pub u64);

impl MemoryLimit {
    pub fn detect() -> Self {
        Self(memory::read_limit_bytes().unwrap_or(u64::MAX))
    }

    /// Fails if a table of this size does not fit. Pass 0 for a count that is not known yet.
    pub fn check(self, row_count: u64, cell_count: u64, text_bytes: u64) -> Result<()> {
        let required_bytes = (row_count.saturating_mul(BYTES_PER_ROW))
            .saturating_add(cell_count.saturating_mul(BYTES_PER_CELL))
            .saturating_add(text_bytes);
        if required_bytes > self.0 {
            bail!(
                "the table needs at least {} MiB of memory, and the limit is {} MiB: use fewer \
                 rows or columns, or stream Parquet files with `ParquetLoader`",
                required_bytes >> 20,
                self.0 >> 20
            );
        }
        Ok(())
    }
}
