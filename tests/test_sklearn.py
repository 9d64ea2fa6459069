"""The estimators, as scikit-learn's tools use them."""

import pickle

import numpy as np
import pandas as pd
import pytest

import minidl as md

pytest.importorskip("sklearn")

from sklearn import datasets
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from minidl.backends.cpu import compiler
from minidl.sklearn import Classifier, Regressor

X, Y = datasets.load_wine(return_X_y=True)


def tiny(kind=Classifier, **settings):
    usual = {"layers": [md.InnerProduct(output_dim=8, neuron="relu")], "method": md.Adam(0.02), "epochs": 20}
    return kind(random_state=0, **usual | settings)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_scikit_learns_own_checks(kind):
    impossible = {"check_sample_weight_equivalence_on_dense_data": "repeated rows make other random batches"}
    check_estimator(tiny(kind), expected_failed_checks=impossible)


def test_the_defaults_learn_small_tables():
    assert Classifier(random_state=0).fit(X[::2], Y[::2]).score(X[1::2], Y[1::2]) > 0.93
    x, y = datasets.load_diabetes(return_X_y=True)  # so noisy that a net which learns it by heart scores 0.25
    assert Regressor(random_state=0).fit(x[:300], 1e6 + y[:300]).score(x[300:], 1e6 + y[300:]) > 0.45


def test_signals_of_different_lengths():
    rng = np.random.default_rng(0)
    pitch = rng.choice([0.5, 1.5], 40)
    rows = [np.sin(each * np.arange(rng.integers(9, 14)) + rng.uniform(0, 6)) for each in pitch]
    model = Classifier(epochs=5, random_state=0, backend="reference").fit(rows[:12], pitch[:12] > 1)
    assert model.score(rows[12:], pitch[12:] > 1) > 0.95 and model.predict(rows[:1]) == [pitch[0] > 1]
    with pytest.raises(md.DataError, match="row 1"):
        model.predict([rows[0], []])
    with pytest.raises(ValueError, match=r"row\.T"):
        model.fit([np.stack([row, row], 1) for row in rows], pitch > 1)


def test_a_search_compiles_only_for_its_first_setting(monkeypatch):
    names, library = [], compiler.Library.__init__

    def noting(self, routines, *arguments):
        routines = list(routines)
        names.append({each.name for each in routines})
        library(self, routines, *arguments)

    monkeypatch.setattr(compiler.Library, "__init__", noting)
    tiny(method=md.AdamW(0.0123, weight_decay=0.123), epochs=2).fit(X, Y)
    first = set().union(*names)
    tiny(method=md.AdamW(md.schedules.Cosine(0.0321, epochs=3), weight_decay=0.321), epochs=3).fit(X, Y)
    assert first and set().union(*names) == first


def test_a_search_over_a_pipeline_with_groups():
    grid, groups = {"classifier__method": [md.Adam(1e-6), md.Adam(0.02)]}, np.arange(len(Y)) % 6
    search = GridSearchCV(make_pipeline(StandardScaler(), tiny()), grid, cv=GroupKFold(2)).fit(X, Y, groups=groups)
    assert search.best_params_ == {"classifier__method": md.Adam(0.02)} and search.best_score_ > 0.9


