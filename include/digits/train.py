"""Learn handwritten digits from tar shards, by SageMaker's script-mode conventions. It needs only NumPy.

Like a job whose data does not fit in memory, it takes the records in the order of the shards. On shards
packed class by class it forgets the early digits, which is why the pipeline shuffles them first.
"""

from __future__ import annotations

import argparse
import os
import tarfile
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

CLASSES = 10
PIXELS = 64
BATCH = 16
MIN_RECALL = 0.7


def read_shards(folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the records' numbers, images and labels. A record is ``<number>.pixels`` and ``<number>.cls``."""
    records: dict[int, dict[str, bytes]] = {}
    for path in sorted(folder.rglob("*.tar")):
        with tarfile.open(path) as shard:
            for member in filter(tarfile.TarInfo.isfile, shard):
                number, _, part = Path(member.name).name.partition(".")
                records.setdefault(int(number), {})[part] = shard.extractfile(member).read()
    if not records:
        raise SystemExit(f"There are no records in {folder}")
    images = np.array([list(record["pixels"]) for record in records.values()]) / 16
    return np.array(list(records)), images, np.array([int(record["cls"]) for record in records.values()])


class Network:
    """Softmax regression, with one hidden layer if ``hidden`` is not 0."""

    def __init__(self, hidden: int, random: np.random.Generator) -> None:
        sizes = [PIXELS, hidden, CLASSES] if hidden else [PIXELS, CLASSES]
        self.weights = [random.normal(0, inputs**-0.5, (inputs, outputs)) for inputs, outputs in pairwise(sizes)]
        self.biases = [np.zeros(outputs) for outputs in sizes[1:]]

    def forward(self, images: np.ndarray) -> list[np.ndarray]:
        """Return each layer's input, and last the probability of each class."""
        layers = [images]
        for weights, biases in zip(self.weights[:-1], self.biases[:-1], strict=True):
            layers.append(np.maximum(layers[-1] @ weights + biases, 0))
        scores = layers[-1] @ self.weights[-1] + self.biases[-1]
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return [*layers, odds / odds.sum(axis=1, keepdims=True)]

    def learn(self, images: np.ndarray, labels: np.ndarray, rate: float) -> None:
        *layers, probabilities = self.forward(images)
        error = (probabilities - np.eye(CLASSES)[labels]) / len(labels)
        for layer, weights, biases in reversed(list(zip(layers, self.weights, self.biases, strict=True))):
            earlier_error = (error @ weights.T) * (layer > 0)
            weights -= rate * layer.T @ error
            biases -= rate * error.sum(axis=0)
            error = earlier_error


def write_junit(path: Path, guesses: np.ndarray, labels: np.ndarray) -> None:
    suite = ElementTree.Element("testsuite", name="digits")
    for digit in np.unique(labels):
        case = ElementTree.SubElement(suite, "testcase", classname="recall", name=f"recognises {digit}")
        if (recall := np.mean(guesses[labels == digit] == digit)) < MIN_RECALL:
            ElementTree.SubElement(case, "failure", message=f"recall is {recall:.2f}, below {MIN_RECALL}")
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree.ElementTree(suite).write(path, encoding="utf-8", xml_declaration=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--hidden", type=int, default=0)
    parser.add_argument("--rate", type=float, default=0.2)
    parser.add_argument("--shuffle", type=lambda text: text.lower() == "true", default=False)
    args = parser.parse_args()

    numbers, images, labels = read_shards(Path(os.environ["SM_CHANNEL_TRAIN"]))
    held_out = numbers % 5 == 0
    order = np.flatnonzero(~held_out)
    print(f"Training on {len(order)} records, testing on {held_out.sum()}")
    random = np.random.default_rng(0)
    network = Network(args.hidden, random)
    for epoch in range(1, args.epochs + 1):
        if args.shuffle:
            random.shuffle(order)
        for start in range(0, len(order), BATCH):
            batch = order[start : start + BATCH]
            network.learn(images[batch], labels[batch], args.rate)
        probabilities = network.forward(images[held_out])[-1]
        guesses, truth = probabilities.argmax(axis=1), labels[held_out]
        loss = -np.log(probabilities[np.arange(len(truth)), truth] + 1e-12).mean()
        print(f"epoch {epoch}: loss={loss:.4f} accuracy={np.mean(guesses == truth):.4f}", flush=True)

    np.savez(Path(os.environ["SM_MODEL_DIR"]) / "model.npz", *network.weights, *network.biases)
    write_junit(Path(os.environ["SM_OUTPUT_DATA_DIR"]) / "junit.xml", guesses, truth)


if __name__ == "__main__":
    main()
