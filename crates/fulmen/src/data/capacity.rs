//! The memory check for datasets that are loaded completely.

use anyhow::ensure;

use crate::{Result, memory};

/// Smaller allocations are not worth reading the limits for.
const MIN_CHECKED_BYTES: u64 = 16 << 20;

/// Fails if the process cannot allocate `byte_count` more bytes within the node's available memory
/// and its cgroup's limit. Call it before loading a dataset, because Linux overcommits memory and
/// then kills the process without a message.
///
/// ```
/// fulmen::data::check_memory(1024)?;
/// # fulmen::Result::<()>::Ok(())
/// ```
pub fn check_memory(byte_count: u64) -> Result<()> {
    let get_available =
        || Some(memory::read_limit_bytes()?.saturating_sub(memory::read_resident_bytes()?));
    if let Some(available) = (byte_count >= MIN_CHECKED_BYTES).then(get_available).flatten() {
        let [required_mib, available_mib] = [byte_count, available].map(memory::to_mebibytes);
        ensure!(
            byte_count <= available,
            "the data does not fit in memory: it needs {required_mib:.0} MiB, and the limit is \
             {available_mib:.0} MiB. Use a subset of it, or a node with more memory"
        );
    }
    Ok(())
}
