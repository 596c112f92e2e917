# fixest's results for i(), lags, leads and differences. Run in this directory: Rscript indicators.R

library(fixest)
set.seed(1)
d <- expand.grid(year = 2001:2008, firm = 1:14)
d$start <- c(2004, 2006, NA)[d$firm %% 3 + 1]
d$since <- ifelse(is.na(d$start), -1000, d$year - d$start)
d$treated <- d$firm %% 2 == 0
d$sector <- c("farm", "mine", "shop")[d$firm %/% 5 + 1]
d$census <- 1950 + 10 * (d$year - 2001)
d$x <- round(rnorm(nrow(d)), 2)
d$y <- round(d$x + (d$since >= 0) + d$firm / 5 + rnorm(nrow(d)), 2)
d$x[c(5, 40)] <- NA
d <- d[sample(nrow(d), 100), names(d) != "start"]
write.csv(d, "data.csv", row.names = FALSE, na = "")

case <- function(ours, theirs = ours, time = "year", subset = NULL) {
  rows <- if (is.null(subset)) rep(TRUE, nrow(d)) else eval(str2lang(subset), d)
  fit <- feols(as.formula(theirs), d, panel.id = c("firm", time), subset = rows, vcov = "iid", notes = FALSE)
  list(formula = ours, subset = subset, nobs = nobs(fit), params = I(unname(coef(fit))), bse = I(unname(se(fit))))
}
cases <- list(
  case("y ~ i(year)"),
  case("y ~ 0 + i(year)"),
  case("y ~ i(year, 2003)"),
  case("y ~ i(year, ref = 2003) + x"),
  case("y ~ i(year, ref = TRUE)"),
  case("y ~ i(since, ref = c(-1, -1000)) + factor(firm) + factor(year)"),
  case("y ~ i(since, keep = 0:2)"),
  case("y ~ i(year, treated, ref = 2003) + factor(firm) + factor(year)"),
  case("y ~ i(year, x)"),
  case("y ~ i(sector, x, ref = 'mine')"),
  case("y ~ i(year, sector, ref = 2001:2004)"),
  case("y ~ i(year, sector, ref = 2003, ref2 = 'farm')"),
  case("y ~ i(year, x, ref = 2004)", subset = "year > 2002"),
  case("y ~ lag(x, by = firm, time = year)", "y ~ l(x)"),
  case("y ~ lag(x, 0:2, firm, year)", "y ~ l(x, 0:2)"),
  case("y ~ lag(x, -1, firm, year)", "y ~ f(x)"),
  case("y ~ lead(x, 2, firm, year) + lag(y, 1, firm, year)", "y ~ f(x, 2) + l(y)"),
  case("diff(y, 1, firm, year) ~ diff(x, 1, firm, year)", "d(y) ~ d(x)"),
  case("y ~ diff(x, 3, firm, year)", "y ~ d(x, 3)"),
  case("y ~ lag(x, 1, firm, census)", "y ~ l(x)", time = "census")
)
writeLines(sapply(cases, jsonlite::toJSON, auto_unbox = TRUE, digits = I(13), null = "null"), "indicators.jsonl")
