"""Resolve the `by` and `time` of each `lag`, `lead` and `diff` in a model.

The result is frozen in the transform state, so a prediction shifts rows as the fit did. A call
that has no entry there uses only the arguments that it passes explicitly.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

from olsformula.data.dataset import ArgumentKey, ColumnKey
from olsformula.exceptions import FormulaError
from olsformula.formula.syntax import Call, Chain, Constant, Group, Node, quote_name
from olsformula.transforms.lags import KEYS_POSITION, SHIFT_FUNCTIONS
from olsformula.transforms.registry import find_builtin
from olsformula.transforms.state import StateFitter, StateKey, States


class ShiftKeys(NamedTuple):
    """The unit and time of a shift. Each entry is an expression's text or an `ArgumentKey`."""

    by: tuple[ColumnKey, ...] = ()
    time: tuple[ColumnKey, ...] = ()  # at most one

    @classmethod
    def from_columns(cls, unit: Iterable[ColumnKey], time: ColumnKey | None) -> ShiftKeys:
        """Build the keys from the ``unit`` columns and the optional ``time`` column."""
        return cls(tuple(map(_quote_key, unit)), () if time is None else (_quote_key(time),))


def _quote_key(key: ColumnKey) -> ColumnKey:
    """Quote a column name as formula text; return an ``ArgumentKey`` unchanged."""
    return key if isinstance(key, ArgumentKey) else quote_name(key)


def is_shift(node: Node, env: Container[str]) -> bool:
    """Return whether ``node`` calls one of ``SHIFT_FUNCTIONS`` that ``env`` does not define."""
    return (
        isinstance(node, Call)
        and node.unqualified_name in SHIFT_FUNCTIONS
        and node.function not in env
    )


def match_key_arguments(call: Call) -> dict[str, Node]:
    """Return the `by` and `time` arguments that a shift passes explicitly, by name or position."""
    builtin = find_builtin(call.function)
    assert builtin is not None
    try:
        named = builtin.bind_arguments(list(call.arguments), cast(StateFitter, None))[1]
    except FormulaError:  # Evaluation reports it, with its span.
        return {}
    return {name: named[name] for name in ShiftKeys._fields if name in named}


def split_combination(node: Node) -> list[Node]:
    """Split `a^b` or `a:b` into the variables whose combinations are the units."""
    if isinstance(node, Group):
        return split_combination(node.inner)
    if isinstance(node, Chain) and node.rest[0][0] in ("^", ":"):
        return [part for child in node.children for part in split_combination(child)]
    return [node]


def resolve_shift_keys(
    nodes: Iterable[Node], env: Container[str], declared: ShiftKeys
) -> dict[str, ShiftKeys]:
    """Map the text of each shift in `nodes` to its keys.

    A key that a call omits comes from the enclosing shift, or else from the `declared` panel, or
    else from a nested shift.
    """
    defaults = {name: keys for name, keys in declared._asdict().items() if keys}
    resolved: dict[str, ShiftKeys] = {}
    for node in nodes:
        for text, keys in _iter_shift_keys(node, env, defaults):
            if resolved.setdefault(text, keys) != keys:
                raise FormulaError(
                    f"{text} appears twice, and would have different `by` or `time` in each. "
                    "Write them in each call, or declare the panel with unit= and time=."
                )
    return resolved


def _iter_shift_keys(
    node: Node, env: Container[str], defaults: Mapping[str, Any]
) -> Iterator[tuple[str, ShiftKeys]]:
    """Yield the text and the unit and time keys of each shift call within ``node``."""
    if is_shift(node, env):
        inner = (part for part in node.walk() if is_shift(part, env))
        explicit, *nested = (_get_explicit_keys(cast(Call, part)) for part in inner)
        fallback = {name: keys for entry in reversed(nested) for name, keys in entry.items()}
        defaults = {**fallback, **defaults, **explicit}
        yield str(node), ShiftKeys(**defaults)
    for child in node.children:
        yield from _iter_shift_keys(child, env, defaults)


def _get_explicit_keys(call: Call) -> dict[str, tuple[str, ...]]:
    """Map each key argument of ``call`` to its expressions, which are empty for None."""
    return {
        name: ()
        if isinstance(node, Constant) and node.value is None
        else tuple(map(str, split_combination(node) if name == "by" else [node]))
        for name, node in match_key_arguments(call).items()
    }


def get_frozen_keys(states: States, call: Call) -> ShiftKeys | None:
    """Return the keys that the fit resolved for `call`, if it is a shift."""
    if call.unqualified_name not in SHIFT_FUNCTIONS:
        return None
    state = states.get(StateKey(str(call), KEYS_POSITION))
    return None if state is None else ShiftKeys(*state)


def to_states(shifts: Mapping[str, ShiftKeys]) -> States:
    """Convert the keys of `shifts`, by call text, to transform states."""
    return {StateKey(text, KEYS_POSITION): tuple(keys) for text, keys in shifts.items()}
