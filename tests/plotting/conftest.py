import io

import pytest


@pytest.fixture(autouse=True)
def pyplot():
    pytest.importorskip("matplotlib").use("Agg")
    from matplotlib import pyplot

    yield pyplot
    pyplot.close("all")


@pytest.fixture
def render():
    """Return a function that renders a figure to SVG, which exposes invalid text."""

    def render(plot):
        import matplotlib

        svg = io.StringIO()
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            plot.figure.savefig(svg, format="svg")
        return svg.getvalue()

    return render
