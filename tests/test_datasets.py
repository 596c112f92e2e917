import olsformula as ols
from olsformula.datasets import castle, penguins


def test_penguins_match_published_table() -> None:
    data = penguins()
    assert data["species"].value_counts().to_dict() == {
        "Adelie": 152,
        "Gentoo": 124,
        "Chinstrap": 68,
    }
    assert list(data.isna().sum().items()) == [
        ("species", 0),
        ("island", 0),
        ("bill_length_mm", 2),
        ("bill_depth_mm", 2),
        ("flipper_length_mm", 2),
        ("body_mass_g", 2),
        ("sex", 11),
        ("year", 0),
    ]


def test_penguins_returns_independent_copy() -> None:
    changed = penguins()
    changed["year"] = 0
    assert penguins()["year"].min() == 2007


def test_castle_is_balanced_and_matches_published_estimate() -> None:
    data = castle()
    assert data.groupby("state")["year"].apply(list).tolist() == [list(range(2000, 2011))] * 50
    assert ((data["law"] > 0) == (data["year"] >= data["law_year"])).all()
    model = ols.fit("log(homicide) ~ law + state + factor(year)", data)
    assert round(model.params["law"], 4) == 0.0877  # Cheng and Hoekstra (2013), table 5
