# Write expected.jsonl: fixest's sunab() for the cases that staggered_cases.py passes as JSON.
library(fixest)
setFixest_nthreads(1)
to_columns <- function(table) list(estimate = I(unname(table[, 1])), se = I(unname(table[, 2])))

# fixest's wald() tests the cohorts' coefficients, so their averages by period are tested here.
compute_pretrend_f <- function(model) {
  coefficients <- coef(model, agg = FALSE)
  cells <- grep("^t::-", names(coefficients), value = TRUE)
  if (!length(cells)) return(NA)
  sizes <- colSums(model$weights * model.matrix(model)[, cells, drop = FALSE])
  periods <- sub(":cohort.*", "", cells)
  shares <- t(outer(periods, unique(periods), "==") * sizes)
  effects <- shares %*% coefficients[cells] / rowSums(shares)
  shares <- shares / rowSums(shares)
  covariance <- shares %*% model$cov.scaled[cells, cells] %*% t(shares)
  tryCatch(drop(t(effects) %*% solve(covariance, effects)) / length(effects), error = \(e) NA)
}

run_case <- function(case) {
  data <- read.csv(case$path)
  # fixest drops the rows of a missing cohort, and keeps most rows of units treated throughout.
  data$g[!is.finite(data$g) | data$g == 0] <- 10000
  data <- data[data$g > ave(data$t, data$g, FUN = min), ]
  if (is.null(case$weights)) data$w <- 1
  covariance <- if (!is.null(case$cluster)) reformulate(case$cluster) else
    if (is.null(case$cov_type)) "iid" else "hetero"
  model <- feols(as.formula(case$formula), data, vcov = covariance, notes = FALSE,
                 weights = ~ w, fixef.tol = 1e-11,
                 data.save = TRUE)
  table <- coeftable(model)
  jsonlite::toJSON(list(
    name = case$name, nobs = nobs(model), aliased = length(model$collin.var),
    att = to_columns(aggregate(model, "att")),
    period = to_columns(table[grepl("^t::", rownames(table)), , drop = FALSE]),
    cohort = to_columns(aggregate(model, "cohort")),
    x = to_columns(table[rownames(table) == "x", , drop = FALSE]),
    pretrend_f = compute_pretrend_f(model)
  ), auto_unbox = TRUE, digits = I(12), na = "null")
}

cases <- jsonlite::fromJSON(readLines(file("stdin"), warn = FALSE), simplifyVector = FALSE)
writeLines(vapply(cases, run_case, ""), "expected.jsonl")
