"""Every field of a saved record has a file key, so that a new field cannot be lost silently."""

import re
from dataclasses import fields, replace

import numpy as np
import pytest

from olsformula.design.model_spec import FitOptions
from olsformula.design.sample import RowCounts
from olsformula.diagnostics.residual_statistics import ResidualStatistics
from olsformula.estimation.covariance_interface import COVARIANCE_ESTIMATORS
from olsformula.estimation.estimates import FTest
from olsformula.exceptions import FitWarning
from olsformula.serialization import schema


def test_options_round_trip_every_field():
    options = FitOptions(**{field.name: {field.name: "sum"} for field in fields(FitOptions)})
    assert schema.decode_options(schema.encode_options(options), options.env) == options


@pytest.mark.parametrize("name", COVARIANCE_ESTIMATORS)
def test_covariance_round_trips_every_field(name):
    estimator = COVARIANCE_ESTIMATORS[name]
    values = {field.name: np.full((1, 1), k) for k, field in enumerate(fields(estimator))}
    expected = replace(estimator(**values), name=name, fit_warnings=(FitWarning("message"),))
    actual = schema.decode_covariance(schema.encode_covariance(expected), 1, 1)
    assert type(actual) is estimator
    for field_name in values:  # compare the digits, since decoding may reshape or wrap an array
        actual_digits = re.findall(r"\d+", str(getattr(actual, field_name)))
        expected_digits = re.findall(r"\d+", str(getattr(expected, field_name)))
        assert actual_digits == expected_digits, field_name
    assert actual.fit_warnings == expected.fit_warnings


@pytest.mark.parametrize(
    ("record_type", "encode", "decode"),
    [
        (RowCounts, schema.encode_counts, schema.decode_counts),
        (ResidualStatistics, schema.encode_residual_statistics, schema.decode_residual_statistics),
        (FTest, schema.encode_f_test, schema.decode_f_test),
    ],
)
def test_named_tuple_round_trips_every_field(record_type, encode, decode):
    expected = record_type(*range(1, len(record_type._fields) + 1))
    if record_type is RowCounts:
        expected = expected._replace(dropped_counts={"x": 2})
    assert decode(encode(expected)) == expected
