"""Training and test rows from a scikit-learn splitter, and the errors of predicting them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import FloatArray, IntArray
from olsformula.data.columns import make_logical
from olsformula.data.dataset import ArgumentKey
from olsformula.design.model_frame import ModelFrame
from olsformula.design.time_index import get_index_dates, get_time_values
from olsformula.diagnostics.residuals import get_response_values
from olsformula.estimation.pipeline import fit_spec
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError, OlsFormulaError
from olsformula.prediction.predict import evaluate_new_response, predict_estimable_rows

_AFFINE_TOLERANCE = 1e-8  # relative to the range of the response


class Split(NamedTuple):
    """Indices among the used rows."""

    test_rows: IntArray
    training_rows: IntArray | None  # None for all other rows, which saves memory

    def get_training_rows(self, row_count: int) -> IntArray:
        """Return the training row indices, which default to all rows not in ``test_rows``."""
        if self.training_rows is None:
            return np.delete(np.arange(row_count), self.test_rows)
        return self.training_rows


def is_splitter(folds: Any) -> bool:
    """Return whether ``folds`` has a ``split`` method, and is not text or a column."""
    return not hasattr(folds, "__len__") and callable(getattr(folds, "split", None))


def reject_index_pairs(folds: Any) -> None:
    """Raise if ``folds`` is from ``splitter.split``, whose indices may count other rows."""
    first = folds[0] if isinstance(folds, list | tuple) and folds else None
    is_pair = isinstance(first, tuple) and all(map(pd.api.types.is_list_like, first))
    if is_pair or getattr(folds, "__name__", None) == "split":
        raise OlsFormulaError(
            "`folds` must be the splitter itself, as in KFold(5); got the indices from its "
            "split(). The model splits the rows that it uses."
        )


def list_splits(fit: FitResult, frame: ModelFrame, splitter: Any) -> list[Split]:
    """Split the used rows. ``TimeSeriesSplit`` gets them in order of `time` or of a date index."""
    row_count, order = frame.row_count, np.arange(frame.row_count)
    is_temporal = any(cls.__name__ == "TimeSeriesSplit" for cls in type(splitter).__mro__)
    if is_temporal and (time := fit.spec.options.time) is not None:
        order = np.argsort(get_time_values(frame, time), kind="stable")
    elif is_temporal and (dates := get_index_dates(frame.index)) is not None:
        order = dates.argsort(kind="stable")
    splits: list[Split] = []
    for training_rows, test_rows in _call_splitter(splitter, frame, order):
        training_rows, test_rows = (
            order[_check_indices(rows, row_count)] for rows in (training_rows, test_rows)
        )
        counts = np.bincount(np.append(training_rows, test_rows), minlength=row_count)
        if counts.max() > 1:
            raise OlsFormulaError(
                f"`folds` must list a row at most once in each split; {type(splitter).__name__} "
                f"repeats {np.count_nonzero(counts > 1):,} in split {len(splits)}."
            )
        splits.append(Split(test_rows, None if counts.all() else training_rows))
    if not splits:
        raise OlsFormulaError(f"`folds` must give a split; {type(splitter).__name__} gave none.")
    return splits


def _call_splitter(splitter: Any, frame: ModelFrame, order: IntArray) -> Iterator[tuple[Any, Any]]:
    """Call ``splitter.split`` with the row labels, the response, and any clusters as groups."""
    if isinstance(splitter, type):
        raise OlsFormulaError(f"`folds` must be an instance, as in {splitter.__name__}().")
    groups = frame.clusters[0].codes[order] if len(frame.clusters) == 1 else None
    if hasattr(splitter, "get_metadata_routing"):
        if not splitter.get_metadata_routing().consumes("split", ["groups"]):
            groups = None  # scikit-learn warns about unused groups
        elif groups is None:
            raise OlsFormulaError(
                f"{type(splitter).__name__} takes its groups from one `cluster` column; the model "
                f"has {len(frame.clusters)}. Call with_cov(cluster=...) first."
            )
    table, response = pd.DataFrame(index=frame.index[order]), get_response_values(frame)[order]
    try:
        yield from splitter.split(table, response, *([] if groups is None else [groups]))
    except ValueError as error:
        name = type(splitter).__name__
        raise OlsFormulaError(
            f"`folds`={name} cannot split {len(order):,} rows: {error}"
        ) from error


def _check_indices(rows: Any, row_count: int) -> IntArray:
    """Return ``rows`` as an array; raise unless they are indices below ``row_count``."""
    indices: IntArray = np.asarray(rows)
    is_integer = indices.ndim == 1 and indices.size and indices.dtype.kind in "iu"
    if not (is_integer and indices.min() >= 0 and indices.max() < row_count):
        raise OlsFormulaError(
            f"`folds` must give nonempty arrays of indices below {row_count:,}, the number of rows "
            f"that the model uses; got {np.array2string(indices, threshold=6)}."
        )
    return indices


def compute_split_errors(fit: FitResult, frame: ModelFrame, splits: list[Split]) -> FloatArray:
    """Compute the weighted errors of all test rows in the order of ``splits``; NaN if unknown."""
    if fit.design.absorption or _has_fitted_transforms(fit):
        return np.concatenate([_compute_refit_errors(fit, frame, split) for split in splits])
    test_rows = np.concatenate([split.test_rows for split in splits])
    is_partition = (np.bincount(test_rows, minlength=frame.row_count) == 1).all()
    if is_partition and all(split.training_rows is None for split in splits):
        folds = np.empty(frame.row_count, np.intp)
        folds[test_rows] = number_test_rows(splits)
        return fit.compute_holdout_residuals(frame, folds)[test_rows]
    pairs = ((split.get_training_rows(frame.row_count), split.test_rows) for split in splits)
    return fit.compute_split_residuals(frame, pairs)


def number_test_rows(splits: list[Split]) -> IntArray:
    """Return the index of the split for each of the concatenated test rows."""
    return np.repeat(np.arange(len(splits)), [len(split.test_rows) for split in splits])


def _has_fitted_transforms(fit: FitResult) -> bool:
    """Return whether a transform has fitted state other than levels, such as knots."""
    return any(
        key.scope == "formula" and key.position > 0 and key.use is None for key in fit.design.states
    )


def _compute_refit_errors(fit: FitResult, frame: ModelFrame, split: Split) -> FloatArray:
    """Fit the formula to the training rows, so that its transform state uses only those."""
    is_training = np.zeros(frame.row_count)
    is_training[split.get_training_rows(frame.row_count)] = 1.0
    key, spec = ArgumentKey("subset"), fit.spec
    subset = make_logical(frame.scatter_to_input_rows(is_training) == 1)
    data = replace(frame.data, columns={**frame.data.columns, key: subset})
    spec = spec._replace(options=replace(spec.options, subset=key), columns=(*spec.columns, key))
    test_frame = frame.select_rows(split.test_rows)
    input_rows = test_frame.take_used_rows(np.arange(data.row_count))
    training_fit = fit_spec(spec, data)
    response = evaluate_new_response(training_fit, data)  # its transform may have learned too
    assert response is not None
    errors = response[input_rows] - predict_estimable_rows(training_fit, data, input_rows)
    errors *= _compute_response_scale(fit, frame, frame.take_used_rows(response))
    return errors if test_frame.weights is None else errors * np.sqrt(test_frame.weights)


def _compute_response_scale(fit: FitResult, frame: ModelFrame, response: FloatArray) -> float:
    """Return the factor that converts errors in a split's ``response`` to the units of ``fit``.

    It differs from 1 if the response has a transform with fitted state, such as ``scale(y)``.
    """
    full_response = evaluate_new_response(fit, frame.data)
    assert full_response is not None
    full_response = frame.take_used_rows(full_response)
    if np.array_equal(response, full_response):
        return 1.0
    if np.isfinite(response).all() and np.ptp(response):
        scale = float(np.ptp(full_response) / np.ptp(response))
        if np.ptp(full_response - scale * response) <= _AFFINE_TOLERANCE * np.ptp(full_response):
            return scale
    raise DataError(
        f"The response {fit.design.formula.response} learns from the training rows, so each split "
        "of `folds` would predict another quantity. Compute it as a column first."
    )
