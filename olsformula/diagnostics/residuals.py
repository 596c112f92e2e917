"""Shared parts of the assumption tests: scaled residuals and auxiliary regressions."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from olsformula.array_types import Array, FloatArray, IntArray
from olsformula.data.columns import Basis, Column, Factor, Variable, get_missing_mask, to_numeric
from olsformula.data.dataset import ArgumentKey, ColumnKey, Dataset
from olsformula.data.temporal import TemporalArray
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import FitOptions, resolve_spec
from olsformula.estimation.options import load_extra_columns
from olsformula.estimation.pipeline import fit_model
from olsformula.estimation.result import FitResult
from olsformula.estimation.solution import SPAN_TOLERANCE
from olsformula.exceptions import DataError, FormulaError, describe_rows, format_count
from olsformula.formula.syntax import Node, quote_name
from olsformula.formula.update import update_formula
from olsformula.validation import make_argument_error


def get_response_values(frame: ModelFrame) -> FloatArray:
    """Return the response net of the offset, for the rows in use."""
    assert frame.response is not None
    values = frame.response.columns[0] if isinstance(frame.response, Basis) else frame.response
    return frame.take_used_rows(values).astype(float, copy=False)


def attach_option_column(
    fit: FitResult, frame: ModelFrame, value: Any, option: str, *, require_complete: bool = True
) -> tuple[ModelFrame, ColumnKey]:
    """Add the column for `option` to `frame`, and return the new frame and its key.

    `value` is a column name or one value per row. With `require_complete`, missing values raise.
    """
    key: ColumnKey = value.strip() if isinstance(value, str) else ArgumentKey(option)
    if isinstance(key, str):
        frame = replace(frame, data=_ensure_columns(fit, frame, [key]))
    else:
        frame = replace(frame, data=frame.data.add_argument(key, frame.pad_to_input_rows(value)))
    if require_complete and (is_missing := get_missing_mask(frame.get_column(key))).any():
        raise DataError(
            f"{key!r} is missing in {describe_rows(frame.index, is_missing)} of the fit. "
            "Fill those values, or refit without those rows."
        )
    return frame, key


def load_option_column(fit: FitResult, frame: ModelFrame, value: Any, option: str) -> Column:
    """Return the column for `option` over the rows in use. Missing values raise."""
    return ModelFrame.get_column(*attach_option_column(fit, frame, value, option))


def regress_on_terms(
    fit: FitResult, frame: ModelFrame, values: FloatArray, terms: str
) -> FitResult:
    """Regress `values`, one per row in use, on `terms` such as ``"x + log(z)"`` by OLS."""
    if not isinstance(terms, str) or "~" in (terms := terms.strip().removeprefix("~")):
        constraint = "terms such as 'x + log(z)', with no response"
        raise make_argument_error("on", constraint, terms, error_type=FormulaError)
    options = _copy_panel_options(fit, FitOptions(env=fit.spec.full_env))
    data = frame.data if frame.data.source_table is None else frame.data.reopen_source()
    required_names = resolve_spec(
        f"I(0) ~ {terms}", FitOptions(env=options.env), data, data.list_columns
    ).predictor_columns
    data, (name,) = _add_auxiliary_columns(
        _ensure_columns(fit, frame, required_names), frame, [values]
    )
    auxiliary_fit = fit_model(f"{quote_name(name)} ~ 1 + {terms}", data, options)
    for column in required_names if auxiliary_fit.counts.nobs < frame.row_count else ():
        load_option_column(fit, frame, column, "on")
    if (missing_count := frame.row_count - auxiliary_fit.counts.nobs) > 0:
        raise DataError(
            f"on={terms!r} is missing in {format_count(missing_count, 'row')} of the fit, as a lag "
            "is in its first periods. Refit without those rows."
        )
    return auxiliary_fit


def regress_on_model_terms(fit: FitResult, frame: ModelFrame, values: FloatArray) -> FitResult:
    """Regress `values`, one per row in use, on a constant and the model's terms by OLS."""
    data, (name,) = _add_auxiliary_columns(frame.data, frame, [values])
    formula = replace(fit.design.formula, offsets=())
    formula_text = update_formula(formula, f"{quote_name(name)} ~ . + 1").text
    options = FitOptions(subset=fit.spec.options.subset, env=fit.spec.env)
    return fit_model(formula_text, data, _copy_panel_options(fit, options))


def _copy_panel_options(fit: FitResult, options: FitOptions) -> FitOptions:
    """Return `options` with the `unit` and `time` of `fit`, so that lags keep their meaning."""
    return replace(options, unit=fit.spec.options.unit, time=fit.spec.options.time)


def fit_augmented_model(
    fit: FitResult, frame: ModelFrame, columns: Sequence[FloatArray], options: FitOptions
) -> tuple[FitResult, list[int]]:
    """Refit with `columns` added under `options`. Return the fit and their indices."""
    data, names = _add_auxiliary_columns(frame.data, frame, columns)
    formula_text = update_formula(
        fit.design.formula, f". ~ . + {' + '.join(map(quote_name, names))}"
    ).text
    options = replace(options, env=fit.spec.full_env)
    augmented_fit = fit_model(formula_text, data, options, fit.spec.required_variables)
    return augmented_fit, [augmented_fit.design.column_names.index(name) for name in names]


