"""Temporal disaggregation of real series against held-out truth: `python -m benchmarks.dates`.

The swisspharma rows need GPYTORCH_AFFINE_REFERENCE_DATA. Times are CPU seconds for the fit and the prediction.
"""

import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
from statsmodels.datasets import macrodata
from vega_datasets import local_data

import gpytorch_affine as ga


def chow_lin(sums, totals, indicator):
    """Chow and Lin's estimate and its standard error, at the likeliest ρ from 0."""
    basis, lags = np.column_stack([np.ones(len(indicator)), indicator]), np.arange(len(indicator))
    seen, fits = sums @ basis, []
    for rho in np.append(np.arange(0, 1, 0.01), 0.999):
        prior = rho ** np.abs(lags - lags[:, None])
        precision = np.linalg.inv(sums @ prior @ sums.T)
        spread = np.linalg.inv(seen.T @ precision @ seen)
        coefficients = spread @ seen.T @ precision @ totals
        residuals, gain = totals - seen @ coefficients, prior @ sums.T @ precision
        scale, rest = residuals @ precision @ residuals / len(totals), basis - gain @ seen
        variance = scale * np.diag(prior - gain @ sums @ prior + rest @ spread @ rest.T)
        likelihood = np.linalg.slogdet(precision)[1] - len(totals) * np.log(scale)
        fits.append((likelihood, basis @ coefficients + gain @ residuals, np.sqrt(variance)))
    return max(fits, key=lambda fit: fit[0])[1:]


def ours(observed, totals, query, trend=None):
    start = time.process_time()
    model = ga.ExactAffineGP(observed, totals, noise=0, trend=trend)
    ga.fit(model, progress=False)
    result = ga.to_pandas(model(query))
    return result["mean"], result["std"], time.process_time() - start


def score(truth, mean, deviation=None, seconds=None):
    errors = np.asarray(mean) - np.asarray(truth)
    coverage = "" if deviation is None else f", {np.mean(np.abs(errors) < 1.96 * np.asarray(deviation)):.0%}"
    return f"{np.sqrt(np.mean(errors**2)):.3g}{coverage}" + ("" if seconds is None else f", {seconds:.1f} s")


def years_to_quarters(name, truth, indicator):
    years = truth.index.asfreq("Y")
    totals, observed = truth.groupby(years).sum(), ga.maps.total(truth.index, years)
    shares = indicator / indicator.groupby(years).transform("sum")
    rival = chow_lin(observed.matrix.to_dense().numpy(), totals.to_numpy(), indicator.to_numpy())
    results = ours(observed, totals, truth.index, indicator), rival, [totals[years].to_numpy() * shares]
    print("", name, *(score(truth, *each) for each in (*results, [totals[years] / 4])), "", sep=" | ")


def bills_to_months(name, daily, indicator=None):
    cuts = np.cumsum([0, *np.random.default_rng(0).integers(50, 72, 40)])
    cuts = np.append(cuts[cuts < len(daily) - 30], len(daily))
    edges, totals = daily.index[0] + pd.to_timedelta(cuts, "D"), np.add.reduceat(daily.to_numpy(), cuts[:-1])
    months = daily.index.to_period("M")
    bills, asked = ga.maps.boxes(edges[:-1], edges[1:], total=True), ga.maps.boxes(months.unique(), total=True)
    by_days = pd.Series(np.repeat(totals / np.diff(cuts), np.diff(cuts))).groupby(months).sum()
    results = ours(bills, totals, asked, indicator), [by_days]
    print("", name, *(score(daily.groupby(months).sum(), *each) for each in results), "", sep=" | ")


def main():
    print("| Years to quarters | Ours | Chow-Lin | Pro rata by the indicator | Equal shares |")
    if folder := os.environ.get("GPYTORCH_AFFINE_REFERENCE_DATA"):
        swiss = pd.read_csv(Path(folder) / "swisspharma" / "quarterly.csv")
        swiss = swiss.set_axis(pd.period_range("1972Q1", periods=len(swiss), freq="Q"))["1975":"2010"]
        years_to_quarters("Swiss pharmaceutical sales, by exports", swiss.sales_true, swiss.exports)
    macro = macrodata.load_pandas().data[:200].set_axis(pd.period_range("1959Q1", periods=200, freq="Q"))
    years_to_quarters("US consumption, by GDP", macro.realcons, macro.realgdp)
    years_to_quarters("US investment, by GDP", macro.realinv, macro.realgdp)
    years_to_quarters("US disposable income, by consumption", macro.realdpi, macro.realcons)

    print("| Bills to months | Ours | Pro rata by days |")
    weather = local_data.seattle_weather().set_index("date")
    heating = (18 - (weather.temp_max + weather.temp_min) / 2).clip(lower=0)
    bills_to_months("Heating degree days", heating)
    bills_to_months("The same, by the daily minimum temperature", heating, weather.temp_min)
    bills_to_months("Rain, mm", weather.precipitation)


if __name__ == "__main__":
    main()
