//! Line charts as SVG.

use super::curves::Point;
use super::html::{escape, format_number};

/// The start of every chart. The view box is `WIDTH` by `HEIGHT`.
pub const SIGNATURE: &str = r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 480 270""#;
const WIDTH: f64 = 480.0;
const HEIGHT: f64 = 270.0;
const LEFT: f64 = 56.0;
const RIGHT: f64 = WIDTH - 18.0;
const TOP: f64 = 18.0;
const BOTTOM: f64 = HEIGHT - 40.0;
/// Values that span more than this factor get a logarithmic axis.
const LOG_AXIS_RATIO: f64 = 200.0;
const COLORS: [&str; 8] =
    ["#2b7bd6", "#e8740c", "#1a9e6f", "#d6408b", "#8a63d2", "#b8960b", "#17a2b8", "#8a8f98"];

pub fn get_color(index: usize) -> &'static str {
    COLORS[index % COLORS.len()]
}

pub struct Line<'a> {
    pub label: &'a str,
    /// Selects the color and, beyond the last color, the dash pattern.
    pub style: usize,
    pub points: &'a [Point],
}

#[derive(Default)]
pub struct Chart<'a> {
    pub lines: Vec<Line<'a>>,
    pub x_title: &'a str,
    pub log_x: bool,
    /// Shades the range of the values that each point aggregates.
    pub bands: bool,
    /// A labelled vertical line.
    pub mark: Option<(f64, String)>,
}

struct Axis {
    /// Base-10 exponents if the axis is logarithmic.
    bounds: (f64, f64),
    pixels: (f64, f64),
    is_log: bool,
}

impl Axis {
    fn new((low, high): (f64, f64), pixels: (f64, f64), is_log: bool, margin: f64) -> Self {
        // The clamp keeps `high - low` finite.
        let scaled = |value: f64| if is_log { value.log10() } else { value.clamp(-1e300, 1e300) };
        let (low, high) = (scaled(low), scaled(high));
        let is_flat = high - low <= high.abs() * 1e-9;
        let padding = if is_flat { (high.abs() * 0.1).max(1e-12) } else { (high - low) * margin };
        let padding = if is_flat && high == 0.0 { 1.0 } else { padding };
        Self { bounds: (low - padding, high + padding), pixels, is_log }
    }

    fn to_pixel(&self, value: f64) -> f64 {
        let (value, (low, high)) = (if self.is_log { value.log10() } else { value }, self.bounds);
        let fraction = ((value - low) / (high - low)).clamp(0.0, 1.0);
        self.pixels.0 + fraction * (self.pixels.1 - self.pixels.0)
    }

    /// At most nine ticks, at multiples of 1, 2 or 5 times a power of ten.
    fn compute_ticks(&self, min_tick_spacing: f64) -> impl Iterator<Item = f64> {
        let (low, high) = self.bounds;
        let min_spacing =
            ((high - low) / 8.0).max(if self.is_log { 1.0 } else { min_tick_spacing });
        let power = 10f64.powf(min_spacing.log10().floor());
        let spacing =
            [1.0, 2.0, 5.0].map(|n| n * power).into_iter().find(|spacing| *spacing >= min_spacing);
        let spacing = spacing.unwrap_or(10.0 * power);
        let ticks = (0..9).map(move |index| ((low / spacing).ceil() + f64::from(index)) * spacing);
        let ticks = ticks.take_while(move |tick| *tick <= high + spacing * 1e-9);
        ticks.map(|tick| if self.is_log { 10f64.powf(tick) } else { tick + 0.0 })
    }
}

fn compute_range(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let ranges = values.map(|value| (value, value));
    ranges.reduce(|all, one| (all.0.min(one.0), all.1.max(one.1))).unwrap_or((1.0, 1.0))
}

fn render_label(x: f64, y: f64, anchor: &str, text: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{}</text>"#, escape(text))
}

fn format_tick(value: f64) -> String {
    match value.abs() {
        1e3..1e6 if value % 100.0 == 0.0 => format!("{}k", value / 1e3),
        1e6..1e9 if value % 1e4 == 0.0 => format!("{}M", value / 1e6),
        _ => format_number(value),
    }
}

