"""Generate the inputs of the six benchmark programs from fixed seeds.

Usage: python make_inputs.py ROOT

ROOT holds each program's unedited source in NAME/src. Nothing is downloaded,
none of the programs' code is imported, and none of their files is changed.
"""

import argparse
import json
import pickle
import string
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 512


def writable(path: Path) -> Path:
    """Return the path, after making its folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_json(path: Path, value: object) -> None:
    """Write a value as JSON."""
    writable(path).write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def draw_tokens(rng: np.random.Generator, count: int, kinds: int) -> list[int]:
    """Draw tokens by Zipf's law, so that a model has something to learn."""
    weights = 1 / np.arange(1, kinds + 1)
    return [int(token) for token in rng.choice(kinds, count, p=weights / weights.sum())]


def write_tokens(path: Path, rng: np.random.Generator, count: int) -> None:
    """Write a flat file of 16-bit tokens."""
    np.array(draw_tokens(rng, count, VOCABULARY), dtype="<u2").tofile(writable(path))


def write_images(folder: Path, rng: np.random.Generator, count: int, size: int) -> None:
    """Write noisy images that share a mean colour."""
    colour = rng.uniform(64, 192, 3)
    for index in range(count):
        pixels = rng.normal(colour, 32, (size, size, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(writable(folder / f"{index:04}.png"))


def mingpt(source: Path, rng: np.random.Generator) -> None:
    """Write a text for the character model."""
    alphabet = " " + string.ascii_letters + string.digits + ".\n"
    text = "".join(alphabet[token] for token in draw_tokens(rng, 50_000, len(alphabet)))
    path = source / "distributed/minGPT-ddp/mingpt/tiny.txt"
    writable(path).write_text(text, encoding="utf-8")


def write_llama(folder: Path, rng: np.random.Generator) -> None:
    """Write the configuration and random weights of a Llama in LitGPT's format."""
    layers, width, hidden = 4, 128, 352
    config = {
        "name": "tiny",
        "block_size": 256,
        "vocab_size": VOCABULARY,
        "padded_vocab_size": VOCABULARY,
        "n_layer": layers,
        "n_head": 4,
        "n_embd": width,
        "intermediate_size": hidden,
        "rotary_percentage": 1.0,
        "parallel_residual": False,
        "bias": False,
        "norm_class_name": "RMSNorm",
        "mlp_class_name": "LLaMAMLP",
    }
    writable(folder / "model_config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")

    def matrix(rows: int, columns: int) -> torch.Tensor:
        return torch.from_numpy(rng.normal(0, 0.02, (rows, columns)).astype(np.float32))

    weights = {
        "lm_head.weight": matrix(VOCABULARY, width),
        "transformer.wte.weight": matrix(VOCABULARY, width),
        "transformer.ln_f.weight": torch.ones(width),
    }
    for layer in range(layers):
        block = {
            "norm_1": torch.ones(width),
            "attn.qkv": matrix(3 * width, width),
            "attn.proj": matrix(width, width),
            "norm_2": torch.ones(width),
            "mlp.fc_1": matrix(hidden, width),
            "mlp.fc_2": matrix(hidden, width),
            "mlp.proj": matrix(width, hidden),
        }
        weights |= {f"transformer.h.{layer}.{name}.weight": w for name, w in block.items()}
    torch.save(weights, folder / "lit_model.pth")


def litgpt(source: Path, rng: np.random.Generator) -> None:
    """Write a checkpoint, its tokenizer, and instructions of varying length."""
    folder = source / "checkpoints/tiny"
    write_llama(folder, rng)

    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    words = [f"w{index}" for index in range(VOCABULARY - len(special))]
    ids = {word: index for index, word in enumerate([*special.values(), *words])}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token=special["unk_token"]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(
        folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **special}
    )

    def sentence(shortest: int, longest: int) -> str:
        length = int(rng.integers(shortest, longest + 1))
        return " ".join(words[token] for token in draw_tokens(rng, length, len(words)))

    for split, count in (("train", 4096), ("val", 16)):
        rows = [{"instruction": sentence(4, 24), "output": sentence(8, 96)} for _ in range(count)]
        write_json(source / f"tiny-data/{split}.json", rows)


def torchvision(source: Path, rng: np.random.Generator) -> None:
    """Write two ImageFolders: a long one, and one of only a few batches."""
    for name, per_class in (("tiny-data", 640), ("few-data", 8)):
        folder = source / "references/classification" / name
        for label in range(10):
            seed = int(rng.integers(2**32))
            for split, count in (("train", per_class), ("val", 4)):
                # The same seed gives a class the same colour in both splits.
                write_images(folder / split / f"c{label}", np.random.default_rng(seed), count, 40)


def diffusers(source: Path, rng: np.random.Generator) -> None:
    """Write a UNet's configuration, a long image folder, and a short one."""
    folder = source / "examples/unconditional_image_generation"
    config = {
        "_class_name": "UNet2DModel",
        "sample_size": 16,
        "in_channels": 3,
        "out_channels": 3,
        "layers_per_block": 1,
        "block_out_channels": [32, 64],
        "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
        "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
    }
    write_json(folder / "tiny-unet/config.json", config)
    write_images(folder / "tiny-data", rng, 2560, 16)
    write_images(folder / "few-data", rng, 32, 16)


def nanogpt(source: Path, rng: np.random.Generator) -> None:
    """Write both splits' tokens, and the size of their vocabulary."""
    folder = source / "data/tiny"
    write_tokens(folder / "train.bin", rng, 500_000)
    write_tokens(folder / "val.bin", rng, 20_000)
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": VOCABULARY}, protocol=4))


def llama2c(source: Path, rng: np.random.Generator) -> None:
    """Write shards of tokens, of which the program validates on the first."""
    for shard in range(3):
        write_tokens(source / f"data/tok{VOCABULARY}/data{shard:02}.bin", rng, 250_000)


PROGRAMS: dict[str, Callable[[Path, np.random.Generator], None]] = {
    "mingpt": mingpt,
    "litgpt": litgpt,
    "torchvision": torchvision,
    "diffusers": diffusers,
    "nanogpt": nanogpt,
    "llama2c": llama2c,
}


def main() -> None:
    """Write every program's inputs."""
    parser = argparse.ArgumentParser(description="Generate the benchmark programs' inputs.")
    parser.add_argument("root", type=Path, help="the folder that holds NAME/src")
    root: Path = parser.parse_args().root
    if missing := [name for name in PROGRAMS if not (root / name / "src").is_dir()]:
        parser.error(f"{root} has no NAME/src for: {', '.join(missing)}")
    for name, generate in PROGRAMS.items():
        generate(root / name / "src", np.random.default_rng(0))


if __name__ == "__main__":
    main()
