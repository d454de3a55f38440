use std::collections::BTreeMap;

use fulmen::nn::init::{self, Fan};
use fulmen::nn::weights::Rules;
use fulmen::prelude::*;
use fulmen::pretrained::{Export, Pretrained};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::objective::Objective;
use crate::error::config_error;
use crate::shapes::{Shapes, Target};

/// Each depth, with its block count per stage and its convolution count per block.
const DEPTHS: [(u32, [usize; 4], usize); 5] = [
    (18, [2, 2, 2, 2], 2),
    (34, [3, 4, 6, 3], 2),
    (50, [3, 4, 6, 3], 3),
    (101, [3, 4, 23, 3], 3),
    (152, [3, 8, 36, 3], 3),
];

/// A residual network with the parameter names of torchvision and timm. For images.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ResNetConfig {
    /// 18, 34, 50, 101 or 152.
    pub depth: u32,
    /// The initial weights: a file, a directory, or a model on the Hugging Face Hub such as
    /// timm/resnet18.a1_in1k. Their last layer is used only if it matches the classes.
    pub pretrained: Option<Pretrained>,
    /// The output size, if larger than the class count, such as 1000 to keep a pretrained last layer.
    pub num_classes: Option<u32>,
}

impl Default for ResNetConfig {
    fn default() -> Self {
        Self { depth: 18, pretrained: None, num_classes: None }
    }
}

impl ResNetConfig {
    /// A ResNet-18 initialised from these weights.
    pub fn pretrained(source: &str) -> Result<Self> {
        Ok(Self { pretrained: Some(Pretrained::new(source)?), ..Self::default() })
    }
}

/// The network of He et al. (2016), with a bottleneck's stride on its 3×3 convolution.
#[derive(Debug, Module)]
pub struct ResNet {
    conv1: nn::Conv2d,
    bn1: nn::BatchNorm2d,
    relu: nn::ReLU,
    maxpool: nn::MaxPool2d,
    layer1: Vec<Block>,
    layer2: Vec<Block>,
    layer3: Vec<Block>,
    layer4: Vec<Block>,
    avgpool: nn::AdaptiveAvgPool2d,
    fc: nn::Linear,
    depth: u32,
    shapes: Shapes,
    pub(super) objective: Objective,
    /// The sum of the weights of `fc`, if the pretrained weights did not include a matching layer.
    random_head_sum: Option<f64>,
}

impl Build for ResNet {
    type Config = ResNetConfig;
    type DataInfo = Shapes;

    fn build(config: &ResNetConfig, shapes: &Shapes) -> Result<Self> {
        let mut net = Self::rebuild(config, shapes, &State::new())?;
        if let Some(source) = &config.pretrained {
            return net.load_pretrained(source).map(|()| net);
        }
        for kernel in net.parameters().iter().filter(|param| param.dim() == 4) {
            init::kaiming_normal_(kernel, 0.0, Fan::Out);
        }
        Ok(net)
    }

    fn rebuild(config: &ResNetConfig, shapes: &Shapes, _: &State) -> Result<Self> {
        let mut objective = Objective::for_numeric_inputs(shapes, "ResNet")?;
        objective.target = match (shapes.target, config.num_classes.map(i64::from)) {
            (target, None) => target,
            (Target::Classes(count), Some(requested)) if requested >= count => {
                Target::Classes(requested)
            }
            (target, Some(requested)) => {
                let count = objective.output_size();
                return Err(config_error(format!(
                    "`model.num_classes` is {requested}, but the data needs {count} outputs for {target}"
                )));
            }
        };
        let [channels, ..] = shapes.image_shape("ResNet")?;
        let Some(&(depth, counts, convolutions)) = DEPTHS.iter().find(|row| row.0 == config.depth)
        else {
            return Err(config_error(format!(
                "`model.depth` must be one of {:?}, got {}",
                DEPTHS.map(|row| row.0),
                config.depth
            )));
        };
        let conv1 = nn::Conv2d::no_bias(channels, 64, 7).stride(2).padding(3);
        let mut features = 64;
        let [layer1, layer2, layer3, layer4] = [0, 1, 2, 3].map(|stage| {
            let stride = |index| if stage > 0 && index == 0 { 2 } else { 1 };
            let block =
                |index| Block::new(&mut features, 64 << stage, stride(index), convolutions == 3);
            (0..counts[stage]).map(block).collect()
        });
        Ok(Self {
            conv1,
            bn1: nn::BatchNorm2d::new(64),
            relu: nn::ReLU::new(),
            maxpool: nn::MaxPool2d::new(3).stride(2).padding(1),
            layer1,
            layer2,
            layer3,
            layer4,
            avgpool: nn::AdaptiveAvgPool2d::new(1),
            fc: nn::Linear::new(features, objective.output_size()),
            depth,
            shapes: shapes.clone(),
            objective,
            random_head_sum: None,
        })
    }

