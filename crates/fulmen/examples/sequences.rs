//! Predicts a line's source file at each byte position. Arguments: two or more text files.

use fulmen::data::random_split;
use fulmen::metrics;
use fulmen::prelude::*;

/// Variable-length lines, padded to the longest in the batch.
#[derive(Batch)]
struct Lines {
    bytes: Tensor,
    lengths: Tensor,
    /// The line's class at each byte, and -100 in the padding.
    targets: Tensor,
}

struct Corpus(Vec<(String, i64)>);

impl Dataset for Corpus {
    type Batch = Lines;

    fn len(&self) -> usize {
        self.0.len()
    }

    fn fetch(&self, samples: &[Sample]) -> Result<Lines> {
        let (mut bytes, mut lengths, mut targets) = (vec![], vec![], vec![]);
        for (line, class) in samples.iter().map(|sample| &self.0[sample.index]) {
            bytes.push(Tensor::from_slice(line.as_bytes()).to_kind(Kind::Int64));
            lengths.push(line.len() as i64);
            targets.push(Tensor::from_slice(&vec![*class; line.len()]));
        }
        Ok(Lines {
            bytes: Tensor::pad_sequence(&bytes, true, 0.0, "right"),
            lengths: Tensor::from_slice(&lengths),
            targets: Tensor::pad_sequence(&targets, true, -100.0, "right"),
        })
    }
}

#[derive(Module)]
struct Classifier {
    embedding: nn::Embedding,
    gru: nn::GRU,
    head: nn::Linear,
    criterion: nn::loss::CrossEntropyLoss,
}

#[fulmen::forward]
impl Classifier {
    /// Returns logits of shape `[batch, classes, time]`.
    fn forward(&self, lines: &Lines) -> Tensor {
        let x = self.embedding.forward(&lines.bytes);
        self.head.forward(&self.gru.forward(&x, None, Some(&lines.lengths)).0).transpose(1, 2)
    }
}

#[fulmen::hooks]
impl Task for Classifier {
    type Batch = Lines;

    fn training_step(&mut self, lines: &Lines, cx: &mut TrainContext) -> Result<Outcome> {
        let loss = self.criterion.forward(&self.forward(lines), &lines.targets);
        let tokens = self.criterion.total_weight(&lines.targets);
        cx.log("train_loss", &loss).weight(tokens);
        Ok(Loss::new(loss).weight(tokens).into())
    }

    fn validation_step(&mut self, lines: &Lines, cx: &mut Context) -> Result<()> {
        cx.log("val_acc", metrics::accuracy(&self.forward(lines), &lines.targets)?);
        Ok(())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(AdamW::new(self.parameters(), 1e-2).into())
    }
}

fn main() -> Result<()> {
    fulmen::seed_everything(1);
    let (files, mut lines) = (Vec::from_iter(std::env::args().skip(1)), vec![]);
    for (file, class) in files.iter().zip(0..) {
        let text = std::fs::read_to_string(file)?;
        let non_empty = text.lines().map(str::trim).filter(|line| !line.is_empty());
        lines.extend(non_empty.map(|line| (line.to_owned(), class)));
    }
    let (train, val) = random_split(Corpus(lines), 0.1, 0)?;
    let mut model = Classifier {
        embedding: nn::Embedding::new(256, 32),
        gru: nn::GRU::new(32, 64),
        head: nn::Linear::new(64, files.len() as i64),
        criterion: nn::loss::CrossEntropyLoss::new(),
    };
    let loaders = (DataLoader::new(train, 16).shuffle(true), DataLoader::new(val, 64));
    let report =
        Trainer::new().max_epochs(3).accumulate_grad_batches(2).fit(&mut model, loaders)?;
    println!("{:?}", report.metrics);
    Ok(())
}
