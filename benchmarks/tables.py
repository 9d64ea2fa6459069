"""The estimators on tables, against scikit-learn's and skorch's: `python benchmarks/tables.py [section ...]`.

The sections are scores, speed and search. Each timing has a process and an empty kernel cache of its own, and includes
compiling, but not importing.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings

import numpy as np
from run import header, row
from sklearn import datasets
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import minidl as md
from minidl.sklearn import Classifier, Regressor

ROWS, FEATURES, CLASSES = 100_000, 50, 5
HIDDEN, EPOCHS, BATCH_SIZE = (128, 128), 50, 200  # MLPClassifier's own batch size


def scores():
    header("Default settings: the mean of five folds", "set", "score", "minidl", "scikit-learn's MLP behind a scaler")
    for name in "iris", "wine", "breast_cancer", "digits", "diabetes":
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        ours, theirs, folds, score = Classifier, MLPClassifier, StratifiedKFold, "accuracy"
        if name == "diabetes":
            ours, theirs, folds, score = Regressor, MLPRegressor, KFold, "r2"
        pair = ours(random_state=0), make_pipeline(StandardScaler(), theirs(random_state=0))
        cv = folds(5, shuffle=True, random_state=0)
        row(name, score, *(float(cross_val_score(each, x, y, cv=cv, scoring=score).mean()) for each in pair))


def body(widths):
    return [md.InnerProduct(output_dim=width, neuron="relu") for width in widths]


def estimator(engine):
    if engine == "minidl":
        return Classifier(body(HIDDEN), md.Adam(1e-3), EPOCHS, BATCH_SIZE, random_state=0)
    if engine == "scikit-learn":
        net = MLPClassifier(HIDDEN, batch_size=BATCH_SIZE, max_iter=EPOCHS, n_iter_no_change=EPOCHS, random_state=0)
    else:
        import skorch
        import torch

        sizes = FEATURES, *HIDDEN
        layers = [
            each for a, b in zip(sizes, HIDDEN, strict=False) for each in (torch.nn.Linear(a, b), torch.nn.ReLU())
        ]
        net = skorch.NeuralNetClassifier(
            torch.nn.Sequential(*layers, torch.nn.Linear(HIDDEN[-1], CLASSES)),
            criterion=torch.nn.CrossEntropyLoss,
            optimizer=torch.optim.Adam,
            lr=1e-3,
            max_epochs=EPOCHS,
            batch_size=BATCH_SIZE,
            iterator_train__shuffle=True,
            train_split=None,
            verbose=0,
        )
    return make_pipeline(StandardScaler(), net)


def time_fit(engine):
    x, y = datasets.make_classification(ROWS + 10_000, FEATURES, n_informative=20, n_classes=CLASSES, random_state=0)
    x, model, began = x.astype(np.float32), estimator(engine), time.perf_counter()
    model.fit(x[:ROWS], y[:ROWS])
    print(time.perf_counter() - began, model.score(x[ROWS:], y[ROWS:]))


def time_search():
    methods = [
        md.AdamW(lr, weight_decay=decay) for lr in np.geomspace(1e-3, 0.1, 5) for decay in np.geomspace(0.01, 1, 5)
    ]
    grid, began = {"method": methods, "epochs": [20, 50]}, time.perf_counter()
    search = GridSearchCV(Classifier(body([16]), random_state=0), grid, cv=3).fit(*datasets.load_wine(return_X_y=True))
    print(time.perf_counter() - began, search.best_score_)


def timed(cache, *arguments):
    command, environment = [sys.executable, __file__, *arguments], os.environ | {"MINIDL_CACHE": cache}
    return [*map(float, subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout.split())]


def speed():
    title = f"fit on {ROWS:,} rows of {FEATURES} features, {HIDDEN} hidden values, {EPOCHS} epochs"
    header(title, "engine", "seconds", "accuracy on new rows", "÷ minidl, cold", "÷ minidl, warm")
    with tempfile.TemporaryDirectory() as cache:
        found = {f"minidl, {state}": timed(cache, "--fit", "minidl") for state in ("cold", "warm")}
        found |= {engine: timed(cache, "--fit", engine) for engine in ("scikit-learn", "skorch")}
    for name, (seconds, accuracy) in found.items():
        row(name, seconds, accuracy, seconds / found["minidl, cold"][0], seconds / found["minidl, warm"][0])


def search():
    header("GridSearchCV over 50 rates, decays and epochs, in three folds", "kernel cache", "seconds", "best accuracy")
    with tempfile.TemporaryDirectory() as cache:
        for state in "cold", "warm":
            row(state, *timed(cache, "--search"))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Stochastic Optimizer")  # scikit-learn's MLP stops at its default of 200 epochs
    match sys.argv[1:]:
        case ["--fit", engine]:
            time_fit(engine)
        case ["--search"]:
            time_search()
        case names:
            for section in scores, speed, search:
                if section.__name__ in names or not names:
                    section()
