"""64-bit hashes of rows and cells. Model files store them, so their values must never change."""

import numpy as np
from numba import uint64

from gpu_birch.kernels.compile import cpu_kernel

MISSING_HASH = np.uint64(1 << 63)  # The hash of a null or an empty string. It adds nothing to a row hash.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MAX_DIGITS = 18  # Every integer of this length fits in int64.


@cpu_kernel
def hash_matrix_rows(bits: np.ndarray, multipliers: np.ndarray, hashes: np.ndarray) -> None:
    """Write to `hashes` (n,) uint64 a multilinear hash of each row of `bits` (n, d) uint32."""
    for row in range(bits.shape[0]):
        total = uint64(0)
        for column in range(bits.shape[1]):
            total += uint64(bits[row, column]) * multipliers[column]
        hashes[row] = total ^ (total >> uint64(29))


@cpu_kernel
def hash_coded_rows(codes: np.ndarray, bits: np.ndarray, multipliers: np.ndarray, hashes: np.ndarray) -> None:
    """Write to `hashes` the `hash_matrix_rows` of `bits[codes]`, for `codes` (n, d) uint8 or uint16."""
    for row in range(codes.shape[0]):
        total = uint64(0)
        for column in range(codes.shape[1]):
            total += uint64(bits[codes[row, column]]) * multipliers[column]
        hashes[row] = total ^ (total >> uint64(29))


@cpu_kernel
def add_mixed_hashes(values: np.ndarray, seed: np.uint64, totals: np.ndarray) -> None:
    """Add a uniformly distributed hash of each of `values` (n,) uint64 to `totals` (n,) uint64."""
    for row in range(len(values)):
        if values[row] != MISSING_HASH:
            totals[row] += _mix_bits(_mix_bits(values[row] + seed))


@cpu_kernel
def hash_strings(offsets: np.ndarray, data: np.ndarray, max_length: int, hashes: np.ndarray) -> None:
    """Write to `hashes` (n,) uint64 a hash of each range of `data` (uint8) between `offsets` (n + 1,) int64.

    A decimal integer hashes to its value, so an id has the same hash in CSV and in Parquet. A string of more
    than `max_length` bytes counts as missing.
    """
    for row in range(len(hashes)):
        start, stop = uint64(offsets[row]), uint64(offsets[row + 1])
        if start == stop or stop - start > uint64(max_length):
            hashes[row] = MISSING_HASH
            continue
        value, index = uint64(0), start
        if stop - start <= uint64(_MAX_DIGITS):
            while index < stop and 48 <= data[index] <= 57:
                value = value * uint64(10) + uint64(data[index] - 48)
                index += uint64(1)
        if index < stop:
            value, index = stop - start, start
            while index + uint64(8) <= stop:
                word = uint64(0)
                for byte in range(8):
                    word |= uint64(data[index + uint64(byte)]) << uint64(8 * byte)
                value = _mix_bits(value ^ word)
                index += uint64(8)
            word = uint64(0)
            while index < stop:
                word = (word << uint64(8)) | uint64(data[index])
                index += uint64(1)
            value = _mix_bits(_mix_bits(value) ^ word)
        hashes[row] = value


@cpu_kernel
def _mix_bits(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> uint64(32))) * _MULTIPLIER
    return value ^ (value >> uint64(29))
