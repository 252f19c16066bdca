"""A source's shuffle, and the hash of its sizes. Both are part of the mixture's stored format, and never change.

The shuffle is a Feistel network with cycle walking: a permutation that is computed at any position, and never stored.
"""

import hashlib

import numpy as np

from evenbatch._support.kernels import helper, in_place_kernel
from evenbatch._support.types import Floats, Ints

_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 6
_LEAST_BITS = 6  # A narrower network reaches too few of the permutations.


def shuffled(seed: int, name: str, samples: int, positions: Ints) -> Ints:
    """The sample at each position of a source's passes, laid end to end."""
    key = hashlib.sha256(f"{seed}:{name}".encode(errors="surrogatepass")).digest()[:8]
    indices, bits = np.empty(len(positions), np.int64), max((samples - 1).bit_length(), _LEAST_BITS)
    _permute(positions, np.uint64(int.from_bytes(key, "little")), np.uint64(samples), np.uint64(bits), indices)
    return indices


@helper
def _mixed(bits: np.uint64) -> np.uint64:
    """SplitMix64's output function."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@in_place_kernel
def _permute(positions: Ints, key: np.uint64, samples: np.uint64, bits: np.uint64, indices: Ints) -> None:
    one = np.uint64(1)
    low_bits = bits >> one
    low_mask, high_mask = (one << low_bits) - one, (one << (bits - low_bits)) - one
    for place in range(len(positions)):
        number, index = np.uint64(positions[place]) // samples, np.uint64(positions[place]) % samples
        pass_key = _mixed(key + number * _GAMMA)
        while True:
            high, low, round_key = index >> low_bits, index & low_mask, pass_key
            for _ in range(_ROUNDS // 2):
                high ^= _mixed(round_key + low) & high_mask
                low ^= _mixed(round_key + _GAMMA + high) & low_mask
                round_key += _GAMMA + _GAMMA
            index = (high << low_bits) | low
            if index < samples:
                break
        indices[place] = index


def hash_of(values: Floats, start: int) -> int:
    """A hash of values from place `start` on. The hashes of an array's parts add up to its own, modulo 2⁶⁴."""
    return int(_hash(np.ascontiguousarray(values, np.float64).ravel().view(np.uint64), np.uint64(start)))


@in_place_kernel
def _hash(bits: Ints, start: np.uint64) -> np.uint64:
    total = np.uint64(0)
    for place in range(len(bits)):
        total += _mixed(_mixed(bits[place]) + (start + np.uint64(place)) * _GAMMA)
    return total
