//! The supported versions of libtorch, and the release of tch that compiles against each.

use std::fmt;

use anyhow::{Context, Result};

use crate::environment::get_variable;

/// A minor version of libtorch.
#[derive(PartialEq)]
struct Series {
    /// Its latest patch release, which is the one to download.
    latest: &'static str,
    tch: &'static str,
    /// The `TORCH_VERSION` in the build script of that release's torch-sys.
    tch_torch_version: &'static str,
}

const SERIES: [Series; 6] = [
    Series { latest: "2.11.0", tch: "0.24.0", tch_torch_version: "2.11.0" },
    Series { latest: "2.12.1", tch: "0.24.0", tch_torch_version: "2.11.0" },
    Series { latest: "2.13.0", tch: "0.26.0", tch_torch_version: "2.13.0" },
    Series { latest: "2.14.1", tch: "0.26.0", tch_torch_version: "2.13.0" },
    Series { latest: "2.15.0", tch: "0.27.0", tch_torch_version: "2.15.0" },
    Series { latest: "2.16.0", tch: "0.28.0", tch_torch_version: "2.16.0" },
];

/// The first and the last of `SERIES`, for messages.
pub const SUPPORTED: &str = "2.11 to 2.16";

/// The environment variable that selects the version to download.
pub const VARIABLE: &str = "FULMEN_LIBTORCH_VERSION";

/// A supported version of libtorch.
#[derive(Clone, PartialEq)]
pub struct Version {
    text: String,
    series: &'static Series,
}

impl Version {
    pub fn newest() -> Self {
        let [.., series] = &SERIES;
        Self { text: series.latest.to_owned(), series }
    }

    /// Parses the version that a libtorch reports, such as `2.14.1+cu130` or `2.12.0a0+git1f3`.
    pub fn from_build_version(text: &str) -> Option<Self> {
        let text = text.split('+').next()?;
        let series = SERIES.iter().find(|series| minor(series.latest) == minor(text))?;
        Some(Self { text: text.to_owned(), series })
    }

    /// Parses `2.14.0`, or `2.14` for its latest patch. `source` is the option or variable name.
    pub fn parse_request(text: &str, source: &str) -> Result<Self> {
        let is_numeric = text.split('.').all(|number| number.parse::<u16>().is_ok());
        let version = Self::from_build_version(text).filter(|_| is_numeric).with_context(|| {
            format!("{source} expects a version from {SUPPORTED}, such as 2.13, got `{text}`")
        })?;
        let text = if text == minor(text) { version.series.latest } else { text };
        Ok(Self { text: text.to_owned(), ..version })
    }

    pub fn from_environment() -> Result<Option<Self>> {
        let parse =
            |text: std::ffi::OsString| Self::parse_request(&text.to_string_lossy(), VARIABLE);
        get_variable(VARIABLE).map(parse).transpose()
    }

    /// The major and minor version, such as `2.14`.
    pub fn minor(&self) -> &str {
        minor(&self.text)
    }

    pub fn tch(&self) -> &'static str {
        self.series.tch
    }

    /// Whether the build script of torch-sys accepts this version without a bypass.
    pub fn is_expected_by_tch(&self) -> bool {
        self.text == self.series.tch_torch_version
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

/// The supported minor versions.
pub fn list_minor_versions() -> Vec<&'static str> {
    SERIES.iter().map(|series| minor(series.latest)).collect()
}

/// The `MAJOR.MINOR` prefix of `version`.
pub fn minor(version: &str) -> &str {
    version.match_indices('.').nth(1).map_or(version, |(end, _)| &version[..end])
}
