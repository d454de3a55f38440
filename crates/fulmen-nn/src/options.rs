//! Setters and range checks for the hyperparameters of optimizers and schedulers.

use anyhow::{Result, ensure};

/// Chained setters for fields of `self.config`.
macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $ty:ty),* $(,)?) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $ty) -> Self {
            self.config.$name = $name.into();
            self
        }
    )*};
}
pub(crate) use setters;

pub(crate) fn check_non_negative(name: &str, value: f64) -> Result<()> {
    ensure!(
        value >= 0.0 && value.is_finite(),
        "`{name}` must be 0 or more, and finite, but is {value}"
    );
    Ok(())
}

pub(crate) fn check_positive(name: &str, value: f64) -> Result<()> {
    ensure!(
        value > 0.0 && value.is_finite(),
        "`{name}` must be more than 0, and finite, but is {value}"
    );
    Ok(())
}

pub(crate) fn check_below_one(name: &str, value: f64) -> Result<()> {
    ensure!((0.0..1.0).contains(&value), "`{name}` must be at least 0 and below 1, but is {value}");
    Ok(())
}

pub(crate) fn check_fraction(name: &str, value: f64) -> Result<()> {
    ensure!((0.0..=1.0).contains(&value), "`{name}` must be between 0 and 1, but is {value}");
    Ok(())
}
