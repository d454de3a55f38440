"""Write PyTorch's reference values for the layers, losses and initializers not in nn_fixtures.py.

Requires torch and safetensors: `python oracles/layer_fixtures.py`.
"""

from collections.abc import Callable
from typing import Any

import torch
from nn_fixtures import FIXTURES, build_layer_case
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils import rnn

LABELS = torch.tensor([2, 0, 1, 1])
WEIGHTS = torch.tensor([0.5, 2.0, 3.0])
RAMP = torch.linspace(0.05, 0.95, 12).view(4, 3)
PADDING = torch.tensor([[False, False, True], [False, False, False]])
CAUSAL = torch.ones(3, 3, dtype=torch.bool).triu(1)

ModuleFactory = Callable[[], nn.Module]


class CallAdapter(nn.Module):
    """Adapts a module of any signature to a single input and a single output."""

    def __init__(self, inner: nn.Module, call: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.inner, x)


def concat_flattened(*tensors: Tensor) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def run_lstm_twice(lstm: nn.LSTM, x: Tensor) -> Tensor:
    y, state = lstm(x, lstm(x)[1])
    return concat_flattened(y, *state)


def run_gru_twice(gru: nn.GRU, x: Tensor) -> Tensor:
    return concat_flattened(*gru(x, gru(x)[1]))


def run_padded_rnn(layer: nn.RNNBase, x: Tensor) -> Tensor:
    packed = rnn.pack_padded_sequence(x, torch.tensor([1, 3, 2]), True, enforce_sorted=False)
    y, state = layer(packed, layer(x)[1])
    y, _ = rnn.pad_packed_sequence(y, True, total_length=4)
    return concat_flattened(y, *(state if isinstance(state, tuple) else [state]))


def run_cross_attention(layer: nn.MultiheadAttention, x: Tensor) -> Tensor:
    attention_mask = torch.linspace(-1, 1, 24).view(4, 2, 3)
    padding = torch.zeros(2, 3).masked_fill(PADDING, -torch.inf)
    return concat_flattened(*layer(x[0, :, :2], x[1], x[2], padding, True, attention_mask, False))


def build_encoder_layer(**options: Any) -> nn.TransformerEncoderLayer:
    return nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True, **options)


def build_encoder() -> nn.Module:
    layers = [build_encoder_layer(activation="gelu", norm_first=True) for _ in range(2)]
    stack = nn.TransformerEncoder(layers[0], 2, nn.LayerNorm(4), enable_nested_tensor=False)
    stack.layers = nn.ModuleList(layers)
    return CallAdapter(stack, lambda stack, x: stack(x, CAUSAL, PADDING))


def build_decoder() -> nn.Module:
    layer = nn.TransformerDecoderLayer(4, 2, 6, 0.0, layer_norm_eps=1e-2, batch_first=True)
    stack = nn.TransformerDecoder(layer, 1)
    return CallAdapter(stack, lambda stack, x: stack(x[0], x[1], CAUSAL, None, None, PADDING))


def define_loss_case(loss: nn.Module, target: Tensor) -> tuple[ModuleFactory, list[int]]:
    return lambda: CallAdapter(loss, lambda loss, x: loss(x, target)), [4, 3]


def define_init_case(
    initialize: Callable[[Tensor], Tensor], out_channels: int = 3
) -> tuple[ModuleFactory, list[int]]:
    def build() -> nn.Module:
        layer = nn.Conv1d(2, out_channels, 2, bias=False)
        initialize(layer.weight)
        return layer

    return build, [1, 2, 2]


def compute_ctc_loss(loss: nn.CTCLoss, x: Tensor) -> Tensor:
    targets = torch.tensor([[0, 1], [1, 1]])
    return loss(x.log_softmax(2), targets, torch.tensor([4, 2]), torch.tensor([2, 2]))


