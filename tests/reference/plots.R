# What R draws for one weighted model. Run from this directory, after marginal.R: Rscript plots.R
d <- read.csv("marginal_data.csv")
m <- lm(y ~ g + log(x) + z, d, weights = w)
r <- residuals(m, "pearson")
pdf(NULL)
record <- list(
  residual_smooth = lowess(fitted(m), r),
  scale_smooth = lowess(fitted(m), sqrt(abs(rstandard(m)))),
  tied_smooth = lowess(d$dose, d$y),
  qq = qqnorm(rstandard(m), plot.it = FALSE),
  hat = hatvalues(m),
  largest_residuals = order(-abs(r))[1:3] - 1,
  largest_cooks = order(-cooks.distance(m))[1:3] - 1,
  added_z = as.data.frame(car::avPlot(m, "z", id = FALSE))
)
jsonlite::write_json(record, "plots.json", digits = I(11), dataframe = "columns")
