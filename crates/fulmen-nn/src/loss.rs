//! Losses with the names, options and numerics of `torch.nn`.
//!
//! Each loss is a module. Store one with class weights in a field of the model, so that they move
//! to its device. Unlike in PyTorch, input and target are never broadcast.
//!
//! ```
//! use fulmen_nn::loss::CrossEntropyLoss;
//! use tch::Tensor;
//!
//! let loss = CrossEntropyLoss::new().label_smoothing(0.1);
//! let (logits, y) = (Tensor::from_slice2(&[[0f32, 0.0]]), Tensor::from_slice(&[1i64]));
//! assert!((loss.forward(&logits, &y).double_value(&[]) - 2f64.ln()).abs() < 1e-6);
//! ```

use tch::{Kind, TchError, Tensor};

use crate::failure::OrPanic;
use crate::{Buffer, Module, forward};

/// The reduction of the elementwise losses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// The mean.
    #[default]
    Mean,
    /// The sum.
    Sum,
    /// No reduction.
    None,
}

impl From<Reduction> for tch::Reduction {
    fn from(reduction: Reduction) -> Self {
        match reduction {
            Reduction::Mean => Self::Mean,
            Reduction::Sum => Self::Sum,
            Reduction::None => Self::None,
        }
    }
}

/// Declares a loss with `reduction`, further `options` with defaults, and optional `buffers`.
macro_rules! loss {
    (
        $(#[$doc:meta])* $name:ident
        $(options { $($(#[$option_doc:meta])* $option:ident: $type:ty = $default:expr),* })?
        $(buffers { $($(#[$buffer_doc:meta])* $buffer:ident),* })?
        |$this:ident, $reduction:ident, $($input:ident),*| $body:expr
    ) => {
        $(#[$doc])*
        #[derive(Debug, Module)]
        #[module(tag = "loss")]
        pub struct $name {
            reduction: Reduction,
            $($($option: $type,)*)?
            $($($buffer: Option<Buffer>,)*)?
        }

        impl Default for $name {
            fn default() -> Self {
                Self { reduction: Reduction::Mean, $($($option: $default,)*)? $($($buffer: None,)*)? }
            }
        }

        #[forward]
        impl $name {
            /// Creates the loss with default options.
            pub fn new() -> Self {
                Self::default()
            }

            /// Sets the reduction. Default: `Mean`.
            pub fn reduction(mut self, reduction: Reduction) -> Self {
                self.reduction = reduction;
                self
            }

            $($(
                $(#[$option_doc])*
                pub fn $option(self, $option: $type) -> Self {
                    Self { $option, ..self }
                }
            )*)?

            $($(
                $(#[$buffer_doc])*
                pub fn $buffer(self, $buffer: &Tensor) -> Self {
                    Self { $buffer: Some(Buffer::new($buffer.to_kind(Kind::Float))), ..self }
                }
            )*)?

            /// Computes the loss.
            pub fn forward(&self, $($input: &Tensor),*) -> Tensor {
                let compute = |$this: &Self, $reduction: tch::Reduction| -> Result<_, TchError> { $body };
                compute(self, self.reduction.into()).or_panic()
            }
        }
    };
}

/// Checks that the shapes are equal and casts `target` to floating-point. `[n, 1]` and `[n]` would
/// silently broadcast to `[n, n]`.
fn prepare_target(input: &Tensor, target: &Tensor) -> Tensor {
    let (input_size, target_size) = (input.size(), target.size());
    assert!(
        input_size == target_size,
        "the loss's input has shape {input_size:?} but its target has shape {target_size:?}: reshape one to match"
    );
    if target.is_floating_point() { target.shallow_clone() } else { target.to_kind(input.kind()) }
}

loss! {
    /// Cross-entropy of logits `[batch, classes, ..]` and class indices or probabilities.
    CrossEntropyLoss
    options {
        /// Sets the target value that is ignored. Default: -100.
        ignore_index: i64 = -100,
        /// Sets the fraction of each target's probability that is distributed uniformly. Default:
        /// 0.
        label_smoothing: f64 = 0.0
    }
    buffers {
        /// Sets the class weights.
        weight
    }
    |loss, reduction, logits, target| {
        let smoothing = loss.label_smoothing;
        assert!((0.0..=1.0).contains(&smoothing), "`label_smoothing` must be between 0 and 1, but is {smoothing}");
        logits.f_cross_entropy_loss(target, loss.weight.as_deref(), reduction, loss.ignore_index, smoothing)
    }
}

loss! {
    /// Negative log-likelihood of log-probabilities `[batch, classes, ..]` and class indices.
    NLLLoss
    options {
        /// Sets the target value that is ignored. Default: -100.
        ignore_index: i64 = -100
    }
    buffers {
        /// Sets the class weights.
        weight
    }
    |loss, reduction, log_probabilities, target| {
        log_probabilities.f_nll_loss_nd(target, loss.weight.as_deref(), reduction, loss.ignore_index)
    }
}

macro_rules! total_weight {
    ($($name:ident),*) => {$(
        impl $name {
            /// Returns the denominator of the mean: the summed class weights of the non-ignored
            /// indices in `target`. Pass it to `Loss::weight`, so that accumulated batches give the
            /// gradient of one large batch.
            pub fn total_weight(&self, target: &Tensor) -> f64 {
                let valid_targets = target.masked_select(&target.ne(self.ignore_index));
                match &self.weight {
                    Some(weight) => weight.index_select(0, &valid_targets).to_device(tch::Device::Cpu).sum(Kind::Double).double_value(&[]),
                    None => valid_targets.numel() as f64,
                }
            }
        }
    )*};
}
total_weight!(CrossEntropyLoss, NLLLoss);

loss! {
    /// Binary cross-entropy, from logits and targets between 0 and 1.
    BCEWithLogitsLoss
    buffers {
        /// Sets the element weights, which broadcast against the input.
        weight,
        /// Sets the weight of positive targets for each class in the last dimension.
        pos_weight
    }
    |loss, reduction, logits, target| {
        let [weight, positive] = [&loss.weight, &loss.pos_weight].map(Option::as_deref);
        logits.f_binary_cross_entropy_with_logits(&prepare_target(logits, target), weight, positive, reduction)
    }
}

loss! {
    /// Binary cross-entropy, from probabilities. [`BCEWithLogitsLoss`] is more stable.
    BCELoss
    buffers {
        /// Sets the element weights, which broadcast against the input.
        weight
    }
    |loss, reduction, input, target| input.f_binary_cross_entropy(&prepare_target(input, target), loss.weight.as_deref(), reduction)
}

loss! {
    /// The squared error.
    MSELoss
    |_loss, reduction, input, target| input.f_mse_loss(&prepare_target(input, target), reduction)
}

loss! {
    /// The absolute error.
    L1Loss
    |_loss, reduction, input, target| input.f_l1_loss(&prepare_target(input, target), reduction)
}

loss! {
    /// A loss that is quadratic for errors up to `delta` and linear above it.
    HuberLoss
    options {
        /// Sets the threshold between the quadratic and the linear range. Default: 1.
        delta: f64 = 1.0
    }
    |loss, reduction, input, target| input.f_huber_loss(&prepare_target(input, target), reduction, loss.delta)
}

loss! {
    /// [`HuberLoss`] divided by its threshold.
    SmoothL1Loss
    options {
        /// Sets the threshold between the quadratic and the linear range. Default: 1.
        beta: f64 = 1.0
    }
    |loss, reduction, input, target| input.f_smooth_l1_loss(&prepare_target(input, target), reduction, loss.beta)
}

loss! {
    /// The Kullback–Leibler divergence of log-probabilities and target probabilities. `Mean`
    /// divides by the batch size, like PyTorch's `batchmean`.
    KLDivLoss
    options {
        /// Sets whether the target is in log space. Default: `false`.
        log_target: bool = false
    }
    |loss, reduction, input, target| {
        let divergence = |reduction| input.f_kl_div(&prepare_target(input, target), reduction, loss.log_target);
        match (reduction, input.size().first()) {
            (tch::Reduction::Mean, Some(&batch)) => divergence(tch::Reduction::Sum)?.f_div_scalar(batch),
            (reduction, _) => divergence(reduction),
        }
    }
}

loss! {
    /// Maximises the cosine similarity of pairs with target 1, and minimises it for target -1.
    CosineEmbeddingLoss
    options {
        /// Sets the similarity below which a pair with target -1 has no loss. Default: 0.
        margin: f64 = 0.0
    }
    |loss, reduction, first, second, target| Tensor::f_cosine_embedding_loss(first, second, target, loss.margin, reduction)
}

loss! {
    /// Penalises an anchor unless its positive is closer than its negative by `margin`.
    TripletMarginLoss
    options {
        /// Sets the margin. Default: 1.
        margin: f64 = 1.0,
        /// Sets the order of the distance norm. Default: 2.
        p: f64 = 2.0,
        /// Sets whether the positive-negative distance is used where it is smaller. Default:
        /// `false`.
        swap: bool = false
    }
    |loss, reduction, anchor, positive, negative| {
        Tensor::f_triplet_margin_loss(anchor, positive, negative, loss.margin, loss.p, 1e-6, loss.swap, reduction)
    }
}

loss! {
    /// Connectionist temporal classification, from log-probabilities `[time, batch, classes]`.
    CTCLoss
    options {
        /// Sets the class index of the blank. Default: 0.
        blank: i64 = 0,
        /// Sets whether infinite losses, from targets too long for their input, become 0. Default:
        /// `false`.
        zero_infinity: bool = false
    }
    |loss, reduction, input, targets, input_lengths, target_lengths| {
        Tensor::f_ctc_loss_tensor(input, targets, input_lengths, target_lengths, loss.blank, reduction, loss.zero_infinity)
    }
}
