"""Public functions document their parameters and results, with a working example."""

import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import olsformula as ols
from olsformula.sklearn import FormulaRegressor

MODEL = ols.fit("body_mass_g ~ flipper_length_mm + species", ols.datasets.penguins())
RESULTS = [
    MODEL.summary(),
    MODEL.diagnose(),
    MODEL.emmeans("species"),
    MODEL.anova(),
    MODEL.boxcox(),
]
CLASSES = [ols.LinearModel, ols.Models, FormulaRegressor, *map(type, RESULTS)]
CANDIDATES = [
    *(getattr(module, name) for module in (ols, ols.datasets) for name in module.__all__),
    *(member for owner in CLASSES for name, member in inspect.getmembers(owner) if name[0] != "_"),
]
PUBLIC = {
    member.__qualname__: member
    for member in CANDIDATES
    if inspect.isfunction(member) and member.__module__.startswith("olsformula")
}
# Classes and attributes need no example, but any that they have is run too.
OTHERS = [*CLASSES, *(member.fget for member in CANDIDATES if isinstance(member, property))]
WITH_EXAMPLES = PUBLIC | {
    member.__qualname__: member
    for member in OTHERS
    if ">>>" in (member.__doc__ or "") and member.__module__.startswith("olsformula")
}


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_describes_parameters_and_return_value(name):
    text = inspect.getdoc(PUBLIC[name])
    section = text.partition("Parameters\n---")[2].partition("Returns\n---")[0]
    described = set(re.findall(r"\w+", " ".join(re.findall(r"^\S.*", section, re.MULTILINE))))
    if name in ("fit_each", "fit_rolling"):  # its options are those of fit
        described |= set(inspect.signature(ols.fit).parameters)
    assert set(inspect.signature(PUBLIC[name]).parameters) - described <= {"self"}
    assert "Returns\n---" in text


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_docstring_example_output_matches(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("Agg")
    names = {"ols": ols, "np": np, "pd": pd, "penguins": ols.datasets.penguins()}
    text = inspect.getdoc(WITH_EXAMPLES[name])
    test = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    assert any(example.want for example in test.examples)
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    failed = runner.run(test, out=report.append).failed
    pyplot.close("all")
    assert not failed, "".join(report)


def test_model_docstring_lists_all_members():
    listed = set(re.findall(r"`(\w+)`", ols.LinearModel.__doc__))
    assert listed == {name for name in vars(ols.LinearModel) if name[0] != "_"}


def test_api_reference_lists_all_public_names():
    page = Path(__file__).parent.parent / "docs" / "api.md"
    mentioned = set(re.findall(r"\w+", page.read_text("utf-8")))
    public = {*ols.__all__, *(name for name in dir(ols.LinearModel) if name[0] != "_")}
    public |= {name.rpartition(".")[2] for name in WITH_EXAMPLES}
    core_members = [
        member for member in PUBLIC.values() if member.__module__ != "olsformula.sklearn"
    ]
    keywords = {
        parameter.name
        for member in core_members
        for parameter in inspect.signature(member).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    assert (public | keywords) - mentioned <= {"self"}
