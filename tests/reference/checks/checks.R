# Named residual tests, outlier tests, term predictions and drop1 with a scope, from stats, lmtest,
# sandwich and car. Run from this directory: Rscript checks.R
suppressMessages({library(lmtest); library(sandwich); library(car)})
set.seed(14)
n <- 60
d <- data.frame(
  x = round(runif(n, 1, 10), 1), z = round(rnorm(n), 2), dose = rep(c(1, 2, 4, 8, 16), 12),
  g = sample(rep(c("a", "b", "c"), 20)), h = sample(rep(c("u", "v"), 30)),
  w = sample(4, n, TRUE), o = round(rnorm(n), 1), firm = rep(1:12, each = 5), t = sample(n)
)
d$y <- round(2 + d$x + sqrt(d$dose) + (d$g == "b") + arima.sim(list(ar = 0.4), n) * d$x / 4, 2)
d$wild <- d$y + replace(numeric(n), c(7, 31), c(14, -17))
d$holes <- replace(d$z, c(3, 17), NA)
d$x2 <- 2 * d$x
write.csv(d, "data.csv", row.names = FALSE, na = "")
d <- read.csv("data.csv", stringsAsFactors = TRUE)

out <- file("checks.jsonl", "w")
record <- function(kind, formula, ..., fit = NULL, options = NULL) {
  line <- Filter(Negate(is.null), list(kind = kind, formula = formula, fit = fit, options = options, ...))
  writeLines(jsonlite::toJSON(line, digits = I(13), auto_unbox = TRUE, na = "null"), out)
}
test <- function(test, formula, statistic, df, pvalue, ...) {
  record("test", formula, name = test, statistic = unname(statistic), df = unname(df), pvalue = unname(pvalue), ...)
}
htest <- function(test, formula, r, ...) test(test, formula, r$statistic, r$parameter, r$p.value, ...)
ncv <- function(formula, r, ...) test("ncv", formula, r$ChiSquare, r$Df, r$p, ...)
levene <- function(formula, r, ...) test("levene", formula, r$F[1], r$Df, r$Pr[1], ...)
exact_dw <- function(...) dwtest(..., exact = TRUE, iterations = 200)
model <- function(formula, ...) do.call(lm, list(as.formula(formula), quote(d), ...))
weighted <- list(weights = "w")

for (f in c("y ~ x", "y ~ x * g + z", "log(y) ~ poly(x, 2) + holes", "y ~ 0 + g + x")) {
  m <- model(f)
  X <- model.matrix(m)
  products <- do.call(cbind, lapply(seq_len(ncol(X)), function(j) X * X[, j]))
  white <- lm(resid(m)^2 ~ X + products)
  statistic <- nobs(m) * summary(white)$r.squared
  test("white", f, statistic, white$rank - 1, pchisq(statistic, white$rank - 1, lower.tail = FALSE))
  htest("breusch-pagan", f, bptest(m))
  htest("breusch-pagan", f, bptest(m, studentize = FALSE), options = list(studentize = FALSE))
  ncv(f, ncvTest(m))
  htest("shapiro", f, shapiro.test(resid(m)))
  htest("durbin-watson", f, exact_dw(m))
  htest("breusch-godfrey", f, bgtest(m, type = "F"))
  htest("breusch-godfrey", f, bgtest(m, 4, type = "F"), options = list(order = 4))
  htest("reset", f, resettest(m))
  htest("reset", f, resettest(m, 2), options = list(power = 2))
}

