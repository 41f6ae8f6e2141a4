"""Multiply two matrices in 32 bits, and measure how many bits agree with the product in 64."""

import os

import numpy as np

left, right = np.random.default_rng(0).normal(size=(2, 256, 256))
exact = left @ right
if bits := os.environ.get("MATMUL_INPUT_BITS"):  # An image may trade precision for speed, as TF32 does.
    fractions, exponents = np.frexp(left)
    left = np.ldexp(np.round(np.ldexp(fractions, int(bits))), exponents - int(bits))
error = left.astype(np.float32) @ right.astype(np.float32) - exact
print(f"precise_bits={-np.log2(np.linalg.norm(error) / np.linalg.norm(exact)):.2f}")
