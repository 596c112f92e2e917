# Robust covariances and hypothesis tests from sandwich, estimatr, lmtest and car.
# Run from this directory: Rscript covariance.R
suppressMessages({
  library(car); library(estimatr); library(jsonlite); library(lmtest); library(sandwich)
})

set.seed(4)
n <- 150
data <- data.frame(
  x = round(as.numeric(arima.sim(list(ar = 0.6), n)) + 3, 3),
  z = round(rexp(n), 3),
  g = sample(c("a", "b", "c"), n, TRUE, c(5, 3, 2)),
  h = sample(c("u", "v"), n, TRUE),
  w = round(runif(n, 0.2, 4), 2),
  firm = sprintf("f%02d", sample(40, n, TRUE, 1 / (2 + 1:40))),  # from one row to over a dozen
  year = sample(2001:2012, n, TRUE),
  region = sample(letters[1:5], n, TRUE)
)
noise <- as.numeric(arima.sim(list(ar = 0.5), n)) * (0.5 + data$z) + sin(data$year)
data$y <- round(1 + 0.8 * data$x - 0.5 * data$z + (data$g == "b") + noise, 3)
data$gappy <- replace(data$x, c(3, 40, 41, 150), NA)
data$w0 <- replace(data$w, c(1, 2, 77, 100), 0)
data$twice <- 2 * data$x
data$k <- ifelse(data$g == "c", "u", data$h)  # g:k has an empty cell
write.csv(data, "covariance_data.csv", row.names = FALSE, quote = FALSE, na = "")
data <- read.csv("covariance_data.csv")

designs <- list(
  clean = list(formula = "y ~ x + z"),
  unbalanced = list(formula = "y ~ x + z + g * h"),
  weighted = list(formula = "y ~ x * g + z", weights = "w"),
  zero_weights = list(formula = "y ~ x + z", weights = "w0"),
  incomplete = list(formula = "y ~ gappy + z + g", weights = "w"),
  aliased = list(formula = "y ~ x + twice + z"),
  empty_cell = list(formula = "y ~ x + z + g * k", weights = "w"),
  no_intercept = list(formula = "y ~ 0 + x + z + g"),
  offset = list(formula = "y ~ x + g + offset(z)"),
  year_effects = list(formula = "y ~ x + z + factor(year)"),
  weighted_year_effects = list(formula = "y ~ x + z + factor(year)", weights = "w")
)

# sandwich counts rows of weight zero as observations, so they are taken out first.
rows_of <- function(design) {
  rows <- data[complete.cases(data[all.vars(as.formula(design$formula))]), ]
  rows$weight <- if (is.null(design$weights)) 1 else rows[[design$weights]]
  rows[rows$weight > 0, ]
}

slopes_f <- function(b, v) {
  slopes <- setdiff(names(b), "(Intercept)")
  v <- v[slopes, slopes]
  if (min(eigen(v)$values) < 1e-12) return(NA)
  drop(b[slopes] %*% solve(v, b[slopes])) / length(slopes)
}

record <- function(model, options, v, df) {
  b <- na.omit(coef(model))
  contrast <- cos(seq_along(b))  # brings in the entries off the diagonal
  tests <- suppressWarnings(coeftest(model, v, df = df))[names(b), ]
  list(options = options, se = tests[, 2], pvalue = tests[, 4], df = df, F = slopes_f(b, v),
       contrast_variance = drop(contrast %*% v %*% contrast))
}

# estimatr aliases other columns than lm does, so it is given the columns that lm kept.
cr2 <- function(model, rows, cluster, change = identity) {
  design <- change(model.matrix(model)[, !is.na(coef(model))])
  response <- rows$y - if (is.null(model$offset)) 0 else model$offset
  lm_robust(response ~ 0 + design, weights = rows$weight, clusters = rows[[cluster]],
            se_type = "CR2")
}

