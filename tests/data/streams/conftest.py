"""Fixtures for streamed data, chunking, and comparison with in-memory fits."""

import itertools

import numpy as np
import pandas as pd
import pytest

STREAM_TOLERANCE = 1e-9


class CountingSource:
    """A stream source over `frames` that counts its passes."""

    def __init__(self, frames):
        self.frames = frames
        self.passes = 0

    def __call__(self):
        self.passes += 1
        return iter(self.frames)


@pytest.fixture(scope="session")
def rows():
    """Return data with missing `z` and `h`, zeros in `w`, and level 'a' of `g` last."""
    rng, n = np.random.default_rng(6), 240
    data = pd.DataFrame(
        {
            "x": rng.uniform(1, 5, n),
            "z": np.where(rng.random(n) < 0.1, np.nan, rng.normal(size=n)),
            "k": rng.integers(8, 12, n),
            "g": [*rng.choice(["b", "C", "d"], n - 8), *"a" * 8],
            "h": rng.choice(np.array(["u", "v", None]), n, p=[0.45, 0.45, 0.1]),
            "size": pd.Categorical(rng.choice(list("SML"), n), list("SMLX"), ordered=True),
            "flag": rng.random(n) < 0.5,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 900, n), "D"),
            "w": rng.integers(0, 5, n) / 2,
            "firm": rng.integers(0, 60, n),
            "town": [f"t{k}" for k in rng.integers(0, 50, n)],
        }
    )
    return data.assign(y=data.x + (data.g == "b") + rng.normal(size=n))


@pytest.fixture(scope="session")
def chunked():
    """Return a function that splits `data` into chunks at the row indices `cuts`."""

    def split_rows(data, cuts=(1, 50, 50, 130, 232)):
        edges = [0, *sorted(cuts), len(data)]
        return CountingSource([data.iloc[start:stop] for start, stop in itertools.pairwise(edges)])

    return split_rows


@pytest.fixture(scope="session")
def assert_same():
    def assert_same_fit(model, expected):
        assert (model.levels, model.dropped) == (expected.levels, expected.dropped)
        tolerances = {"rtol": STREAM_TOLERANCE, "atol": STREAM_TOLERANCE * expected.bse.min()}
        pd.testing.assert_frame_equal(model.tidy(), expected.tidy(), **tolerances)
        pd.testing.assert_frame_equal(model.glance(), expected.glance(), **tolerances)

    return assert_same_fit
