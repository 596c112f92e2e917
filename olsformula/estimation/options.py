"""Parsing of the keyword arguments of a fit, which `FitOptions` declares."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import pandas as pd

from olsformula.api_hints import make_keyword_error
from olsformula.data.combinations import get_key_columns, parse_combination, split_column_names
from olsformula.data.dataset import ArgumentKey, ColumnKey, Dataset, to_subset_mask
from olsformula.data.expressions import is_column_expression
from olsformula.data.stream import StreamedData
from olsformula.design.model_spec import (
    DEFAULT_OPTIONS,
    OPTION_KINDS,
    FitOptions,
    ModelSpec,
    OptionKind,
    check_columns_exist,
)
from olsformula.exceptions import OlsFormulaError
from olsformula.validation import check_choice, make_argument_error

_MAX_CLUSTER_NAMES = 4  # a longer list of unknown names is treated as row labels


def add_options_to_signature[Function: Callable[..., Any]](function: Function) -> Function:
    """Replace ``**options`` in the signature of ``function``, for help and completion."""
    signature = inspect.signature(function)
    parameters = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    keyword_only = inspect.Parameter.KEYWORD_ONLY
    parameters += (
        inspect.Parameter(n, keyword_only, default=getattr(DEFAULT_OPTIONS, n) or None)
        for n in OPTION_KINDS
    )
    function.__dict__["__signature__"] = signature.replace(parameters=parameters)
    return function


def parse_options[Data: Dataset | StreamedData](
    data: Data, keywords: Mapping[str, Any], base: FitOptions = DEFAULT_OPTIONS
) -> tuple[Data, FitOptions]:
    """Override ``base`` with ``keywords``, adding per-row values to ``data`` as columns."""

    def register_column(key: ArgumentKey, values: Any) -> ColumnKey:
        nonlocal data
        if isinstance(values, str | int):
            return str(values).strip()
        data = cast(Data, data.add_argument(key, values))
        return key

    parsed_options = dict(keywords)
    for name, value in keywords.items():
        match OPTION_KINDS.get(name):
            case None:
                raise make_keyword_error(name, "fit", ["formula", "data", *OPTION_KINDS])
            case _ if value is None:
                parsed_options[name] = getattr(DEFAULT_OPTIONS, name)
            case OptionKind.COLUMN:
                parsed_options[name] = register_column(ArgumentKey(name), value)
            case OptionKind.COLUMNS:
                dimensions = enumerate(_split_cluster_dimensions(value, data))
                keys = [
                    register_column(ArgumentKey(name, k), dimension) for k, dimension in dimensions
                ]
                parsed_options[name] = _parse_grouping_keys(name, keys, data)
            case OptionKind.ROWS if not isinstance(value, str):
                mask = to_subset_mask(value, data.index) if isinstance(data, Dataset) else value
                parsed_options[name] = register_column(ArgumentKey(name), mask)
            case OptionKind.MAPPING:
                if not isinstance(value, Mapping):
                    raise make_argument_error(name, "a mapping with names as keys", value)
                parsed_options[name] = {str(key).strip(): entry for key, entry in value.items()}
    options = replace(base, **parsed_options) if parsed_options else base
    check_choice("missing", options.missing, ("drop", "raise"))
    return data, options


def _parse_grouping_keys(
    option: str, keys: Sequence[ColumnKey], data: Dataset | StreamedData
) -> tuple[ColumnKey, ...]:
    """Parse ``"a^b"`` among the ``keys`` of ``cluster`` or ``unit``, and reject ``"a + b"``."""
    if not (unknown := [key for key in keys if isinstance(key, str) and key not in data]):
        return tuple(keys)
    data = data.reopen_source()  # a fit's own data has only the columns that it used
    for key in unknown:
        names = split_column_names(key.removeprefix("~"), "+,")
        parts = (part for name in names for part in split_column_names(name, "^:"))
        if key not in data and len(names) > 1 and all(part in data for part in parts):
            raise OlsFormulaError(
                f"`{option}` takes several columns as a list; got {key!r}. Pass {option}={names!r}."
            )
    parsed = tuple(parse_combination(key, data) for key in keys)
    # The columns of `unit` are combined in any case.
    return parsed if option == "cluster" else tuple(p for k in parsed for p in get_key_columns(k))


def load_extra_columns[Data: Dataset | StreamedData](
    spec: ModelSpec, data: Data, names: Sequence[str]
) -> Data:
    """Return ``data`` with the columns ``names`` reloaded from its source table."""
    current_data = data.reopen_source()
    check_columns_exist(names, current_data, current_data.list_columns)
    # Weight and offset columns must keep the values that the fit used.
    options = spec.options
    frozen_columns = [
        n for n in names if n in (options.weights, options.freq_weights, options.offset)
    ]
    return cast(Data, data.reload_columns(names, [*spec.formula_columns, *frozen_columns]))


def _split_cluster_dimensions(cluster: Any, data: Dataset | StreamedData) -> list[Any]:
    """Split ``cluster`` into dimensions. A list holds names, columns, or per-row labels."""
    if is_column_expression(cluster):
        return [cluster]
    if getattr(cluster, "ndim", 1) == 2:
        return (
            [cluster[name] for name in cluster] if hasattr(cluster, "columns") else list(cluster.T)
        )
    if not isinstance(cluster, list | tuple) or len(cluster) == data.row_count:
        return [cluster]
    if not all(map(pd.api.types.is_scalar, cluster)):
        return list(cluster)
    is_name_list = all(str(name).strip() in data for name in cluster)
    is_possible_name_list = len(cluster) <= _MAX_CLUSTER_NAMES and any(
        isinstance(name, str) for name in cluster
    )
    return list(cluster) if is_name_list or is_possible_name_list else [cluster]
