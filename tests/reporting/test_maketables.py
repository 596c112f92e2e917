import numpy as np
import pytest
import statsmodels.formula.api as smf
from maketables import ETable

import olsformula as ols


def test_maketables_output_matches_statsmodels(sample_data):
    formula = "z ~ x + g"
    table = ETable(
        [ols.fit(formula, sample_data), smf.ols(formula, sample_data).fit()],
        coef_fmt="b* (se) t p [ci95l, ci95u] [ci90l, ci90u]",
        model_stats=["N", "r2", "adj_r2", "fvalue", "ll", "df_resid"],
    )
    assert table.df.columns.get_level_values(0).tolist() == ["z", "z"]
    assert len(table.df) == 10
    assert table.df.iloc[:, 0].tolist() == table.df.iloc[:, 1].tolist()


@pytest.mark.filterwarnings("ignore:. clusters are few")
@pytest.mark.parametrize(
    ("options", "expected"),
    [({"cov_type": "HC3"}, ["HC3", "-"]), ({"cluster": "cl"}, ["by: cl", "4"])],
)
def test_maketables_names_covariance(sample_data, options, expected):
    table = ETable(
        [ols.fit("y ~ x", sample_data, **options)], model_stats=["se_type", "n_clusters"]
    )
    assert table.df.iloc[-2:, 0].tolist() == expected


def test_maketables_shows_absorbed_effects_and_within_rsquared():
    castle = ols.datasets.castle()
    sides = ["law", "law | state", "law | state + year"]
    fits = [ols.fit(f"log(homicide) ~ {side}", castle) for side in sides]
    cells = ETable(fits, model_stats=["N", "r2_within"]).df
    assert set(cells.columns.get_level_values(0)) == {"log(homicide)"}
    assert cells.loc["fe"].to_numpy().tolist() == [["-", "x", "x"], ["-", "-", "x"]]
    demeaned = castle.assign(homicide=np.log(castle["homicide"]))[["homicide", "law"]]
    demeaned -= demeaned.groupby(castle["state"]).transform("mean")
    without, within, _ = cells.iloc[-1]
    assert without == "-"
    assert float(within) == pytest.approx(demeaned.corr().iloc[0, 1] ** 2, abs=5e-4)
