"""The public result classes: `Report`, and the DataFrame subclass `ResultTable`.

A function that returns results builds a plain frame, and passes it to `build_result_table` with a
title and notes. Number formats depend on the column names, so use the standard ones: ``estimate se
t df pvalue lower upper F``. Each note must remain true for any subset or order of the rows.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from olsformula.api_hints import suggest_equivalent
from olsformula.tables import html, latex, markdown, text
from olsformula.tables.formatting import (
    format_integer_or_df,
    format_number,
    format_proportion,
    format_pvalue,
)
from olsformula.tables.table import (
    MAX_DISPLAY_ROWS,
    Grid,
    Row,
    Table,
    get_head_tail_slices,
    truncate_table,
)

_INTERVAL_NOTE_PREFIX = "Confidence intervals are at the"
_COUNT_COLUMNS = ("df", "df_num", "df_denom", "df_resid", "df_model", "nobs")
_SUM_OF_SQUARES_COLUMNS = ("sum_sq", "mean_sq", "ssr", "rss")


class Report:
    """A table that can be printed, displayed in a notebook, or exported.

    The REPL and notebooks truncate very long tables. ``print``, ``str`` and the ``to_`` methods
    always return the whole table.
    """

    def __init__(self, table: Table) -> None:
        self._table = table

    if not TYPE_CHECKING:  # otherwise type checkers would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if hint := suggest_equivalent(name, "report"):
                raise AttributeError(f"A report has no attribute {name!r}.{hint}")
            return object.__getattribute__(self, name)

    def __str__(self) -> str:
        return text.render_text(self._table)

    def __repr__(self) -> str:
        return text.render_text(truncate_table(self._table))

    def _repr_html_(self) -> str:
        """Render the truncated table as HTML, for Jupyter."""
        return html.render_html(truncate_table(self._table))

    def to_html(self) -> str:
        """Write the table as HTML.

        Returns
        -------
        str
            A fragment that takes its font and colors from the page.

        Examples
        --------
        >>> "<table>" in ols.fit("body_mass_g ~ sex", penguins).summary().to_html()
        True
        """
        return html.render_html(self._table)

    def to_markdown(self) -> str:
        """Write the table as Markdown.

        Returns
        -------
        str
            Pipe tables, as GitHub, Jupyter and pandoc read them.

        Examples
        --------
        >>> ols.fit("body_mass_g ~ sex", penguins).summary().to_markdown().splitlines()[0]
        '**OLS Regression Results**'
        """
        return markdown.render_markdown(self._table)

    def to_latex(
        self, *, caption: str | None = None, label: str | None = None, longtable: bool = False
    ) -> str:
        r"""Write the table for a document that loads booktabs and the T1 font encoding.

        Parameters
        ----------
        caption
            Plain text to number the table under, in place of its title.
        label
            The key for ``\ref``. Without a caption, the table's title serves as one.
        longtable
            Write a ``longtable``, which breaks across pages and needs that package.

        Returns
        -------
        str
            A ``tabular``; with a caption or a label, inside a floating ``table``.

        Examples
        --------
        >>> summary = ols.fit("body_mass_g ~ sex", penguins).summary()
        >>> print(*summary.to_latex(caption="Mass", label="tab:mass").splitlines()[:3], sep="\n")
        \begin{table}[htbp]
        \centering
        \caption{Mass}\label{tab:mass}
        """
        return latex.render_latex(self._table, caption, label, longtable=longtable)

    def to_frame(self) -> pd.DataFrame:
        """Return the main table's cells as displayed, for a spreadsheet or a word processor.

        Returns
        -------
        DataFrame
            Text, with stars and parentheses, and without the title and notes.

        Examples
        --------
        >>> model = ols.fit("body_mass_g ~ sex", penguins)
        >>> ols.compare([model], stars=True, digits=1).to_frame().loc["Intercept", "(1)"]
        '3862.3***'
        """
        grid = self._table.grid
        rows = [list(map(str, row)) for row in (*grid.body, *grid.footer)]
        labels = pd.Index([row[0] for row in rows])
        tiers = [list(tier[1:]) for tier in (*grid.upper_headers, grid.header)]
        columns = pd.MultiIndex.from_arrays(tiers) if grid.upper_headers else tiers[0]
        return pd.DataFrame([row[1:] for row in rows], labels, columns)


@dataclass(frozen=True, eq=False)
class _Caption:
    """A table's title and notes, with the original data that they describe."""

    title: str
    notes: tuple[str, ...]
    hidden_columns: tuple[str, ...]
    original_frame: pd.DataFrame
    original_shape: tuple[int, int]

    def is_valid_for(self, frame: pd.DataFrame) -> bool:
        """Return whether `frame` is an unmodified selection of the original rows and columns."""
        axis_names = [axis.names for axis in self.original_frame.axes]
        if frame.empty or [axis.names for axis in frame.axes] != axis_names:
            return False
        if self.original_frame.equals(frame):
            return True
        if not all(axis.is_unique for axis in (*self.original_frame.axes, *frame.axes)):
            return False
        rows = self.original_frame.index.get_indexer(frame.index)
        columns = self.original_frame.columns.get_indexer(frame.columns)
        return self.original_frame.iloc[rows, columns].equals(frame)


