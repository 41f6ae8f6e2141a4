"""Fit a line by gradient descent. A test's script takes its hyperparameters as arguments, and prints its metrics."""

import argparse

POINTS = [(x / 10, 3 * x / 10 + 1) for x in range(-10, 11)]
LEARNING_RATE = 0.1


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    slope = offset = 0.0
    for step in range(1, steps + 1):
        errors = [(x, slope * x + offset - y) for x, y in POINTS]
        slope -= LEARNING_RATE * sum(x * error for x, error in errors) / len(errors)
        offset -= LEARNING_RATE * sum(error for _, error in errors) / len(errors)
        if step % 50 == 0 or step == steps:
            print(f"step {step} loss={sum(error**2 for _, error in errors) / len(errors):.6f}")


if __name__ == "__main__":
    main()
