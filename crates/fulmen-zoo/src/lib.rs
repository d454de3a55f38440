//! The built-in models and data modules of the `fulmen` command. They use only fulmen's public API.
//!
//! To add your own to them, start from [`cli()`]. They also work without a command line:
//!
//! ```
//! use fulmen::prelude::*;
//! use fulmen_zoo::{Digits, Mlp, MlpConfig, Stock};
//!
//! let mut model = Lazy::<Mlp>::new(MlpConfig::default());
//! let mut data = Stock::new(Digits::default());
//! Trainer::new().fast_dev_run(2).fit(&mut model, &mut data)?;
//! # Result::<()>::Ok(())
//! ```

mod data;
mod error;
mod formats;
mod models;
mod shapes;

use fulmen::Cli;

pub use data::{
    Digits, Idx, ImageFolder, InputForm, Inputs, Loading, Npz, Pairs, Source, Splits, Stock, Table,
    Text,
};
pub use models::{
    Cnn, CnnConfig, Gpt, GptConfig, Mlp, MlpConfig, Prediction, ResNet, ResNetConfig,
};
pub use shapes::{Preparation, Shapes, Target};

/// The `fulmen` command: a [`Cli`] with the built-in models and data modules.
pub fn cli() -> Cli {
    Cli::new()
        .model::<Mlp>()
        .model::<Cnn>()
        .model::<Gpt>()
        .model::<ResNet>()
        .data::<Stock<Digits>>()
        .data::<Stock<Idx>>()
        .data::<Stock<Npz>>()
        .data::<Stock<Text>>()
        .data::<Stock<ImageFolder>>()
        .data::<Stock<Table>>()
        .default_epochs(30)
}
