import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import olsformula as ols
from olsformula.tables.results import Report
from olsformula.tables.table import Grid, KeyValueBlock, NumberCell, Table

SPECIAL_NAMES = [
    "<b>a</b>&amp;",
    "50%_of_#1",
    "$x$|\\(y\\)",
    "{a}^b~c",
    "[a](b)",
    "*a*_b_",
    "`a`--'b'",
    '"a"<!--',
]
NAMES = st.text("ab1_*$\\|<>&;[]()`~^#{}!:", min_size=1, max_size=12)

needs_latex = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")),
    reason="needs pdflatex and pdftotext",
)


def make_report(names: Sequence[str], notes: Sequence[str] = ()) -> Report:
    rows = [[name, NumberCell("-1.5")] for name in names]
    return Report(Table("", [Grid(["", "coef"], rows)], notes))


def make_report_with_name(name: str) -> Report:
    """Build a report with `name` in the title, a key-value pair, header, row and note."""
    key_values = KeyValueBlock([("Response:", name)], [("Rows:", NumberCell("12"))])
    grid = Grid(
        ["", name, "b", "c"], [[name, NumberCell("1.2e-09***"), NumberCell("(0.5)"), "NaN"]]
    )
    return Report(Table(f"On {name}.", [key_values, grid], [f"Note: {name}"]))


def parse_html(document: Report) -> ElementTree.Element:
    return ElementTree.fromstring(document.to_html())


def parse_markdown(document: Report) -> ElementTree.Element:
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    return ElementTree.fromstring(f"<div>{parser.render(document.to_markdown())}</div>")


