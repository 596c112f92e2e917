# Write panel.csv and expected.json: fixest's results for an unbalanced panel with missing periods.
# Run from this directory with Rscript generate.R.
library(fixest)
set.seed(1)
data <- expand.grid(id = 1:12, t = c(1:10, 13:20, 25))
data <- data[runif(nrow(data)) < 0.8, ]
for (name in c("x", "z", "y")) data[[name]] <- round(rnorm(nrow(data)), 3)
data$w <- round(runif(nrow(data), 0.5, 2), 2)
write.csv(data, "panel.csv", row.names = FALSE)

cases <- list()
for (formula in c("y ~ x + z", "y ~ x + z | id", "y ~ x | id + t", "y ~ l(x) + d(z) | id")) {
  for (weighted in c(FALSE, TRUE)) for (lags in c(NA, 0, 4)) {
    model <- feols(as.formula(formula), data, panel.id = ~ id + t, notes = FALSE,
                   weights = if (weighted) data$w else rep(1, nrow(data)))
    table <- coeftable(model, vcov = if (is.na(lags)) "NW" else NW(lags))
    cases[[length(cases) + 1]] <- list(
      formula = sub("d(", "diff(", sub("l(", "lag(", formula, fixed = TRUE), fixed = TRUE),
      weights = if (weighted) "w" else NA, maxlags = lags,
      estimate = I(unname(table[, 1])), se = I(unname(table[, 2])), pvalue = I(unname(table[, 4]))
    )
  }
}
writeLines(jsonlite::toJSON(cases, auto_unbox = TRUE, digits = 14, na = "null"), "expected.json")
