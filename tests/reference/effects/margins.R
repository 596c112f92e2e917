# Average marginal effects from marginaleffects, and Lin's estimator from estimatr.
source("common.R")
library(marginaleffects)
library(splines)
options(marginaleffects_safe = FALSE)

# `same` is the model with dummies, where `formula` absorbs them.
case <- function(formula, variables = NULL, by = NULL, at = NULL, fit = NULL, same = formula) {
  model <- model_of(same, fit)
  rows <- d[rownames(model.frame(model)), ]
  for (name in names(at)) {
    rows <- do.call(rbind, lapply(at[[name]], function(value) replace(rows, name, value)))
  }
  groups <- c(by, names(at)[lengths(at) > 1])
  table <- avg_slopes(
    model, rows, variables,
    by = if (length(groups)) groups else TRUE, wts = if (is.null(fit$weights)) FALSE else fit$weights,
    vcov = covariance_of(model, fit), df = df_of(model, fit),
    eps = 1e-5, numderiv = list("fdforward", eps = 1) # the effects are linear in the coefficients
  )
  table <- as.data.frame(table)
  record(
    formula = formula, variables = variables, by = by, at = at, fit = fit,
    labels = lapply(table[c("term", "contrast", groups)], function(x) I(as.character(x))),
    table = lapply(with(table, list(
      estimate = estimate, se = std.error, t = statistic, df = rep_len(df_of(model, fit), nrow(table)),
      pvalue = p.value, lower = conf.low, upper = conf.high
    )), I)
  )
}

lin <- function(covariates, fit) {
  weights <- if (!is.null(fit$weights)) d$w
  clusters <- if (!is.null(fit$cluster)) d$cl
  model <- estimatr::lm_lin(y ~ treated, as.formula(paste("~", covariates)), d, weights, clusters = clusters)
  record(
    formula = paste0("y ~ treated * (", covariates, ")"), fit = fit,
    estimate = coef(model)[["treated"]], se = model$std.error[["treated"]], df = model$df[["treated"]]
  )
}

writeLines(c(
  case("y ~ x * z * g + I(x^2)"),
  case("y ~ 0 + g * x + flag * treated"),
  case("log(y) ~ log(x) * h + sqrt(z) + I(x / z)"),
  case("y ~ poly(x, 3) * h + ns(z, 3)"),
  case("y ~ bs(x, 5) + scale(z) * treated"),
  case("y ~ poly(x, z, degree = 2) + pmax(x - 4.005, 0)"),
  case("y ~ factor(dose) * x + h"),
  case("y ~ x * h + offset(log(x))"),
  case("y ~ x * gappy + g"),
  case("y ~ g * x + h * x", by = "h"),
  case("y ~ treated * (x + z)", "treated", by = "treated"),
  case("y ~ g * h * x", "x", by = c("g", "h")),
  case("y ~ x * z * h + I(x^2)", c("x", "h"), at = list(z = c(1, 2.5))),
  case("y ~ x * z * h + I(x^2)", "x", at = list(x = c(2, 5), h = "v")),
  case("y ~ g * x + h * z", "x", by = "h", at = list(g = c("b", "d"))),
  case("y ~ g * x + I(x^2)", fit = list(weights = "w")),
  case("y ~ g * x + h", by = "h", fit = list(weights = "w", cov_type = "HC3")),
  case("y ~ h * poly(x, 2)", fit = list(cluster = "cl")),
  case("y ~ g * holed + x * z", c("x", "z")),
  case("y ~ h * x + I(x^2) | cl", c("h", "x"), same = "y ~ h * x + I(x^2) + factor(cl)"),
  case(
    "y ~ x * z | cl + g", c("x", "z"),
    fit = list(weights = "w", cov_type = "HC1"), same = "y ~ x * z + factor(cl) + g"
  )
), "margins.jsonl")

writeLines(c(
  lin("x + z + h", list(cov_type = "HC2")),
  lin("x + gappy", list(cov_type = "HC2")),
  lin("log(x) + gappy + h", list(cov_type = "HC2", weights = "w")),
  lin("x + h", list(cov_type = "CR2", cluster = "cl"))
), "lin.jsonl")
