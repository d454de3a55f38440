"""Check pretrained models against timm and transformers, and check Lightning checkpoint import.

Downloads 400 MB and takes a few minutes. Requires lightning, safetensors, scikit-learn, timm and
transformers, and a release build:

    cargo x build --release -p fulmen-zoo --bins --examples
    python oracles/pretrained.py target/release
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import lightning
import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parent.parent
RESNET, GPT2 = "timm/resnet18.a1_in1k", "distilbert/distilgpt2"
TOLERANCE = 1e-3
PROMPT = "A function's body isn't run when it is defined —\n  naïve, but 100% true. 🙂"


def run_program(program: Path, arguments: str, offline: bool = False) -> str:
    """Return the stdout of `program`. `offline` disables Hub access and uses an empty cache."""
    offline_variables = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": "empty-cache"} if offline else {}
    command, environment = [str(program), *arguments.split()], os.environ | offline_variables
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, check=True
    ).stdout.decode()


def assert_close(label: str, actual: Tensor, expected: Tensor) -> None:
    max_difference = (actual - expected).abs().max().item()
    print(f"{label}: max difference {max_difference:.1e}, max magnitude {expected.abs().max():.3g}")
    if actual.shape != expected.shape or not max_difference <= TOLERANCE:
        shapes = f"shapes {list(actual.shape)} and {list(expected.shape)}"
        sys.exit(f"{label}: mismatch at tolerance {TOLERANCE}, with {shapes}")


def compute_logits(build_directory: Path, model: str, inputs: str) -> Tensor:
    run_program(build_directory / "examples/logits", f"{model} {inputs} logits.safetensors")
    return load_file("logits.safetensors")["logits"].clone()


def fine_tune(build_directory: Path, recipe: str, flags: str) -> str:
    """Fine-tune, export to the directory `recipe`, and return the best checkpoint's path."""
    Path("recipe.yaml").write_text((ROOT / f"recipes/{recipe}-fine-tune.yaml").read_text())
    fit = f"fit --config recipe.yaml --run_dir runs/{recipe} {flags} --json"
    print(f"{recipe}, after fine-tuning:", run_program(build_directory / "fulmen", fit).strip())
    run_program(
        build_directory / "fulmen",
        f"export --run_dir runs/{recipe} --output {recipe}",
        offline=True,
    )
    return f"runs/{recipe}/checkpoints/best.safetensors"


def write_images() -> list[Path]:
    """Write random crops of scikit-learn's two sample images as a two-class dataset."""
    rng = np.random.default_rng(0)
    for name, image in zip(["china", "flower"], load_sample_images().images, strict=True):
        for split, count in [("train", 16), ("val", 4)]:
            Path("images", split, name).mkdir(parents=True)
            for index, (top, left) in enumerate(rng.integers([170, 340], size=(count, 2))):
                crop = Image.fromarray(image[top : top + 256, left : left + 300])
                crop.save(f"images/{split}/{name}/{index}.jpg", quality=90)
    return sorted(Path("images/val").rglob("*.jpg"))


def preprocess_images(model: nn.Module, image_paths: list[Path]) -> Tensor:
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return torch.stack([transform(Image.open(path)) for path in image_paths])


@torch.no_grad()
def check_resnet(build_directory: Path) -> None:
    image_paths, published = (
        write_images(),
        timm.create_model(f"hf-hub:{RESNET}", pretrained=True).eval(),
    )
    images = preprocess_images(published, image_paths)
    save_file({"images": images}, "images.safetensors")
    assert_close(
        "ResNet-18's logits",
        compute_logits(build_directory, RESNET, "images.safetensors"),
        published(images),
    )

    checkpoint = fine_tune(
        build_directory, "resnet", "--data.path images --data.batch_size 8 --trainer.max_epochs 3"
    )
    tuned = timm.create_model("local-dir:resnet", pretrained=True).eval()
    assert not torch.equal(tuned.conv1.weight, published.conv1.weight), (
        "conv1.weight did not change"
    )
    assert_close(
        "Exported ResNet-18's logits",
        compute_logits(build_directory, checkpoint, "images.safetensors"),
        tuned(images),
    )

    predict = "predict --run_dir runs/resnet --data.predict_path images/val"
    rows = list(
        csv.DictReader(run_program(build_directory / "fulmen", predict, offline=True).splitlines())
    )
    actual = torch.tensor([float(row["probability"]) for row in rows])
    max_difference = (
        (actual - tuned(preprocess_images(tuned, image_paths)).softmax(1).amax(1)).abs().max()
    )
    print(
        f"Probabilities from JPEG files (different decoders): max difference {max_difference:.1e}"
    )
    assert max_difference < 0.02, "the exported preprocessing config differs from ImageFolder's"


