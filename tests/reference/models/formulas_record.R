# The compared values of an lm fit, as one line of JSON. Shared by formulas.R and textbook.R.

library(splines)
contr.sdif <- MASS::contr.sdif

# The suffixes that patsy gives to the columns of a contrast matrix.
contrast_suffixes <- function(coding, levels) {
  size <- length(levels)
  is_coded <- function(make) isTRUE(all.equal(coding, make(size), check.attributes = FALSE))
  bracket <- function(prefix, labels) paste0("[", prefix, labels, "]")
  for (base in seq_len(size)) {
    if (is_coded(function(n) contr.treatment(n, base))) return(bracket("T.", levels[-base]))
  }
  if (is_coded(contr.sum)) return(bracket("S.", levels[-size]))
  if (is_coded(contr.helmert)) return(bracket("H.", levels[-1]))
  if (is_coded(contr.sdif)) return(bracket("D.", levels[-size]))
  if (is_coded(contr.poly)) return(c(".Linear", ".Quadratic", ".Cubic", paste0("^", 4:99))[1:(size - 1)])
  bracket("custom", seq_len(ncol(coding)) - 1)
}

relabel <- function(values, coding) {
  if (is.matrix(values)) colnames(values) <- paste0("[", seq_len(ncol(values)) - 1, "]")
  if (is.null(coding)) return(values)
  values <- as.factor(values)
  if (is.character(coding)) coding <- get(coding)(nlevels(values))
  colnames(coding) <- contrast_suffixes(coding, levels(values))
  levels(values) <- paste0("[", levels(values), "]")
  attr(values, "contrasts") <- coding
  values
}

# Only the labels change: model.matrix() still decides which columns exist, and in what order.
column_names <- function(fit) {
  frame <- fit$model
  for (name in names(frame)[-1]) frame[[name]] <- relabel(frame[[name]], fit$contrasts[[name]])
  sub("(Intercept)", "Intercept", colnames(model.matrix(terms(fit), frame)), fixed = TRUE)
}

# The condition number of the estimable columns, each scaled to unit length.
scaled_condition <- function(fit) {
  triangle <- qr.R(fit$qr)[seq_len(fit$rank), seq_len(fit$rank), drop = FALSE]
  kappa(sweep(triangle, 2, sqrt(colSums(triangle^2)), "/"), exact = TRUE)
}

predictions <- function(fit, new, weights) {
  at <- function(interval, rankdeficient = "simple") suppressWarnings(predict(
    fit, new, interval = interval, se.fit = TRUE, weights = weights, rankdeficient = rankdeficient
  ))
  mean <- at("confidence")
  table <- cbind(mean$fit[, "fit"], mean$se.fit, mean$fit[, "lwr"], at("prediction")$fit[, "upr"])
  # R also calls a row of zeros not estimable, though its prediction is plainly zero.
  is_zero_row <- mean$se.fit %in% 0
  table[is.na(at("none", "NA")$fit) & !is_zero_row, ] <- NA
  # Rule: a missing value gives NaN. R ignores one that only aliased columns use.
  frame <- suppressWarnings(model.frame(delete.response(terms(fit)), new, na.action = na.pass))
  table[!complete.cases(cbind(frame, 0)), ] <- NA
  unname(table)
}

record <- function(fit, new, new_weights) {
  fit_summary <- summary(fit)
  f <- if (is.null(fit_summary$fstatistic)) c(NA, NA, NA) else unname(fit_summary$fstatistic)
  last <- max(which(!is.na(coef(fit))))
  list(
    names = I(column_names(fit)),
    params = I(unname(coef(fit))),
    bse = I(unname(sqrt(diag(vcov(fit))))),
    last_interval = unname(confint(fit)[last, ]),
    last_pvalue = coef(fit_summary)[fit$rank, 4],
    statistics = c(
      nobs(fit), fit$df.residual, fit_summary$sigma, fit_summary$r.squared,
      fit_summary$adj.r.squared, f[1], AIC(fit), BIC(fit)
    ),
    predictions = if (nrow(new) > 0) predictions(fit, new, new_weights) else list(),
    condition = signif(scaled_condition(fit), 2)
  )
}

as_json <- function(fields) jsonlite::toJSON(fields, auto_unbox = TRUE, digits = I(12), na = "null")

read_cases <- function() lapply(readLines(file("stdin")), jsonlite::fromJSON)
