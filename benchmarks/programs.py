"""Ordinary NumPy programs in their textbook forms."""

import math

import numpy as np


def normal_cdf(d):
    """Abramowitz and Stegun's polynomial, 26.2.17."""
    k = 1.0 / (1.0 + 0.2316419 * np.abs(d))
    series = k * (
        0.31938153 + k * (-0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429)))
    )
    tail = np.exp(-0.5 * d * d) / math.sqrt(2 * math.pi) * series
    return np.where(d > 0, 1.0 - tail, tail)


def black_scholes(spot, strike, years, rate=0.02, volatility=0.3):
    spread = volatility * np.sqrt(years)
    d1 = (np.log(spot / strike) + (rate + 0.5 * volatility**2) * years) / spread
    d2 = d1 - spread
    discounted = strike * np.exp(-rate * years)
    call = spot * normal_cdf(d1) - discounted * normal_cdf(d2)
    return call, call - spot + discounted


def haversine(lat1, lon1, lat2, lon2):
    lat1, lon1, lat2, lon2 = map(np.radians, (lat1, lon1, lat2, lon2))
    a = (
        np.sin((lat2 - lat1) / 2) ** 2
        + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    )
    return 2 * 6371.0 * np.arcsin(np.sqrt(a))


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    e /= e.sum(axis=-1, keepdims=True)
    return e


def layer_norm(x, gain, bias):
    mean = x.mean(axis=-1, keepdims=True)
    variance = x.var(axis=-1, keepdims=True)
    return gain * (x - mean) / np.sqrt(variance + 1e-5) + bias


def kmeans_step(points, centres):
    distances = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2)
    labels = distances.argmin(axis=1)
    return np.stack([points[labels == k].mean(axis=0) for k in range(len(centres))]), labels


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def transformer_block(x, weights, heads=4):
    length, width = x.shape
    q, k, v = np.split(layer_norm(x, *weights["norm1"]) @ weights["qkv"], 3, axis=-1)
    q, k, v = (part.reshape(length, heads, -1).transpose(1, 0, 2) for part in (q, k, v))
    attention = softmax(q @ k.transpose(0, 2, 1) / math.sqrt(q.shape[-1]))
    x = x + (attention @ v).transpose(1, 0, 2).reshape(length, width) @ weights["out"]
    return x + gelu(layer_norm(x, *weights["norm2"]) @ weights["up"]) @ weights["down"]


def heat_step(u, alpha=0.1):
    new = u.copy()
    new[1:-1, 1:-1] += alpha * (
        u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
    )
    return new


def adam_step(weights, gradient, m, v, step=1):
    m = 0.9 * m + 0.1 * gradient
    v = 0.999 * v + 0.001 * gradient**2
    change = (m / (1 - 0.9**step)) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
    return weights - 1e-3 * change, m, v


def cross_entropy(logits, targets):
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_probabilities = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return -(targets * log_probabilities).sum(axis=1).mean()


def with_inputs(n):
    """Yield each program with arguments that make it work on about `n` numbers."""
    rng = np.random.default_rng(0)
    side = math.isqrt(n)

    def floats(*shape, scale=1.0):
        return rng.standard_normal(shape, np.float32) * scale

    yield black_scholes, (rng.uniform(5, 30, n), rng.uniform(1, 100, n), rng.uniform(0.25, 10, n))
    yield haversine, tuple(rng.uniform(-80, 80, n) for _ in range(4))
    yield softmax, (floats(side, side),)
    yield layer_norm, (floats(side, side), floats(side), floats(side))
    points = floats(max(n // 64, 8), 8)
    yield kmeans_step, (points, points[:8].copy())
    width = max(side // 16, 1) * 4
    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    weights = {k: floats(a * width, b * width, scale=width**-0.5) for k, (a, b) in shapes.items()}
    weights |= {name: (floats(width), floats(width)) for name in ("norm1", "norm2")}
    yield transformer_block, (floats(side // 2, width), weights)
    yield heat_step, (rng.random((side, side)),)
    yield adam_step, (floats(n), floats(n), floats(n), floats(n) ** 2)
    yield cross_entropy, (floats(n // 64, 64), softmax(floats(n // 64, 64)))
