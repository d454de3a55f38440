//! Times each hook of each receiver, and the wait for data.

use crate::base::files::{Guard, Staged};
use anyhow::Result;
use serde_json::json;
use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

/// Bounds the memory of the Chrome trace. The table counts all calls.
const MAX_TRACED_CALLS: usize = 200_000;

/// The names of the hook and of the receiver.
type Label = (&'static str, &'static str);

pub(crate) struct Profiler {
    origin: Instant,
    /// The call count and the total duration.
    totals: BTreeMap<Label, (u64, Duration)>,
    /// The start time and the duration.
    calls: Vec<(Label, Duration, Duration)>,
}

impl Profiler {
    pub fn new() -> Self {
        Self { origin: Instant::now(), totals: BTreeMap::new(), calls: Vec::new() }
    }

    pub fn record(&mut self, hook: &'static str, receiver: &'static str, started: Instant) {
        let duration = started.elapsed();
        let (count, total) = self.totals.entry((hook, receiver)).or_default();
        *count += 1;
        *total += duration;
        if self.calls.len() < MAX_TRACED_CALLS {
            self.calls.push(((hook, receiver), started - self.origin, duration));
        }
    }

    /// Sorted by total time. The time of a step includes the hooks that `cx.optimize` calls in it.
    pub fn format_table(&self) -> String {
        let wall_time = self.origin.elapsed().as_secs_f64();
        let mut rows: Vec<_> = self.totals.iter().collect();
        rows.sort_by_key(|(_, (_, total))| std::cmp::Reverse(*total));
        let mut table = format!(
            "{:<28} {:<20} {:>9} {:>10} {:>10} {:>7}\n",
            "hook", "receiver", "calls", "total s", "mean ms", "percent"
        );
        for ((hook, receiver), (count, total)) in rows {
            let total = total.as_secs_f64();
            let (mean, percent) = (1e3 * total / *count as f64, 100.0 * total / wall_time);
            let _ = writeln!(
                table,
                "{hook:<28} {receiver:<20} {count:>9} {total:>10.3} {mean:>10.3} {percent:>6.1}%"
            );
        }
        table
    }

    /// Writes the table, and a trace in Chrome's Trace Event Format.
    pub fn write_files(&self, run_dir: &Path, stem: &str) -> Result<()> {
        let [table, trace] = ["txt", "json"].map(|suffix| run_dir.join(format!("{stem}.{suffix}")));
        Staged::write(&table, |writer| Ok(writer.write_all(self.format_table().as_bytes())?))?
            .commit_with_backup(Guard::Run(run_dir))?;
        Staged::write(&trace, |writer| self.write_trace(writer))?
            .commit_with_backup(Guard::Run(run_dir))
    }

    fn write_trace(&self, writer: &mut dyn Write) -> Result<()> {
        write!(writer, "{{\"traceEvents\":[")?;
        for (index, ((hook, receiver), start, duration)) in self.calls.iter().enumerate() {
            let event = json!({
                "name": hook, "cat": receiver, "ph": "X", "pid": 0, "tid": 0,
                "ts": start.as_secs_f64() * 1e6, "dur": duration.as_secs_f64() * 1e6,
            });
            write!(writer, "{}\n{event}", if index == 0 { "" } else { "," })?;
        }
        Ok(writeln!(writer, "]}}")?)
    }
}
