"""Numeric columns that share memory with a large table, and the check that they are unchanged.

pandas is copy-on-write, and polars and Arrow are immutable, so editing a table leaves these columns
as they were. But a table can wrap a NumPy array that its owner can still write to. Each column
therefore has a checksum, which is verified before the rows are read again.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import wraps
from types import FunctionType
from typing import Any, NamedTuple

lazy import xxhash

from olsformula.array_types import Array
from olsformula.data.columns import is_finite
from olsformula.exceptions import DataError, format_list
from olsformula.parallel import map_columns

_SCAN_BLOCK_ROWS = 131_072  # sized to fit in the CPU cache
# The columns already verified in the current call, by id. None outside `cache_verification`.
_verified_columns: ContextVar[dict[int, SharedColumn] | None] = ContextVar("verified", default=None)


class SharedColumn(NamedTuple):
    """A read-only view of a table's column, and what a scan found when the view was taken."""

    name: str
    values: Array
    owner: Any  # while this shallow copy of the table exists, pandas copies before it writes
    checksum: int
    is_finite: bool


def share_columns(views: Mapping[str, Array], owner: Any) -> list[SharedColumn]:
    """Scan the contiguous ``views`` of ``owner`` once, for checksums and non-finite values."""

    def scan_column(name: str) -> SharedColumn:
        values, hasher, has_finite_values = views[name], xxhash.xxh3_64(), True
        for start in range(0, len(values), _SCAN_BLOCK_ROWS):
            block = values[start : start + _SCAN_BLOCK_ROWS]
            hasher.update(block.data)
            has_finite_values = has_finite_values and is_finite(block)
        return SharedColumn(name, values, owner, hasher.intdigest(), has_finite_values)

    if not views:
        return []
    columns = map_columns(scan_column, list(views), max(map(len, views.values())))
    _record_verified(columns)
    return columns


def verify_shared_columns(columns: Sequence[SharedColumn]) -> None:
    """Raise `DataError` if the values of any of ``columns`` no longer match its checksum."""
    verified = _verified_columns.get() or {}
    if not (columns := [column for column in columns if id(column) not in verified]):
        return
    checksums = map_columns(
        lambda column: xxhash.xxh3_64_intdigest(column.values.data), columns, len(columns[0].values)
    )
    pairs = zip(columns, checksums, strict=True)
    if names := [column.name for column, checksum in pairs if checksum != column.checksum]:
        raise DataError(
            f"The values of {format_list(names)} have changed since the fit, through a NumPy array "
            "that shares memory with the table, and the model has no copy of them. Refit with "
            "update(). To keep a model usable while you edit that array, fit it to a copy."
        )
    _record_verified(columns)


def _record_verified(columns: Sequence[SharedColumn]) -> None:
    """Exempt ``columns`` from verification until the current `cache_verification` call returns."""
    if (verified := _verified_columns.get()) is not None:
        verified.update({id(column): column for column in columns})


def cache_verification[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make a call of ``function`` verify each shared column once, instead of before each pass."""

    @wraps(function)
    def call_with_cache(*arguments: P.args, **keywords: P.kwargs) -> T:
        if _verified_columns.get() is not None:
            return function(*arguments, **keywords)
        with _verified_columns.set({}):
            return function(*arguments, **keywords)

    return call_with_cache


def cache_verification_in_methods[Class: type](cls: Class) -> Class:
    """Apply `cache_verification` to each public method of ``cls``."""
    for name, member in list(vars(cls).items()):
        if isinstance(member, FunctionType) and not name.startswith("_"):
            setattr(cls, name, cache_verification(member))
    return cls
