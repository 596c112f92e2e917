"""Random formulas over the whole grammar, for the columns of formulas_data.csv.

Every formula is also valid R, so both implementations receive identical text. Operators are
deliberately joined without parentheses, to test operator precedence.
"""

import random
import re

# A template's <placeholders> are filled from the rule of that name.
RULES = {
    "real": ["x", "x", "z", "z", "u", "n", "`my var`", "Sepal.Length"],
    "smooth": ["x", "z", "u", "v", "Sepal.Length", "log(u)", "sqrt(v)", "x + z", "<learned>"],
    "positive": ["u", "v", "Sepal.Length", "u + v", "n + 1", "u * 2", "abs(x) + 0.5", "exp(z)"],
    "constant": ["2", "3", "0.5", "1.5", "pi", "2L", "1e-1", ".25", "shift"],
    "sign": ["+", "-"],
    "operator": ["+", "-", "*", "*"],
    "comparison": ["<", "<=", ">", ">="],
    "true": ["TRUE", "True", "T"],
    "false": ["FALSE", "False", "F"],
    "arithmetic": [
        "<real>^2", "<real>**2", "z^3", "-<real>^2", "2^-z", "u^0.5^2", "-z^2 + <real>", "1 / u",
        "<real> <operator> <real>", "<real> <operator> <real> <operator> <constant>",
        "<real> - <real> - <real> / u / 2", "(<real> <sign> <constant>)^2", "<real> * -<real>",
        "(<real> <sign> <real>) / (<positive>)", "n %% 3", "n %/% 2", "-<real> %% 2",
        "<real> %/% 0.5", "2 * n %% 4", "<real> %% -2", "flag * <real>", "flag + (<condition>)",
        "(<condition>) * <real>", "<function> <operator> <real>", "<learned> <operator> <real>",
    ],
    "function": [
        "log(<positive>)", "log(<positive>, 2)", "log(<positive>, base = 10)",
        "log(base = 3, x = <positive>)", "log2(<positive>)", "log10(<positive>)",
        "log1p(<positive>)", "exp(z)", "exp(-z^2 / 2)", "expm1(p)", "sqrt(<positive>)",
        "abs(<real> - 1)", "sin(<real>)", "cos(2 * pi * <real> / 12)", "tan(p)", "asin(sqrt(p))",
        "acos(p)", "atan(<real>)", "atan2(x, z)", "sinh(z)", "cosh(z)", "tanh(<real>)",
        "round(<real>)", "round(<real>, 1)", "round(<real>, digits = 2)", "round(10 * u, -1)",
        "signif(<real>, 2)", "floor(<real>)", "ceiling(<real>)", "trunc(<real>)", "sign(z)",
        "pmin(<real>, 1.5)", "pmax(<real> - 1, 0)", "pmax(x, z, 0)", "pmin(x, v, na.rm = <true>)",
        "ifelse(<condition>, <real>, <constant>)", "ifelse(is.na(x), 0, x)",
        "ifelse(test = <condition>, no = <real>, yes = 0)", "as.numeric(<condition>)",
        "as.numeric(o)", "as.numeric(f)", "as.numeric(factor(g))", "as.numeric(day)",
        "as.integer(<real>)", "np.log(<positive>)", "np.sqrt(<positive>)", "np.exp(z)",
        "np.power(<real>, 2)", "np.maximum(<real>, 1)", "np.abs(z)", "np.log1p(<positive>)",
        "np.where(<condition>, <real>, 0)", "double(<real>)", "log(<function>^2 + 1)",
        "ifelse(z > -1, log(z + 1), NA)", "as.numeric(factor(f))", "as.numeric(as.factor(f))",
        "qlogis(p)", "plogis(z)", "qnorm(p)", "pnorm(z)",
    ],
    "learned": [
        "scale(<smooth>)", "scale(<real>, scale = <false>)", "scale(<real>, center = <false>)",
        "scale(<real>, <true>, <false>)", "scale(<real>, center = 1, scale = 2)",
        "center(<smooth>)", "standardize(<smooth>)", "(z - mean(z))", "(u - median(u))^2",
        "(x - mean(x, na.rm = <true>)) / sd(x, na.rm = <true>)", "(v - mean(v)) / sd(v)",
        "(z - min(z)) / (max(z) - min(z))", "log(u / max(u))", "abs(z - median(z))",
        "scale(scale(z)^2)", "exp(scale(u) / 2)", "z / sqrt(var(z))",
    ],
    "basis": [
        "poly(<smooth>, 2)", "poly(<smooth>, 3)", "poly(<smooth>, degree = 2)", "poly(z, 1)",
        "poly(<smooth>, 2, raw = <true>)", "poly(z, degree = 3, raw = <true>)",
        "poly(z, u, degree = 2)", "poly(x, v, degree = 2)", "poly(z, u, p, degree = 1)",
        "poly(x, z, degree = 2, raw = <true>)", "bs(<smooth>)", "bs(<smooth>, df = 4)",
        "bs(<smooth>, 5)", "bs(<smooth>, df = 3, degree = 1)", "bs(<smooth>, degree = 2)",
        "bs(z, knots = c(-0.5, 0.5))", "bs(z, knots = 0, degree = 2, Boundary.knots = c(-4, 4))",
        "bs(u, df = 5, intercept = <true>)", "bs(z, df = 4, Boundary.knots = c(-1.5, 1.5))",
        "bs(u, knots = quantile(u, c(0.3, 0.6)))", "ns(<smooth>, 2)", "ns(<smooth>, df = 3)",
        "ns(<smooth>, df = 4)", "ns(z)", "ns(u, knots = 2:3)", "ns(u, knots = median(u))",
        "ns(z, df = 3, intercept = <true>)", "ns(z, df = 3, Boundary.knots = c(-1, 1))",
        "ns(x, knots = c(1.5, 0.5), Boundary.knots = c(-1, 3))", "cbind(z, u)",
    ],
    "condition": [
        "<real> <comparison> 1.2", "z <comparison> x", "n == 3", "k != 6", 'g == "a"', "h != 'u'",
        'g %in% c("a", "c")', "n %in% 1:3", "!k %in% c(4, 8)", "!flag", "flag == <true>",
        "x > 1 & z < 0.5", "x > 1 | v > 2", "!z > 0 & flag", "flag | z > 0 & u < 2", "is.na(v)",
        "z > median(z)", "u > mean(u)", 'o >= "mid"', 'f == "west"', "n %% 2 == 0",
        'day > as.Date("1971-01-15")', 'day <= "1970-12-31"', "n %in% seq(0, 8, by = 2)",
    ],
    "group": ["g", "g", "h", "f"],
    "contrast": [
        "sum", "helmert", "poly", "treatment", "contr.sum", "contr.helmert", "contr.sdif",
        "Sum", "Helmert", "Poly", "Diff", "Treatment",
    ],
    "factor": [
        "factor(k)", "as.factor(k)", "factor(k, levels = c(8, 4, 6))", "factor(flag)", "factor(o)",
        'factor(g, levels = c("c", "a", "b"))', 'factor(g, c("b", "a"))', "factor(n > 2)",
        'factor(k, labels = c("four", "six", "eight"))', "factor(k, ordered = <true>)",
        "factor(pmin(n, 3))", "factor(round(p) / 2)", "ordered(k)", "as.ordered(g)",
        'ordered(g, levels = c("b", "c", "a"))', 'relevel(f, ref = "east")', "relevel(f, 2)",
        'relevel(factor(g), "b")', 'relevel(factor(k), ref = "6")', "interaction(g, h)",
        "interaction(h, k)", 'interaction(h, f, sep = "_", drop = <true>)', "cut(<smooth>, 3)",
        "cut(u, breaks = 2)", "cut(z, c(-Inf, 0, 1, Inf))", "cut(n, c(0, 2, 4, 20))",
        "cut(n, c(0, 2, 4, 20), right = <false>)", "cut(n, c(0, 2, 20), include.lowest = <true>)",
        'cut(p, 3, labels = c("low", "mid", "high"))', "cut(z, 3, ordered_result = <true>)",
        "cut(u, quantile(u, 0:3 / 3), include.lowest = <true>)", "cut(100 * z, 3, dig.lab = 2)",
        'ifelse(<condition>, "yes", "no")', "C(<group>)", "C(k)", "C(<group>, <contrast>)",
        "C(<group>, <contrast>)", "C(factor(k), <contrast>)", "C(o, <contrast>)",
        'C(g, Treatment(reference = "b"))', "C(f, Treatment('east'))",
        "C(f, contr.treatment, base = 2)", 'factor(f, labels = c("W", "E", "N"))',
        "cut(p, seq(0, 1, length.out = 4))", "cut(p, seq(from = 0, to = 1, 0.25))",
    ],
    "variable": [
        "<real>", "<real>", "<real>", "<group>", "<group>", "<group>", "<other>", "<other>",
        "I(<arithmetic>)", "I(<arithmetic>)", "<function>", "<function>", "I(<learned>)",
        "<basis>", "<basis>", "<factor>", "<factor>", "<factor>", "I(<condition>)",
    ],
    "other": ["o", "o", "flag", "flag", "day", "wait", 'Q("my var")', "scale(<smooth>)", "(z > 0)"],
    "response": [
        *["y"] * 12, "log(y)", "sqrt(y)", "1 / y", "y^2", "y - off", "I(y / 10)", "np.log(y)",
        "scale(y)", "y - mean(y)", "log(y + 1, 2)", "y > 20", "-y", "(y^0.5 - 1) / 0.5",
    ],
    "intercept": [*["@"] * 14, "@ - 1", "0 + @", "@ + 0", "-1 + @", "1 + @", "0 + @ + 1"],
    "offset": ["offset(off)", "offset(log(v))", "offset(2 * off)", "offset(off) + offset(p)"],
    "subset": [
        "z > -1", 'g != "a"', "n >= 2 & u < 5", 'f %in% c("west", "east")', "!is.na(v)",
        "x < 2 | flag", "k != 4", 'o != "mid"',
    ],
}  # fmt: skip

