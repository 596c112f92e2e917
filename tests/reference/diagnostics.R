# Influence, variance inflation, Box-Cox profiles and residual tests from R, car, MASS and lmtest.
# Run from this directory: Rscript diagnostics.R
set.seed(5)
n <- 24
d <- data.frame(
  x = round(runif(n, 1, 10), 1), g = sample(rep(c("a", "b", "c"), 8)),
  h = sample(rep(c("u", "v"), 12)), w = sample(4, n, TRUE), o = round(rnorm(n), 1)
)
d$z <- round(d$x / 2 + rnorm(n), 1)
d$y <- round(exp(1 + 0.2 * d$x + 0.3 * (d$g == "b") + rnorm(n, sd = 0.25)), 2)
d$gaps <- replace(d$z, c(3, 17), NA)
d$w0 <- replace(d$w, c(1, 8, 9), 0)
d$x2 <- 2 * d$x

cases <- list(
  simple = list("y ~ x"),
  factors = list("y ~ x + z + g + h"),
  interaction = list("y ~ x * g + poly(z, 2)"),
  weighted = list("y ~ x + z + g", "w"),
  zero_weights = list("y ~ x + z", "w0"),
  gaps = list("y ~ x + gaps + h"),
  offset = list("y ~ x + z + offset(o)", "w"),
  no_intercept = list("y ~ 0 + x + z"),
  cell_means = list("y ~ 0 + g + x"),
  aliased = list("y ~ x + x2 + z")
)

# MASS does not weight the transformed response, so weighted profiles are refitted one by one.
boxcox_llf <- function(power, X, y, w) {
  logs <- log(y) - mean(log(y))
  z <- if (power == 0) logs else expm1(power * logs) / power
  -length(y) / 2 * log(sum(w * lm.wfit(X, z, w)$residuals^2))
}

boxcox <- function(m, X, y, w) {
  powers <- (-20:20) / 10
  llf <- function(power) boxcox_llf(power, X, y, w)
  best <- optimize(llf, c(-2, 2), maximum = TRUE, tol = 1e-10)
  limit <- function(range) {
    uniroot(function(p) llf(p) - best$objective + qchisq(0.95, 1) / 2, range, tol = 1e-12)$root
  }
  list(
    profile = if (all(w == 1)) MASS::boxcox(m, powers, plotit = FALSE)$y else sapply(powers, llf),
    power = best$maximum, lower = limit(c(-2, best$maximum)), upper = limit(c(best$maximum, 2))
  )
}

test <- function(result) unname(c(result$statistic, result$p.value))

record <- function(name) {
  formula <- cases[[name]][[1]]
  weights <- cases[[name]][2][[1]]
  used <- d
  used$weight <- if (is.null(weights)) 1 else d[[weights]]
  used <- used[used$weight > 0, ]
  m <- lm(as.formula(formula), used, weights = weight, y = TRUE)
  out <- list(
    formula = formula, weights = weights, rows = as.integer(names(resid(m))) - 1,
    influence = lapply(list(
      hat = hatvalues(m), rstandard = rstandard(m), rstudent = rstudent(m),
      cooks_d = cooks.distance(m), dffits = dffits(m), covratio = covratio(m)
    ), unname),
    dfbetas = unname(dfbetas(m)),
    bonferroni = unname(car::outlierTest(m, cutoff = Inf, n.max = 1)$p * nobs(m))
  )
  if (!name %in% c("simple", "aliased")) {
    out$gvif <- unname(as.matrix(suppressMessages(suppressWarnings(car::vif(m))))[, 1])
  }
  if (!name %in% c("offset", "no_intercept")) {
    out$boxcox <- boxcox(m, model.matrix(m), m$y, weights(m))
  }
  if (is.null(weights) && name != "aliased") {
    used <- used[names(resid(m)), ]
    plain <- lm(as.formula(formula), used)
    out$reset <- test(lmtest::resettest(plain))
    out$breusch_godfrey <- test(lmtest::bgtest(plain, type = "F"))
    if (name != "no_intercept") out$breusch_pagan <- test(lmtest::bptest(plain))
    out$breusch_pagan_fitted <- test(lmtest::bptest(plain, ~ fitted(plain), data = used))
  }
  out
}

json <- function(x) jsonlite::toJSON(x, digits = I(12), auto_unbox = TRUE, null = "null", na = "null")
lines <- sapply(names(cases), function(name) sprintf('"%s":%s', name, json(record(name))))
writeLines(
  sprintf('{"data":%s,\n"cases":{\n%s\n}}', json(as.list(d)), paste(lines, collapse = ",\n")),
  "diagnostics.json"
)
