"""Train a small PyTorch model on image files, stop it halfway, and resume to the same loss.

    python examples/train.py [FOLDER] [--device cuda]

FOLDER has a subfolder of images for each class. Without one, some shapes are drawn to train on.
It needs PyTorch and Pillow.
"""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

from aiorun import Dataset

SIDE = 24
MARGIN = 4


def load(sample):
    path, label = sample
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB").resize((SIDE + MARGIN, SIDE + MARGIN))), label


def augment(sample, rng):
    pixels, label = sample
    top, left = rng.integers(MARGIN + 1, size=2)
    crop = pixels[top : top + SIDE, left : left + SIDE]
    if rng.random() < 0.5:
        crop = crop[:, ::-1]
    return crop.transpose(2, 0, 1).astype(np.float32) / 255, label


def batches_of(samples, device):
    return (
        Dataset.from_iterable(samples)
        .shuffle(seed=0)
        .map(load, pure=True)
        .random_map(augment, seed=0)
        .repeat()
        .batch(32)
        .prefetch_to_device(device)
    )


def train(samples, device, steps, checkpoint):
    """Train up to step `steps`, from `checkpoint` if it exists, and return these steps' losses."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 5 * 5, 1 + max(label for _, label in samples)),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    with batches_of(samples, device).iterator() as batches:
        parts = {"model": model, "optimizer": optimizer, "data": batches}
        done = 0
        if checkpoint.exists():
            saved = torch.load(checkpoint, map_location="cpu")
            done = saved["step"]
            for name, part in parts.items():
                part.load_state_dict(saved[name])

        losses = []
        for _ in range(done, steps):
            images, labels = next(batches)
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())

        states = {name: part.state_dict() for name, part in parts.items()}
        torch.save({"step": steps, **states}, checkpoint)
    return losses


def draw_shapes(folder):
    rng = np.random.default_rng(0)
    for shape in ("ellipse", "line", "rectangle"):
        (folder / shape).mkdir()
        for number in range(100):
            image = Image.new("RGB", (48, 48))
            box = [*rng.integers(4, 14, 2).tolist(), *rng.integers(34, 44, 2).tolist()]
            colour = tuple(rng.integers(96, 256, 3).tolist())
            getattr(ImageDraw.Draw(image), shape)(box, fill=colour, width=4)
            image.save(folder / shape / f"{number}.png")
    return folder


def find_samples(folder):
    """Return a (path, label) pair for each image."""
    suffixes = Image.registered_extensions()
    paths = sorted(path for path in folder.glob("*/[!.]*") if path.suffix.lower() in suffixes)
    labels = {name: label for label, name in enumerate(sorted({path.parent for path in paths}))}
    return [(str(path), labels[path.parent]) for path in paths]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2, to stop halfway")
    torch.backends.cudnn.deterministic = True
    torch.set_num_threads(1)  # on so small a model, more would only spin and starve the loading

    with tempfile.TemporaryDirectory() as name:
        scratch, steps = Path(name), options.steps
        samples = find_samples(options.folder or draw_shapes(scratch))
        if not samples:
            sys.exit(f"found no images: expected files such as {options.folder}/cats/1.jpg")
        whole = train(samples, options.device, steps, scratch / "whole.pt")
        before = train(samples, options.device, steps // 2, scratch / "halves.pt")
        after = train(samples, options.device, steps, scratch / "halves.pt")

    print(f"{len(samples)} images, {steps} steps")
    print(f"In one run:          loss {whole[0]:.6f} to {whole[-1]:.6f}")
    print(f"Stopped and resumed: loss {before[0]:.6f} to {after[-1]:.6f}")
    if before + after != whole:
        sys.exit("The losses differ.")
    print("Every step had the same loss.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the scratch folder goes
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