# Capital letters stand for different variables.
TERM_TEMPLATES = [
    "A", "A + B", "A + B", "A + B + C", "A + B + C + D", "A * B", "A * B", "A:B", "A + A:B",
    "B + A:B", "A:B + B + A", "A * B + C", "C + A:B", "A / B", "A / B / C", "A / (B + C)",
    "(A + B) / C", "A + B %in% A", "B %in% A", "A + (B + C) %in% A", "A + B + C %in% (A + B)",
    "A * B * C", "(A + B + C)^2", "(A + B + C)**2", "(A + B)^2 + C", "(A + B + C)^3 - A:B:C",
    "(A + B + C)^2 - B:A", "A * B - A", "A * B - B + C", "A + B + C - B", "A + B - C",
    "A * (B + C)", "(A + B) * (C + D)", "(A + B):(C + D)", "(A + B):C", "A:B + A:C", "A:B + C:B",
    "A:B:C", "A + B + A:B:C", "A * B + B * C", "A + A + B:B", "A * B / C", "A / B * C",
    "A:B * C", "(A * B - A:B) * C", "A + B - (A + C) + C", "(A + B:C)^2", "-A + B + A",
]  # fmt: skip
DOT_TEMPLATES = [
    ".", ". - A", ".^2", ". + A:B", ". * A", ". - A - B", "(. - A)^2", "B + .", ". + I(p^2)",
]  # fmt: skip
UNTRANSFORMED_COLUMNS = ["x", "z", "u", "g", "h", "f", "o", "flag", "`my var`", "Sepal.Length"]
CONTRASTS = ["treatment", "sum", "helmert", "poly", "sdif"]
CUSTOM_CONTRASTS = [[2, 0], [-1, 1], [-1, -1.5]]


