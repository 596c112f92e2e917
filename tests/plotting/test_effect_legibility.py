"""The effect plot's title and level labels are whole, inside the figure and apart."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import olsformula as ols

NAMES = [f"predictor_number_{k}" for k in range(12)]
DATA = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 13)), columns=["y", *NAMES])


def test_effect_title_wraps_between_words():
    ax = ols.fit("y ~ .", DATA).plot_effect(NAMES[0])
    ax.figure.draw_without_rendering()
    title = ax.get_title(loc="left")
    assert "\N{HORIZONTAL ELLIPSIS}" not in title
    assert {word for word in title.split() if "pred" in word} <= set(NAMES)
    assert ax.get_tightbbox().x1 <= ax.figure.bbox.x1


@pytest.mark.parametrize("level_count", [20, 26, 51])
def test_effect_plot_labels_every_level(level_count):
    levels = [f"level {k:02}" for k in range(level_count)]
    ax = ols.fit("y ~ g", DATA.assign(g=np.resize(levels, len(DATA)))).plot_effect("g")
    ax.figure.draw_without_rendering()
    labels = ax.get_xticklabels()
    assert [label.get_text() for label in labels] == levels
    if labels[0].get_rotation() == 90:
        boxes = [label.get_window_extent() for label in labels]
        assert all(left.x1 <= right.x0 + 1 for left, right in pairwise(boxes))
