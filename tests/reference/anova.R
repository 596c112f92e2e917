# R's ANOVA tables, term deletions and additions, and stepwise searches.
# Run here with `Rscript anova.R`: it writes anova_data.csv and anova.jsonl.

set.seed(4)
n <- 120
draw <- function(levels, chances) sample(levels, n, TRUE, chances)
d <- data.frame(
  a = draw(c("a1", "a2", "a3"), c(3, 2, 2)), b = draw(c("b1", "b2", "b3"), c(2, 3, 2)),
  c = draw(c("c1", "c2"), c(3, 2)), x = round(rnorm(n, 5), 2), z = round(runif(n, 1, 9), 2),
  u = round(rnorm(n), 2), v = round(rnorm(n), 2), w = draw(1:4, 4:1), cl = draw(1:30, NULL)
)
d$y <- with(d, round(x + 0.3 * z + (a == "a2") * (1 + (b == "b3") + 0.5 * x) + rnorm(n, sd = z / 4), 2))
d$twice <- 2 * d$x
d$gaps <- replace(d$u + d$v^2, c(3, 17, 40, 41, 88), NA)
d$holed <- with(d, ifelse(a == "a1" & b == "b3", "b1", b))  # crossed with a, one cell is empty
d$within <- paste0(d$a, d$c)  # nested in a
write.csv(d, "anova_data.csv", row.names = FALSE, quote = FALSE, na = "")
d <- read.csv("anova_data.csv", na.strings = "", stringsAsFactors = TRUE)

fit <- function(formula, weights = NULL, data = d) {
  do.call(lm, list(as.formula(formula), data, weights = if (!is.null(weights)) as.name(weights)))
}
with_sum_coding <- function(expression) {
  old <- options(contrasts = c("contr.sum", "contr.poly"))
  on.exit(options(old))
  expression
}
covariances <- list(
  HC0 = function(m) sandwich::vcovHC(m, "HC0"),
  HC3 = function(m) sandwich::vcovHC(m, "HC3"),
  CR1 = function(m) sandwich::vcovCL(m, d$cl, type = "HC1"),
  HAC = function(m) sandwich::NeweyWest(m, lag = 3, prewhite = FALSE)
)

lines <- character()
# The dot keeps an argument k from matching the kind.
record <- function(.kind, ..., table = NULL, columns = NULL) {
  fields <- Filter(Negate(is.null), list(kind = .kind, ...))
  if (!is.null(table)) {
    fields$rows <- I(rownames(table))
    fields$table <- lapply(columns, function(column) I(table[[column]]))
  }
  lines <<- c(lines, jsonlite::toJSON(fields, auto_unbox = TRUE, digits = I(12), na = "null"))
}

anova_columns <- c(df = "Df", sum_sq = "Sum Sq", F = "F value", pvalue = "Pr(>F)")
drop_columns <- c(df = "Df", sum_sq = "Sum of Sq", F = "F value", pvalue = "Pr(>F)")
term_columns <- c(drop_columns, rss = "RSS", aic = "AIC")

full_rank <- c(
  "y ~ x + a", "y ~ a * b", "y ~ a * b * c", "y ~ a * x + z", "y ~ a * c * x", "y ~ x * z + b",
  "y ~ a / x", "y ~ a / b", "y ~ poly(x, 2) * a + offset(z)", "y ~ 0 + a * b", "y ~ 0 + x + z",
  "y ~ (a + b + c)^2", "y ~ a * c + gaps"
)
deficient <- c(
  "y ~ a * holed", "y ~ a * holed * c", "y ~ x + twice + a", "y ~ a + within + x",
  "y ~ a * holed + x * c", "y ~ a:b + x"
)
for (formula in c(full_rank, deficient)) for (weights in list(NULL, "w")) {
  m <- fit(formula, weights)
  summed <- with_sum_coding(fit(formula, weights))
  case <- function(kind, ...) record(kind, formula = formula, weights = weights, ...)
  case("anova", type = 1, table = anova(m), columns = anova_columns)
  case("anova", type = 2, table = suppressMessages(car::Anova(m)), columns = anova_columns)
  if (formula %in% full_rank) {
    table <- car::Anova(summed, type = 3)
    case("anova", type = 3, table = table[rownames(table) != "(Intercept)", ], columns = anova_columns)
  } else {  # car refuses these
    case("deficient", table = drop1(summed, . ~ ., test = "F")[-1, ], columns = drop_columns)
  }
  case("drop1", table = drop1(m, test = "F"), columns = term_columns)
}

for (formula in c("y ~ a * b", "y ~ a * x + c * z")) {
  for (weights in list(NULL, "w")) for (cov in names(covariances)) for (type in 2:3) {
    m <- if (type == 3) with_sum_coding(fit(formula, weights)) else fit(formula, weights)
    table <- suppressMessages(car::Anova(m, type = type, vcov. = covariances[[cov]](m)))
    table <- table[!rownames(table) %in% c("(Intercept)", "Residuals"), ]
    if (cov == "CR1") {
      table$`Pr(>F)` <- pf(table$F, table$Df, length(unique(d$cl)) - 1, lower.tail = FALSE)
    }
    record("anova", formula = formula, weights = weights, cov = cov, type = type,
           table = table, columns = c(df = "Df", F = "F", pvalue = "Pr(>F)"))
  }
}

