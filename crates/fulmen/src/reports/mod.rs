//! Self-contained HTML reports on one run, or comparisons of several.
//!
//! A fit writes its report to `report.html`. A report depends only on the run directory, so it can
//! be generated at any time, also during training.
//!
//! ```no_run
//! let page = fulmen::reports::render(&["runs/version_0", "runs/version_1"])?;
//! std::fs::write("comparison.html", page)?;
//! # fulmen::Result::<()>::Ok(())
//! ```

mod artifacts;
pub(crate) mod chart;
pub(crate) mod curves;
pub(crate) mod html;
mod run;

use self::chart::{Chart, Line};
use self::curves::Curve;
use self::html::{format_cell, format_number};
use self::run::Run;
use crate::loggers::SYSTEM_METRIC_PREFIX;
use crate::{Result, files};
use fulmen_engine::config_error;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

pub(crate) const FILE: &str = files::ownership::REPORT_FILE;
const MAX_RUNS: usize = 100;
const MAX_CHARTS: usize = 48;
const MAX_LINES: usize = 600;
const MAX_ROWS: usize = 500;
const MAX_COMPARED_METRICS: usize = 12;

/// Renders the report on one run, or the comparison of up to 100 runs.
pub fn render(run_dirs: &[impl AsRef<Path>]) -> Result<String> {
    let directories: Vec<_> = run_dirs.iter().map(std::path::absolute).collect::<Result<_, _>>()?;
    if !(1..=MAX_RUNS).contains(&directories.len()) {
        return Err(config_error!(
            "a report needs 1 to {MAX_RUNS} run directories, got {}",
            directories.len()
        ));
    }
    let runs: Vec<_> =
        directories.iter().map(|directory| Run::read(directory)).collect::<Result<_>>()?;
    // Runs are named by their paths relative to the common parent directory.
    let is_common =
        |parent: &&Path| directories.iter().all(|directory| directory.starts_with(parent));
    let common = directories[0].ancestors().skip(1).find(is_common).unwrap_or(Path::new(""));
    let name = |directory: &Path| {
        directory.strip_prefix(common).unwrap_or(directory).display().to_string()
    };
    let names: Vec<_> = directories.iter().map(|directory| name(directory)).collect();
    Ok(match &runs[..] {
        [run] => html::render_page(&names[0], &render_run(run, &directories[0])),
        _ => html::render_page(&format!("{} runs", runs.len()), &render_comparison(&runs, &names)),
    })
}

/// Writes the result of [`render`] to `to`. An existing file is replaced only if it is a report.
pub fn write(run_dirs: &[impl AsRef<Path>], to: impl AsRef<Path>) -> Result<()> {
    let page = render(run_dirs)?;
    let guard = files::Guard::Signature(html::SIGNATURE.as_bytes());
    files::replace(&files::expand_path(to)?, guard, |out| Ok(out.write_all(page.as_bytes())?))
}

/// Sorts losses first, then validation metrics, and `system/` metrics last.
fn get_sort_key(name: &str) -> (bool, bool, bool) {
    (name.starts_with(SYSTEM_METRIC_PREFIX), !name.contains("loss"), !name.contains("val"))
}

fn sort_metric_names<'a>(names: impl IntoIterator<Item = &'a String>) -> Vec<&'a String> {
    let mut names = Vec::from_iter(BTreeSet::from_iter(names));
    names.sort_by_key(|name| get_sort_key(name));
    names
}

/// Strips the split prefix and period suffix, so that `train_loss_step` shares a chart with
/// `val_loss`.
fn strip_split_and_period(name: &str) -> &str {
    let rest =
        ["train_", "val_", "train/", "val/"].iter().find_map(|split| name.strip_prefix(split));
    let rest = rest.unwrap_or(name);
    ["_step", "_epoch"].iter().find_map(|period| rest.strip_suffix(period)).unwrap_or(rest)
}

fn format_optional(value: Option<f64>) -> String {
    value.map(format_number).unwrap_or_default()
}

fn to_strings<const N: usize>(texts: [&str; N]) -> Vec<String> {
    texts.map(str::to_owned).into()
}