covariances <- function(design) {
  rows <- rows_of(design)
  model <- lm(as.formula(design$formula), rows, weights = weight)
  kept <- names(na.omit(coef(model)))
  hc <- lapply(paste0("HC", 0:3), function(type) {
    record(model, list(cov_type = type), vcovHC(model, type), df.residual(model))
  })
  hac <- lapply(list(0, 1, 5, NULL), function(lag) {
    v <- NeweyWest(model, lag = lag, prewhite = FALSE)
    record(model, list(cov_type = "HAC", maxlags = lag), v, df.residual(model))
  })
  clusters <- list("firm", "year", c("firm", "year"), c("firm", "year", "region"))
  cr <- lapply(clusters, function(cluster) {
    df <- min(sapply(rows[cluster], function(labels) length(unique(labels)))) - 1
    v0 <- vcovCL(model, rows[cluster], type = "HC0", cadjust = FALSE)
    v1 <- vcovCL(model, rows[cluster], type = "HC1")
    list(record(model, list(cov_type = "CR0", cluster = cluster), v0, df),
         record(model, list(cov_type = "CR1", cluster = cluster), v1, df))
  })
  adjusted <- lapply(c("firm", "year"), function(cluster) {
    robust <- cr2(model, rows, cluster)
    v <- matrix(vcov(robust), length(kept), dimnames = list(kept, kept))
    record(model, list(cov_type = "CR2", cluster = cluster), v, unname(robust$df))
  })
  c(hc, hac, unlist(cr, recursive = FALSE), adjusted)
}

hypotheses <- function(options, weights, vcov_of, df_of) {
  design <- list(formula = "y ~ x + z + g", weights = weights)
  model <- lm(y ~ x + z + g, rows_of(design), weights = weight)
  v <- vcov_of(model)
  f_test <- function(...) {
    test <- linearHypothesis(model, c(...), vcov. = v, error.df = df_of(model))
    c(test$F[2], test$`Pr(>F)`[2])
  }
  delta <- function(text) unlist(deltaMethod(model, text, vcov. = v)[1:2])
  list(
    options = c(options, weights = weights),
    f_test = list(
      "x = 2*z + 1" = f_test("x = 2*z + 1"),
      "g[T.b] = g[T.c], x + z = 0.5" = f_test("gb = gc", "x + z = 0.5")
    ),
    delta_method = list(
      "x / z" = delta("x / z"),
      "exp(g[T.b] - g[T.c]) * sqrt(x)" = delta("exp(gb - gc) * sqrt(x)"),
      "log(x) - z^2 + x^z" = delta("log(x) - z^2 + x^z")
    )
  )
}

# With z + x in the place of z, the coefficient of x is the first model's x - z.
cr2_difference <- function(weights) {
  rows <- rows_of(list(formula = "y ~ x + z + g", weights = weights))
  model <- lm(y ~ x + z + g, rows, weights = weight)
  robust <- cr2(model, rows, "firm", function(m) { m[, "z"] <- m[, "z"] + m[, "x"]; m })
  columns <- c("estimate", "std.error", "statistic", "df", "p.value", "conf.low", "conf.high")
  list(weights = weights, row = unlist(tidy(robust)[2, columns]))
}

json <- function(x) toJSON(x, digits = I(12), auto_unbox = TRUE, null = "null", na = "null")
lines <- function(kind, cases) sapply(cases, function(case) json(c(kind = kind, case)))
writeLines(c(
  unlist(lapply(names(designs), function(name) {
    cases <- covariances(designs[[name]])
    lines("covariance", lapply(cases, function(case) c(design = name, designs[[name]], case)))
  })),
  lines("hypotheses", list(
    hypotheses(list(cov_type = "classical"), NULL, vcov, df.residual),
    hypotheses(list(cov_type = "classical"), "w", vcov, df.residual),
    hypotheses(list(cov_type = "HC3"), "w", vcovHC, df.residual),
    hypotheses(list(cluster = "year"), NULL, function(m) vcovCL(m, data$year), function(m) 11)
  )),
  lines("cr2_difference", list(cr2_difference(NULL), cr2_difference("w")))
), "covariance.jsonl")
