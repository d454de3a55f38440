//! Converts libtorch's errors to panics, for layers whose `forward` returns a plain `Tensor`.

use std::fmt::Display;

pub(crate) trait OrPanic<T> {
    /// Returns the value, or panics with libtorch's message without the C++ backtrace.
    fn or_panic(self) -> T;
}

impl<T, E: Display> OrPanic<T> for Result<T, E> {
    #[track_caller]
    fn or_panic(self) -> T {
        match self {
            Ok(value) => value,
            Err(error) => {
                let text = format!("{error:#}");
                let text = text.trim_start_matches("Internal torch error: ");
                panic!("{}", fulmen_sys::without_trace(text))
            }
        }
    }
}