@pytest.mark.slow
def test_parallel_jobs_share_the_cores(monkeypatch):
    import joblib

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    threads = cross_val_score(tiny(), X, Y, cv=2, n_jobs=2, scoring=lambda *_: md.system.default_threads())
    assert threads.max() <= max(1, joblib.cpu_count() // 2)


def test_weights_decide_between_rows_that_disagree():
    x, y = np.tile(np.eye(2), (30, 1)), np.repeat([0.0, 1.0, 1000.0], 20)
    weights = np.repeat([1e40, 3e40, 0], 20)
    model = tiny(Regressor, batch_size=40, epochs=300).fit(x, y, sample_weight=weights)
    np.testing.assert_allclose(model.predict(x[:2]), 0.75, atol=0.01)


def test_a_rare_class_gets_all_its_weight():
    y = np.arange(1000) < 10  # most batches have none
    x, weights, new = np.random.default_rng(0).normal(2 * y)[:, None], np.where(y, 99, 1), [[0], [1], [2]]
    method = md.Adam(md.schedules.Cosine(0.05, epochs=60))
    model = tiny(layers=[], method=method, epochs=None).fit(x, y, sample_weight=weights)
    expected = LogisticRegression(C=1e6).fit(x, y, weights).predict_proba(new)
    np.testing.assert_allclose(model.predict_proba(new), expected, atol=0.03)
    assert model.net_.evaluate([x, y])["loss"] > 0  # the model asks for no weights


def test_weights_of_zero_and_one_pick_rows():
    kept = np.arange(len(Y)) % 3 > 0
    weighted, picked = tiny().fit(X, Y, sample_weight=kept), tiny().fit(X[kept], Y[kept])
    np.testing.assert_allclose(weighted.predict_proba(X), picked.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("no_yes", [(False, True), (-1, 1), (1, 2)])
def test_several_labels_come_back_as_they_were_written(no_yes):
    y = np.take(no_yes, np.c_[Y == 0, Y < 2])
    found = tiny(backend="reference", epochs=3).fit(X, y).predict(X)
    assert found.dtype == y.dtype and (found == y).mean() > 0.9


@pytest.mark.parametrize("constant", [0, np.nan])
def test_a_column_that_never_varied_counts_for_nothing(constant):
    model = tiny(backend="reference", epochs=1).fit(np.c_[X, np.full(len(X), constant)], Y)
    np.testing.assert_allclose(*(model.predict_proba(np.c_[X, np.full(len(X), each)]) for each in (0, 500)))


def test_a_series_of_rows_that_happen_to_be_equally_long():
    rows, model = pd.Series(list(X)), tiny(backend="reference", epochs=1)
    assert np.array_equal(model.fit(rows, Y).predict_proba(rows), model.fit(X, Y).predict_proba(X))


def test_a_pickle_holds_no_rows_and_predicts_the_same():
    x = np.random.default_rng(0).normal(size=(5000, 13))
    model = tiny(epochs=1).fit(x, np.arange(5000) % 3)
    assert len(stored := pickle.dumps(model)) < x.nbytes / 20
    assert np.array_equal(pickle.loads(stored).predict_proba(x), model.predict_proba(x))
    assert np.array_equal(clone(model).fit(x, np.arange(5000) % 3).predict_proba(x), model.predict_proba(x))


def test_a_frame_with_words_and_gaps(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"site": rng.choice(["north", "south"], 200), "dose": rng.normal(size=200)})
    outcome = np.where((frame["site"] == "north") | (frame["dose"] > 0), "well", "ill")
    frame.loc[::25, "dose"] = np.nan
    model = tiny().fit(frame, outcome)
    assert model.score(frame, outcome) > 0.95 and model.feature_names_in_.tolist() == ["site", "dose"]
    model.net_.save(tmp_path / "model.h5")
    assert np.array_equal(md.load(tmp_path / "model.h5").classify(frame[["dose", "site"]]), model.predict(frame))
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame.rename(columns={"dose": "age"}))
    with pytest.raises(ValueError, match=r"no column to learn from\. Left out column 'name'"):
        model.fit(pd.DataFrame({"name": [f"case {k}" for k in range(200)]}), outcome)


def test_sorted_numbers_beside_words_are_no_id():
    frame = pd.DataFrame({"depth": np.arange(40), "patient_id": np.arange(40), "site": ["north", "south"] * 20})
    with pytest.warns(UserWarning, match="Left out column 'patient_id'"):
        model = tiny(Regressor, backend="reference").fit(frame, frame["depth"])
    assert model.score(frame, frame["depth"]) > 0.9


def test_tokens_are_not_standardized():
    tokens = np.random.default_rng(0).integers(0, 4, (60, 3))
    model = tiny(layers=[md.Embedding(n_token=4, output_dim=2)], backend="reference").fit(tokens, tokens[:, 1] % 2)
    assert model.score(tokens, tokens[:, 1] % 2) == 1


def test_a_whole_net_is_no_body():
    with pytest.raises(md.ConfigError, match="only the body"):
        tiny(layers=[md.InnerProduct(name="ip", output_dim=3), md.SoftmaxLoss(bottoms=["ip", "label"])]).fit(X, Y)


def test_signals_that_tell_nothing_get_the_commoner_class():
    x = np.random.default_rng(0).normal(size=(100, 1, 9))
    model = Classifier(epochs=100, random_state=0).fit(x[:30], np.arange(30) < 3)
    assert model.predict_proba(x[30:])[:, 1].mean() < 0.25


def test_signals_that_are_plain_get_sure_probabilities():
    y = np.arange(130) % 2
    x = np.random.default_rng(0).normal(np.outer(y, [9, -9, 9, -9, 9, -9, 9, -9, 9]))[:, None]
    model = Classifier(epochs=100, random_state=0).fit(x[:30], y[:30], sample_weight=1 + y[:30])
    assert model.predict_proba(x[30:])[np.arange(100), y[30:]].mean() > 0.96
    np.testing.assert_allclose(model.net_.predict(x), model.predict_proba(x), atol=1e-6)
