"""Predictions from a batch of models, each for its own group or all for every row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from olsformula.array_types import FloatArray, IntArray
from olsformula.data.columns import get_missing_mask
from olsformula.data.dataset import Dataset
from olsformula.data.grouping import GroupKey
from olsformula.estimation.batch import ModelBatch, read_group_keys, take_dataset_rows
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError, format_list
from olsformula.prediction.predict import open_newdata, predict_means
from olsformula.validation import check_choice, check_memory

_MAX_PREDICTING_MODELS = 100_000


def predict_batch(
    batch: ModelBatch, index_by_key: Mapping[Any, int], newdata: Any, unseen: str
) -> pd.Series | pd.DataFrame:
    """Predict `newdata` with the fitted models of `batch`, whose indices are `index_by_key`."""
    check_choice("unseen", unseen, ("error", "nan"))
    indices = list(index_by_key.values())
    data = open_newdata(_get_fit(batch, indices[0]), newdata)
    if not any(name in data for name in batch.by):
        return _predict_with_each_model(batch, indices, data, unseen)
    if absent_names := [name for name in batch.by if name not in data]:
        raise DataError(f"`newdata` lacks {format_list(absent_names)}, which selects the model.")
    data = data.select_columns(n for n in (*batch.by, *batch.joint_spec.columns) if n in data)
    suffixes = list(dict.fromkeys(key[len(batch.by) :] for key in batch.keys))
    values = np.full((data.row_count, len(suffixes)), np.nan)
    for group, rows in _split_by_group(data, batch).items():
        group_data = take_dataset_rows(data, rows, {})
        for column, suffix in enumerate(suffixes):
            key = (*group, *suffix) if len(batch.key_names) > 1 else group[0]
            if key in index_by_key:
                fit = _get_fit(batch, index_by_key[key])
                values[rows, column] = _predict_rows(fit, group_data, unseen)
            elif unseen == "error":
                raise DataError(
                    f"There is no model for {key!r}. To predict NaN in those rows, pass "
                    f"unseen='nan'. The keys are {format_list(list(index_by_key))}."
                )
    if suffixes == [()]:
        return pd.Series(values[:, 0], data.index.view())
    return pd.DataFrame(values, data.index.view(), [name for (name,) in suffixes])


def _predict_with_each_model(
    batch: ModelBatch, indices: list[int], data: Dataset, unseen: str
) -> pd.DataFrame:
    """Return a column of predictions of `data` for each model of `batch` in `indices`."""
    if len(indices) > _MAX_PREDICTING_MODELS:
        raise DataError(
            f"predict takes up to {_MAX_PREDICTING_MODELS:,} models; got {len(indices):,}. "
            "Select one, as in models[key].predict(newdata)."
        )
    check_memory(data.row_count * len(indices), "A column for each model", "Pass fewer rows.")
    columns = [_predict_rows(_get_fit(batch, index), data, unseen) for index in indices]
    return pd.DataFrame(np.transpose(columns), data.index.view(), batch.key_index[indices])


def _get_fit(batch: ModelBatch, index: int) -> FitResult:
    outcome = batch.get_outcome(index)
    if not isinstance(outcome, FitResult):
        raise outcome
    return outcome


def _predict_rows(fit: FitResult, data: Dataset, unseen: str) -> FloatArray:
    frame, means = predict_means(fit, data, unseen)
    return frame.scatter_to_input_rows(means)


def _split_by_group(data: Dataset, batch: ModelBatch) -> dict[GroupKey, IntArray]:
    """Return the row indices of each group in `data`, without rows whose label is missing."""
    columns = {name: data.columns[name] for name in batch.by}
    rows = np.flatnonzero(~np.any(list(map(get_missing_mask, columns.values())), axis=0))
    labels = [read_group_keys(data, name, column, rows) for name, column in columns.items()]
    rows_by_group: dict[GroupKey, list[int]] = {}
    for row, group in zip(rows.tolist(), zip(*labels, strict=True), strict=True):
        rows_by_group.setdefault(group, []).append(row)
    return {group: np.array(group_rows) for group, group_rows in rows_by_group.items()}
