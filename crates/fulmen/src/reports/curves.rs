//! Reads a metrics file in one pass into curves of bounded size.

use crate::Result;
use crate::loggers::MetricsReader;
use anyhow::Context as _;
use std::collections::BTreeMap;
use std::path::Path;

const MAX_POINTS: usize = 400;

/// The aggregate of consecutive values of a curve.
#[derive(Clone, Copy)]
pub struct Point {
    pub step: f64,
    pub mean: f64,
    pub low: f64,
    pub high: f64,
    count: u64,
}

impl Point {
    pub fn new(step: f64, value: f64) -> Self {
        Self { step, mean: value, low: value, high: value, count: 1 }
    }

    fn merge(self, other: Self) -> Self {
        let count = self.count + other.count;
        let weight = other.count as f64 / count as f64;
        let blend = |left: f64, right: f64| left * (1.0 - weight) + right * weight;
        let (low, high) = (self.low.min(other.low), self.high.max(other.high));
        Self {
            step: blend(self.step, other.step),
            mean: blend(self.mean, other.mean),
            low,
            high,
            count,
        }
    }
}

#[derive(Default)]
pub struct Curve {
    /// The downsampled finite values.
    pub points: Vec<Point>,
    /// Each point except the last aggregates `2^downsample_level` values.
    pub downsample_level: u32,
    pub non_finite_count: u64,
    pub last: f64,
    /// The value at `marked_step`.
    pub marked: Option<f64>,
}

impl Curve {
    fn add(&mut self, point: Point) {
        self.last = point.mean;
        if !point.mean.is_finite() {
            self.non_finite_count += 1;
            return;
        }
        if let Some(last_point) = self
            .points
            .last_mut()
            .filter(|last_point| last_point.count < 1 << self.downsample_level)
        {
            *last_point = last_point.merge(point);
            return;
        }
        if self.points.len() == MAX_POINTS {
            self.points = self.points.chunks_exact(2).map(|pair| pair[0].merge(pair[1])).collect();
            self.downsample_level += 1;
        }
        self.points.push(point);
    }

    pub fn min(&self) -> Option<f64> {
        self.points.iter().map(|point| point.low).reduce(f64::min)
    }

    pub fn max(&self) -> Option<f64> {
        self.points.iter().map(|point| point.high).reduce(f64::max)
    }
}

#[derive(Default)]
pub struct Curves {
    pub by_name: BTreeMap<String, Curve>,
    pub last_step: u64,
}

impl Curves {
    /// A missing file gives no curves.
    pub fn read(path: &Path, marked_step: Option<u64>) -> Result<Self> {
        let Some(mut reader) = MetricsReader::open(path)? else { return Ok(Self::default()) };
        let (names, step_index) = (reader.columns.clone(), reader.step_index);
        let mut curves: Vec<Curve> = names.iter().map(|_| Curve::default()).collect();
        let mut last_step = 0;
        for row in reader.read_rows() {
            let row = row.with_context(|| format!("could not read {}", path.display()))?;
            // The last row is truncated if the run is writing it or was killed.
            let step = row.get(step_index).filter(|_| row.len() == names.len());
            let Some(step) = step.and_then(|step| step.parse::<u64>().ok()) else { continue };
            last_step = step;
            for (curve, cell) in curves.iter_mut().zip(&row) {
                let Ok(value) = cell.parse() else { continue };
                curve.add(Point::new(step as f64, value));
                if marked_step == Some(step) {
                    curve.marked = Some(value);
                }
            }
        }
        let is_metric = |(name, curve): &(String, Curve)| {
            !matches!(name.as_str(), "epoch" | "step")
                && curve.points.len() as u64 + curve.non_finite_count > 0
        };
        let by_name = names.into_iter().zip(curves).filter(is_metric).collect();
        Ok(Self { by_name, last_step })
    }
}
