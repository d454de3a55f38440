//! Parses the `skip_hooks` option.

use super::{Hook, HookKind};
use crate::config_error;
use anyhow::{Context, Result};

/// One entry of `skip_hooks`: `hook`, or `receiver.hook`.
pub(crate) struct SkipRule {
    pub receiver: Option<String>,
    pub hook: Hook,
}

impl SkipRule {
    pub fn parse(entry: &str) -> Result<Self> {
        let (receiver, name) = match entry.rsplit_once('.') {
            Some((receiver, name)) => (Some(receiver.to_owned()), name),
            None => (None, entry),
        };
        let hook: Hook = name.parse().context("in `skip_hooks`")?;
        if hook.kind() == HookKind::Core {
            return Err(config_error!(
                "`{hook}` cannot be skipped, because the run depends on its result: \
                 remove it from `skip_hooks`"
            ));
        }
        Ok(Self { receiver, hook })
    }
}
