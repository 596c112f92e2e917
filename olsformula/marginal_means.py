"""The result class of `LinearModel.emmeans` and `LinearModel.emtrends`."""

from collections.abc import Mapping, Sequence
from typing import Any

lazy from matplotlib.axes import Axes

from olsformula.api_hints import validate_method_keywords
from olsformula.emmeans.contrasts import build_contrast_table
from olsformula.emmeans.letters import build_letters_table
from olsformula.emmeans.means import GridMeans
from olsformula.plotting.means import plot_means
from olsformula.tables.results import ResultTable

type ContrastSpec = str | Mapping[str, Any]


@validate_method_keywords
class MarginalMeans:
    """The model's means or slopes, averaged over the non-focal predictors."""

    def __init__(self, means: GridMeans) -> None:
        self._means = means

    @property
    def table(self) -> ResultTable:
        """The means as a table of estimates.

        Returns
        -------
        ResultTable
            A row per mean, indexed by the ``by`` columns and then the others.

        Examples
        --------
        >>> means = ols.fit("body_mass_g ~ species + sex", penguins).emmeans("sex")
        >>> means.table["estimate"].round().to_dict()
        {'female': 3841.0, 'male': 4508.0}
        """
        return self._means.build_means_table(self._means.to_frame())

    def pairs(self, adjust: str = "tukey", *, reverse: bool = False) -> ResultTable:
        """Test all pairwise differences of the means, within each ``by`` group.

        Parameters
        ----------
        adjust
            The multiplicity adjustment of the p-values and intervals in each group:
            ``"tukey"``, ``"sidak"``, ``"scheffe"``, ``"bonferroni"``, ``"holm"``, ``"fdr"``,
            ``"mvt"`` or ``"none"``.
        reverse
            Subtract the earlier level from the later.

        Returns
        -------
        ResultTable
            ``estimate se t df pvalue lower upper``, indexed by names such as ``"a - b"``. Means
            that were back-transformed from a logarithm give ratios, named ``"a / b"``.

        Examples
        --------
        >>> means = ols.fit("body_mass_g ~ species + sex", penguins).emmeans("sex")
        >>> means.pairs(reverse=True)["estimate"].round().to_dict()
        {'male - female': 668.0}
        """
        return build_contrast_table(
            self._means, "revpairwise" if reverse else "pairwise", adjust, None, None
        )

    def contrast(
        self,
        method: ContrastSpec | None = None,
        adjust: str | None = None,
        *,
        ref: Any = None,
        interaction: ContrastSpec | Sequence[ContrastSpec] | bool | None = None,
    ) -> ResultTable:
        """Test linear combinations of the means, within each ``by`` group.

        Parameters
        ----------
        method
            ``"trt.vs.ctrl"``, ``"consec"``, ``"poly"``, ``"eff"`` (the default), ``"pairwise"``
            or ``"revpairwise"``. Or a dict that names each contrast and gives its weights, as a
            list in the table's order or as a dict by level.
        adjust
            As in `pairs`, or ``"dunnett"``. The default depends on ``method``.
        ref
            The level that is the control in ``"trt.vs.ctrl"``. By default it is the first.
        interaction
            Instead of ``method``, one method for each factor, or the same for all: the result
            is the contrasts of each factor's contrasts.

        Returns
        -------
        ResultTable
            ``estimate se t df pvalue lower upper``.

        Examples
        --------
        >>> means = ols.fit("body_mass_g ~ species + sex", penguins).emmeans("species")
        >>> means.contrast("trt.vs.ctrl", ref="Gentoo")["estimate"].round().to_dict()
        {'Adelie - Gentoo': -1378.0, 'Chinstrap - Gentoo': -1351.0}
        >>> means.contrast({"Gentoo vs others": [-0.5, -0.5, 1]})["estimate"].round().to_dict()
        {'Gentoo vs others': 1364.0}
        """
        return build_contrast_table(self._means, method, adjust, ref, interaction)

    def letters(self, adjust: str = "tukey") -> ResultTable:
        """Build a compact letter display, where significantly different means share no letter.

        Parameters
        ----------
        adjust
            As in `pairs`. The tests are at the means' own ``alpha``, within each ``by`` group.

        Returns
        -------
        ResultTable
            `table`, with a column ``letters``. The lowest mean has "a".

        Examples
        --------
        >>> means = ols.fit("body_mass_g ~ species + sex", penguins).emmeans("species")
        >>> means.letters()["letters"].to_dict()
        {'Adelie': 'a', 'Chinstrap': 'a', 'Gentoo': 'b'}
        """
        return build_letters_table(self._means, adjust)

    def plot(self, *, letters: bool = False, ax: Axes | None = None) -> Axes:
        """Draw the means and their intervals along the first predictor, in a color per group.

        Parameters
        ----------
        letters
            Write the letters of `letters` above the intervals.
        ax
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> means = ols.fit("body_mass_g ~ species * sex", penguins).emmeans("species | sex")
        >>> means.plot(letters=True).get_xlabel()
        'species'
        """
        return plot_means(self._means, letters, ax)

    def __str__(self) -> str:
        return str(self.table)

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> Any:
        """Render the table as HTML, for Jupyter."""
        return self.table._repr_html_()