fn render_run(run: &Run, directory: &Path) -> String {
    let best = run.best.as_ref();
    let summary_fields = [
        ("Model", run.config.get("model").cloned()),
        ("Data", run.config.get("data").cloned()),
        ("Status", Some(run.status().to_owned())),
        ("Epochs", run.epochs.map(|epochs| epochs.to_string())),
        ("Steps", Some(run.steps.to_string())),
        (
            "Best checkpoint",
            best.map(|best| format!("{}, from step {}", best.path.display(), best.step)),
        ),
    ];
    let render_field = |(name, value): (&str, Option<String>)| {
        Some(format!("<div><dt>{name}</dt><dd>{}</dd></div>", format_cell(&value?)))
    };
    let evaluations = run.evaluations.iter().take(MAX_ROWS);
    let evaluations: Vec<_> = evaluations
        .map(|(stage, name, value)| {
            vec![format_cell(name), stage.to_string(), format_number(*value)]
        })
        .collect();
    [
        format!(
            "<dl>{}</dl>",
            summary_fields.into_iter().filter_map(render_field).collect::<String>()
        ),
        html::render_section("Curves", &render_charts(run)),
        html::render_section("Metrics", &render_metrics(run)),
        html::render_section(
            "Evaluations",
            &html::render_table(
                "numbers",
                &to_strings(["Metric", "Command", "Value"]),
                &evaluations,
            ),
        ),
        html::render_section("Images, texts and tables", &artifacts::render_figures(directory)),
        html::render_section("Config", &render_config(run)),
    ]
    .concat()
}

fn render_charts(run: &Run) -> String {
    let curves = &run.curves.by_name;
    let mut groups: BTreeMap<&str, Vec<(&str, &Curve)>> = BTreeMap::new();
    for (name, curve) in curves.iter().filter(|(_, curve)| !curve.points.is_empty()) {
        groups.entry(strip_split_and_period(name)).or_default().push((name, curve));
    }
    let mut groups = Vec::from_iter(groups.into_values());
    groups.sort_by_key(|group| group.iter().map(|(name, _)| get_sort_key(name)).min());
    let figure = |group: &Vec<(&str, &Curve)>| {
        // Validation curves have the same color in every chart, also without a training curve.
        let first_style = usize::from(group[0].0.starts_with("val"));
        let lines = (first_style..).zip(group);
        let lines: Vec<_> = lines
            .map(|(style, (label, curve))| Line { label, style, points: &curve.points })
            .collect();
        let caption: String =
            lines.iter().map(|line| html::render_legend_entry(line.style, line.label)).collect();
        let mark = run.best.as_ref().map(|best| (best.step as f64, "best".to_owned()));
        let mark = mark.filter(|_| group.iter().any(|(_, curve)| curve.marked.is_some()));
        html::render_figure(
            &caption,
            &Chart { lines, x_title: "step", log_x: false, bands: true, mark }.to_svg(),
        )
    };
    let figures: Vec<_> = groups.iter().take(MAX_CHARTS).map(figure).collect();
    let note = match curves.values().any(|curve| curve.downsample_level > 0) {
        true => {
            r#"<p class="note">Long curves are downsampled: the line is the mean of consecutive values, and the band is their range.</p>"#
        }
        false => "",
    };
    html::render_grid(&figures)
        + note
        + &html::render_omitted_note(groups.len(), MAX_CHARTS, "charts")
}

fn render_metrics(run: &Run) -> String {
    let curves = &run.curves.by_name;
    let row = |name: &String| {
        let curve = &curves[name];
        let non_finite_note = match curve.non_finite_count {
            0 => String::new(),
            count => format!(" <small>{count} not finite</small>"),
        };
        let values = [curve.marked, Some(curve.last), curve.min(), curve.max()];
        let values = values.map(format_optional).into_iter().skip(usize::from(run.best.is_none()));
        [format_cell(name) + &non_finite_note].into_iter().chain(values).collect()
    };
    let rows: Vec<_> =
        sort_metric_names(curves.keys()).into_iter().take(MAX_ROWS).map(row).collect();
    let mut header = to_strings(["Metric", "At the best checkpoint", "Last", "Lowest", "Highest"]);
    if run.best.is_none() {
        header.remove(1);
    }
    html::render_table("numbers", &header, &rows)
        + &html::render_omitted_note(curves.len(), MAX_ROWS, "metrics")
}

fn render_config_table<'a>(entries: impl Iterator<Item = (&'a String, &'a String)>) -> String {
    let rows: Vec<_> = entries
        .take(MAX_ROWS)
        .map(|(key, value)| vec![format_cell(key), format_cell(value)])
        .collect();
    html::render_table("config", &to_strings(["Option", "Value"]), &rows)
}

fn render_collapsed(summary: &str, body: &str) -> String {
    match body {
        "" => String::new(),
        _ => format!("<details><summary>{summary}</summary>{body}</details>"),
    }
}

fn render_config(run: &Run) -> String {
    let defaults = serde_json::json!({ "trainer": crate::TrainerOptions::default() });
    let defaults = crate::loggers::hyperparameters::flatten(&defaults);
    let is_default = |(key, value): &(&String, &String)| {
        defaults.get(*key).is_some_and(|default| {
            crate::loggers::hyperparameters::format_value(default) == **value
        })
    };
    let (unchanged, changed): (Vec<_>, Vec<_>) = run.config.iter().partition(is_default);
    render_config_table(changed.into_iter())
        + &render_collapsed(
            "Trainer options at their defaults",
            &render_config_table(unchanged.into_iter()),
        )
}

