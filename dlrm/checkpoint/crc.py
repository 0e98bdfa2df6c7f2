"""Joins CRC-32s, as zlib's `crc32_combine` does, which Python lacks before 3.15."""

import functools

_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31
"""Polynomials are reflected: the highest bit is the constant term."""


def combine(first: int, second: int, second_size: int) -> int:
    """The checksum of two runs of bytes end to end."""
    return _multiply(first, _x_to_the(8 * second_size)) ^ second


@functools.cache
def _x_to_the(power: int) -> int:
    if power < 32:
        return _ONE >> power
    return _multiply(_x_to_the(power // 2), _x_to_the(power - power // 2))


def _multiply(left: int, right: int) -> int:
    product = 0
    for power in range(32):
        if left & _ONE >> power:
            product ^= right
        right = right >> 1 ^ _POLYNOMIAL * (right & 1)
    return product
