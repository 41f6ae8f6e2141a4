"""The model's side of a transform job or an endpoint: a row of pixels in, a digit out. The container does the I/O."""

from pathlib import Path

import numpy as np


def model_fn(model_dir: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each layer's weights and biases, as train.py saved them."""
    arrays = list(np.load(Path(model_dir) / "model.npz").values())
    return list(zip(arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :], strict=True))


def predict_fn(rows: np.ndarray, layers: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    scores = np.atleast_2d(rows) / 16
    for weights, biases in layers:
        scores = np.maximum(scores, 0) @ weights + biases
    return scores.argmax(axis=1)
