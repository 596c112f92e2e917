# Trends, back-transformed and weighted means, contrasts, letters and joint tests from emmeans.
source("common.R")
library(emmeans)
library(splines)
emm_options(msg.interaction = FALSE, msg.nesting = FALSE)
set.seed(1)

estimates <- function(grid, ...) {
  table <- as.data.frame(summary(grid, infer = TRUE, ...))
  table$null <- NULL
  labels <- seq_len(match("SE", names(table)) - 2)
  figures <- lapply(table[-labels], I)
  names(figures) <- c("estimate", "se", "df", "lower", "upper", "t", "pvalue")
  c(list(labels = lapply(table[labels], function(x) I(as.character(x)))), figures)
}

# The options that are not named here go to both programs. `same` is how emmeans spells the model.
means_of <- function(formula, call, fit, same = formula, tran = NULL) {
  model <- model_of(same, fit)
  call$at <- as.list(call$at)
  call <- c(list(model, vcov. = covariance_of(model, fit), df = df_of(model, fit)), call)
  if (!is.null(call$var)) return(do.call(emtrends, c(call, delta.var = 1e-7)))
  grid <- do.call(emmeans, call)
  if (is.null(tran)) grid else update(grid, tran = tran)
}

case <- function(formula, ..., fit = NULL, contrasts = list(), same = formula, tran = NULL) {
  means <- means_of(formula, list(...), fit, same, tran)
  compared <- lapply(contrasts, function(call) {
    own <- call
    if (identical(call$method, "trt.vs.ctrl") && is.null(call$adjust)) own$adjust <- "mvt"
    if (!is.null(call$interaction)) own$interaction <- unlist(call$interaction)
    list(call = call, table = estimates(do.call(contrast, c(list(means), own))))
  })
  record(formula = formula, call = list(...), fit = fit, table = estimates(means), contrasts = compared)
}

pairwise <- list(list(method = "pairwise", adjust = "holm"))
adjusted <- lapply(c("sidak", "scheffe", "fdr", "mvt"), function(a) list(method = "pairwise", adjust = a))
named <- lapply(c("poly", "consec", "eff", "trt.vs.ctrl"), function(m) list(method = m))
planned <- list(method = list(first = c(1, -1, 0, 0), rest = c(1, 1, -1, -1) / 2))
everything <- c(adjusted, named, list(
  planned, c(planned, adjust = "scheffe"), list(method = "trt.vs.ctrl", ref = "c"),
  list(method = "revpairwise", adjust = "bonferroni")
))

writeLines(c(
  case("y ~ g", specs = "g", contrasts = everything),
  case("y ~ g * h + x", specs = "g", by = "h", contrasts = everything),
  case("y ~ g * h + x", specs = "g", fit = list(weights = "w", cov_type = "HC3"), contrasts = everything),
  case("y ~ g + x", specs = "g", fit = list(cluster = "cl"), contrasts = everything),
  case("y ~ g * holed", specs = "g", contrasts = c(adjusted[c(1, 3)], list(planned))),
  case("y ~ factor(cl)", specs = "cl", contrasts = named[1]),
  case("y ~ factor(dose) * h", specs = "dose", contrasts = named),
  case("y ~ g * h", specs = c("g", "h"), contrasts = list(
    list(interaction = "pairwise"), list(interaction = list("poly", "consec"), adjust = "holm"),
    list(method = "eff")
  )),
  case("y ~ g * h * flag", specs = c("h", "flag"), by = "g", contrasts = list(list(interaction = "consec"))),
  case("y ~ g * x", specs = "g", var = "x", contrasts = c(pairwise, named)),
  case("y ~ g * log(x) * h + z", specs = "g", by = "h", var = "x", contrasts = pairwise),
  case("y ~ h * poly(x, 3)", specs = "x", by = "h", var = "x", at = list(x = c(2, 6))),
  case("y ~ g * ns(x, 2) + x:z", specs = "g", var = "x", fit = list(weights = "w", cov_type = "HC1")),
  case("y ~ x * z", specs = "z", var = "x", at = list(z = 1:3), contrasts = pairwise),
  case("log(y) ~ g * log(x) + z", specs = "g", var = "log(x)", contrasts = pairwise),
  case("y ~ h * sqrt(x)", specs = "h", var = "sqrt(x)", at = list(x = c(2, 6))),
  case("y ~ g * h + x", specs = "1"),
  case("y ~ g * x", specs = "1", var = "x"),
  case("y ~ g * holed * x", specs = "g", var = "x"),
  case("y ~ g * h * x", specs = "g", var = "x", weights = "proportional"),
  case("log(y) ~ g * h + x", specs = "g", type = "response", contrasts = everything),
  case("log(y) ~ g * h", specs = c("g", "h"), type = "response", contrasts = list(list(interaction = "consec"))),
  case("log(y) ~ g", specs = "g", type = "response", contrasts = list(list(method = list(sum = c(1, 1, 0, 0))))),
  case("log10(y) ~ g + x", specs = "g", type = "response", contrasts = pairwise),
  case("log2(y) ~ g + x", specs = "g", type = "response", fit = list(cov_type = "HC2"), contrasts = pairwise),
  case("log1p(y) ~ g", specs = "g", type = "response", contrasts = pairwise),
  case("log(y + 2) ~ g", specs = "g", type = "response", contrasts = pairwise),
  case("sqrt(y) ~ g", specs = "g", type = "response", contrasts = pairwise),
  case("I(y^0.3) ~ g", specs = "g", type = "response", tran = make.tran("power", 0.3), contrasts = pairwise),
  case("I(1 / y) ~ g", specs = "g", type = "response", tran = "inverse", contrasts = pairwise),
  case("I((y^0.5 - 1) / 0.5) ~ g", specs = "g", type = "response", tran = make.tran("boxcox", 0.5)),
  case("qlogis(share) ~ g", specs = "g", type = "response", tran = "logit", contrasts = pairwise),
  case("y ~ g * h + x", specs = "g", weights = "proportional", contrasts = pairwise),
  case("y ~ g * h * flag", specs = "h", weights = "proportional"),
  case("y ~ h * treated + flag * factor(dose) + g", specs = "h", by = "flag", weights = "proportional"),
  case("y ~ h * g + flag", specs = "h", weights = "proportional", fit = list(weights = "w")),
  case("y ~ h * g + flag", specs = "h", weights = "proportional", at = list(g = c("a", "c"))),
  case("y ~ g + inner + flag", specs = "flag", weights = "proportional"),
  case("y ~ g / inner", specs = "g", weights = "proportional"),
  case(
    "y ~ g + x | cl", specs = "g", weights = "proportional", fit = list(weights = "w"),
    same = "y ~ g + x + factor(cl)", contrasts = c(everything, list(list(method = list(sum = c(1, 1, 0, 0)))))
  ),
  case("log(y) ~ h + x | cl + g", specs = "h", weights = "proportional", type = "response",
    same = "log(y) ~ h + x + factor(cl) + g", contrasts = pairwise
  ),
  case("y ~ h + x:g | g", specs = "h", weights = "proportional", same = "y ~ h + x:g + g"),
  case("y ~ h * x | cl", specs = "h", var = "x", fit = list(cov_type = "HC1"),
    same = "y ~ h * x + factor(cl)", contrasts = pairwise
  ),
  case("y ~ h / g", specs = "g", contrasts = pairwise),
  case("y ~ h / g + x", specs = "h"),
  case("y ~ h / g", specs = "g", by = "h", contrasts = pairwise),
  case("y ~ g / holed", specs = "holed"),
  case("y ~ g / holed + flag", specs = "g", contrasts = pairwise),
  case("y ~ h / flag / factor(treated)", specs = "treated")
), "means.jsonl")

