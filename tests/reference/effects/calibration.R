# Calibration, by inverting predict.lm's prediction interval.
source("common.R")
library(splines)
d <- data.frame(x = rep(c(1, 2, 4, 6, 8, 10), 2), w = rep(c(4, 2, 1), 4))
d$y <- c(3.1, 4.8, 8.4, 11.2, 13.1, 14.9, 2.7, 5.2, 8.0, 10.8, 13.6, 15.2)

case <- function(formula, y, replicates = 1, weight = 1, fit = NULL) {
  model <- model_of(formula, fit)
  band <- function(x) {
    predict(model, data.frame(x), interval = "prediction", weights = weight * replicates, se.fit = TRUE)
  }
  root <- function(column) uniroot(function(x) band(x)$fit[, column] - y, c(0.5, 12), tol = 1e-13)$root
  estimate <- root("fit")
  slope <- diff(band(estimate + c(-1e-5, 1e-5))$fit[, "fit"]) / 2e-5
  se <- sqrt(band(estimate)$se.fit^2 + sigma(model)^2 / (weight * replicates)) / abs(slope)
  ends <- sort(c(root("lwr"), root("upr")))
  record(
    formula = formula, fit = fit, y = y, replicates = replicates, weight = weight,
    estimate = estimate, se = unname(se), lower = ends[1], upper = ends[2]
  )
}

write.csv(d, "calibration_data.csv", row.names = FALSE, quote = FALSE)
writeLines(c(
  case("y ~ x", 9),
  case("y ~ x", 12, replicates = 3),
  case("y ~ 0 + x", 9),
  case("y ~ x", 9, weight = 2, fit = list(weights = "w")),
  case("y ~ x + I(x^2)", 6),
  case("y ~ poly(x, 3)", 12),
  case("y ~ ns(x, 2)", 12, replicates = 2),
  case("log(y) ~ log(x)", 2),
  case("I(1 / y) ~ I(1 / x)", 0.2)
), "calibration.jsonl")