class ResultTable(pd.DataFrame):
    """A DataFrame that shows a title, rounded figures, and notes on how they were found.

    A selection of its rows or columns keeps the title and notes. Once a value or a label is
    changed or added, they might be false, so it shows and exports as any DataFrame does,
    except that text is still escaped.

    Examples
    --------
    >>> table = ols.fit("body_mass_g ~ species + sex", penguins).anova(2)
    >>> "Type II" in str(table.loc[["sex"]]), "Type II" in str(table / 2)
    (True, False)
    """

    _metadata: ClassVar[list[str]] = ["_caption"]
    _caption: _Caption | None = None

    @property
    def _constructor(self) -> type[ResultTable]:
        """The class that pandas uses for the results of operations on this table."""
        return ResultTable

    def __getstate__(self) -> dict[str, Any]:
        """Return the pickle state, without the filtered-out rows that the caption holds."""
        caption = self._get_valid_caption()
        pruned_caption = caption and replace(caption, original_frame=pd.DataFrame(self, copy=True))
        state: Any = super().__getstate__()
        return {**state, "_caption": pruned_caption}

    def __str__(self) -> str:
        report = self._build_report()
        return str(pd.DataFrame(self)) if report is None else str(report)

    def __repr__(self) -> str:
        report = self._build_report(truncate=True)
        return repr(pd.DataFrame(self)) if report is None else repr(report)

    def _repr_html_(self) -> Any:
        """Render the report as HTML for Jupyter, or the DataFrame if there is no report."""
        report = self._build_report(truncate=True)
        return pd.DataFrame(self)._repr_html_() if report is None else report._repr_html_()  # type: ignore[operator]

    def to_html(self, *arguments: Any, **options: Any) -> Any:
        """Write the table as `Report.to_html` does. With any of pandas' arguments, pandas does.

        Parameters
        ----------
        *arguments, **options
            Those of pandas' own method.

        Returns
        -------
        str

        Examples
        --------
        >>> "<table>" in ols.fit("body_mass_g ~ sex", penguins).anova().to_html()
        True
        """
        if arguments or options or (report := self._build_report()) is None:
            return super().to_html(*arguments, **options)
        return report.to_html()

    def to_markdown(self, *arguments: Any, **options: Any) -> Any:
        """Write the table as `Report.to_markdown` does. With pandas' arguments, pandas does.

        Parameters
        ----------
        *arguments, **options
            Those of pandas' own method.

        Returns
        -------
        str

        Examples
        --------
        >>> ols.fit("body_mass_g ~ sex", penguins).tidy().to_markdown().splitlines()[0]
        '**Coefficients for body_mass_g**'
        """
        if arguments or options or (report := self._build_report()) is None:
            return _write_markdown(pd.DataFrame(self), *arguments, **options)
        return report.to_markdown()

    def to_latex(self, *arguments: Any, **options: Any) -> Any:
        r"""Write the table as `Report.to_latex` does.

        Parameters
        ----------
        *arguments, **options
            ``caption``, ``label`` and ``longtable``. With any other argument, pandas writes it,
            and text is escaped unless ``escape=False``.

        Returns
        -------
        str

        Examples
        --------
        >>> table = ols.fit("body_mass_g ~ sex", penguins).anova()
        >>> r"\caption{Body mass}" in table.to_latex(caption="Body mass")
        True
        """
        for_pandas = arguments or options.keys() - {"caption", "label", "longtable"}
        if for_pandas or (report := self._build_report()) is None:
            return _write_latex(pd.DataFrame(self), *arguments, **options)
        return report.to_latex(**options)

    def _get_valid_caption(self) -> _Caption | None:
        """Return the caption if it is still valid. pandas does not signal in-place changes."""
        return self._caption if self._caption and self._caption.is_valid_for(self) else None

    def _build_report(self, *, truncate: bool = False) -> Report | None:
        """Build the `Report` to display, or return None if the caption is no longer valid."""
        if (caption := self._get_valid_caption()) is None:
            return None
        (row_count, column_count), notes = caption.original_shape, list(caption.notes)
        if len(self) < row_count:
            subject = "This is" if len(self) == 1 else "These are"
            notes.append(f"{subject} {len(self):,} of the table's {row_count:,} rows.")
        # Explicitly selected columns are never hidden.
        hidden_columns = list(caption.hidden_columns)
        frame = self.drop(columns=hidden_columns) if self.shape[1] == column_count else self
        return Report(Table(caption.title, [_build_grid(frame, truncate)], notes))


def build_result_table(
    frame: pd.DataFrame, title: str, notes: Iterable[str] = (), hidden_columns: Iterable[str] = ()
) -> ResultTable:
    """Attach `title` and `notes` to `frame`, which must not be modified afterwards.

    `hidden_columns` stay in the table, but are omitted from its display.
    """
    table = ResultTable(frame, copy=True)
    table._caption = _Caption(title, tuple(notes), tuple(hidden_columns), frame, frame.shape)
    return table


