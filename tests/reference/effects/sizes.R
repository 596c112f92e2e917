# Effect sizes and standardized coefficients from effectsize.
source("common.R")
library(effectsize)
options(contrasts = c("contr.sum", "contr.poly"), es.use_symbols = FALSE)

sizes <- function(formula, type, fit = NULL, same = formula) {
  model <- model_of(same, fit)
  table <- if (type == 1) anova(model) else car::Anova(model, type = type)
  eta <- eta_squared(table, verbose = FALSE)
  record(
    formula = formula, type = type, fit = fit, terms = I(eta$Parameter), eta_sq_partial = I(eta[[2]]),
    omega_sq_partial = I(omega_squared(table, verbose = FALSE)[[2]]),
    eta_sq_lower = I(eta$CI_low), eta_sq_upper = I(eta$CI_high)
  )
}

writeLines(c(
  sizes("y ~ g", 1),
  sizes("y ~ g * h + x", 1),
  sizes("y ~ g * h + x", 2),
  sizes("y ~ g * h + x + z", 3),
  sizes("y ~ g * h + x", 2, list(weights = "w")),
  sizes("y ~ g * holed + x", 1),
  sizes("y ~ g * h + x | cl", 2, same = "y ~ factor(cl) + g * h + x")
), "effect_sizes.jsonl")

options(contrasts = c("contr.treatment", "contr.poly"))

standardized <- function(formula, fit = NULL, same = formula) {
  model <- standardize(model_of(same, fit), verbose = FALSE)
  shown <- !is.na(coef(model)) & (same == formula | !grepl("Intercept|factor\\(cl", names(coef(model))))
  se <- sqrt(diag(covariance_of(model, fit)))
  record(formula = formula, fit = fit, estimate = unname(coef(model)[shown]), se = unname(se[names(which(shown))]))
}

writeLines(c(
  standardized("y ~ x + z + treated"),
  standardized("y ~ x * z + I(x^2) + g"),
  standardized("y ~ factor(dose) + flag + x * h"),
  standardized("y ~ poly(x, 2) + poly(z, 2, raw = TRUE)"),
  standardized("y ~ x * gappy"),
  standardized("y ~ x * z", list(weights = "w")),
  standardized("y ~ x * h", list(cov_type = "HC3")),
  standardized("y ~ x + z + twice"),
  standardized("y ~ x * z | cl", same = "y ~ x * z + factor(cl)")
), "standardized.jsonl")
