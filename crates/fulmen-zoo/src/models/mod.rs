//! The built-in models. Each defines `forward`, and all share the steps of `supervised_task!`.

mod cnn;
mod gpt;
mod gpt2;
mod mlp;
mod objective;
mod resnet;

use fulmen::prelude::*;

pub use cnn::{Cnn, CnnConfig};
pub use gpt::{Gpt, GptConfig};
pub use mlp::{Mlp, MlpConfig};
pub use objective::Prediction;
pub use resnet::{ResNet, ResNetConfig};

use crate::error::config_error;

fn create_dropout(p: f64) -> Result<nn::Dropout> {
    if !(0.0..1.0).contains(&p) {
        return Err(config_error(format!("`model.dropout` must be in [0, 1), got {p}")));
    }
    Ok(nn::Dropout::new(p))
}

/// Implements `Task` for a module with a method `forward` and a field `objective`.
macro_rules! supervised_task {
    ($model:ty $(, $check_input:ident)? $(; $($hooks:tt)*)?) => {
        #[fulmen::hooks]
        impl Task for $model {
            type Batch = (Tensor, Tensor);
            type Prediction = Prediction;

            fn training_step(
                &mut self,
                (x, y): &Self::Batch,
                cx: &mut TrainContext,
            ) -> Result<Outcome> {
                $(self.$check_input(x)?;)?
                let loss = self.objective.compute_loss(&self.forward(x), y);
                cx.log("train_loss", &loss).prog_bar(true);
                Ok(loss.into())
            }

            fn validation_step(&mut self, (x, y): &Self::Batch, cx: &mut Context) -> Result<()> {
                $(self.$check_input(x)?;)?
                self.objective.log_metrics("val", &self.forward(x), y, cx)
            }

            fn test_step(&mut self, (x, y): &Self::Batch, cx: &mut Context) -> Result<()> {
                $(self.$check_input(x)?;)?
                self.objective.log_metrics("test", &self.forward(x), y, cx)
            }

            fn predict_step(
                &mut self,
                (x, _): &Self::Batch,
                _: &mut Context,
            ) -> Result<Prediction> {
                $(self.$check_input(x)?;)?
                Ok(self.objective.decode_output(self.forward(x)))
            }

            fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
                Ok(Adam::new(self.parameters(), 1e-3).into())
            }

            $($($hooks)*)?
        }
    };
}

supervised_task!(Mlp);
supervised_task!(Cnn);
supervised_task! {
    ResNet;
    fn on_test_start(&mut self, _: &mut Context) -> Result<()> {
        self.check_head_is_trained()
    }

    fn on_predict_start(&mut self, _: &mut Context) -> Result<()> {
        self.check_head_is_trained()
    }
}
supervised_task! {
    Gpt,
    check_input_length;
    fn state_dict(&self) -> Result<State> {
        self.save_architecture()
    }

    // `rebuild` has read it, and `load_weights` rejects the checkpoint of another architecture.
    fn load_state_dict(&mut self, _: &State) -> Result<()> {
        Ok(())
    }
}
