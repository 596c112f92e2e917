# Marginal means and their differences from emmeans. Run from this directory: Rscript marginal.R
library(emmeans)
emm_options(msg.interaction = FALSE, msg.nesting = FALSE)

set.seed(1)
n <- 90
d <- data.frame(
  g = sample(letters[1:4], n, TRUE, 4:1), h = sample(c("u", "v"), n, TRUE),
  dose = sample(c(1, 2, 8), n, TRUE), x = round(runif(n, 1, 9), 2), z = round(runif(n, 1, 3), 2),
  flag = runif(n) < 0.3, treated = rbinom(n, 1, 0.3), w = round(runif(n, 0.5, 3), 1),
  cl = sample(15, n, TRUE)
)
d$y <- round(5 + match(d$g, letters) / 2 + (d$h == "v") + d$x / 3 + d$treated + rnorm(n), 2)
d$gappy <- replace(d$z, d$x > 8, NA)
d$holed <- ifelse(d$g == "b", "u", d$h)
d$inner <- paste0(d$g, ifelse(d$g == "a", d$dose, d$h))
d$twice <- 2 * d$x
write.csv(d, "marginal_data.csv", row.names = FALSE, quote = FALSE, na = "")

estimates <- function(grid, adjust) {
  table <- as.data.frame(summary(grid, infer = TRUE, adjust = adjust))
  labels <- seq_len(match("SE", names(table)) - 2)
  figures <- table[-labels]
  names(figures) <- c("estimate", "se", "df", "lower", "upper", "t", "pvalue")
  c(list(labels = lapply(table[labels], as.character)), figures)
}

case <- function(formula, specs, by = NULL, at = NULL, fit = NULL, adjust = "tukey") {
  call <- c(list(as.formula(formula), quote(d)), lapply(fit[names(fit) %in% c("weights", "offset")], as.name))
  model <- do.call("lm", call)
  options <- list(model, specs, by = by, at = as.list(at))
  if (!is.null(fit$cov_type)) options$vcov. <- sandwich::vcovHC(model, fit$cov_type)
  if (!is.null(fit$cluster)) {
    options$vcov. <- sandwich::vcovCL(model, d[[fit$cluster]], type = "HC1")
    options$df <- length(unique(d[[fit$cluster]])) - 1
  }
  means <- do.call(emmeans, options)
  record <- list(
    formula = formula, specs = specs, by = by, at = at, fit = fit, table = estimates(means, "none"),
    pairs = sapply(adjust, function(a) estimates(pairs(means), a), simplify = FALSE)
  )
  jsonlite::toJSON(record, auto_unbox = TRUE, digits = I(12), na = "null", null = "null")
}

every <- c("tukey", "holm", "bonferroni", "none")
writeLines(c(
  case("y ~ g", "g", adjust = every),
  case("y ~ 0 + g + x", "g"),
  case("y ~ g * h + x", "g"),
  case("y ~ g * h + x", "g", by = "h", adjust = every),
  case("y ~ g * h", c("g", "h")),
  case("y ~ g * h + flag", "h", by = c("flag", "g")),
  case("y ~ g * x", "g", by = "x", at = list(x = c(2, 7.5))),
  case("y ~ g * log(x)", "g", at = list(x = c(2, 7.5))),
  case("y ~ g + poly(x, 2)", "x", at = list(x = c(6, 2, 4))),
  case("y ~ g * h", "h", at = list(g = c("c", "a"))),
  case("y ~ g * h", "g", at = list(g = c("c", "a", "b"), h = "v")),
  case("log(y) ~ g + log(x) + x:z + I(z^2)", "g"),
  case("y ~ factor(dose) * h + scale(x)", "dose"),
  case("y ~ factor(dose) * h + ordered(g)", "h"),
  case("y ~ h + cut(x, c(0, 3, 6, 9)) + I(z > 2)", "h"),
  case("y ~ g * flag", "flag"),
  case("y ~ g * treated", "g"),
  case("y ~ g * treated", "treated"),
  case("y ~ g + x + gappy", "g"),
  case("y ~ g * h + x", "g", fit = list(weights = "w")),
  case("y ~ g + offset(log(z))", "g"),
  case("y ~ g + x", "g", fit = list(offset = "z")),
  case("y ~ g * h + x", "g", fit = list(weights = "w", cov_type = "HC3")),
  case("y ~ g * h + x", "g", fit = list(cluster = "cl")),
  case("y ~ g * holed", "g", adjust = every),
  case("y ~ g * holed", "g", by = "holed", adjust = every),
  case("y ~ g + x + twice", "g"),
  case("y ~ g + x + twice", "g", at = list(x = 1)),
  case("y ~ g / inner", "g"),
  case("y ~ g + inner + h", "h"),
  case("y ~ g + x:inner", "g"),
  case("y ~ g + inner", "inner", by = "g", adjust = "none")
), "marginal.jsonl")
