"""Multithreaded Householder QR."""

import numpy as np
import pytest

from olsformula.linalg.qr import compute_r_factor

TOLERANCE = 1e-11


@pytest.mark.parametrize(
    "shape", [(400_000, 3), (30_000, 40), (5_000, 400), (500, 481), (97, 800), (1, 400)], ids=str
)
def test_blocked_qr_matches_numpy(shape):
    rows = np.random.default_rng(0).normal(size=shape)
    expected, r = np.linalg.qr(rows, mode="r"), compute_r_factor(rows)
    signs = np.sign(r.diagonal()[: len(expected)] * expected.diagonal())[:, None]
    np.testing.assert_allclose(r[: len(expected)] * signs, expected, rtol=TOLERANCE, atol=TOLERANCE)
    assert not r[len(expected) :].any()
