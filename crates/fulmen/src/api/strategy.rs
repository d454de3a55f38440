//! The trait for reducing gradients across ranks.

use super::{Backward, Context, Reducer};
use crate::nn::Module;
use crate::nn::optim::{Optimizer, gradients};
use crate::process_group::Group;
use crate::{Reduction, Result, TrainerOptions};
use fulmen_engine::hooks::HookSet;

/// Reduces the gradients of all ranks, and applies the optimizer step.
/// [`DataParallel`](crate::distributed::DataParallel) implements the built-in strategies.
///
/// Each default is correct for any number of ranks. The trainer starts the ranks, shards the data,
/// reduces metrics and saves checkpoints under every strategy.
///
/// ```
/// use fulmen::{Hook, Strategy, hooks::HookSet, prelude::*};
///
/// struct ZeroesInPlace;
///
/// impl Strategy for ZeroesInPlace {
///     fn name(&self) -> &str {
///         "zeroes_in_place"
///     }
///
///     fn takes_over(&self) -> HookSet {
///         HookSet::of(&[Hook::OptimizerZeroGrad])
///     }
///
///     fn optimizer_zero_grad(&mut self, optimizer: &mut dyn Optimizer) -> Result<()> {
///         let params = optimizer.groups().iter().flat_map(|group| &group.params);
///         Ok(params.filter_map(nn::Param::grad).try_for_each(|mut grad| grad.f_zero_().map(drop))?)
///     }
/// }
///
/// let trainer = Trainer::new().devices(2).strategy(ZeroesInPlace);
/// ```
#[allow(unused_variables)]
pub trait Strategy: 'static {
    /// Its name in messages.
    fn name(&self) -> &str;

    /// The task's hooks that it overrides. The run skips them, and prints a notice.
    fn takes_over(&self) -> HookSet {
        HookSet::default()
    }

    /// Rejects options that it does not support.
    fn check(&self, options: &TrainerOptions) -> Result<()> {
        Ok(())
    }

    /// Whether a loader's `batch_size` is the total over all ranks, as opposed to per rank.
    fn divides_batch_size(&self) -> bool {
        false
    }

    /// Runs at the end of each fit's set-up, before there are optimizers.
    fn start(&mut self, cx: &mut Context) -> Result<()> {
        Ok(())
    }

    /// Receives each new optimizer, and returns the one that the run and its hooks will use.
    /// All ranks call its `state_dict`, and rank 0's result is saved.
    fn wrap_optimizer(
        &mut self,
        optimizer: Box<dyn Optimizer>,
        task: &dyn Module,
        group: &Group,
    ) -> Result<Box<dyn Optimizer>> {
        Ok(optimizer)
    }

    /// The default of the `backward` hook. A rank that has no loss does not call it.
    fn backward(&mut self, pass: &Backward, group: &Group) -> Result<()> {
        pass.run()
    }

    /// Makes the gradients the weighted mean over the ranks. Every rank calls it for each optimizer
    /// step, with or without local gradients. A run without a process group does not.
    fn reduce_gradients(
        &mut self,
        optimizer: &mut dyn Optimizer,
        reduction: &Reduction,
        group: &Group,
    ) -> Result<()> {
        Reducer::default().all_reduce_gradients(optimizer, reduction, false, group)
    }

    /// Scales the gradients to a maximum total norm, for `gradient_clip_val`.
    fn clip_by_norm(
        &mut self,
        optimizer: &mut dyn Optimizer,
        max: f64,
        group: &Group,
    ) -> Result<()> {
        gradients::clip_by_norm(optimizer, max)
    }

    /// The default of the `optimizer_step` hook.
    fn optimizer_step(&mut self, optimizer: &mut dyn Optimizer) -> Result<()> {
        optimizer.step()
    }

    /// The default of the `optimizer_zero_grad` hook.
    fn optimizer_zero_grad(&mut self, optimizer: &mut dyn Optimizer) -> Result<()> {
        optimizer.zero_grad();
        Ok(())
    }
}

pub(crate) struct SingleDevice;

impl Strategy for SingleDevice {
    fn name(&self) -> &str {
        "single_device"
    }
}