fn render_comparison(runs: &[Run], names: &[String]) -> String {
    let keys: Vec<_> = names
        .iter()
        .enumerate()
        .map(|(style, name)| html::render_legend_entry(style, name))
        .collect();
    let metrics = sort_metric_names(runs.iter().flat_map(|run| run.curves.by_name.keys()));

    let figure = |name: &&String| {
        let line = |(style, (run, label)): (usize, (&'_ Run, &'_ String))| {
            Some((style, label.clone(), run.curves.by_name.get(*name)?.points.clone()))
        };
        let curves: Vec<_> = runs.iter().zip(names).enumerate().filter_map(line).collect();
        let lines =
            curves.iter().map(|(style, label, points)| Line { label, style: *style, points });
        html::render_figure(
            &format_cell(name),
            &Chart { lines: lines.collect(), x_title: "step", ..Chart::default() }.to_svg(),
        )
    };
    let max_charts = MAX_CHARTS.min(MAX_LINES / runs.len());
    let figures: Vec<_> = metrics.iter().take(max_charts).map(figure).collect();
    let charts = html::render_grid(&figures)
        + &html::render_omitted_note(metrics.len(), max_charts, "charts");
    let legend =
        if figures.is_empty() { String::new() } else { format!("<p>{}</p>", keys.concat()) };

    let options = BTreeSet::from_iter(runs.iter().flat_map(|run| run.config.keys()));
    let differs =
        |key: &&String| runs.iter().any(|run| run.config.get(*key) != runs[0].config.get(*key));
    let (different, same): (Vec<_>, Vec<_>) = options.into_iter().partition(differs);
    let row = |key: &&String| {
        let values = runs
            .iter()
            .map(|run| run.config.get(*key).map(|value| format_cell(value)).unwrap_or_default());
        [format_cell(key)].into_iter().chain(values).collect()
    };
    let rows: Vec<_> = different.iter().take(MAX_ROWS).map(row).collect();
    let same = render_config_table(same.into_iter().map(|key| (key, &runs[0].config[key])));
    let config = html::render_table(
        "config",
        &[to_strings(["Option that differs"]), keys.clone()].concat(),
        &rows,
    ) + &render_collapsed("Options that all runs share", &same);

    [
        render_results(runs, &keys, &metrics),
        html::render_section("Curves", &(legend + &charts)),
        html::render_section("Config", &config),
    ]
    .concat()
}

/// Renders the table with one row per run.
fn render_results(runs: &[Run], keys: &[String], metrics: &[&String]) -> String {
    let is_result =
        |name: &&&String| !name.starts_with(SYSTEM_METRIC_PREFIX) && !name.starts_with("lr-");
    let metrics: Vec<_> = metrics.iter().filter(is_result).take(MAX_COMPARED_METRICS).collect();
    let test_metrics = runs.iter().flat_map(|run| &run.evaluations);
    let test_metrics =
        test_metrics.filter(|(stage, ..)| *stage == crate::Stage::Test).map(|(_, name, _)| name);
    let test_metrics: Vec<_> =
        sort_metric_names(test_metrics).into_iter().take(MAX_COMPARED_METRICS).collect();
    let row = |(run, key): (&Run, &String)| {
        let best_step = run.best.as_ref().map(|best| best.step as f64);
        let mut row = vec![
            key.clone(),
            run.status().to_owned(),
            run.steps.to_string(),
            format_optional(best_step),
        ];
        let curves = metrics.iter().map(|name| run.curves.by_name.get(**name));
        row.extend(curves.map(|curve| match curve {
            Some(Curve { marked: Some(value), .. }) => format_number(*value),
            Some(curve) => format!("<small>last</small> {}", format_number(curve.last)),
            None => String::new(),
        }));
        let result =
            |name: &&String| run.evaluations.iter().rfind(|(_, curves, _)| curves == *name);
        row.extend(
            test_metrics.iter().map(|name| format_optional(result(name).map(|(.., value)| *value))),
        );
        row
    };
    let mut header = to_strings(["Run", "Status", "Steps", "Best step"]);
    header.extend(
        metrics
            .iter()
            .map(|name| format_cell(name))
            .chain(test_metrics.iter().map(|name| format_cell(name))),
    );
    let rows: Vec<_> = runs.iter().zip(keys).map(row).collect();
    html::render_table("numbers", &header, &rows)
        + r#"<p class="note">Values are those at the best checkpoint, unless marked as last.</p>"#
}