def expand_template(template: str, rng: random.Random) -> str:
    """Fill every placeholder of a template, to any depth."""
    return re.sub(
        r"<([a-z]+)>",
        lambda placeholder: expand_template(rng.choice(RULES[placeholder[1]]), rng),
        template,
    )


def draw_distinct_variables(rng: random.Random) -> list[str]:
    """Draw four different variables."""
    variables: dict[str, str] = {}
    while len(variables) < 4:
        text = expand_template("<variable>", rng)
        variables[normalize_synonyms(text)] = text
    return list(variables.values())


def normalize_synonyms(text: str) -> str:
    """Normalize `text`, because R treats synonymous expressions as distinct variables."""
    text = text.replace("**", "^").replace("'", '"').replace('Q("my var")', "`my var`")
    return re.sub(r"\b([TF])(RUE|rue|ALSE|alse)\b", r"\1", text).replace("2L", "2")


def substitute_variables(template: str, variables: list[str]) -> str:
    """Replace the capital letters in `template` with `variables`."""
    return re.sub("[A-D]", lambda letter: variables["ABCD".index(letter[0])], template)


def draw_case(rng: random.Random) -> dict[str, object]:
    """Draw a formula, and the arguments to fit it with."""
    case: dict[str, object] = {}
    columns: list[str] = []  # The data's columns, if the formula has a dot.
    if rng.random() < 0.06:
        variables = rng.sample(UNTRANSFORMED_COLUMNS, 3)
        columns = ["y", *(name.strip("`") for name in variables)]
        terms = substitute_variables(rng.choice(DOT_TEMPLATES), variables)
    else:
        variables = draw_distinct_variables(rng)
        terms = substitute_variables(rng.choice(TERM_TEMPLATES), variables)
    terms = expand_template("<intercept>", rng).replace("@", terms)
    if rng.random() < 0.08:
        terms += expand_template(" + <offset>", rng)
    case["formula"] = formula = f"{expand_template('<response>', rng)} ~ {terms}"
    if columns:
        mentioned = [name for name in ("off", "p", "v") if re.search(rf"\b{name}\b", formula)]
        case["columns"] = columns + mentioned
    if rng.random() < 0.2:
        case["weights"] = "w"
    if rng.random() < 0.06 and "off" not in formula:
        case["offset"] = "off"
    if rng.random() < 0.15 and not columns:
        case["subset"] = expand_template("<subset>", rng)
    if rng.random() < 0.5:
        case["contrasts"] = draw_contrasts(variables, rng, filtered="subset" in case)
    return case


def draw_contrasts(variables: list[str], rng: random.Random, filtered: bool) -> dict[str, object]:
    """Draw a contrast coding for each untransformed factor in `variables`."""
    selected: dict[str, object] = {
        name: rng.choice(CONTRASTS) for name in ("g", "h", "f", "o") if name in variables
    }
    if "g" in selected and not filtered and rng.random() < 0.3:
        selected["g"] = CUSTOM_CONTRASTS
    return selected