def get_table_notes(table: pd.DataFrame) -> tuple[str, ...]:
    """Return the notes of `table`, if it is a `ResultTable` and they still apply."""
    caption = table._get_valid_caption() if isinstance(table, ResultTable) else None
    return caption.notes if caption else ()


def format_interval_note(alpha: float) -> str:
    """Format the table note that states the confidence level ``1 - alpha``."""
    return f"{_INTERVAL_NOTE_PREFIX} {100 * (1 - alpha):.12g}% level."


def is_interval_note(note: str) -> bool:
    """Return whether `note` comes from `format_interval_note`."""
    return note.startswith(_INTERVAL_NOTE_PREFIX)


def _write_markdown(frame: pd.DataFrame, *arguments: Any, **options: Any) -> Any:
    """Call pandas' ``to_markdown``, with text escaped unless ``tablefmt`` is another format."""
    if options.get("tablefmt", "pipe") in ("pipe", "github"):
        frame = _escape_frame(frame, markdown.escape_text)
        # pandas would write the repr of each tuple in a MultiIndex, which doubles backslashes.
        frame.index, frame.columns = (
            axis.map(lambda labels: ", ".join(map(str, labels))) if axis.nlevels > 1 else axis
            for axis in frame.axes
        )
    return frame.to_markdown(*arguments, **options)


def _write_latex(frame: pd.DataFrame, *arguments: Any, **options: Any) -> Any:
    """Call pandas' ``to_latex`` with our escaping, which also covers ``|``, ``<`` and ``[``."""
    if options.pop("escape", None) is not False:
        if (columns := options.pop("columns", None)) is not None:
            frame = frame[list(columns)]
        escaped = _escape_frame(frame, latex.escape_text)
        if isinstance(formatters := options.get("formatters"), Mapping):
            labels = dict(zip(frame.columns, escaped.columns, strict=True))
            options["formatters"] = {labels.get(key, key): f for key, f in formatters.items()}
        frame = escaped
    return frame.to_latex(*arguments, escape=False, **options)


def _escape_frame(frame: pd.DataFrame, escape_text: Callable[[str], str]) -> pd.DataFrame:
    """Return a plain copy of ``frame`` with the text in its cells, labels and names escaped."""

    def escape_value(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(escape_value, value))
        return escape_text(str(value)) if isinstance(value, str | pd.Interval) else value

    escaped = pd.DataFrame(frame, copy=True)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind == "O":
            escaped.isetitem(position, escaped.iloc[:, position].map(escape_value).array)
    escaped.index, escaped.columns = (
        axis.map(escape_value).set_names(list(map(escape_value, axis.names))) for axis in frame.axes
    )
    return escaped


def _build_grid(frame: pd.DataFrame, truncate: bool) -> Grid:
    """Format `frame` as a `Grid`. With `truncate`, format only the rows to be displayed."""
    names = ["" if name is None else str(name) for name in frame.index.names]
    header = [*names, *map(str, frame.columns)]
    if truncate and len(frame) > MAX_DISPLAY_ROWS:
        # Formatting 500,000 rows takes seconds, and only the head and tail are displayed.
        head, tail = (
            list(_format_rows(frame.iloc[row_slice]))
            for row_slice in get_head_tail_slices(len(frame))
        )
        body = [*head, *[head[0]] * (len(frame) - len(head) - len(tail)), *tail]
    else:
        body = list(_format_rows(frame))
    return Grid(header, body, label_column_count=len(names))


def _format_rows(frame: pd.DataFrame) -> Iterator[Row]:
    """Yield each row of ``frame`` as its formatted index labels and cells."""
    levels = [frame.index.get_level_values(k) for k in range(frame.index.nlevels)]
    labels: Iterable[Sequence[str]] = zip(*map(_format_index_level, levels), strict=True)
    for label, cells in zip(labels, frame.to_dict("records"), strict=True):
        yield [*label, *(_format_cell(column, cells) for column in cells)]


def _format_index_level(level: pd.Index) -> list[str]:
    """Format the values of the index ``level``, omitting a midnight time."""
    if level.dtype.kind == "f":
        return [f"{value:.15g}" for value in level]
    return [str(value).removesuffix(" 00:00:00") for value in level]


def _format_cell(column: Hashable, row: dict[Hashable, Any]) -> str:
    """Format ``row[column]`` according to its type and the column name."""
    value = row[column]
    if pd.isna(value) is True:
        return "not estimable" if column == "estimate" else ""
    if isinstance(value, bool) or not isinstance(value, float | Integral):
        return str(value)
    if column in _COUNT_COLUMNS or isinstance(value, Integral):
        return format_integer_or_df(float(value))
    if "pvalue" in str(column):
        return format_pvalue(value)
    if str(column).startswith("rsquared"):
        return format_proportion(value)
    if column in _SUM_OF_SQUARES_COLUMNS:
        return format_number(value, 0, 5, scientific_from=1e12)
    half_width = (row["upper"] - row["lower"]) / 2 if "lower" in row and "upper" in row else 0
    if column == "estimate":
        return format_number(value, 4, 4, resolution=half_width)
    return format_number(value, resolution=half_width if column in ("lower", "upper") else 0)