def compile_latex(latex: str, directory: Path) -> str:
    packages = r"\usepackage[T1]{fontenc}\usepackage{lmodern,booktabs,longtable}"
    source = rf"\documentclass{{article}}{packages}\begin{{document}}{latex}\end{{document}}"
    (directory / "table.tex").write_text(source, encoding="utf-8")
    for command in (["pdflatex", "-halt-on-error", "table"], ["pdftotext", "-raw", "table.pdf"]):
        subprocess.run(command, cwd=directory, check=True, stdin=subprocess.DEVNULL)
    return (directory / "table.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [parse_html, parse_markdown])
@given(name=NAMES | st.sampled_from(SPECIAL_NAMES))
def test_names_are_escaped_in_html_and_markdown(
    page: Callable[[Report], ElementTree.Element], name: str
) -> None:
    texts = {"".join(element.itertext()) for element in page(make_report_with_name(name)).iter()}
    assert {name, f"On {name}.", f"Note: {name}"} <= texts


@pytest.mark.parametrize("page", [parse_html, parse_markdown])
def test_math_delimiters_are_isolated_in_html_and_markdown(
    page: Callable[[Report], ElementTree.Element],
) -> None:
    runs = page(make_report_with_name(r"$a$ \(b\)")).itertext()
    assert {run for run in runs if "$" in run or "\\" in run} == {"$", "\\"}


@needs_latex
def test_names_are_escaped_in_latex(tmp_path: Path) -> None:
    tables = "\n\n".join(make_report_with_name(name).to_latex() for name in SPECIAL_NAMES)
    printed = compile_latex(tables, tmp_path).replace(" ", "")
    assert {name: printed.count(name) for name in SPECIAL_NAMES} == dict.fromkeys(SPECIAL_NAMES, 5)


@pytest.mark.parametrize(
    "name", ["age:school:income", "a:+1:b", "x:a_b:c", "a--b", "a---b", "a..."]
)
def test_markdown_prevents_emoji_and_dash_substitution(name: str) -> None:
    parser = MarkdownIt("commonmark", {"typographer": True}).enable(["table", "replacements"])
    page = ElementTree.fromstring(
        f"<div>{parser.render(make_report_with_name(name).to_markdown())}</div>"
    )
    assert "".join(page.itertext()).count(name) == 5
    assert not any(re.search(r":[\w+-]+:", run) for run in page.itertext())


@pytest.mark.parametrize("note", ["- a", "+ a", "1. a", "2) a"])
def test_markdown_note_is_not_parsed_as_list(note: str) -> None:
    assert [p.text for p in parse_markdown(make_report(["x"], [note])).iter("p")] == [note]


@needs_latex
def test_latex_supports_european_letters_and_subscripts(tmp_path: Path) -> None:
    names = ["Śląskie", "Þór", "Đakovo", "Ørsted", "CO₂", "m⁻¹", "a≠b"]
    printed = compile_latex(make_report(names).to_latex(), tmp_path).replace(" ", "")
    assert [name for name in [*names[:2], "CO2"] if name not in printed] == []


@needs_latex
@pytest.mark.parametrize("longtable", [False, True])
def test_latex_caption_is_numbered_and_escaped(tmp_path: Path, longtable: bool) -> None:
    latex = make_report_with_name("x").to_latex(
        caption="5% of a_b & c", label="tab:a_1", longtable=longtable
    )
    printed = compile_latex(latex, tmp_path)
    assert "Table 1: 5% of a_b & c" in printed
    assert "On x." not in printed
    assert r"\newlabel{tab:a_1}{{1}" in (tmp_path / "table.aux").read_text()


def test_latex_label_requires_caption_and_rejects_markup() -> None:
    assert r"\caption{On x.}\label{t}" in make_report_with_name("x").to_latex(label="t")
    with pytest.raises(ols.OlsFormulaError, match="needs caption="):
        make_report(["x"]).to_latex(label="t")
    with pytest.raises(ols.OlsFormulaError, match="must be a key"):
        make_report_with_name("x").to_latex(label=r"a}\input{b")


def test_to_frame_returns_formatted_cells() -> None:
    assert make_report_with_name("x").to_frame().to_dict("index") == {
        "x": {"x": "1.2e-09***", "b": "(0.5)", "c": "NaN"}
    }


@needs_latex
def test_longtable_includes_every_row(tmp_path: Path) -> None:
    names = ["[a]", "*b", "β", "größe", *(f"x{row}" for row in range(150))]
    printed = compile_latex(make_report(names).to_latex(longtable=True), tmp_path)
    assert re.findall(r"(\S+) .1\.5", printed) == names


def test_latex_numbers_use_math_mode() -> None:
    assert r"$1$&$.2{\times}10^{-9}{}^{***}$ & $(0$&$.5)$" in make_report_with_name("x").to_latex()


def test_latex_wraps_long_interaction_at_colon() -> None:
    assert rf"{'a' * 20}:\\{'b' * 20}" in make_report([f"{'a' * 20}:{'b' * 20}"]).to_latex()


def test_latex_long_label_continues_on_standard_error_row() -> None:
    latex = make_report([f"{'a' * 20}:{'b' * 20}", ""]).to_latex()
    assert f"{'a' * 20}: & $-1$&$.5$ \\\\\n{'b' * 20} & $-1$" in latex


@pytest.mark.parametrize("export", [str, Report.to_html, Report.to_markdown, Report.to_latex])
@pytest.mark.parametrize("control", ["\n", "\r", "\x1b", "\u2028", "\u202e"])
def test_control_characters_are_escaped(export: Callable[[Report], str], control: str) -> None:
    escaped = repr(control).strip("'")
    assert export(make_report_with_name(f"a{control}b")) == export(
        make_report_with_name(f"a{escaped}b")
    )


def test_text_aligns_numbers_at_decimal_point() -> None:
    body = [["a", NumberCell("-112.5*")], ["", NumberCell("(0.0123)")]]
    table = Table("", [Grid(["", "A"], body, footer=[["n", "12"]])], ["A note."])
    assert str(Report(table)).splitlines() == [
        "=============",
        "        A",
        "-------------",
        "a  -112.5*",
        "     (0.0123)",
        "-------------",
        "n      12",
        "=============",
        "A note.",
    ]


@pytest.mark.parametrize(
    ("name", "columns"), [("体重", 4), ("e\u0301te\u0301", 3), ("🐧", 2), ("x" * 200, 200)]
)
def test_text_alignment_counts_terminal_columns(name: str, columns: int) -> None:
    lines = str(make_report([name, "a"])).splitlines()
    assert lines[3:5] == [f"{name}  -1.5", f"{'a':{columns}}  -1.5"]


def test_long_name_widens_every_block() -> None:
    lines = str(make_report_with_name("x" * 100)).splitlines()
    rule, facts, row = lines[1], lines[2], lines[6]
    assert len(rule) == len(facts) == len(row) > 200


@pytest.mark.parametrize("display", [repr, Report._repr_html_])
def test_large_table_is_truncated_for_display(display: Callable[[Report], str]) -> None:
    names = [f"x{row}" for row in range(2000)]
    rendered = display(make_report(names, notes=["long " * 5000, *names]))
    assert len(rendered) < 15_000
    for part in ("x0", "1,960 more rows", "x1999", "1,981 more", "print()"):
        assert part in rendered


@pytest.mark.parametrize("export", [str, Report.to_html, Report.to_markdown, Report.to_latex])
def test_exports_are_not_truncated(export: Callable[[Report], str]) -> None:
    names = [f"row{row}" for row in range(2000)]
    assert re.findall(r"row\d+", export(make_report(names))) == names


def test_short_table_is_not_truncated() -> None:
    rendered = make_report_with_name("x")
    assert (repr(rendered), rendered._repr_html_()) == (str(rendered), rendered.to_html())


@needs_latex
@pytest.mark.parametrize("longtable", [False, True])
def test_latex_summary_fits_article_width(tmp_path: Path, longtable: bool) -> None:
    model = ols.fit("body_mass_g ~ flipper_length_mm + species + sex", ols.datasets.penguins())
    compile_latex(r"\noindent" + model.summary().to_latex(longtable=longtable), tmp_path)
    assert "Overfull" not in (tmp_path / "table.log").read_text(errors="replace")
