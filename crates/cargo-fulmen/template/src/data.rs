//! The data module, and the dimensions that it provides to the model.

use std::f64::consts::TAU;

use fulmen::prelude::*;
use fulmen::rand::SeedableRng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The data dimensions that the model is built from. Saved in each checkpoint.
#[derive(Serialize, Deserialize)]
pub struct Shapes {
    pub features: i64,
    pub classes: i64,
}

/// Points on the arms of a spiral.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Spirals {
    /// The number of arms. Each is a class.
    pub arms: i64,
    /// The number of points in each split.
    pub samples: usize,
    /// The number of points in a batch.
    pub batch_size: usize,
}

impl Default for Spirals {
    fn default() -> Self {
        Self { arms: 3, samples: 1024, batch_size: 32 }
    }
}

impl Spirals {
    /// Generates one split. Its samples depend on `split`, not on the run's seed.
    fn create_loader(&self, split: u64) -> Result<DataLoader> {
        fulmen::ensure!(self.arms >= 2, "`arms` must be at least 2, got {}", self.arms);
        let mut rng = fulmen::Rng::seed_from_u64(split);
        let (mut points, mut arms) = (Vec::new(), Vec::new());
        for _ in 0..self.samples {
            let arm = rng.random_range(0..self.arms);
            let radius = rng.random_range(0.1..1.0);
            let turns = (arm as f64 + rng.random_range(0.0..0.5)) / self.arms as f64 + radius / 2.0;
            let (sin, cos) = (turns * TAU).sin_cos();
            points.extend([(radius * cos) as f32, (radius * sin) as f32]);
            arms.push(arm);
        }
        let tensors = (Tensor::from_slice(&points).view([-1, 2]), Tensor::from_slice(&arms));
        Ok(DataLoader::new(TensorDataset::new(tensors)?, self.batch_size))
    }
}

#[fulmen::hooks]
impl DataModule for Spirals {
    fn data_info(&self) -> Result<DataInfo> {
        DataInfo::new(&Shapes { features: 2, classes: self.arms })
    }

    fn train_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
        Ok(self.create_loader(0)?.shuffle(true).into())
    }

    fn val_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
        Ok(self.create_loader(1)?.into())
    }

    fn test_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
        Ok(self.create_loader(2)?.into())
    }
}
