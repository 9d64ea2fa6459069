"""Random numbers as a hash of where they are used, so every backend, thread and process draws the same.

The functions work on any unsigned 32-bit type with `^`, `>>`, `+` and `*` that wraps around: NumPy arrays,
or the symbolic values that a backend generates code from. What they give is part of the snapshot format.
"""

import hashlib
from typing import Any

UNIFORM_BITS = 24  # all that a float32 holds


def key_of(*parts: object) -> int:
    """A 32-bit key for a seed and some names."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "little")


def mix(bits: Any) -> Any:
    """A permutation of the 32-bit numbers in which each input bit flips half of the output bits."""
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


def uniform_bits(key: int, iteration: Any, row: Any, element: Any) -> Any:
    """A whole number below 2**UNIFORM_BITS. `element` counts within the row in C order; without rows, `row` is 0."""
    stream = mix(mix(mix(iteration) ^ key) + row)
    return mix(mix(element ^ stream) + stream) >> (32 - UNIFORM_BITS)