impl Chart<'_> {
    pub fn to_svg(&self) -> String {
        let points = || self.lines.iter().flat_map(|line| line.points);
        let x = Axis::new(
            compute_range(points().map(|point| point.step)),
            (LEFT, RIGHT),
            self.log_x,
            0.0,
        );
        let (low, high) = compute_range(points().map(|point| point.mean));
        let y =
            Axis::new((low, high), (BOTTOM, TOP), low > 0.0 && high > low * LOG_AXIS_RATIO, 0.06);

        let (mut grid, mut labels) = (String::new(), String::new());
        for tick in y.compute_ticks(0.0) {
            grid += &format!("M{LEFT} {:.1}H{RIGHT}", y.to_pixel(tick));
            labels += &render_label(LEFT - 7.0, y.to_pixel(tick) + 4.0, "end", &format_tick(tick));
        }
        for tick in x.compute_ticks(if self.x_title == "step" { 1.0 } else { 0.0 }) {
            grid += &format!("M{:.1} {TOP}V{}", x.to_pixel(tick), BOTTOM + 4.0);
            labels += &render_label(x.to_pixel(tick), BOTTOM + 18.0, "middle", &format_tick(tick));
        }
        labels += &render_label((LEFT + RIGHT) / 2.0, HEIGHT - 5.0, "middle", self.x_title);

        let mut body: String =
            self.lines.iter().map(|line| self.render_line(line, &x, &y)).collect();
        if let Some((value, text)) = &self.mark {
            let mark_x = x.to_pixel(*value);
            body += &format!(
                r#"<path d="M{mark_x:.1} {TOP}V{BOTTOM}" stroke="currentColor" stroke-dasharray="3 3" opacity=".55"/>"#
            );
            let anchor = if mark_x > WIDTH / 2.0 { "end" } else { "start" };
            labels += &render_label(mark_x, TOP - 5.0, anchor, text);
        }
        format!(
            r#"{SIGNATURE} role="img" font-family="system-ui,sans-serif" font-size="12"><path d="{grid}" stroke="currentColor" opacity=".12"/>{body}<g fill="currentColor" opacity=".75">{labels}</g></svg>"#
        )
    }

    fn render_line(&self, line: &Line, x: &Axis, y: &Axis) -> String {
        // On a logarithmic axis, the lower edge of a band may be zero or negative.
        let floor = if y.is_log { f64::MIN_POSITIVE } else { f64::MIN };
        let to_coordinates = |point: &Point, value: f64| {
            format!("{:.1},{:.1} ", x.to_pixel(point.step), y.to_pixel(value.max(floor)))
        };
        let (color, points) = (get_color(line.style), line.points);
        let mut svg = format!("<g><title>{}</title>", escape(line.label));
        if self.bands && points.iter().any(|point| point.low < point.high) {
            let upper = points.iter().map(|point| to_coordinates(point, point.high));
            let outline: String = upper
                .chain(points.iter().rev().map(|point| to_coordinates(point, point.low)))
                .collect();
            svg += &format!(r#"<polygon points="{outline}" fill="{color}" opacity=".16"/>"#);
        }
        let path: String = points.iter().map(|point| to_coordinates(point, point.mean)).collect();
        let dashes = ["none", "6 3", "2 3"][line.style / COLORS.len() % 3];
        svg += &format!(
            r#"<polyline points="{path}" fill="none" stroke="{color}" stroke-width="1.7" stroke-linejoin="round" stroke-dasharray="{dashes}"/>"#
        );
        for point in points.iter().filter(|_| points.len() <= 30) {
            let (cx, cy) = (x.to_pixel(point.step), y.to_pixel(point.mean));
            svg += &format!(
                r#"<circle cx="{cx:.1}" cy="{cy:.1}" r="2.6" fill="{color}"><title>{} at {} {}</title></circle>"#,
                format_number(point.mean),
                self.x_title,
                format_number(point.step)
            );
        }
        svg + "</g>"
    }
}
