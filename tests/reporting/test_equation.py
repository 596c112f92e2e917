"""`format_equation` writes the fitted equation."""

import pandas as pd
import pytest

import olsformula as ols

pytestmark = pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")


@pytest.fixture
def data():
    frame = pd.DataFrame({"x": [1.0, 2, 4, 3, 7, 9], "g": list("aaabbb"), "z": [1, 0, 0, 1, 1, 5]})
    return frame.assign(y=-2 + 0.5 * frame.x - 3 * (frame.g == "b"))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("y ~ x + g", "y = -2.0 + 0.50 * x - 3.0 * g[T.b]"),
        ("y ~ x + I(2 * x) + g", "y = -2.0 + 0.50 * x - 3.0 * g[T.b]"),
        ("y ~ 0 + x + g", "y = 0.50 * x - 2.0 * g[a] - 5.0 * g[b]"),
        ("y ~ x | g", "y = 0.50 * x + effect(g)"),
        ("I(y + z) ~ x + offset(z) | g", "I(y + z) = 0.50 * x + effect(g) + offset(z)"),
        ("y ~ 0", "y = 0"),
    ],
)
def test_text_has_the_exact_coefficients(data, formula, expected):
    assert ols.fit(formula, data).format_equation(digits=2) == expected


def test_loaded_model_keeps_its_offset(data, tmp_path):
    ols.fit("y ~ x", data, offset="z").save(tmp_path / "model.json")
    assert ols.load(tmp_path / "model.json").format_equation().endswith(" * x + offset(z)")


def test_latex_is_rendered_in_a_notebook(data):
    equation = ols.fit("y ~ x + g", data.assign(x=data.x * 1e9)).format_equation("latex", digits=2)
    assert equation == (
        r"\widehat{\mathrm{y}} = -2.0 + 5.0{\times}10^{-10} \cdot \mathrm{x}"
        r" - 3.0 \cdot \mathrm{g}_{\mathrm{b}}"
    )
    assert equation._repr_latex_() == f"$${equation}$$"


def test_latex_escapes_names(data):
    equation = ols.fit("y ~ .", {"y": data.y, r"\x_{$%": data.x}).format_equation("latex")
    assert equation.endswith(r"\mathrm{{\backslash}x\_\{\$\%}")


def test_long_latex_is_wrapped(data):
    lines = ols.fit("y ~ x * g + z", data).format_equation("latex").splitlines()
    assert [lines[0], lines[2][:6], lines[3]] == [r"\begin{aligned}", r"&\quad", r"\end{aligned}"]


def test_unknown_style_is_refused(data):
    with pytest.raises(ols.OlsFormulaError, match="'text' or 'latex'; got 'html'"):
        ols.fit("y ~ x", data).format_equation("html")
