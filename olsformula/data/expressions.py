"""Option values that are column expressions, such as ``pd.col("x") > 0``."""

from typing import Any

import pandas as pd
lazy import polars as pl

from olsformula.data.readers import get_library_name
from olsformula.data.table import InputTable
from olsformula.exceptions import DataError

_RESULT_COLUMN = "<result>"


def is_column_expression(value: Any) -> bool:
    """Test whether `value` is a pandas or polars expression."""
    if isinstance(value, pd.api.typing.Expression):
        return True
    return get_library_name(value) == "polars" and isinstance(value, pl.Expr)


def evaluate_column_expression(expression: Any, table: InputTable, option: str) -> pd.Series:
    """Evaluate `expression`, the value of `option`, for every row of `table`."""
    data: Any = table.data
    is_polars = get_library_name(expression) == "polars"
    if is_polars and get_library_name(data) != "polars":
        raise DataError(
            f"`{option}` is a polars expression, so `data` must be a polars DataFrame; got "
            f"{type(data).__module__.partition('.')[0]}.{type(data).__name__}. "
            "Use pd.col, or pass text such as 'x > 0'."
        )
    try:
        if is_polars:
            result = data.with_columns(expression.alias(_RESULT_COLUMN))[_RESULT_COLUMN].to_pandas()
        else:
            frame = data.to_pandas() if get_library_name(data) else pd.DataFrame(data)
            result = frame.assign(**{_RESULT_COLUMN: expression})[_RESULT_COLUMN]
    except Exception as error:  # the expression can call any method of its library
        raise DataError(f"`{option}` cannot be evaluated on `data`: {error}") from error
    series: pd.Series = result
    return series if table.has_row_labels else series.set_axis(table.index)
