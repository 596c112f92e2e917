# Write expected.jsonl: the results of fixest and AER for each case of cases.py, which says how to run this.
suppressMessages({library(fixest); library(AER)})
setFixest_notes(FALSE)
setFixest_nthreads(1)
directory <- commandArgs(trailingOnly = TRUE)
NULL_VALUE <- 0.5 # of the Anderson-Rubin test

to_formula <- function(...) as.formula(paste(...))

choose_covariance <- function(options, has_effects) {
  type <- options$cov_type %||% "classical"
  is_corrected <- !(type %in% c("HC0", "CR0") || type == "HAC" && is.null(options$unit))
  vcov <- switch(type,
    classical = "iid", HC0 = , HC1 = "hetero",
    CR0 = , CR1 = to_formula("cluster ~", paste(options$cluster, collapse = "+")),
    HAC = to_formula("NW(", options$maxlags, ") ~", paste(c(options$unit, options$time), collapse = "+")),
    DK = to_formula("DK(", options$maxlags, ") ~", options$time))
  ssc <- ssc(K.adj = is_corrected, G.adj = is_corrected, G.df = if (has_effects) "min" else "conventional")
  function(model) vcov(model, vcov = vcov, ssc = ssc, vcov_fix = FALSE)
}

# Hansen's J from its definition: the minimum of the two-step GMM criterion.
compute_hansen_j <- function(model, weights, clusters) {
  z <- model$x$instruments
  x <- model$x$regressors
  scores <- rowsum(z * weights * residuals(model), clusters)
  root <- chol(crossprod(scores))
  whiten <- function(values) backsolve(root, crossprod(z * weights, values), transpose = TRUE)
  sum(qr.resid(qr(whiten(x)), whiten(model$y))^2)
}

run_case <- function(case, data) {
  options <- case$options
  sides <- trimws(strsplit(case$formula, "~")[[1]])
  parts <- trimws(strsplit(sides[2], "|", fixed = TRUE)[[1]])
  response <- sides[1]; controls <- parts[1]; endogenous <- tail(parts, 1); instruments <- sides[3]
  effects <- if (length(parts) == 3) parts[2]
  estimate <- function(formula) feols(formula, data, weights = ~.weight, fixef.tol = 1e-11)
  data$.weight <- if (is.null(options$weights)) 1 else data[[options$weights]]
  data <- data[obs(estimate(as.formula(case$formula))), ]
  model <- estimate(as.formula(case$formula))
  covariance <- choose_covariance(options, !is.null(effects))
  # The Wald F of the columns of `added`, in a regression on them and the terms `terms`.
  test_columns <- function(values, terms, added) {
    colnames(added) <- paste0(".added", seq_len(ncol(added)))
    rows <- cbind(data, added, .response = values)
    formula <- to_formula(".response ~", terms, "+", paste(colnames(added), collapse = "+"),
                          if (!is.null(effects)) paste("|", effects))
    fit <- feols(formula, rows, weights = ~.weight, fixef.tol = 1e-11)
    names <- intersect(colnames(added), names(coef(fit)))
    v <- covariance(fit)[names, names, drop = FALSE]
    if (min(eigen(v)$values) <= 0) NA else sum(coef(fit)[names] * solve(v, coef(fit)[names])) / length(names)
  }
  build_columns <- function(terms) model.matrix(to_formula("~", terms), data)[, -1, drop = FALSE]
  x <- build_columns(endogenous)
  z <- build_columns(instruments)
  y <- eval(str2lang(response), data)
  first_stage_residuals <- sapply(model$iv_first_stage, resid)
  variances <- diag(covariance(model))
  result <- list(
    names = I(sub("^fit_", "", names(coef(model)))), estimate = I(unname(coef(model))),
    se = I(unname(sqrt(ifelse(variances > 0, variances, NA)))), nobs = nobs(model),
    first_stage_f = I(unname(apply(x, 2, test_columns, controls, z))),
    wu_hausman = test_columns(y, paste(controls, "+", endogenous), first_stage_residuals),
    anderson_rubin = test_columns(y - NULL_VALUE * rowSums(x), controls, z),
    response_mean = fitstat(model, "my", simplify = TRUE))
  if (sum(model$fixef_sizes) > 200) return(result) # too many dummies for ivreg

  dummies <- if (!is.null(effects)) paste("+", gsub("(\\w+)", "factor(\\1)", effects))
  dummy_fit <- ivreg(to_formula(response, "~", controls, dummies, "+", endogenous, "|", controls,
                                dummies, "+", instruments), data = data, weights = .weight, x = TRUE)
  table <- summary(dummy_fit, diagnostics = TRUE)
  result$ivreg <- list(rsquared = table$r.squared, rsquared_adj = table$adj.r.squared,
                       sigma = table$sigma, diagnostics = unname(table$diagnostics))
  type <- options$cov_type %||% "classical"
  is_independent <- type %in% c("HC0", "HC1")
  is_one_way <- length(options$cluster) == 1 && is.null(effects)
  if (ncol(z) > ncol(x) && (is_independent || is_one_way)) {
    clusters <- if (is_independent) seq_len(nrow(data)) else data[[options$cluster[[1]]]]
    result$hansen_j <- compute_hansen_j(dummy_fit, data$.weight, clusters)
  }
  result
}

cases <- jsonlite::read_json(file.path(directory, "cases.json"))
lines <- vapply(seq_along(cases), function(k) {
  result <- suppressMessages(run_case(cases[[k]], read.csv(file.path(directory, paste0(k - 1, ".csv")))))
  jsonlite::toJSON(c(formula = cases[[k]]$formula, result), auto_unbox = TRUE, digits = I(12), na = "null")
}, "")
writeLines(lines, "expected.jsonl")