lettered <- function(formula, ..., fit = NULL, adjust = "tukey", alpha = 0.05) {
  means <- means_of(formula, list(...), fit)
  table <- multcomp::cld(means, Letters = letters, adjust = adjust, alpha = alpha)
  record(
    formula = formula, call = list(...), fit = fit, adjust = adjust, alpha = alpha,
    estimate = table$emmean, letters = gsub(" ", "", table$.group)
  )
}

writeLines(c(
  lettered("y ~ g", specs = "g"),
  lettered("y ~ g * h + x", specs = "g", by = "h"),
  lettered("y ~ g * h + x + treated", specs = c("g", "h")),
  lettered("y ~ g * h + x + treated", specs = c("g", "h"), adjust = "none"),
  lettered("y ~ inner + x", specs = "inner", adjust = "none", alpha = 0.1),
  lettered("y ~ factor(cl) + x + g", specs = "cl", adjust = "none", alpha = 0.3),
  lettered("y ~ g + x", specs = "g", fit = list(weights = "w", cov_type = "HC3"), adjust = "holm")
), "letters.jsonl")

# joint_tests rounds F to three decimals, but not its p-value.
joint <- function(formula, by = NULL, fit = NULL, same = formula, curved = NULL) {
  model <- model_of(same, fit)
  table <- joint_tests(model, by = by, vcov. = covariance_of(model, fit), df = df_of(model, fit))
  table <- as.data.frame(table)[table[["model term"]] != "(confounded)", ]
  # R averages a factor's test over mean(x) - 1 and mean(x) + 1. For a curve, take it at the mean.
  if (!is.null(curved)) {
    at_mean <- as.data.frame(joint_tests(model, cov.reduce = mean))
    is_factor_term <- !grepl(curved, table[["model term"]])
    columns <- c("F.ratio", "p.value")
    table[is_factor_term, columns] <- at_mean[columns]
  }
  record(
    formula = formula, by = by, fit = fit,
    labels = lapply(table[c(by, "model term")], function(x) I(as.character(x))),
    df_num = I(table$df1), df_denom = I(table$df2), F = I(table$F.ratio), pvalue = I(table$p.value)
  )
}

writeLines(c(
  joint("y ~ g * h"),
  joint("y ~ g:h"),
  joint("y ~ g * h * flag + x", fit = list(weights = "w")),
  joint("y ~ g * h + x", by = "h"),
  joint("y ~ factor(dose) * h * flag", by = c("h", "flag")),
  joint("y ~ g * x + log(z)", fit = list(cov_type = "HC3")),
  joint("y ~ h * poly(x, 2)", curved = "x"),
  joint("y ~ h * treated + x * z", fit = list(cluster = "cl")),
  joint("y ~ g * holed"),
  joint("y ~ g * holed", by = "holed"),
  joint("y ~ h / g"),
  joint("y ~ g / x + h"),
  joint("y ~ 0 + g + g:x + g:z", fit = list(weights = "w")),
  joint("y ~ g + inner + h")
), "joint_tests.jsonl")