f <- "y ~ x + g"
m <- model(f)
htest("breusch-pagan", f, bptest(m, ~ z + I(z^2) + h, data = d), options = list(on = "z + I(z^2) + h"))
ncv(f, ncvTest(m, ~ x + h), options = list(on = "~ x + h"))
ncv(f, ncvTest(model(f, weights = d$w)), fit = weighted)
ncv("y ~ x + offset(o)", ncvTest(model("y ~ x + offset(o)")))
htest("shapiro", f, shapiro.test(weighted.residuals(model(f, weights = d$w))), fit = weighted)
for (rows in c(3, 5, 9)) {
  htest("shapiro", "y ~ 1", shapiro.test(d$y[d$t <= rows]), fit = list(subset = paste("t <=", rows)))
}
for (side in c("less", "two.sided")) {
  htest("durbin-watson", f, exact_dw(m, alternative = side), options = list(alternative = sub(".", "-", side, fixed = TRUE)))
}
htest("durbin-watson", "y ~ x", exact_dw(y ~ x, data = d[d$t <= 6, ]), fit = list(subset = "t <= 6"))
htest("durbin-watson", f, exact_dw(m, order.by = d$t), options = list(time = "t"))
htest("breusch-godfrey", f, bgtest(m, 2, order.by = d$t, type = "F"), options = list(order = 2, time = "t"))
# lmtest does not weight, so it is given the rows times the roots of their weights.
scaled <- lm(I(sqrt(d$w) * d$y) ~ 0 + I(sqrt(d$w) * model.matrix(m)))
htest("durbin-watson", f, exact_dw(scaled), fit = weighted)
htest("breusch-godfrey", f, bgtest(scaled, 3, type = "F"), fit = weighted, options = list(order = 3))
powers <- lm(y ~ x + g + I(fitted(m)^2) + I(fitted(m)^3), d)
r <- resettest(m, vcov = vcovHC)
test("reset", f, r$statistic, c(2, powers$df.residual), r$p.value, fit = list(cov_type = "HC3"))
statistic <- waldtest(m, powers, vcov = vcovCL(powers, d$firm, type = "HC1"))$F[2]
test("reset", f, statistic, c(2, 11), pf(statistic, 2, 11, lower.tail = FALSE), fit = list(cluster = "firm"))

for (f in c("y ~ g", "y ~ g * h")) levene(f, leveneTest(model(f)))
levene("y ~ g", leveneTest(y ~ g, d, center = mean), options = list(center = "mean"))
levene("y ~ x + g", leveneTest(resid(m), d$g))
levene("y ~ x + g", leveneTest(resid(m), factor(d$dose)), options = list(by = "dose"))

lack_of_fit <- function(f, cells, weights = NULL, ...) {
  r <- anova(model(f, weights = weights), model(cells, weights = weights))
  test("lack-of-fit", f, r$F[2], c(r$Df[2], r$Res.Df[2]), r$Pr[2], ...)
}
lack_of_fit("y ~ dose", "y ~ factor(dose)")
lack_of_fit("y ~ x", "y ~ factor(x)")
lack_of_fit("y ~ poly(dose, 2) + g", "y ~ factor(dose):g", d$w, fit = weighted)
lack_of_fit("y ~ 0 + dose + offset(o)", "y ~ factor(dose) + offset(o)")

outliers <- function(f, m, ...) {
  r <- outlierTest(m)
  record("outliers", f, rows = I(as.integer(names(r$rstudent)) - 1), rstudent = I(unname(r$rstudent)),
         pvalue = I(unname(r$p)), bonferroni = I(unname(r$bonf.p)), ...)
}
for (f in c("y ~ x + g", "wild ~ x + holes")) outliers(f, model(f))
outliers("wild ~ x", model("wild ~ x", weights = d$w), fit = weighted)

terms <- function(f, m, ...) {
  r <- predict(m, d[1:5, ], type = "terms")
  record("terms", f, names = I(colnames(r)), values = unname(r[, , drop = FALSE]), constant = attr(r, "constant"), ...)
}
for (f in c("y ~ x * g + poly(z, 2)", "y ~ 0 + g + x", "y ~ x + z + offset(o)")) terms(f, model(f))
terms("y ~ log(x) + g", model("y ~ log(x) + g", weights = d$w), fit = weighted)

for (scope in c("~ z", "~ .", "~ x + g:x")) {
  r <- drop1(model("y ~ x * g + z"), as.formula(scope), test = "F")
  record("drop1", "y ~ x * g + z", scope = scope, names = rownames(r), values = unname(as.matrix(r)))
}
close(out)
