# Joint tests (HTZ) and intervals of the mean (Satterthwaite) under CR2, from clubSandwich.
# Run from this directory: Rscript cr2.R
suppressMessages({ library(clubSandwich); library(jsonlite) })
data <- read.csv("../covariance_data.csv")
data$one <- 1
data$pair <- seq_len(nrow(data)) %/% 2

record <- function(formula, weights, cluster) {
  model <- lm(as.formula(formula), data.frame(data, weight = data[[weights]]), weights = weight)
  v <- vcovCR(model, data[[cluster]], "CR2")
  rows <- diag(length(coef(model)))
  htz <- function(rows) unlist(Wald_test(model, rows, v, "HTZ")[c("Fstat", "df_denom", "p_val")])
  x <- model.matrix(model)[1:3, ]
  df <- sapply(1:3, function(i) htz(x[i, , drop = FALSE])[2])
  margin <- qt(0.975, df) * sqrt(diag(x %*% as.matrix(v) %*% t(x)))
  last <- attr(model.matrix(model), "assign") == max(attr(model.matrix(model), "assign"))
  list(formula = formula, weights = weights, cluster = cluster,
       first_two = htz(rows[2:3, ]), last_term = htz(rows[last, , drop = FALSE]),
       overall = suppressWarnings(htz(rows[-1, ])),
       lower = fitted(model)[1:3] - margin, upper = fitted(model)[1:3] + margin)
}

cases <- expand.grid(formula = c("y ~ x + z + g", "y ~ x + z + h + region * g"),
                     weights = c("one", "w"), cluster = c("firm", "year", "pair"),
                     stringsAsFactors = FALSE)
cases <- subset(cases, cluster != "year" | formula == "y ~ x + z + g")
writeLines(sapply(unname(do.call(Map, c(record, cases))), toJSON,
                  digits = I(12), auto_unbox = TRUE, null = "null", na = "null"), "cr2.jsonl")