ELEMENTWISE = ["ELU", "SELU", "ReLU6", "Hardsigmoid", "Hardswish", "Softplus", "Mish", "Identity"]
LAYERS: dict[str, tuple[ModuleFactory, list[int]]] = {
    "conv1d": (lambda: nn.Conv1d(4, 2, 3, 2, 1, 2, groups=2), [2, 4, 7]),
    "conv3d": (lambda: nn.Conv3d(2, 2, (1, 2, 2), padding=(1, 0, 0), bias=False), [1, 2, 2, 3, 2]),
    "conv_transpose1d": (lambda: nn.ConvTranspose1d(2, 6, 2, 2, groups=2), [1, 2, 3]),
    "conv_transpose2d": (lambda: nn.ConvTranspose2d(2, 3, 3, 2, 1, (1, 0)), [1, 2, 2, 3]),
    "conv_transpose3d": (lambda: nn.ConvTranspose3d(1, 2, 2, dilation=2), [1, 1, 1, 2, 1]),
    "max_pool1d": (lambda: nn.MaxPool1d(3, 2, 1), [1, 2, 6]),
    "max_pool3d": (lambda: nn.MaxPool3d(2), [1, 1, 2, 4, 3]),
    "avg_pool1d": (lambda: nn.AvgPool1d(2), [1, 2, 5]),
    "avg_pool2d": (lambda: nn.AvgPool2d(3, 2, 1), [1, 1, 4, 5]),
    "avg_pool3d": (lambda: nn.AvgPool3d((1, 2, 2)), [1, 1, 2, 2, 4]),
    "adaptive_avg_pool1d": (lambda: nn.AdaptiveAvgPool1d(2), [1, 2, 5]),
    "adaptive_avg_pool3d": (lambda: nn.AdaptiveAvgPool3d((1, 2, 1)), [1, 1, 2, 3, 2]),
    "adaptive_max_pool1d": (lambda: nn.AdaptiveMaxPool1d(2), [1, 2, 5]),
    "adaptive_max_pool2d": (lambda: nn.AdaptiveMaxPool2d(2), [1, 1, 3, 5]),
    "adaptive_max_pool3d": (lambda: nn.AdaptiveMaxPool3d(1), [1, 2, 2, 2, 2]),
    "batch_norm3d": (lambda: nn.BatchNorm3d(2), [2, 2, 1, 2, 2]),
    "group_norm": (lambda: nn.GroupNorm(2, 4, eps=1e-2), [2, 4, 3]),
    "instance_norm": (lambda: nn.InstanceNorm1d(2, affine=True), [2, 2, 4]),
    "rms_norm": (lambda: nn.RMSNorm(5), [2, 5]),
    "rms_norm_eps": (lambda: nn.RMSNorm(5, eps=0.1), [2, 5]),
    "embedding": (lambda: nn.Embedding(6, 2, padding_idx=-1), [3, 8]),
    "activations": (
        lambda: CallAdapter(
            nn.ModuleList(getattr(nn, name)() for name in ELEMENTWISE),
            lambda layers, x: concat_flattened(*(layer(x * 5) for layer in layers)),
        ),
        [16],
    ),
    "prelu": (lambda: nn.PReLU(3), [4, 3]),
    "softmax": (lambda: nn.Softmax(0), [2, 3]),
    "log_softmax": (lambda: nn.LogSoftmax(-1), [2, 3]),
    "glu": (lambda: nn.GLU(1), [2, 4]),
    "lstm": (lambda: CallAdapter(nn.LSTM(3, 2, batch_first=True), run_lstm_twice), [2, 4, 3]),
    "lstm_padded": (
        lambda: CallAdapter(nn.LSTM(3, 2, 2, True, True, 0, True), run_padded_rnn),
        [3, 4, 3],
    ),
    "gru": (lambda: CallAdapter(nn.GRU(3, 2, 2, False, True), run_gru_twice), [2, 4, 3]),
    "gru_padded": (
        lambda: CallAdapter(nn.GRU(3, 2, 1, True, True, 0, True), run_padded_rnn),
        [3, 4, 3],
    ),
    "self_attention": (
        lambda: CallAdapter(
            nn.MultiheadAttention(4, 2, bias=False, batch_first=True),
            lambda layer, x: layer(x, x, x, attn_mask=CAUSAL)[0],
        ),
        [2, 3, 4],
    ),
    "cross_attention": (
        lambda: CallAdapter(nn.MultiheadAttention(4, 2, batch_first=True), run_cross_attention),
        [3, 2, 3, 4],
    ),
    "encoder_layer": (
        lambda: CallAdapter(build_encoder_layer(), lambda f, x: f(x, CAUSAL.T)),
        [2, 3, 4],
    ),
    "encoder": (build_encoder, [2, 3, 4]),
    "decoder": (build_decoder, [2, 2, 3, 4]),
    "cross_entropy": define_loss_case(
        nn.CrossEntropyLoss(WEIGHTS, None, 0, label_smoothing=0.2), LABELS
    ),
    "cross_entropy_soft": define_loss_case(nn.CrossEntropyLoss(reduction="none"), RAMP.softmax(1)),
    "nll": define_loss_case(nn.NLLLoss(WEIGHTS, ignore_index=2, reduction="sum"), LABELS),
    "bce_with_logits": define_loss_case(
        nn.BCEWithLogitsLoss(RAMP, pos_weight=WEIGHTS), RAMP.round()
    ),
    "bce": (lambda: CallAdapter(nn.BCELoss(WEIGHTS), lambda f, x: f(x.sigmoid(), RAMP)), [4, 3]),
    "mse": define_loss_case(nn.MSELoss(), RAMP),
    "l1": define_loss_case(nn.L1Loss(reduction="sum"), RAMP),
    "huber": define_loss_case(nn.HuberLoss(delta=0.5), RAMP),
    "smooth_l1": define_loss_case(nn.SmoothL1Loss(beta=0.5), RAMP),
    "kl_div": define_loss_case(nn.KLDivLoss(reduction="batchmean"), RAMP),
    "kl_div_log": define_loss_case(nn.KLDivLoss(reduction="none", log_target=True), RAMP),
    "cosine_embedding": (
        lambda: CallAdapter(
            nn.CosineEmbeddingLoss(-0.9), lambda f, x: f(*x, torch.tensor([1, -1]))
        ),
        [2, 2, 3],
    ),
    "triplet_margin": (
        lambda: CallAdapter(nn.TripletMarginLoss(2.0, 1.0, swap=True), lambda f, x: f(*x)),
        [3, 4, 3],
    ),
    "ctc": (lambda: CallAdapter(nn.CTCLoss(2, zero_infinity=True), compute_ctc_loss), [4, 2, 3]),
    "uniform_": define_init_case(lambda w: nn.init.uniform_(w, -0.2, 0.5)),
    "normal_": define_init_case(lambda w: nn.init.normal_(w, 0.1, 0.2)),
    "xavier_uniform_": define_init_case(lambda w: nn.init.xavier_uniform_(w, 0.5)),
    "xavier_normal_": define_init_case(lambda w: nn.init.xavier_normal_(w, 0.5)),
    "kaiming_uniform_": define_init_case(lambda w: nn.init.kaiming_uniform_(w, 2.0)),
    "kaiming_normal_": define_init_case(lambda w: nn.init.kaiming_normal_(w, mode="fan_out")),
    "orthogonal_wide": define_init_case(lambda w: nn.init.orthogonal_(w, 0.5)),
    "orthogonal_tall": define_init_case(lambda w: nn.init.orthogonal_(w, 0.5), out_channels=5),
}


def main() -> None:
    """Concatenate the tensors of each case and key prefix to keep the safetensors header small."""
    tensors = {}
    for name, (build, shape) in LAYERS.items():
        case = build_layer_case(build, shape)
        for prefix in ("initial", "grad", "after"):
            keys = sorted(key for key in case if key.startswith(f"{prefix}."))
            tensors[f"{name}/{prefix}"] = concat_flattened(
                torch.empty(0), *(case[key] for key in keys)
            )
        tensors |= {f"{name}/{key}": case[key] for key in ("x", "y", "grad_y", "y_eval")}
        names = " ".join(f"{k}{list(v.shape)}" for k, v in sorted(build().state_dict().items()))
        tensors[f"{name}/names"] = torch.tensor(list(names.encode()), dtype=torch.uint8)
    copies = {key: value.detach().contiguous().clone() for key, value in tensors.items()}
    save_file(copies, FIXTURES / "more_layers.safetensors")


if __name__ == "__main__":
    main()