@torch.no_grad()
def check_gpt2(build_directory: Path) -> None:
    def compute_reference_logits(name: str) -> Tensor:
        tokens = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids
        model = AutoModelForCausalLM.from_pretrained(name).eval()
        if Path(name).is_dir():
            model.load_state_dict(load_file(f"{name}/model.safetensors"), strict=True)
        return model(tokens).logits

    Path("prompt.txt").write_text(PROMPT)
    Path("book.txt").write_text("\n".join(topics.values()))
    published = compute_reference_logits(GPT2)
    assert_close(
        "DistilGPT2's logits", compute_logits(build_directory, GPT2, "prompt.txt"), published
    )

    data_flags = "--data.path book.txt --data.context 64 --trainer.limit_val_batches 2"
    validate_args = f"validate --config {ROOT}/recipes/gpt2-fine-tune.yaml {data_flags} --json"
    before = json.loads(run_program(build_directory / "fulmen", validate_args))["val_loss"]
    checkpoint = fine_tune(
        build_directory,
        "gpt2",
        f"{data_flags} --trainer.max_steps 12 --trainer.val_check_interval 12",
    )
    after = json.loads(
        run_program(build_directory / "fulmen", "validate --run_dir runs/gpt2 --json", offline=True)
    )
    print(f"DistilGPT2's val_loss: {before:.3f} before fine-tuning, {after['val_loss']:.3f} after")
    assert after["val_loss"] < before, "val_loss did not decrease"
    assert_close(
        "Exported DistilGPT2's logits",
        compute_logits(build_directory, checkpoint, "prompt.txt"),
        compute_reference_logits("gpt2"),
    )


class LitResNet(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = timm.create_model("resnet18")

    def training_step(self, images: Tensor, _: int) -> Tensor:
        return self.model(images).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def check_lightning(build_directory: Path) -> None:
    """Run the conversion snippet in docs/pretrained.md on a Lightning checkpoint."""
    task, images = LitResNet(), torch.randn(4, 3, 64, 64)
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", barebones=True)
    trainer.fit(task, torch.utils.data.DataLoader(images, batch_size=2))
    trainer.save_checkpoint("last.ckpt")
    manual = (ROOT / "docs/pretrained.md").read_text()
    (snippet,) = (
        code for code in re.findall(r"```python\n(.*?)```", manual, re.S) if ".ckpt" in code
    )
    Path("converted").mkdir()
    subprocess.run([sys.executable, "-c", snippet], check=True)
    Path("weights.safetensors").rename("converted/model.safetensors")
    save_file({"images": images}, "images.safetensors")
    actual = compute_logits(build_directory, "converted", "images.safetensors")
    assert_close("A Lightning checkpoint's logits", actual, task.model.eval()(images).detach())


def main() -> None:
    checks: dict[str, Callable[[Path], None]] = {
        "resnet": check_resnet,
        "gpt2": check_gpt2,
        "lightning": check_lightning,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "build", type=Path, help="the directory that contains `fulmen` and `examples/logits`"
    )
    parser.add_argument("--checks", nargs="+", choices=list(checks), default=list(checks))
    args = parser.parse_args()
    build_directory = args.build.absolute()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        for name in args.checks:
            checks[name](build_directory)


if __name__ == "__main__":
    main()
