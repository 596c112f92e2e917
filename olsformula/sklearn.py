"""A formula as a scikit-learn regressor. It needs the ``sklearn`` extra."""

from collections.abc import Container, Mapping
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from olsformula.api import fit
from olsformula.array_types import FloatArray
from olsformula.data.readers import get_library_name
from olsformula.exceptions import FormulaError
from olsformula.formula.syntax import quote_name
from olsformula.validation import make_argument_error

__all__ = ["FormulaRegressor"]


class FormulaRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Least squares on the terms of a formula, for pipelines, cross-validation and searches.

    Knots, means and levels are learned in `fit`, so nothing leaks from a test fold.

    Parameters
    ----------
    formula
        The right-hand side, such as ``"x + ns(z, 3)"``. By default, every column. Columns
        without names are called ``x0``, ``x1`` and so on.
    unseen
        Whether a level that the training rows lack is an ``"error"`` or predicts ``"nan"``.
    contrasts, env
        As for `olsformula.fit`.

    Attributes
    ----------
    model_ : LinearModel
        The fitted model, with its coefficients, summary and intervals.

    Examples
    --------
    >>> from olsformula.sklearn import FormulaRegressor
    >>> from sklearn.model_selection import KFold, cross_val_score
    >>> birds, folds = penguins.dropna(), KFold(shuffle=True, random_state=0)
    >>> regressor = FormulaRegressor("species * sex")
    >>> float(cross_val_score(regressor, birds, birds["body_mass_g"], cv=folds).mean().round(2))
    0.84
    """

    def __init__(
        self,
        formula: str = ".",
        *,
        unseen: Literal["error", "nan"] = "error",
        contrasts: Mapping[str, Any] | None = None,
        env: Mapping[str, Any] | None = None,
    ) -> None:
        self.formula = formula
        self.unseen = unseen
        self.contrasts = contrasts
        self.env = env

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the formula, excluding rows in which a predictor is missing.

        Parameters
        ----------
        X
            A pandas or polars frame, a matrix, or a list of rows.
        y
            A number for each row. As always in scikit-learn, rows are matched by position.
        sample_weight
            A number for each row, or one number for all rows.

        Returns
        -------
        FormulaRegressor
            This regressor.

        Examples
        --------
        >>> from olsformula.sklearn import FormulaRegressor
        >>> regressor = FormulaRegressor("I(x0^2)").fit([[1], [2], [3], [4]], [2, 5, 9, 17])
        >>> regressor.model_.params.round(2).to_dict()
        {'Intercept': 0.84, 'I(x0^2)': 0.99}
        """
        columns = self._extract_columns(X, y, reset=True)
        response = _choose_response_name(y, columns)
        columns[response] = _to_float_vector(y, "y")
        if np.isscalar(sample_weight):
            sample_weight = np.full(len(columns[response]), sample_weight)
        if sample_weight is not None:
            sample_weight = _to_float_vector(sample_weight, "sample_weight")
        formula = f"{quote_name(response)} ~ {_parse_right_side(self.formula)}"
        self.model_ = fit(
            formula, columns, weights=sample_weight, contrasts=self.contrasts, env=self.env
        )
        return self

    def predict(self, X: Any) -> FloatArray:
        """Predict the mean response.

        Parameters
        ----------
        X
            Rows with the columns that `fit` was given.

        Returns
        -------
        ndarray
            A number for each row; NaN where a predictor is missing.

        Examples
        --------
        >>> from olsformula.sklearn import FormulaRegressor
        >>> FormulaRegressor().fit([[1], [2], [3]], [2, 5, 5]).predict([[4]]).round(2)
        array([7.])
        """
        check_is_fitted(self, "model_")
        predictions = self.model_.predict(self._extract_columns(X, reset=False), unseen=self.unseen)
        return np.array(predictions, dtype=np.float64)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _extract_columns(self, X: Any, y: Any = "no_validation", *, reset: bool) -> dict[str, Any]:
        """Validate `X`, and return its columns by name without copying or converting them."""
        if not hasattr(X, "columns"):
            if isinstance(X, list | tuple):  # NumPy would convert numbers beside text to text
                X = np.array(X, dtype=object)
            X = pd.DataFrame(check_array(X, dtype=None, ensure_all_finite=False), copy=False)
            X = X.infer_objects()
        validate_data(self, X, y, reset=reset, skip_check_array=True)
        names = getattr(self, "feature_names_in_", [f"x{k}" for k in range(self.n_features_in_)])
        keys = X.column_names if get_library_name(X) == "pyarrow" else X.columns
        return {name: X[key] for name, key in zip(names, keys, strict=True)}


def _parse_right_side(formula: str) -> str:
    """Return `formula` without a leading ``~``. Raise if it has a response."""
    if not isinstance(formula, str):
        raise make_argument_error("formula", "a string such as 'x + g'", formula, "", FormulaError)
    right_side = formula.strip().removeprefix("~").strip()
    if "~" in "".join(right_side.split("`")[::2]):
        advice = (
            "The response is the `y` passed to fit. "
            "To transform it, use scikit-learn's TransformedTargetRegressor."
        )
        raise make_argument_error("formula", "only the right side", formula, advice, FormulaError)
    return right_side


def _choose_response_name(y: Any, column_names: Container[str]) -> str:
    """Return the name of `y`, with underscores appended until it is not in `column_names`."""
    name = getattr(y, "name", None)
    name = name.strip() if isinstance(name, str) and name.strip() else "y"
    while name in column_names:
        name += "_"
    return name


def _to_float_vector(values: Any, name: str) -> FloatArray:
    """Validate the argument ``name`` with scikit-learn, and return a float64 vector."""
    array = check_array(values, dtype=np.float64, ensure_2d=False, input_name=name)
    vector: FloatArray = column_or_1d(array, warn=True)
    return vector
