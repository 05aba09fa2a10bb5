"""Exponentials and logarithms of float32 arrays. Unlike calls to the C library, these polynomials are vectorised."""

import math

import numpy as np

from .jit import Array, kernel

MAX_EXPONENT = np.float32(40)  # keeps the product of two exponentials within float32
_LN_2, _LOG2_E = np.float32(math.log(2)), np.float32(1 / math.log(2))
_ONE_BITS, _SQRT_HALF_BITS, _MANTISSA_BITS = 0x3F800000, 0x3F3504F3, 23
_EXP_COEFFICIENTS = tuple(np.float32(1 / math.factorial(power)) for power in range(6, -1, -1))
_ATANH_COEFFICIENTS = tuple(np.float32(2 / power) for power in (7, 5, 3, 1))


@kernel
def apply_exp(values: Array) -> None:
    """Replace each x of the flat array `values`, clipped to ±MAX_EXPONENT, with exp(x)."""
    for index in range(len(values)):
        value = min(max(values[index], -MAX_EXPONENT), MAX_EXPONENT)
        exponent = np.floor(value * _LOG2_E + np.float32(0.5))
        remainder, power_series = value - exponent * _LN_2, np.float32(0)
        for coefficient in _EXP_COEFFICIENTS:
            power_series = power_series * remainder + coefficient
        values[index] = power_series * np.int32((np.int32(exponent) << _MANTISSA_BITS) + _ONE_BITS).view(np.float32)


@kernel
def apply_signed_log(values: Array) -> None:
    """Replace each x of the flat array `values` with sign(x) · log(1 + |x|), or with NaN if x is not finite."""
    one = np.float32(1)
    for index in range(len(values)):
        value = values[index]
        bits = np.float32(one + abs(value)).view(np.int32)
        exponent = np.int32(np.int32(bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS)
        mantissa = np.int32(bits - (exponent << _MANTISSA_BITS)).view(np.float32)  # between √½ and √2
        ratio, power_series = (mantissa - one) / (mantissa + one), np.float32(0)
        for coefficient in _ATANH_COEFFICIENTS:
            power_series = power_series * ratio * ratio + coefficient
        logarithm = ratio * power_series + np.float32(exponent) * _LN_2
        values[index] = np.copysign(logarithm, value) + value * np.float32(0)
