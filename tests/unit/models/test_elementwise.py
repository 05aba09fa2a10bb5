import numpy as np

from swingstream.models.core.elementwise import MAX_EXPONENT, apply_exp, apply_signed_log

VALUES = (np.random.default_rng(0).standard_cauchy(10_000) ** 3).astype(np.float32)


def test_exp_equals_numpy_within_clip_range():
    actual = VALUES.copy()
    apply_exp(actual)
    np.testing.assert_allclose(actual, np.exp(VALUES.clip(-MAX_EXPONENT, MAX_EXPONENT)), rtol=5e-6)


def test_signed_log_equals_numpy_and_propagates_non_finite_values():
    actual = np.append(VALUES, np.float32([0, np.inf, np.nan]))
    apply_signed_log(actual)
    np.testing.assert_allclose(
        actual, [*np.sign(VALUES) * np.log1p(abs(VALUES)), 0, np.nan, np.nan], rtol=1e-6, atol=2e-7
    )
