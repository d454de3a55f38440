//! The memory usage and limit of the process, in bytes, read from Linux procfs and cgroups.

use std::fs;
use std::path::Path;

/// Reads `field`, given in KiB, from the procfs file `file`, and returns it in bytes.
fn read_size_field(file: &str, field: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(field))?;
    Some(value.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

pub(crate) fn read_resident_bytes() -> Option<u64> {
    read_size_field("/proc/self/status", "VmRSS:")
}

pub(crate) fn read_peak_bytes() -> Option<u64> {
    read_size_field("/proc/self/status", "VmHWM:")
}

/// The maximum resident size of the process: the minimum of its current size plus the node's
/// available memory, and its cgroup limits.
pub(crate) fn read_limit_bytes() -> Option<u64> {
    let node_limit = read_size_field("/proc/meminfo", "MemAvailable:")? + read_resident_bytes()?;
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit_files =
        cgroups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", cgroup] => Some((format!("/sys/fs/cgroup{cgroup}"), "memory.max")),
            [_, "memory", cgroup] => {
                Some((format!("/sys/fs/cgroup/memory{cgroup}"), "memory.limit_in_bytes"))
            }
            _ => None,
        });
    let cgroup_limits = limit_files.filter_map(|(cgroup, file)| {
        let read_limit =
            |directory: &Path| fs::read_to_string(directory.join(file)).ok()?.trim().parse().ok();
        Path::new(&cgroup).ancestors().filter_map(read_limit).min()
    });
    Some(cgroup_limits.fold(node_limit, u64::min))
}

pub(crate) fn to_mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
