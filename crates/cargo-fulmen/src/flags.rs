//! Adds the rpath to the user's compiler flags.
//!
//! Cargo takes flags from the first of four sources that has any: the encoded variable, the
//! plain variable, the matching `[target]` tables, `[build]`. A flag in the wrong source is
//! either ignored or shadows the user's flags.

use std::env;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cargo_platform::{Cfg, CfgExpr};

use crate::config::Config;
use crate::environment::get_variable;

/// A platform that rustc compiles for.
pub struct Platform {
    pub triple: String,
    cfg: Vec<Cfg>,
}

impl Platform {
    pub fn host() -> Result<Self> {
        let text = query_rustc(&["--print", "host-tuple", "--print", "cfg"])?;
        let (triple, cfg) = text.split_once('\n').context("rustc printed no host tuple")?;
        Self::new(triple, cfg)
    }

    fn from_triple(triple: &str) -> Result<Self> {
        Self::new(triple, &query_rustc(&["--print", "cfg", "--target", triple])?)
    }

    fn new(triple: &str, cfg: &str) -> Result<Self> {
        let cfg = cfg.lines().map(str::parse).collect::<Result<_, _>>()?;
        Ok(Self { triple: triple.to_owned(), cfg })
    }

    /// A `cfg` condition that matches only this platform.
    fn condition(&self) -> String {
        let names = ["target_arch=", "target_os=", "target_env=", "target_abi="];
        let parts = self.cfg.iter().map(|cfg| cfg.to_string().replace(" = ", "="));
        let parts = parts.filter(|part| names.iter().any(|name| part.starts_with(name)));
        format!("all({})", parts.collect::<Vec<_>>().join(", "))
    }
}

fn query_rustc(args: &[&str]) -> Result<String> {
    let mut rustc = Command::new(get_variable("RUSTC").unwrap_or_else(|| "rustc".into()));
    let output = rustc.args(args).output().context("cannot start rustc")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8(output.stdout)?)
}

/// The parts of a configuration key, and its flags.
pub type Setting = (Vec<String>, Vec<String>);

/// A program that links binaries: rustdoc links doctests.
#[derive(Clone, Copy, PartialEq)]
pub enum RustTool {
    Rustc,
    Rustdoc,
}

impl RustTool {
    pub const ALL: [Self; 2] = [Self::Rustc, Self::Rustdoc];

    fn key(self) -> &'static str {
        match self {
            Self::Rustc => "rustflags",
            Self::Rustdoc => "rustdocflags",
        }
    }

    pub fn encoded_variable(self) -> String {
        format!("CARGO_ENCODED_{}", self.key().to_uppercase())
    }

    /// The flags that plain cargo would pass.
    pub fn flags(self, config: &Config, host: &Platform) -> Vec<String> {
        self.environment_flags().unwrap_or_else(|| {
            let flags = self.target_flags(config, host);
            if flags.is_empty() { resolve_flags(config, &["build", self.key()]) } else { flags }
        })
    }

    /// The user's flags and `rpath`. Any difference from plain cargo's flags after `setup`, even
    /// in order, would recompile tch's C++.
    pub fn flags_with_rpath(self, rpath: &str, config: &Config, host: &Platform) -> Vec<String> {
        let flags = self.flags(config, host);
        if flags.iter().any(|flag| flag == rpath) {
            return flags;
        }
        let config = config.without_setup();
        let mut flags = self.flags(&config, host);
        // Cargo reads the setup file before the project's own, and a triple before a `cfg`.
        flags.insert(0, rpath.to_owned());
        flags
    }

    /// The keys and flags that give plain cargo `rpath` on the host, and on no other platform.
    pub fn settings(self, rpath: &str, config: &Config, host: &Platform) -> Vec<Setting> {
        let table = |name: String| vec!["target".to_owned(), name, self.key().to_owned()];
        let has_table = !self.target_flags(config, host).is_empty();
        // A `[target]` table shadows the flags of `[build]`, so it has to repeat them.
        let mut shadowed_flags =
            if has_table { Vec::new() } else { config.get_list(&["build", self.key()]) };
        let rpath = vec![rpath.to_owned()];
        match self {
            // This way, flags that the user later adds to `[build]` still apply on the host.
            Self::Rustc if !has_table => {
                if shadowed_flags.is_empty() {
                    // An empty table would not shadow `[build]`.
                    shadowed_flags.push("--cfg=fulmen_no_rpath".to_owned());
                }
                let other_platforms =
                    format!("cfg(not(any({})))", self.list_configured_platforms(config, host));
                let build = vec!["build".to_owned(), self.key().to_owned()];
                vec![(build, rpath), (table(other_platforms), shadowed_flags)]
            }
            _ => vec![(table(host.triple.clone()), [rpath, shadowed_flags].concat())],
        }
    }

    /// The `cfg` conditions of the host and of each platform with user-defined target flags.
    fn list_configured_platforms(self, config: &Config, host: &Platform) -> String {
        let mut tables = config.target_tables();
        tables.retain(|table| !config.get_list(&["target", table, self.key()]).is_empty());
        let conditions = tables.iter().filter_map(|table| match table.strip_prefix("cfg") {
            Some(condition) => Some(format!("all{condition}")),
            None => Some(Platform::from_triple(table).ok()?.condition()),
        });
        [host.condition()].into_iter().chain(conditions).collect::<Vec<_>>().join(", ")
    }

    /// The flags from the two environment variables that override all configuration files.
    pub fn environment_flags(self) -> Option<Vec<String>> {
        if let Ok(encoded) = env::var(self.encoded_variable()) {
            return Some(encoded.split_terminator('\x1f').map(String::from).collect());
        }
        let space_separated = env::var(self.key().to_uppercase()).ok()?;
        Some(space_separated.split_whitespace().map(String::from).collect())
    }

    fn target_flags(self, config: &Config, host: &Platform) -> Vec<String> {
        let mut flags = resolve_flags(config, &["target", &host.triple, self.key()]);
        // Cargo reads no rustdocflags from `cfg` tables.
        if self == Self::Rustc {
            for table in config.target_tables() {
                if CfgExpr::matches_key(table, &host.cfg) {
                    flags.extend(config.get_list(&["target", table, self.key()]));
                }
            }
        }
        flags
    }
}

/// The list at `key`, followed by the flags in its variable, such as `CARGO_BUILD_RUSTFLAGS`.
fn resolve_flags(config: &Config, key: &[&str]) -> Vec<String> {
    let name = format!("CARGO_{}", key.join("_").to_uppercase().replace(['-', '.'], "_"));
    let mut flags = config.get_list(key);
    flags.extend(env::var(name).unwrap_or_default().split_whitespace().map(String::from));
    flags
}
