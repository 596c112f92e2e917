# Rscript tests/reference/adjust/adjust.R > tests/reference/adjust/adjust.json
library(jsonlite)
get_pvalues <- function(data) coef(summary(lm(mpg ~ wt + qsec + drat, data)))[, 4]
adjust <- function(p) sapply(c("holm", "bonferroni", "fdr"), \(m) unname(p.adjust(p, m)), simplify = FALSE)
by_group <- unlist(lapply(split(mtcars, mtcars$am), get_pvalues))
cat(toJSON(list(model = adjust(get_pvalues(mtcars)), groups = adjust(by_group)), digits = NA), "\n")
