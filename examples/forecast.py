"""Forecast the next half year of weekly CO2 at Mauna Loa from the two years before. Some weeks were never measured.

The data is Keeling and Whorf's, for 1958 to 2001: `pip install statsmodels`.
"""

import argparse

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from statsmodels.datasets import co2

import minidl as md

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", help="cpu (the default), gpu or reference")
args = parser.parse_args()
PAST, AHEAD, YEAR = 104, 26, 52

weeks = sliding_window_view(co2.load_pandas().data["co2"].to_numpy(), PAST + AHEAD)
# The level only rises, so the test years lie above all that training sees. Each row is taken from its own last year.
weeks = weeks - np.nanmean(weeks[:, PAST - YEAR : PAST], axis=1, keepdims=True)
past, future = weeks[:, None, :PAST], weeks[:, PAST:]

# Split by time, with a gap so that no week to be forecast in the test was one in training.
first_test = len(weeks) - 8 * YEAR
layers = [
    md.MemoryData(name="train", data=(past, future), rows=slice(first_test - AHEAD), batch_size=32),
    md.MemoryData(name="test", data=(past, future), rows=slice(first_test, None), batch_size=100, phase="test"),
    md.FillMissing(indicator=True),
    md.LSTM(output_dim=32, output="last"),
    md.InnerProduct(name="forecast", output_dim=AHEAD),
    md.SquareLoss(name="loss", bottoms=["forecast", "label"], skip_missing=True),
]
net = md.Net(layers, backend=args.backend)
md.Solver(net, md.Adam(md.schedules.Cosine(1e-2, 1000)), clip_norm=5).solve(max_iter=1000)

past, future = past[first_test:], future[first_test:]
last_year = past[:, 0, -YEAR:][:, :AHEAD]
growth = np.nanmean(past[:, 0, -YEAR:] - past[:, 0, :YEAR], axis=1, keepdims=True)
forecasts = {"LSTM": net.predict(past), "last year": last_year, "last year plus its growth": last_year + growth}
errors = {name: np.sqrt(np.nanmean((forecast - future) ** 2)) for name, forecast in forecasts.items()}
for name, error in errors.items():
    print(f"{name}: off by {error:.2f} ppm (root mean square) over the last eight years")
