"""Checks of draws and estimates against brute force, which almost any seed passes."""

import numpy as np
from scipy import stats

FALSE_ALARM = 1e-6


def frequency_p_value(truth, sets):
    """Pearson's test of independent draws, with the rare sets counted together."""
    counts, expected = truth.counts(sets), truth.probabilities * len(sets)
    order = np.argsort(expected)
    rare = max(np.searchsorted(expected[order].cumsum(), 20), np.count_nonzero(expected < 20))
    cells = np.r_[0, np.arange(rare + 1, len(order))]
    if len(cells) == 1:
        return 1.0
    counts, expected = (np.add.reduceat(each[order], cells) for each in (counts, expected))
    return stats.chisquare(counts, expected).pvalue


def assert_moments(truth, moments, draws):
    """As near as so many independent draws would come, by Bernstein's inequality."""
    level = np.log(2 * len(moments) / FALSE_ALARM) / draws
    variance = np.maximum(truth.moments * (1 - truth.moments), 0)
    np.testing.assert_array_less(
        abs(moments - truth.moments), np.sqrt(2 * variance * level) + 2 * level / 3
    )
