//! The trainer's methods for probes.

use super::Trainer;
use crate::Result;
use crate::probes::{Probe, ProbeFn};
use serde::de::DeserializeOwned;

impl Trainer {
    /// Adds a probe. It is attached for each call of the trainer, and detached after it.
    pub fn probe(mut self, probe: Probe) -> Self {
        self.probes.add_probe(probe);
        self
    }

    /// Registers a probe function that a config can name. `build` receives the config's `args`, or `()`; the
    /// probe that it returns has the defaults for the fields that the config omits.
    ///
    /// ```
    /// # use fulmen::{Trainer, probes::Probe};
    /// let trainer = Trainer::new().probe_function("peak", |()| {
    ///     Ok(Probe::from_fn("peak", |firing, cx| {
    ///         cx.log(&firing.name(), firing.output()?.max());
    ///         Ok(())
    ///     }))
    /// });
    /// ```
    pub fn probe_function<A: DeserializeOwned>(
        mut self,
        name: &str,
        build: impl Fn(A) -> Result<Probe> + 'static,
    ) -> Self {
        self.probes.functions.add(name, build);
        self
    }

    /// Removes a probe, whether it came from code or from the options.
    pub fn remove_probe(&mut self, name: &str) -> Result<()> {
        self.probes.remove_probe(name, &mut self.options.probes)
    }

    /// The first function among the probes from code that is an `F`, to read its state.
    pub fn find_probe<F: ProbeFn>(&self) -> Option<&F> {
        self.probes.find_function()
    }
}
