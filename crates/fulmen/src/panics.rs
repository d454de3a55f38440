//! Converts panics, which tch uses to report shape errors, into errors without a C++ backtrace.

use crate::{Error, Result};
use anyhow::anyhow;
use fulmen_sys::{is_backtrace_enabled, without_trace};
use std::any::Any;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
    static PANIC_LOCATION: Cell<Option<String>> = const { Cell::new(None) };
}

/// Runs `body`, and returns a panic in it as an error. The panic is printed only if backtraces are
/// enabled.
pub(crate) fn catch<R>(body: impl FnOnce() -> Result<R>) -> Result<R> {
    static INSTALL_HOOK: Once = Once::new();
    INSTALL_HOOK.call_once(install_hook);
    let was_catching = IS_CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(body));
    IS_CATCHING.set(was_catching);
    match result {
        Ok(result) => result.map_err(strip_cpp_trace),
        Err(payload) => Err(convert_panic_to_error(&*payload)),
    }
}

fn install_hook() {
    let previous_hook = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if IS_CATCHING.get() {
            PANIC_LOCATION.set(info.location().map(ToString::to_string));
        }
        if !IS_CATCHING.get() || is_backtrace_enabled() {
            previous_hook(info);
        }
    }));
}

fn convert_panic_to_error(payload: &dyn Any) -> Error {
    let message = (payload.downcast_ref::<String>().map(String::as_str))
        .or_else(|| payload.downcast_ref::<&str>().copied())
        .unwrap_or("panic with a non-string payload");
    // tch unwraps its own error, so the payload contains libtorch's message, escaped, in
    // `Torch("...")`.
    if let Some((_, quoted)) = message.split_once("Torch(\"") {
        let text = quoted.trim_end_matches("\")").replace("\\n", "\n").replace("\\\"", "\"");
        return anyhow!("{}", without_trace(&text));
    }
    match PANIC_LOCATION.take() {
        Some(location) => anyhow!("{} (a panic at {location})", without_trace(message)),
        None => anyhow!("{}", without_trace(message)),
    }
}

fn strip_cpp_trace(error: Error) -> Error {
    let cause = error.root_cause().to_string();
    if without_trace(&cause) != cause {
        return anyhow!("{}", without_trace(&format!("{error:#}")));
    }
    error
}
