import numpy as np
import pytest

from minidl.fitting.intervals import auc, error_interval, hit_rate, ratio, share_interval, t_quantile

stats = pytest.importorskip("scipy.stats")


@pytest.mark.parametrize("hits", [0, 7, 29, 30])
def test_independent_rows_get_wilsons_interval(hits):
    found = share_interval(hit_rate(np.arange(30) < hits, np.zeros(30, int)), np.arange(30))
    assert found == pytest.approx(tuple(stats.binomtest(hits, 30).proportion_ci(method="wilson")), abs=1e-6)


def test_the_quantile_is_students():
    assert [t_quantile(k) for k in range(1, 50)] == pytest.approx(stats.t.ppf(0.975, range(1, 50)), rel=3e-3)


def test_intervals_cover_the_truth_when_the_rows_of_a_group_are_alike():
    rng, groups, covered = np.random.default_rng(0), np.repeat(np.arange(12), 25), []
    for _ in range(300):
        noise = (rng.normal(size=12)[groups] + rng.normal(size=300)) / 2**0.5
        hits, is_positive = hit_rate(noise < 1, 0 * groups), groups % 2 == 0
        intervals = [
            (stats.norm.cdf(1), share_interval(hits, groups)),
            (stats.norm.cdf(2**-0.5), share_interval(auc(noise + is_positive, is_positive), groups)),
            (1, error_interval(ratio(noise**2, 1), groups)),
            (stats.norm.cdf(1), share_interval(hits, np.arange(300))),
        ]
        covered.append([low <= truth <= high for truth, (low, high) in intervals])
    *by_group, by_row = np.mean(covered, axis=0)
    assert 0.88 < min(by_group) <= max(by_group) < 0.99, by_group
    assert by_row < 0.6
