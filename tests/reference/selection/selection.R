# Writes selection.json. Run it in this directory.
# hitters.csv is Hitters from the R package ISLR, by James, Witten, Hastie and Tibshirani. It comes
# from StatLib at Carnegie Mellon University.
hitters <- na.omit(read.csv("hitters.csv", stringsAsFactors = TRUE))

describe_subsets <- function(...) {
  result <- summary(leaps::regsubsets(Salary ~ ., hitters, nvmax = 19, ...))
  columns <- apply(result$which, 1, function(row) names(row)[row][-1], simplify = FALSE)
  c(result[c("rss", "adjr2", "cp", "bic")], list(columns = unname(lapply(columns, I))))
}

describe_path <- function(...) {
  path <- step(..., trace = 0)$anova
  list(change = as.character(path$Step), df = path$Df, rss = path$`Resid. Dev`, aic = path$AIC)
}

describe_bootstrap <- function() {
  compute_statistics <- function(data, rows) {
    b <- .lm.fit(cbind(1, data$Hits, data$Years)[rows, ], data$Salary[rows])$coefficients
    c(b, b[3] / b[2])
  }
  set.seed(1)
  draws <- boot::boot(hitters, compute_statistics, R = 40000)
  intervals <- lapply(1:4, function(k) {
    influence <- boot::empinf(draws, index = k, type = "jack")
    boot::boot.ci(draws, type = c("perc", "bca"), index = k, L = influence)
  })
  list(
    se = apply(draws$t, 2, sd),
    percentile = lapply(intervals, function(x) x$percent[4:5]),
    bca = lapply(intervals, function(x) x$bca[4:5])
  )
}

describe_holdout <- function() {
  training <- hitters[1:180, ]
  test <- hitters[-(1:180), ]
  model <- lm(log(Salary) ~ Hits + splines::ns(Years, 3) + Division, training)
  predictions <- predict(model, test)
  errors <- log(test$Salary) - predictions
  list(
    rmse = sqrt(mean(errors^2)),
    mae = mean(abs(errors)),
    rsquared = 1 - sum(errors^2) / sum(scale(log(test$Salary), scale = FALSE)^2),
    prediction_interval = unname(exp(predict(model, test, interval = "prediction"))),
    mean = unname(exp(predictions) * mean(exp(resid(model))))
  )
}

results <- list(
  subsets = describe_subsets(),
  weighted_subsets = describe_subsets(weights = hitters$Years),
  kept_subsets = describe_subsets(force.in = c(3, 18)),
  backward_path = describe_path(lm(Salary ~ ., hitters)),
  both_path = describe_path(lm(Salary ~ Errors + League, hitters), ~ . + Hits * CRBI + Division),
  bootstrap = describe_bootstrap(),
  holdout = describe_holdout()
)
jsonlite::write_json(results, "selection.json", digits = NA, auto_unbox = TRUE, na = "null")
