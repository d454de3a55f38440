//! Fine-tunes a pretrained ResNet, with a probe on its blocks. The argument is an `ImageFolder`.

use fulmen::callbacks::BackboneFinetuning;
use fulmen::prelude::*;
use fulmen::probes::{Probe, Selector};
use fulmen_zoo::{ImageFolder, ResNet, ResNetConfig, Stock};

fn main() -> Result<()> {
    fulmen::seed_everything(1);
    let directory = std::env::args().nth(1).context("usage: fine_tune IMAGE_DIRECTORY")?;
    let mut images = ImageFolder::new(directory)?;
    images.loading.batch_size = 8;
    let mut model = Lazy::<ResNet>::new(ResNetConfig::pretrained("timm/resnet18.a1_in1k")?);

    let sparsity = Probe::from_fn("sparsity", |firing, cx| {
        cx.log(&firing.name(), firing.output()?.eq(0).mean(Kind::Float));
        Ok(())
    });
    let report = Trainer::new()
        .max_epochs(3)
        .callback(BackboneFinetuning::new(1).head(["fc"]))
        .probe(sparsity.select(Selector::tag("block")).period(4))
        .fit(&mut model, &mut Stock::new(images))?;
    println!("{:?}", report.metrics);
    Ok(())
}
