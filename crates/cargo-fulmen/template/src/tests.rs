//! Keep this test as the model and data grow. It detects state that checkpoints do not save.

use fulmen::prelude::*;

use super::data::Spirals;
use super::model::{Classifier, ClassifierConfig};

#[test]
fn resume_from_any_step_is_bit_exact() -> Result<()> {
    fulmen::testing::check_resume(|trainer| {
        let mut model = Lazy::<Classifier>::new(ClassifierConfig::default());
        let mut data = Spirals { samples: 96, ..Spirals::default() };
        trainer.max_epochs(2).fit(&mut model, &mut data)
    })?;
    Ok(())
}
