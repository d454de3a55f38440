//! Keeps separate gradients for a parameter that belongs to several optimizers.

use crate::api::{Optimizers, ParameterId};
use crate::backend::{Backend, Parameter};
use anyhow::Result;
use fulmen_state::TensorOps;
use std::collections::{HashMap, HashSet};
use std::ops::Range;

impl<B: Backend> Optimizers<B> {
    pub(super) fn find_shared_parameters(&self) -> Result<HashSet<ParameterId<B>>> {
        let (mut owners, mut shared) = (HashMap::new(), HashSet::new());
        for index in self.indices().filter(|_| self.entries.len() > 1) {
            let ids =
                self.list_parameters(index..index + 1)?.into_iter().map(|found| found.get_id());
            shared.extend(ids.filter(|id| *owners.entry(*id).or_insert(index) != index));
        }
        Ok(shared)
    }

    /// Moves the gradients of the `shared` parameters into the entries at `indices`, where the
    /// backward pass, scaling and `zero_grad` of another optimizer do not affect them.
    pub(super) fn stash_shared_gradients(
        &mut self,
        indices: Range<usize>,
        shared: &HashSet<ParameterId<B>>,
    ) -> Result<()> {
        let mut stashed = Vec::new();
        for index in indices.filter(|_| !shared.is_empty()) {
            let mut pending = shared.clone();
            for parameter in self.list_parameters(index..index + 1)? {
                let id = parameter.get_id();
                let gradient = parameter.get_gradient().filter(|_| pending.remove(&id));
                let Some(gradient) = gradient else { continue };
                let sums = &mut self.entries[index].shared_gradients;
                let sum = match sums.remove(&id) {
                    Some((_, sum)) => B::add_tensors(&sum, &gradient)?,
                    None => B::Tensors::copy(&gradient),
                };
                sums.insert(id, (parameter.clone(), sum));
                stashed.push(parameter);
            }
        }
        stashed.iter().for_each(|parameter| parameter.set_gradient(None));
        Ok(())
    }

    /// Restores the stashed gradients of an optimizer, and takes its total weight and divisor.
    pub(super) fn take_accumulated(&mut self, index: usize) -> Option<(f64, f64)> {
        let entry = &mut self.entries[index];
        for (_, (parameter, gradient)) in entry.shared_gradients.drain() {
            parameter.set_gradient(Some(&gradient));
        }
        entry.accumulated.take()
    }
}
