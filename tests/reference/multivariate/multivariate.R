# Writes multivariate.json and the CSV files. Run it in this directory.
# iris (Anderson 1935) and npk come from R's datasets package, and oats (Yates 1935) from MASS.
# repeated.csv is simulated.
set.seed(1)
repeated <- expand.grid(a = paste0("a", 1:3), b = paste0("b", 1:4), s = sprintf("s%02d", 1:14))
subject <- as.integer(repeated$s)
repeated$g <- factor(rep(c("g1", "g2", "g3"), c(6, 5, 3))[subject])
repeated$x <- round(rnorm(168), 3)
repeated$w <- round(runif(168, 0.5, 2), 3)
repeated$y <- round(rnorm(14)[subject] * as.integer(repeated$b) + rnorm(168) * as.integer(repeated$a), 3)
repeated$z <- round(repeated$y / 3 + repeated$x + rnorm(168), 3)
repeated$v <- round(rnorm(168) + as.integer(repeated$a) / 3, 3)
repeated$gaps <- replace(repeated$y, c(2, 17, 18, 50, 99, 140), NA)
tables <- list(iris = iris, oats = MASS::oats, npk = npk, repeated = repeated)
for (name in names(tables)) write.csv(tables[[name]], paste0(name, ".csv"), row.names = FALSE)

describe_strata <- function(data, formula) {
  strata <- summary(suppressWarnings(aov(as.formula(formula), tables[[data]])))
  rows <- lapply(names(strata), function(name) {
    table <- strata[[name]][[1]]
    if (ncol(table) < 5) table[c("F value", "Pr(>F)")] <- NA
    data.frame(stratum = sub("Error: ", "", name), term = trimws(rownames(table)), df = table$Df,
      sum_sq = table$`Sum Sq`, F = table$`F value`, pvalue = table$`Pr(>F)`)
  })
  list(data = data, formula = formula, table = do.call(rbind, rows))
}

describe_manova <- function(data, formula, type, test, weights = NULL) {
  frame <- tables[[data]]
  frame$weight <- if (!is.null(weights)) frame[[weights]]
  old <- options(contrasts = c("contr.sum", "contr.poly"))
  on.exit(options(old))
  fit <- do.call(lm, list(as.formula(formula), frame, weights = frame$weight))
  if (type == 1) {
    table <- head(anova(fit, test = test), -1)
  } else {
    result <- car::Manova(fit, type = type, test.statistic = test)
    compute <- get(c(Pillai = "Pillai", Wilks = "Wilks", `Hotelling-Lawley` = "HL", Roy = "Roy")[test], asNamespace("car"))
    table <- t(sapply(seq_along(result$terms), function(k) {
      eigenvalues <- Re(eigen(solve(result$SSPE, result$SSP[[k]]))$values)
      x <- compute(eigenvalues, result$df[[k]], result$error.df)
      c(result$df[[k]], x, pf(x[2], x[3], x[4], lower.tail = FALSE))
    }))
    rownames(table) <- result$terms
  }
  table <- as.matrix(table)[rownames(table) != "(Intercept)", , drop = FALSE]
  list(data = data, formula = formula, type = type, test = test, weights = weights,
    terms = I(rownames(table)), values = unname(table))
}

describe_sphericity <- function() {
  wide <- matrix(repeated$y, 14, byrow = TRUE)
  g <- repeated$g[!duplicated(repeated$s)]
  result <- car::Anova(lm(wide ~ g), idata = repeated[1:12, c("a", "b")], idesign = ~ a * b, type = 2)
  table <- suppressWarnings(summary(result, multivariate = FALSE))$pval.adjustments
  list(terms = rownames(table), epsilon = unname(table[, 1]), pvalue = unname(table[, 2]))
}

manova <- list()
for (test in c("Pillai", "Wilks", "Hotelling-Lawley", "Roy")) {
  iris_formula <- "cbind(Sepal.Length, Sepal.Width, Petal.Length, Petal.Width) ~ Species"
  manova <- c(manova, list(describe_manova("iris", iris_formula, 1, test)))
  for (type in 1:3) {
    manova <- c(manova, list(describe_manova("repeated", "cbind(gaps, z, v) ~ g * b + x", type, test)))
  }
  manova <- c(manova, list(describe_manova("repeated", "cbind(y, z) ~ x + a", 2, test, "w")))
}
partial_fit <- lm(y ~ x + log(w) + g + poly(v, 2), repeated)
jsonlite::write_json(list(
  strata = list(
    describe_strata("oats", "Y ~ N * V + Error(B/V)"),
    describe_strata("npk", "yield ~ factor(N) * factor(P) * factor(K) + Error(factor(block))"),
    describe_strata("repeated", "y ~ g * a * b + Error(s/(a * b))"),
    describe_strata("repeated", "y ~ x + g * a + Error(s/a)"),
    describe_strata("repeated", "gaps ~ g * a * b + Error(s/(a * b))"),
    describe_strata("repeated", "gaps ~ x + a + Error(s + b)"),
    describe_strata("repeated", "y ~ g * a + Error(s * b)"),
    describe_strata("repeated", "y ~ 0 + g + a + Error(s)"),
    describe_strata("repeated", "y ~ g + a + Error(g/s)")
  ),
  manova = manova,
  sphericity = describe_sphericity(),
  partial_residuals = as.data.frame(residuals(partial_fit, "partial"))
), "multivariate.json", digits = NA, auto_unbox = TRUE, dataframe = "columns", na = "null", null = "null")