    /// Adds the `config.json` from which timm builds the model and its preprocessing.
    fn export(&self) -> Result<Export> {
        let (classes, size) = (self.objective.output_size(), self.shapes.image_shape("ResNet")?);
        let mut pretrained_cfg = json!({ "input_size": size, "num_classes": classes, "first_conv": "conv1", "classifier": "fc" });
        if let Some(preparation) = &self.shapes.preparation {
            pretrained_cfg["interpolation"] = json!("bilinear");
            pretrained_cfg["crop_pct"] = json!(preparation.crop_fraction);
            (pretrained_cfg["mean"], pretrained_cfg["std"]) =
                (json!(preparation.mean), json!(preparation.std));
        } else {
            // timm would otherwise crop and normalise as for ImageNet.
            let per_channel = |value: f64| json!(vec![value; size[0] as usize]);
            (pretrained_cfg["mean"], pretrained_cfg["std"], pretrained_cfg["crop_pct"]) =
                (per_channel(0.0), per_channel(1.0), json!(1.0));
        }
        let mut config = json!({
            "architecture": format!("resnet{}", self.depth),
            "num_classes": classes,
            "model_args": { "in_chans": size[0] },
            "pretrained_cfg": pretrained_cfg,
        });
        if self.shapes.class_names.len() as i64 == classes {
            config["label_names"] = json!(self.shapes.class_names);
        }
        let export = self.objective.add_scales_to(Export::new(self.weights()));
        Ok(export.file("config.json", format!("{config:#}\n")))
    }
}

#[fulmen::forward]
impl ResNet {
    /// Maps `[batch, channels, height, width]` or `[batch, height, width]` to `[batch, outputs]`.
    /// The images must be normalised already.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let x = self.conv1.forward(&if x.dim() == 3 { x.unsqueeze(1) } else { x.shallow_clone() });
        let x = self.maxpool.forward(&self.relu.forward(&self.bn1.forward(&x)));
        let blocks = [&self.layer1, &self.layer2, &self.layer3, &self.layer4].into_iter().flatten();
        let x = blocks.fold(x, |x, block| block.forward(&x));
        self.fc.forward(&self.avgpool.forward(&x).flatten(1, -1))
    }

    fn load_pretrained(&mut self, source: &Pretrained) -> Result<()> {
        let mut weights = source.weights()?;
        if let Some(depth) = infer_depth(&weights).filter(|depth| *depth != self.depth) {
            return Err(config_error(format!(
                "{source} is a ResNet-{depth}: pass --model.depth {depth}"
            )));
        }
        // Some of timm's variants, such as the blurred ones, have the same names and shapes.
        let config = source.file("config.json")?.map(|_| source.json::<Value>("config.json"));
        let config = config.transpose()?.unwrap_or_default();
        if let Some(name) = config["architecture"].as_str()
            && name != format!("resnet{}", self.depth)
        {
            return Err(config_error(format!(
                "{source} is a {name}, but ResNet supports only the standard architecture"
            )));
        }
        // For grayscale input, sum the kernel over the RGB channels, as timm does.
        if let Some(kernel) =
            weights.get_mut("conv1.weight").filter(|_| self.conv1.weight.size()[1] == 1)
        {
            *kernel = kernel.f_sum_dim_intlist(1, true, Kind::Float)?;
        }
        let head_fits = self.align_classes(&mut weights, &config)?
            && weights.get("fc.weight").is_some_and(|fc| fc.size() == self.fc.weight.size());
        let rules = if head_fits { Rules::new() } else { Rules::new().keep("fc") };
        self.random_head_sum = (!head_fits).then(|| self.sum_head_weights());
        source.load_weights_into(self, &rules, &weights).map(drop)
    }

    fn sum_head_weights(&self) -> f64 {
        self.fc.weight.detach().to_device(Device::Cpu).sum(Kind::Double).double_value(&[])
    }

    /// Rejects a pretrained model whose last layer has been neither loaded nor trained.
    pub(super) fn check_head_is_trained(&self) -> Result<()> {
        if self.random_head_sum == Some(self.sum_head_weights()) {
            return Err(config_error(
                "the last layer of `model.pretrained` does not match the data's classes, so its \
                 predictions would be random: run `fit` first, or set `model.num_classes` to the \
                 pretrained model's class count",
            ));
        }
        Ok(())
    }

    /// If both sides name their classes, reorders the pretrained last layer to the data's classes.
    /// Returns false if it lacks one of them.
    fn align_classes(
        &self,
        weights: &mut BTreeMap<String, Tensor>,
        config: &Value,
    ) -> Result<bool> {
        let classes = &self.shapes.class_names;
        let has_names = classes.len() as i64 == self.objective.output_size();
        let Some(labels) = config["label_names"].as_array().filter(|_| has_names) else {
            return Ok(true);
        };
        let find_row =
            |class: &String| Some(labels.iter().position(|label| label == class)? as i64);
        let Some(rows) = classes.iter().map(find_row).collect::<Option<Vec<_>>>() else {
            return Ok(false);
        };
        for (_, tensor) in weights.iter_mut().filter(|(name, _)| name.starts_with("fc.")) {
            *tensor = tensor.f_index_select(0, &Tensor::from_slice(&rows))?;
        }
        Ok(true)
    }
}