def _ensure_columns(fit: FitResult, frame: ModelFrame, names: Iterable[str]) -> Dataset:
    """Return the frame's dataset with the columns `names`, loading them if needed."""
    data, formula_columns = frame.data, fit.spec.formula_columns
    extra_names = [name for name in names if name not in formula_columns]
    if not extra_names or (data.source_table is None and all(name in data for name in extra_names)):
        return data
    return load_extra_columns(fit.spec, data, extra_names)


def _add_auxiliary_columns(
    data: Dataset, frame: ModelFrame, columns: Sequence[FloatArray]
) -> tuple[Dataset, list[str]]:
    """Add `columns` to `data`, under names too long to collide. Return both."""
    prefix = "auxiliary".ljust(max(len(str(name)) for name in data.columns), "_")
    new_columns = {
        f"{prefix}{k}": frame.scatter_to_input_rows(column) for k, column in enumerate(columns)
    }
    return replace(data, columns=data.columns | new_columns), list(new_columns)


class TestResult(NamedTuple):
    """A test statistic with its p-value and effect size. All NaN if the test is undefined."""

    statistic: float = math.nan
    df: float | tuple[float, float] = math.nan
    pvalue: float = math.nan
    effect: float = math.nan

    @classmethod
    def from_sums_of_squares(
        cls, explained_ss: float, df: int, residual_ss: float, df_resid: int
    ) -> TestResult:
        """Build an F test whose effect size is ``explained_ss`` over the total."""
        if df < 1 or df_resid < 1 or not explained_ss + residual_ss:
            return cls()
        f = explained_ss / df / (residual_ss / df_resid) if residual_ss > 0 else math.inf
        effect = explained_ss / (explained_ss + residual_ss)
        return cls(f, (df, df_resid), special.fdtrc(df, df_resid, f), effect)


class ScaledResiduals:
    """The weighted residuals of a fit with nonzero sigma, divided by sigma."""

    def __init__(self, fit: FitResult, frame: ModelFrame) -> None:
        self.fit, self.frame = fit, frame
        self.sqrt_weights = 1.0 if frame.weights is None else np.sqrt(frame.weights)
        self.values = fit.compute_weighted_residuals(frame) / fit.sigma

    @cached_property
    def can_center(self) -> bool:
        """Whether centering a predictor preserves the span of the model plus its powers."""
        return self.fit.has_constant_in_span(self.frame)

    @cached_property
    def scaled_fitted(self) -> FloatArray:
        """The fitted values net of the offset, scaled to [-1, 1]."""
        if (
            self.fit.explained_norm <= self.fit.response_rounding_error
            and not self.frame.absorbed_groupings
        ):
            return np.zeros(self.frame.row_count)
        return scale_to_unit_range(
            self.fit.compute_centered_fitted_values(self.frame), center=self.can_center
        )

    @cached_property
    def factor_codes(self) -> list[tuple[tuple[Node, ...], IntArray]]:
        """The variables and per-row level codes of each factor, absorbed or not."""
        formula, frame = self.fit.design.formula, self.frame
        absorbed = zip(
            (factor.variables for factor in formula.absorbed_factors),
            (groups.codes for groups in frame.absorbed_groupings),
            strict=True,
        )
        variables = zip(formula.variables, frame.variables, strict=True)
        return [
            *absorbed,
            *(((n,), frame.take_used_rows(v.codes)) for n, v in variables if isinstance(v, Factor)),
        ]

    def residualize_columns(self, columns: Sequence[FloatArray]) -> FloatArray:
        """Residualize `columns` on the model, and append the residuals as a last column."""
        return self.fit.residualize_columns(self.frame, [*columns, self.values / self.sqrt_weights])

    def test_added_columns(
        self, residualized: FloatArray, column_indices: Sequence[int]
    ) -> TestResult:
        """F-test adding the `column_indices` of a `residualize_columns` result."""
        explained_ss, df = compute_explained_ss(
            residualized[:, list(column_indices)], residualized[:, -1]
        )
        total_ss = float(residualized[:, -1] @ residualized[:, -1])
        return TestResult.from_sums_of_squares(
            explained_ss, df, max(total_ss - explained_ss, 0.0), self.fit.df_resid - df
        )


def scale_to_unit_range(values: FloatArray, *, center: bool = True) -> FloatArray:
    """Scale `values` to [-1, 1], so that their powers are bounded and well conditioned."""
    if center:
        values = values - values.mean()
    return values / (np.abs(values).max() or 1.0)


def compute_explained_ss(
    columns: FloatArray, target: FloatArray, rcond: float = SPAN_TOLERANCE
) -> tuple[float, int]:
    """Return the sum of squares of `target` explained by `columns`, and their rank."""
    coefficients, _, rank, _ = np.linalg.lstsq(columns, target, rcond=rcond)
    return float(np.sum((columns @ coefficients) ** 2)), int(rank)


def encode_combinations(variables: Iterable[Array], row_count: int) -> IntArray:
    """Encode each row's combination of `variables` as consecutive integers from zero."""
    codes: IntArray = np.zeros(row_count, np.intp)
    for values in variables:
        value_codes, unique_values = pd.factorize(values)
        codes = (
            pd.factorize(codes * len(unique_values) + value_codes)[0]
            if codes.any()
            else value_codes
        )
        if codes[-1] == row_count - 1:  # every row is already unique
            break
    return codes


def get_value_arrays(variable: Variable | Column) -> list[Array]:
    """Return the 1-D arrays that represent `variable`: numbers, codes or basis columns."""
    if isinstance(variable, TemporalArray):
        return [to_numeric(variable)]
    if isinstance(variable, Basis):
        return list(variable.columns)
    return [variable.codes if isinstance(variable, Factor) else variable]
