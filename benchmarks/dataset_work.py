"""The per-element functions that aiorun and its peers are all given, and their inputs."""

import asyncio
import io
import random
import re
import string
import zlib

import numpy as np

WORD = re.compile(r"[a-z]+")
LATENCY = 0.02


def double(x):
    return 2 * x


def keep(x):
    return x % 3 != 0


def standardize(row):
    return (row - row.mean()) / row.std()


def featurize(text):
    """Count hashed words and pairs of words, in plain Python."""
    counts = [0] * 256
    previous = ""
    for word in WORD.findall(text.lower()):
        counts[zlib.crc32(word.encode()) % 256] += 1
        counts[zlib.crc32(f"{previous} {word}".encode()) % 256] += 1
        previous = word
    return np.array(counts, np.float32)


def featurize_all(texts):
    return np.array([featurize(text) for text in texts])


def decode(jpeg):
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(jpeg)).resize((224, 224), Image.Resampling.BILINEAR))


async def fetch(x):
    await asyncio.sleep(LATENCY)
    return x


def make_rows(count):
    return np.random.default_rng(0).standard_normal((count, 64), np.float32)


def make_texts(count):
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_letters, k=rng.randint(2, 9))) for _ in range(5000)]
    return [" ".join(rng.choices(words, k=120)) for _ in range(count)]


def make_jpegs(count):
    from PIL import Image

    rng, files = np.random.default_rng(0), []
    for _ in range(8):
        coarse = Image.fromarray(rng.integers(0, 256, (48, 64, 3), np.uint8))
        coarse.resize((512, 384), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    return [files[index % len(files)] for index in range(count)]