plain_chain <- c("y ~ x", "y ~ x + z + a", "y ~ x + z + a * b")
chains <- list(
  plain_chain, rev(plain_chain), c("y ~ 1", "y ~ x", "y ~ poly(x, 3)"),
  c("y ~ a", "y ~ within"), c("y ~ 0 + x", "y ~ x", "y ~ 0 + a + x"),
  c("y ~ I(x + z)", "y ~ x + z"), c("y ~ z + offset(x)", "y ~ z + x + a"),
  c("y ~ a + holed", "y ~ a * holed"), c("y ~ x", "y ~ x + twice", "y ~ x + twice + z"),
  c("y ~ a:x", "y ~ a * x"), c("y ~ gaps", "y ~ gaps * c")
)
for (chain in chains) for (weights in list(NULL, "w")) {
  record("nested", formulas = chain, weights = weights,
         table = do.call(anova, lapply(chain, fit, weights)),
         columns = c(df_resid = "Res.Df", ssr = "RSS", df = "Df", sum_sq = "Sum of Sq", F = "F",
                     pvalue = "Pr(>F)"))
}
for (cov in c("HC3", "HAC")) for (weights in list(NULL, "w")) {
  table <- do.call(lmtest::waldtest, c(lapply(plain_chain, fit, weights), vcov = covariances[[cov]]))
  record("nested", formulas = plain_chain, weights = weights, cov = cov, table = table,
         columns = c(df_resid = "Res.Df", df = "Df", F = "F", pvalue = "Pr(>F)"))
}

additions <- list(
  c("y ~ x", "~ . + z + a + twice"), c("y ~ a + b + x", "~ .^2"), c("y ~ 1", "~ a * b + x"),
  c("y ~ a + holed + offset(z)", "~ a * holed + poly(x, 2)"), c("y ~ x", "~ . + gaps + z")
)
for (pair in additions) for (weights in list(NULL, "w")) {
  rows <- if (grepl("gaps", pair[2])) na.omit(d) else d
  record("add1", formula = pair[1], scope = pair[2], weights = weights, columns = term_columns,
         table = add1(fit(pair[1], weights, rows), as.formula(pair[2]), test = "F"))
}

searches <- list(
  list(formula = "y ~ a * b * c + x + z + u + v"),
  list(formula = "y ~ (a + b + x + z + u)^2", direction = "backward"),
  list(formula = "y ~ (a + b + x + z + u)^2", k = round(log(n), 3)),
  list(formula = "y ~ 1", upper = "~ (a + b + c + x + z + u)^2", direction = "forward"),
  list(formula = "y ~ u + v + c", upper = "~ (. + a + x + z)^2"),
  list(formula = "y ~ u + v + x", lower = "~ u", upper = "~ . + a * b + z"),
  list(formula = "y ~ x + twice + a * holed + within + u"),
  list(formula = "y ~ a * x + u + poly(v, 2) + offset(z)"),
  list(formula = "y ~ a + x + z + gaps + c"),
  list(formula = "y ~ 0 + x + z + u + v"),
  list(formula = "y ~ u + v")
)
for (search in searches) for (weights in list(NULL, "w")) {
  s <- modifyList(list(direction = "both", k = 2, lower = "~ 1", upper = "~ ."), search)
  m <- fit(s$formula, weights, if (grepl("gaps", s$formula)) na.omit(d) else d)
  scope <- lapply(s[c("lower", "upper")], as.formula)
  best <- step(m, scope, direction = s$direction, k = s$k, trace = 0)
  do.call(record, c("step", search, list(
    weights = weights, terms = I(labels(terms(best))), nobs = nobs(best), aic = AIC(best)
  )))
}

for (pair in list(
  c("y ~ x + z", ". ~ . - x"), c("y ~ a * b", "~ . - a:b + x"), c("y ~ x + a", "log(.) ~ .^2"),
  c("y ~ x + offset(z)", ". ~ . * a"), c("y ~ 0 + x", ". ~ . + a"), c("y ~ 0 + x", ". ~ . + 1"),
  c("y ~ x + a", ". ~ . - 1"), c("y ~ x + gaps", ". ~ . - gaps"), c("y ~ x + a", "z ~ ."),
  c("y ~ x + offset(z)", ". ~ . - x"), c("y ~ x + offset(z)", ". ~ u"), c("y ~ 1", ". ~ . + x"),
  c("y ~ 0 + x + z", ". ~ . * c"), c("y - z ~ x", "2 * . ~ ."), c("y ~ a * b", ". ~ . - a")
)) {
  m <- update(lm(as.formula(pair[1]), d, weights = w), as.formula(pair[2]))
  record("update", formula = pair[1], change = pair[2], weights = "w",
         terms = I(labels(terms(m))), nobs = nobs(m), aic = AIC(m))
}

writeLines(lines, "anova.jsonl")
