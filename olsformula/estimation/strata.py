"""The regression within each error stratum of a designed experiment.

A stratum is the subspace that a term of ``Error()`` adds to the terms before it. The model's
columns and response are projected on each stratum, and regressed there.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import FloatArray, IntArray
from olsformula.data.columns import Basis, Factor, Variable
from olsformula.data.dataset import Dataset
from olsformula.design.design_info import DesignInfo
from olsformula.design.evaluation import build_fit_frame
from olsformula.design.indicator_levels import drop_unused_indicator_levels
from olsformula.design.joint_design import build_design_info
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import FitOptions, resolve_spec
from olsformula.design.sample import check_nonempty_sample
from olsformula.estimation.submodels import TermTest, get_sequential_contribution
from olsformula.exceptions import DataError, FormulaError
from olsformula.fixed_effects.exact_projection import project_on_indicators
from olsformula.fixed_effects.levels import LevelCodes
from olsformula.formula.strata import split_error_term
from olsformula.formula.syntax import Node
from olsformula.linalg.least_squares import FLOAT64_INPUT_EPSILON, solve_with_rounding_error
from olsformula.linalg.model_matrix import ColumnRoles
from olsformula.linalg.qr import compute_r_factor
from olsformula.linalg.r_factor import RFactor
from olsformula.norms import compute_row_norms
from olsformula.transforms.interpreter import find_names
from olsformula.transforms.state import TransformState
from olsformula.validation import check_memory, make_argument_error

_PROJECTION_ERROR = 1e-10  # relative to the norm of the centered column
_MATRIX_COPIES = 5


class Experiment(NamedTuple):
    """A model's design and rows, and the level codes of each term of its ``Error()``."""

    design: DesignInfo
    frame: ModelFrame
    error_terms: dict[str, IntArray]

    def find_varying_variables(self, units: IntArray) -> set[int]:
        """Return the indices of the variables that vary within a level of the codes ``units``."""
        levels = LevelCodes(units, int(units.max()) + 1)
        return {
            index
            for index, variable in enumerate(self.frame.variables)
            if not levels.is_nested_in(encode_cells(self.frame, [variable]))
        }


class Stratum(NamedTuple):
    """The sequential sums of squares in one stratum."""

    label: str
    df: int  # its dimension
    terms: dict[int, TermTest]  # by index, those with degrees of freedom here; F is not set
    error: TermTest
    residuals: FloatArray  # one per row


def encode_cells(frame: ModelFrame, variables: Sequence[Variable]) -> IntArray:
    """Return consecutive codes for the combinations of ``variables`` in the used rows."""
    cells: IntArray = np.zeros(frame.row_count, np.intp)
    for variable in variables:
        for column in variable.columns if isinstance(variable, Basis) else [variable]:
            values = column.codes if isinstance(column, Factor) else column
            codes, levels = pd.factorize(frame.take_used_rows(values))
            cells = pd.factorize(cells * len(levels) + codes)[0]
    return cells


def build_experiment(formula: str, data: Dataset, options: FitOptions) -> Experiment:
    """Evaluate ``formula``, which may have an ``Error()`` term, on the complete rows."""
    if not isinstance(formula, str):
        raise make_argument_error("formula", "a string such as 'y ~ x'", formula, "", FormulaError)
    text, strata = split_error_term(formula, data.list_columns())
    error_names = {name.name for node in strata.variables for name in find_names(node)}

    def list_dot_columns() -> list[str]:
        return [name for name in data.list_columns() if name not in error_names]

    resolve_spec(formula, options, data, list_dot_columns)  # errors quote the caller's text
    spec = resolve_spec(text, options, data, list_dot_columns)
    joint_text = " + ".join([text, *map(str, strata.variables)])
    joint_spec = resolve_spec(joint_text, options, data, list_dot_columns)
    state = TransformState()
    joint = build_fit_frame(joint_spec, data.select_columns(joint_spec.columns), state)
    check_nonempty_sample(joint.counts)
    if isinstance(joint.response, Basis) and len(joint.response.columns) > 1:
        raise FormulaError(f"`fit_aov` takes one response; got {spec.formula.response}.")
    values = dict(zip(joint_spec.formula.variables, joint.variables, strict=True))
    for node in strata.variables:
        if node in spec.formula.variables:
            _require_factor(node, values[node])
    error_terms = {
        label: encode_cells(joint, [values[strata.variables[index]] for index in term])
        for label, term in zip(strata.term_labels, strata.terms, strict=True)
    }
    frame = joint.apply_spec(joint_spec, spec, joint.data)
    frame, states = drop_unused_indicator_levels(spec, frame, state.states)
    return Experiment(build_design_info(spec, frame, states), frame, error_terms)


def _require_factor(node: Node, value: Variable) -> None:
    """Raise if ``node``, which is in both the terms and ``Error()``, has a numeric ``value``."""
    if not isinstance(value, Factor):
        raise DataError(
            f"{node} is numeric, so it would have one slope as a term, but levels in Error(). "
            f"To compare its levels, write factor({node}) in the terms. To test its slope, write "
            f"factor({node}) in Error() only."
        )


def fit_strata(experiment: Experiment) -> Iterator[Stratum]:
    """Fit the model in each stratum with degrees of freedom. The last is labeled ``Within``."""
    design, frame, error_terms = experiment
    matrix = design.build_matrix(frame)
    check_memory(
        _MATRIX_COPIES * frame.row_count * matrix.column_count,
        f"fit_aov() with {frame.row_count:,} rows and {matrix.column_count:,} columns",
        "Use fewer terms, or average the replicates in each cell.",
    )
    remainder, rank = matrix.to_dense(), int(design.formula.has_intercept)
    input_error = FLOAT64_INPUT_EPSILON * compute_row_norms(remainder.T)
    for _ in range(2 * rank):  # the second pass removes the rounding error of a large mean
        remainder -= remainder.mean(axis=0)
    rounding_error = input_error + _PROJECTION_ERROR * compute_row_norms(remainder.T)
    factors = []
    for label, codes in error_terms.items():
        factors.append(codes)
        projection, new_rank = project_on_indicators(factors, remainder)
        if new_rank > rank:
            yield _fit_stratum(label, new_rank - rank, design, projection, rounding_error)
        remainder -= projection
        rank = new_rank
    if frame.row_count > rank:
        yield _fit_stratum("Within", frame.row_count - rank, design, remainder, rounding_error)


def _fit_stratum(
    label: str, df: int, design: DesignInfo, columns: FloatArray, rounding_error: FloatArray
) -> Stratum:
    """Regress the last of ``columns``, which lie in a stratum of dimension ``df``, on the rest."""
    row_count, column_count = columns.shape
    r = compute_r_factor(columns)
    r[:, compute_row_norms(r.T) <= rounding_error] = 0.0
    r_factor = RFactor(r, np.zeros(column_count), row_count, ColumnRoles(column_count - 1))
    solution = solve_with_rounding_error(r_factor, rounding_error)
    contributions = (get_sequential_contribution(solution, term) for term in design.term_columns)
    terms = {
        index: TermTest(part.df, compute_row_norms(part.qty[None]).item())
        for index, part in enumerate(contributions)
        if part.df
    }
    residuals = columns @ np.append(-solution.coefficients, 1.0)
    error = TermTest(df - solution.rank, solution.residual_norm)
    return Stratum(label, df, terms, error, residuals)
