//! Progress output on standard error: a bar on a terminal, and periodic log lines otherwise.

use super::CallbackRole;
use crate::data::Batch;
use crate::nn::Module;
use crate::{Callback, Context, Error, Outcome, Result, Stage, console};
use indicatif::{FormattedDuration, ProgressStyle};
use std::time::{Duration, Instant};

const REDRAW_INTERVAL: Duration = Duration::from_millis(100);
const IN_EPOCH_PRINT_INTERVAL: Duration = Duration::from_secs(30);
const EPOCH_END_PRINT_INTERVAL: Duration = Duration::from_secs(2);

/// Displays the position, throughput, estimated remaining time and metrics. The trainer adds one
/// unless `enable_progress_bar` is off.
#[derive(Default)]
pub struct ProgressBar {
    active: Option<ActiveBar>,
}

struct ActiveBar {
    bar: indicatif::ProgressBar,
    /// The time and position at which this process started counting, used to compute the
    /// throughput.
    start: (Instant, u64),
    last_redraw: Instant,
    last_print: Instant,
}

impl Drop for ActiveBar {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
        console::BARS.remove(&self.bar);
    }
}

/// Returns the completed count, the total and their unit. In `fit`, the bar spans all epochs.
fn get_progress(cx: &Context) -> (u64, Option<u64>, &'static str) {
    match cx.entry_point() {
        Stage::Fit => (cx.global_step(), cx.total_steps().ok(), "steps"),
        _ => (cx.batch_idx() + 1, cx.num_batches(), "batches"),
    }
}

fn format_count(completed: u64, total: Option<u64>) -> String {
    total.map_or(completed.to_string(), |total| format!("{completed}/{total}"))
}

fn format_position(cx: &Context) -> String {
    let scope = if cx.scope().is_empty() { String::new() } else { cx.scope() + ", " };
    let epoch = format_count(cx.epoch() + u64::from(cx.is_in_epoch()), cx.max_epochs());
    match (cx.entry_point(), cx.stage()) {
        (Stage::Fit, Stage::Fit) => format!("{scope}epoch {epoch}"),
        (Stage::Fit, stage) => {
            format!(
                "{scope}epoch {epoch}, {stage} {}",
                format_count(cx.batch_idx() + 1, cx.num_batches())
            )
        }
        (_, stage) => format!("{scope}{stage}"),
    }
}

fn format_metrics(cx: &Context) -> String {
    let format_metric = |(name, value): (&str, f64)| match value.abs() {
        0.0 | 1e-3..1e5 => format!("  {name} {value:.4}"),
        _ => format!("  {name} {value:.3e}"),
    };
    cx.progress_bar_metrics().map(format_metric).collect()
}

impl ActiveBar {
    fn new(cx: &Context) -> Self {
        let bar = console::BARS.add(indicatif::ProgressBar::no_length());
        if let Ok(style) = ProgressStyle::with_template("{prefix} {bar:16.cyan/dim} {wide_msg}") {
            bar.set_style(style.progress_chars("━╸━"));
        }
        let now = Instant::now();
        Self { bar, start: (now, get_progress(cx).0), last_redraw: now, last_print: now }
    }

    fn format_status(&self, cx: &Context) -> String {
        let (completed, total, unit) = get_progress(cx);
        let throughput =
            completed.saturating_sub(self.start.1) as f64 / self.start.0.elapsed().as_secs_f64();
        let mut status = format!("{} {unit}", format_count(completed, total));
        if throughput > 0.0 {
            status += &format!("  {throughput:.*}/s", if throughput < 10.0 { 2 } else { 0 });
        }
        let remaining = total.and_then(|total| {
            Duration::try_from_secs_f64(total.saturating_sub(completed) as f64 / throughput).ok()
        });
        if let Some(remaining) = remaining.filter(|remaining| !remaining.is_zero()) {
            status += &format!("  {} remaining", FormattedDuration(remaining));
        }
        status + &format_metrics(cx)
    }

    fn print_line(&mut self, cx: &Context) {
        cx.print(&format!("{}: {}", format_position(cx), self.format_status(cx)));
        self.last_print = Instant::now();
    }
}

impl ProgressBar {
    fn update_display(&mut self, cx: &Context) -> Result<()> {
        if cx.rank() != 0 || cx.is_sanity_check() {
            return Ok(());
        }
        let active = self.active.get_or_insert_with(|| ActiveBar::new(cx));
        let now = Instant::now();
        if now - active.last_redraw < REDRAW_INTERVAL {
            return Ok(());
        }
        active.last_redraw = now;
        if !active.bar.is_hidden() {
            let (completed, total, _) = get_progress(cx);
            active.bar.update(|bar| {
                bar.set_len(total.unwrap_or(u64::MAX));
                bar.set_pos(completed);
            });
            active.bar.set_prefix(format_position(cx));
            active.bar.set_message(active.format_status(cx));
        } else if now - active.last_print >= IN_EPOCH_PRINT_INTERVAL {
            active.print_line(cx);
        }
        Ok(())
    }
}

#[crate::hooks]
impl Callback for ProgressBar {
    fn role(&self) -> CallbackRole {
        CallbackRole::ProgressBar
    }

    fn observes_metrics(&self) -> bool {
        true
    }

    fn on_train_batch_end(
        &mut self,
        _: &mut dyn Module,
        _: &Outcome,
        _: &dyn Batch,
        cx: &mut Context,
    ) -> Result<()> {
        self.update_display(cx)
    }

    fn on_validation_batch_end(
        &mut self,
        _: &mut dyn Module,
        _: &dyn Batch,
        cx: &mut Context,
    ) -> Result<()> {
        self.update_display(cx)
    }

    fn on_test_batch_end(
        &mut self,
        _: &mut dyn Module,
        _: &dyn Batch,
        cx: &mut Context,
    ) -> Result<()> {
        self.update_display(cx)
    }

    fn on_predict_batch_end(
        &mut self,
        _: &mut dyn Module,
        _: &dyn Batch,
        _: &dyn Batch,
        cx: &mut Context,
    ) -> Result<()> {
        self.update_display(cx)
    }

    fn on_train_epoch_end(&mut self, _: &mut dyn Module, cx: &mut Context) -> Result<()> {
        let is_last_epoch = cx.max_epochs() == Some(cx.epoch() + 1);
        let is_print_due = |active: &&mut ActiveBar| {
            active.last_print.elapsed() >= EPOCH_END_PRINT_INTERVAL || cx.epoch() == 0
        };
        self.active
            .iter_mut()
            .filter(|active| is_print_due(active) && !is_last_epoch)
            .for_each(|active| active.print_line(cx));
        Ok(())
    }

    fn on_train_end(&mut self, _: &mut dyn Module, cx: &mut Context) -> Result<()> {
        self.active.take().iter_mut().for_each(|active| active.print_line(cx));
        if let Some(reason) = cx.stop_reason() {
            cx.print(&format!("Training has ended: {reason}."));
        }
        Ok(())
    }

    fn on_exception(&mut self, _: &mut dyn Module, _: &Error, _: &mut Context) -> Result<()> {
        self.active = None;
        Ok(())
    }

    fn teardown(&mut self, _: &mut dyn Module, _: Stage, _: &mut Context) -> Result<()> {
        self.active = None;
        Ok(())
    }
}
