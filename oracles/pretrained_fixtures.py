"""Write tiny models and images, with reference outputs from transformers, torchvision and Pillow.

Requires torch, torchvision, transformers and safetensors: `python oracles/pretrained_fixtures.py`.
"""

import json
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image, ImageOps
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor
from torchvision.transforms import v2
from transformers import GPT2Config, GPT2LMHeadModel

FIXTURES = Path(__file__).resolve().parent.parent / "crates/fulmen-zoo/tests/fixtures"
TEXT = (
    "The bell rang, and the café's cat sat on the mat.\nThen the cat ran; the bell did not.\n" * 4
)
CONTEXT_LENGTH = 8


def write_gpt2(directory: Path) -> None:
    """Use the layout of the published checkpoints: no `lm_head`, and a mask in each block."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=270, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    tokens = torch.tensor(tokenizer.encode(TEXT).ids)
    tokenizer.enable_truncation(CONTEXT_LENGTH)
    tokenizer.save(str(directory / "tokenizer.json"), pretty=False)
    (directory / "text.txt").write_text(TEXT)

    torch.manual_seed(1)
    sizes = {"n_positions": 12, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_inner": 12}
    config = GPT2Config(
        vocab_size=270, layer_norm_epsilon=1e-2, bos_token_id=0, eos_token_id=0, **sizes
    )
    model = GPT2LMHeadModel(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.6)
    config.save_pretrained(directory)
    weights = {name: value for name, value in model.state_dict().items() if "lm_head" not in name}
    masks = {f"transformer.h.{i}.attn.bias": torch.ones(1, 1, 12, 12).tril() for i in range(2)}
    save_file(weights | masks, directory / "model.safetensors")

    token_count = (len(tokens) - 1) // CONTEXT_LENGTH * CONTEXT_LENGTH
    logits = model(tokens[:token_count].view(-1, CONTEXT_LENGTH)).logits.detach()
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1 : token_count + 1])
    expected = {"tokens": tokens, "logits": logits[0].clone(), "loss": loss}
    save_file(expected, directory / "expected.safetensors")


def build_resnet_case(depth: int) -> dict[str, Tensor]:
    """The weights are too large to commit, so the test regenerates them from the same seed."""
    torch.manual_seed(1)
    model = torchvision.models.get_model(f"resnet{depth}", num_classes=3)
    names = " ".join(f"{k}{list(v.shape)}" for k, v in sorted(model.state_dict().items()))
    logits = model.eval()(torch.arange(3 * 40 * 33.0).sin().view(1, 3, 40, 33))
    logits.sum().backward()
    return {
        f"{depth}.names": torch.tensor(list(names.encode()), dtype=torch.uint8),
        f"{depth}.logits": logits.detach(),
        f"{depth}.grad": model.bn1.bias.grad,
    }


def write_images(directory: Path) -> None:
    rows, columns = np.mgrid[:12, :20]
    base_image = Image.fromarray(
        np.dstack([rows * 20, columns * 12, 200 - rows * 9]).astype(np.uint8)
    )
    translucent = base_image.convert("RGBA")
    translucent.putalpha(Image.fromarray((columns * 13).astype(np.uint8)))
    rotation_exif = Image.Exif()
    rotation_exif[0x0112] = 6
    jpeg_options = {"quality": 100, "subsampling": 0}
    base_image.save(directory / "plain.png")
    base_image.save(directory / "upper.JPG", **jpeg_options)
    base_image.save(directory / "progressive.jpeg", progressive=True, **jpeg_options)
    base_image.save(directory / "turned.jpg", exif=rotation_exif, **jpeg_options)
    base_image.save(directory / "png_in_fact.jpg", "PNG")
    base_image.convert("CMYK").save(directory / "cmyk.jpg", **jpeg_options)
    base_image.convert("L").save(directory / "gray.jpg", quality=100)
    base_image.quantize(16).save(directory / "palette.gif")
    translucent.save(directory / "alpha.png")
    for suffix in ("bmp", "tif", "ppm", "webp"):
        base_image.save(directory / f"plain.{suffix}", lossless=True)

    expected = {}
    for path in directory.iterdir():
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
        composited = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        expected[path.name] = v2.functional.pil_to_tensor(composited.convert("RGB")).contiguous()
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    steps = [
        v2.Resize(9),
        v2.CenterCrop(8),
        v2.ToDtype(torch.float32, True),
        v2.Normalize(mean, std),
    ]
    expected["prepared"] = v2.Compose(steps)(expected["plain.png"]).contiguous()
    save_file(expected, FIXTURES / "images.safetensors")

    torch.manual_seed(1)
    crops = [
        v2.RandomResizedCrop.get_params(torch.empty(3, 60, 100), [0.3, 1.0], [3 / 4, 4 / 3])
        for _ in range(20_000)
    ]
    means = np.mean(crops, axis=0).round(1).tolist()
    (FIXTURES / "mean_crop.json").write_text(json.dumps(means) + "\n")


def main() -> None:
    for name, write_fixture in [("gpt2", write_gpt2), ("images", write_images)]:
        (FIXTURES / name).mkdir(parents=True, exist_ok=True)
        write_fixture(FIXTURES / name)
    save_file(build_resnet_case(18) | build_resnet_case(50), FIXTURES / "resnet.safetensors")


if __name__ == "__main__":
    main()
