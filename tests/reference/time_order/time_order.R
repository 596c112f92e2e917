# Newey-West in the order of a time column (sandwich), and Driscoll-Kraay (fixest).
# Run from this directory: Rscript time_order.R
suppressMessages({ library(fixest); library(jsonlite); library(sandwich) })
data <- read.csv("../covariance_data.csv")
data$one <- 1
data$tick <- (seq_len(nrow(data)) * 37) %% 151  # every row has its own, out of order
data$uneven <- (data$year - 2000)^2

newey_west <- function(formula, weights, maxlags) {
  rows <- data.frame(data, weight = data[[weights]])
  rows <- rows[complete.cases(rows[all.vars(as.formula(formula))]), ]
  model <- lm(as.formula(formula), rows[order(rows$tick), ], weights = weight)
  v <- NeweyWest(model, lag = if (!is.na(maxlags)) maxlags, prewhite = FALSE)
  list(formula = formula, se = sqrt(diag(v)), df = df.residual(model),
       options = list(cov_type = "HAC", time = "tick", weights = weights, maxlags = maxlags))
}

driscoll_kraay <- function(formula, weights, maxlags, time) {
  asked <- as.formula(paste(if (is.na(maxlags)) "DK" else sprintf("DK(%d)", maxlags), "~", time))
  model <- feols(as.formula(formula), data, weights = data[[weights]], vcov = asked,
                 fixef.tol = 1e-11, notes = FALSE)
  list(formula = formula, se = se(model), df = degrees_freedom(model, "t"),
       options = list(cov_type = "DK", time = time, weights = weights, maxlags = maxlags))
}

each <- function(f, ...) unname(do.call(Map, c(f, unname(expand.grid(..., stringsAsFactors = FALSE)))))
cases <- c(
  each(newey_west, c("y ~ x + z", "y ~ gappy + g"), c("one", "w"), c(2, NA)),
  each(driscoll_kraay, c("y ~ x + z", "y ~ gappy + g", "y ~ x | region", "y ~ x + z | region + year"),
       c("one", "w"), c(1, 3, NA), c("year", "uneven"))
)
writeLines(sapply(cases, toJSON, digits = I(12), auto_unbox = TRUE, na = "null"), "time_order.jsonl")
