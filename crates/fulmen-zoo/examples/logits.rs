//! Runs a pretrained or fine-tuned model without a trainer. `oracles/pretrained.py` uses it.
//!
//! `logits MODEL INPUT OUTPUT`. MODEL is a checkpoint, or what `pretrained` takes. INPUT is a
//! safetensors file with `images` for a ResNet-18, or a text file for a GPT-2. `logits` is written to OUTPUT.

use std::path::Path;

use anyhow::bail;
use fulmen::Checkpoint;
use fulmen::nn::weights;
use fulmen::prelude::*;
use fulmen::pretrained::{Pretrained, Tokenizer};
use fulmen_zoo::{Gpt, ResNet, Shapes, Target};
use serde_json::json;

fn compute_logits<M: Build<DataInfo = Shapes>>(
    model: &str,
    target: Target,
    x: &Tensor,
) -> Result<Tensor> {
    let model = match Path::new(model).is_file() {
        true => M::load_from_checkpoint(model)?,
        false => {
            let config = serde_json::from_value(json!({ "pretrained": model }))?;
            M::build(&config, &Shapes::new(x.size()[1..].to_vec(), target))?
        }
    };
    model.eval();
    let _no_grad = fulmen::tch::no_grad_guard();
    model.forward_tensors(&[x])
}

fn load_tokenizer(model: &str) -> Result<Tokenizer> {
    if !Path::new(model).is_file() {
        return Tokenizer::load(&Pretrained::new(model)?);
    }
    let config = Checkpoint::read(model)?.config().context("the checkpoint has no config")?;
    Tokenizer::load(&serde_json::from_value(config["data"]["init_args"]["tokenizer"].clone())?)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, input, output] = &arguments[..] else { bail!("usage: logits MODEL INPUT OUTPUT") };
    let logits = if input.ends_with(".safetensors") {
        let images = weights::read(input.as_ref())?
            .remove("images")
            .context("INPUT has no tensor `images`")?;
        compute_logits::<ResNet>(model, Target::Classes(1000), &images)?
    } else {
        let tokenizer = load_tokenizer(model)?;
        let tokens = tokenizer.encode(&std::fs::read_to_string(input)?)?;
        let tokens = Tensor::from_slice(&Vec::from_iter(tokens.into_iter().map(i64::from)));
        compute_logits::<Gpt>(
            model,
            Target::Tokens(tokenizer.vocabulary_size() as i64),
            &tokens.unsqueeze(0),
        )?
    };
    weights::write(output.as_ref(), &[("logits".to_owned(), logits)].into())
}
