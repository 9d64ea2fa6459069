"""Five-fold cross-validation of a regression on one table, with each fold chosen by rows=."""

import argparse

import numpy as np

import minidl as md

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", help="cpu (the default), gpu or reference")
args = parser.parse_args()

# How far a ball flies, measured to within 2 m, from columns in very different units.
rng = np.random.default_rng(0)
table = rng.uniform((10, 0.2, 0), (40, 1.3, 2000), (1000, 3))
speed, angle, height = table[:, 0], table[:, 1], table[:, 2] / 100  # m/s, radians, cm
rise = speed * np.sin(angle)
distance = speed * np.cos(angle) * (rise + np.sqrt(rise**2 + 2 * 9.81 * height)) / 9.81 + rng.normal(0, 2, 1000)

fold_of_row = rng.permutation(len(table)) % 5
errors = []
for fold in range(5):
    layers = [
        md.MemoryData(name="train", data=[table, distance], rows=fold_of_row != fold, batch_size=32),
        md.MemoryData(name="test", data=[table, distance], rows=fold_of_row == fold, batch_size=100, phase="test"),
        md.Standardize(name="columns"),  # measured on this fold's training rows alone, so nothing leaks
        md.InnerProduct(name="hidden1", output_dim=32, neuron="tanh"),
        md.InnerProduct(name="hidden2", output_dim=32, neuron="tanh"),
        md.InnerProduct(name="estimate", output_dim=1),
        md.SquareLoss(name="loss", bottoms=["estimate", "label"], standardize=True),
        md.RMSE(name="rmse", bottoms=["estimate", "label"]),
        md.R2(name="r2", bottoms=["estimate", "label"]),
    ]
    net = md.Net(layers, backend=args.backend)
    md.Solver(net, md.Adam(lr=md.schedules.Cosine(0.01, 2000)), progress=False).solve(max_iter=2000)
    report = net.evaluate()
    errors.append(report["rmse"])
    print(f"Fold {fold}: RMSE {report['rmse']:.2f} m, R2 {report['r2']:.4f} on {report.rows} rows")

print(f"RMSE {np.mean(errors):.2f} ± {np.std(errors, ddof=1):.2f} m. The noise alone accounts for 2 m.")
