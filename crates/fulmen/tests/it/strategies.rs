//! User-defined strategies.

use crate::support::*;
use fulmen::hooks::HookSet;
use fulmen::prelude::*;
use fulmen::{Hook, Strategy, TrainerOptions};

struct ZeroGradStrategy;

impl Strategy for ZeroGradStrategy {
    fn name(&self) -> &str {
        "zero_grad_strategy"
    }

    fn takes_over(&self) -> HookSet {
        HookSet::of(&[Hook::OptimizerZeroGrad])
    }

    fn check(&self, options: &TrainerOptions) -> Result<()> {
        fulmen::ensure!(
            options.gradient_clip_val.is_none(),
            "zero_grad_strategy does not support `gradient_clip_val`"
        );
        Ok(())
    }
}

define_toy_task!(NoOpZeroGrad and {
    fn optimizer_zero_grad(&mut self, _: &mut dyn Optimizer, _: &mut Context) -> Result<()> {
        self.event_log.add("called")
    }
});

#[test]
fn strategy_overrides_hook_for_one_run_with_one_warning() {
    let mut task = NoOpZeroGrad::new();
    let report = create_bare_trainer()
        .strategy(ZeroGradStrategy)
        .fit(&mut task, create_scalar_loader(&[1.0; 3]))
        .unwrap();
    assert_eq!(
        (
            count_notices(&report, "zero_grad_strategy overrides `optimizer_zero_grad`"),
            task.weight()
        ),
        (1, -3.0)
    );
    assert_eq!(task.event_log.take().len(), 0);
    create_bare_trainer().fit(&mut task, create_scalar_loader(&[1.0; 3])).unwrap();
    assert_eq!(task.event_log.take().len(), 3);
    assert_fails(
        create_bare_trainer()
            .strategy(ZeroGradStrategy)
            .gradient_clip_val(1.0)
            .fit(&mut task, create_scalar_loader(&[1.0])),
        &["does not support `gradient_clip_val`"],
    );
}

#[test]
fn default_strategy_methods_work_on_multiple_ranks() {
    let mut task = NoOpZeroGrad::new();
    let mut trainer = create_bare_trainer().devices(2).strategy(ZeroGradStrategy);
    let report = trainer.fit(&mut task, create_scalar_loader(&[1.0, 3.0, 7.0])).unwrap();
    assert_eq!(count_notices(&report, "zero_grad_strategy overrides `optimizer_zero_grad`"), 1);
    assert_eq!((task.weight(), task.event_log.take().len()), (-9.0, 0));
}