/// The greatest depth for which `weights` contains the whole third stage.
fn infer_depth(weights: &BTreeMap<String, Tensor>) -> Option<u32> {
    let format_last_key =
        |blocks: usize, convolutions| format!("layer3.{}.conv{convolutions}.weight", blocks - 1);
    DEPTHS
        .iter()
        .rfind(|(_, blocks, convolutions)| {
            weights.contains_key(&format_last_key(blocks[2], convolutions))
        })
        .map(|row| row.0)
}

#[derive(Debug, Module)]
#[module(tag = "block")]
struct Block {
    conv1: nn::Conv2d,
    bn1: nn::BatchNorm2d,
    conv2: nn::Conv2d,
    bn2: nn::BatchNorm2d,
    conv3: Option<nn::Conv2d>,
    bn3: Option<nn::BatchNorm2d>,
    relu: nn::ReLU,
    downsample: Option<(nn::Conv2d, nn::BatchNorm2d)>,
}

#[fulmen::forward]
impl Block {
    /// `features` is the input channel count, and is updated to the block's output channel count.
    fn new(features: &mut i64, width: i64, stride: i64, is_bottleneck: bool) -> Self {
        let conv = |inputs, outputs, size: i64, stride: i64| {
            nn::Conv2d::no_bias(inputs, outputs, size).stride(stride).padding(size / 2)
        };
        let (inputs, outputs) = (*features, if is_bottleneck { 4 * width } else { width });
        *features = outputs;
        let (first_size, strides) = if is_bottleneck { (1, [1, stride]) } else { (3, [stride, 1]) };
        Self {
            conv1: conv(inputs, width, first_size, strides[0]),
            bn1: nn::BatchNorm2d::new(width),
            conv2: conv(width, width, 3, strides[1]),
            bn2: nn::BatchNorm2d::new(width),
            conv3: is_bottleneck.then(|| conv(width, outputs, 1, 1)),
            bn3: is_bottleneck.then(|| nn::BatchNorm2d::new(outputs)),
            relu: nn::ReLU::new(),
            downsample: (stride != 1 || inputs != outputs)
                .then(|| (conv(inputs, outputs, 1, stride), nn::BatchNorm2d::new(outputs))),
        }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let y = self.relu.forward(&self.bn1.forward(&self.conv1.forward(x)));
        let mut y = self.bn2.forward(&self.conv2.forward(&y));
        if let (Some(conv), Some(norm)) = (&self.conv3, &self.bn3) {
            y = norm.forward(&conv.forward(&self.relu.forward(&y)));
        }
        let shortcut = self.downsample.as_ref().map(|(conv, norm)| norm.forward(&conv.forward(x)));
        self.relu.forward(&(y + shortcut.as_ref().unwrap_or(x)))
    }
}
