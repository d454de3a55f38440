//! A model whose input width, classes and input normalization are derived from the dataset. It
//! loads from a checkpoint without the dataset.

use fulmen::Report;
use fulmen::prelude::*;
use serde::{Deserialize, Serialize};

/// Dataset metadata that the model is built from. Stored in checkpoints.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Facts {
    classes: Vec<String>,
    /// The mean of each feature.
    means: Vec<f32>,
}

#[derive(Default)]
struct Weather {
    facts: Facts,
    readings: Option<TensorDataset>,
}

#[fulmen::hooks]
impl DataModule for Weather {
    fn setup(&mut self, _: Stage, _: &mut Context) -> Result<()> {
        let anomalies = Tensor::randn([512, 2], (Kind::Float, Device::Cpu));
        let is_wet = anomalies.select(1, 1).lt(0.0).to_kind(Kind::Int64);
        // Temperature in °C and pressure in hPa.
        let readings = anomalies * 5.0 + Tensor::from_slice(&[12f32, 1013.0]);
        let means = readings.mean_dim(0, false, Kind::Float).try_into()?;
        self.facts = Facts { classes: vec!["dry".into(), "wet".into()], means };
        self.readings = Some(TensorDataset::new((readings, is_wet))?);
        Ok(())
    }

    fn data_info(&self) -> Result<DataInfo> {
        DataInfo::new(&self.facts)
    }

    fn train_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
        Ok(self.readings.clone().map(|readings| DataLoader::new(readings, 32).shuffle(true)).into())
    }
}

/// Classifies the weather from sensor readings.
#[derive(Module)]
pub struct Forecaster {
    hidden: nn::Linear,
    head: nn::Linear,
    #[module(skip)]
    facts: Facts,
}

impl Build for Forecaster {
    /// The width of the hidden layer.
    type Config = i64;
    type DataInfo = Facts;

    fn build(width: &i64, facts: &Facts) -> Result<Self> {
        let (features, classes) = (facts.means.len() as i64, facts.classes.len() as i64);
        Ok(Self {
            hidden: nn::Linear::new(features, *width),
            head: nn::Linear::new(*width, classes),
            facts: facts.clone(),
        })
    }
}

#[fulmen::forward]
impl Forecaster {
    fn forward(&self, readings: &Tensor) -> Tensor {
        let centered =
            readings - Tensor::from_slice(&self.facts.means).to_device(readings.device());
        self.head.forward(&self.hidden.forward(&centered).relu())
    }

    /// Returns the predicted class name for one sample.
    pub fn predict_class(&self, readings: &[f32]) -> &str {
        &self.facts.classes
            [self.forward(&Tensor::from_slice(readings)).argmax(0, false).int64_value(&[]) as usize]
    }
}

#[fulmen::hooks]
impl Task for Forecaster {
    type Batch = (Tensor, Tensor);

    fn training_step(&mut self, (x, y): &Self::Batch, _: &mut TrainContext) -> Result<Outcome> {
        Ok(self.forward(x).cross_entropy_for_logits(y).into())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(Adam::new(self.parameters(), 1e-2).into())
    }
}

/// Builds the model after the data's `setup`, and trains it.
pub fn train(mut trainer: Trainer) -> Result<Report> {
    trainer.fit(&mut Lazy::<Forecaster>::new(16), &mut Weather::default())
}

fn main() -> Result<()> {
    let report = train(Trainer::new().max_epochs(3))?;
    let path = report.last_checkpoint.ok_or_else(|| fulmen::anyhow!("no checkpoint was saved"))?;
    println!(
        "Prediction for 14 °C and 1005 hPa: {}",
        Forecaster::load_from_checkpoint(path)?.predict_class(&[14.0, 1005.0])
    );
    Ok(())
}
