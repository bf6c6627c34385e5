"""From records to a game, with what is known of how good the fit is."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qrgame.followers.crowd import within
from qrgame.followers.forecast import Tabular
from qrgame.game.game import Game
from qrgame.game.records import Records
from qrgame.learning.check import Check, check_fit
from qrgame.learning.data import Data, Frame
from qrgame.learning.fitter import Fitter
from qrgame.learning.game_keys import game_keys
from qrgame.learning.interval import weight_margin
from qrgame.learning.likelihood import Fitted, Form, Likelihood
from qrgame.learning.notes import model_in_words, notes_on
from qrgame.learning.outlook import outlook, replay
from qrgame.learning.priors import SitePrior, Standardised, all_pairs, rough_utilities
from qrgame.learning.search import Search
from qrgame.learning.sums import Family
from qrgame.paper.components import Panel, panels, save_figure
from qrgame.paper.xor_cd import contrastive_divergence
from qrgame.results import Table
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError, OutOfReach
from qrgame.runtime.seeds import stream
from qrgame.samplers.base import Guarantee, Sampler
from qrgame.samplers.selection import resolve

MODELS = ("auto", "independent", "types", "given-size", "coupled")
_UNFITTED_SITE_ERROR = 1.0


class Score(NamedTuple):
    """The mean log-likelihood of sets that the fit had not seen. Higher is better."""

    sets: int
    fitted: float
    independent: float
    """The same for a fit in which sites do not interact."""


@dataclass(frozen=True)
class Fit(Tabular):
    """What `learn` returns: the game, and how far to trust it.

    `to_frame()` gives the check's comparisons; `to_frame("replay")`, the replayed periods.
    """

    game: Game
    """Use it only if `check.passed`."""
    reward_weight: float | None
    """With several types of visitor, their mean by share of the visits."""
    interval: tuple[float, float] | None
    """95%, for `reward_weight`."""
    held_out: Score | None
    """On the fifth of the visitors that chose the model."""
    test: Score | None
    """On the test records, if any were given."""
    guarantee: Guarantee
    """Of the sums behind the fit."""
    notes: tuple[str, ...]
    """What to know about the records and the fit, in plain words."""
    check: Check = field(repr=False)
    """The records beside a simulation of the fit; see its `passed` and `comparisons`."""
    _panels: tuple[Panel, ...] = field(repr=False)

    @property
    def report(self) -> dict[str, Any]:
        """The figures as plain data, as the game's `fit` key holds them."""
        return self.game.spec.fit or {}

    def save_figure(self, path: str | Path) -> None:
        """Draw records and simulated sets in two principal components, by reward scheme."""
        save_figure(self._panels, path)

    def _figures(self) -> dict[str, Any]:
        told = {
            key: self.report[key] for key in ("status", "model_in_words", "visitors", "periods")
        }
        own = {key: getattr(self, key) for key in ("reward_weight", "interval", "guarantee")}
        return told | own | {"notes": " ".join(self.notes)}

    def _tables(self) -> dict[str, Table]:
        return {key: _table(self.report[key]) for key in ("check", "replay")}


def _table(rows: list[dict[str, Any]]) -> Table:
    """The first key labels the rows, and a range takes a column for each of its figures."""
    columns: dict[str, list[Any]] = {}
    for key, value in (cell for row in rows for cell in row.items()):
        for part, each in (value if isinstance(value, dict) else {"": value}).items():
            columns.setdefault(f"{key}_{part}" if part else key, []).append(each)
    return Table(columns.pop(next(iter(columns), ""), []), columns)


class _Found(NamedTuple):
    fitted: Fitted
    simulated: Data
    check: Check
    scores: Floats | None
    """Of the held-out sets."""
    feature_weights: Floats | None = None


def learn(
    records: Records,
    *,
    model: str = "auto",
    sampler: str | Sampler = "fastest",
    seed: int = 0,
    test: Records | None = None,
    paper: bool = False,
    effort: int | None = None,
    time_limit: float | None = None,
) -> Fit:
    """Fit a crowd to the records by maximum likelihood, and check the fit by simulation.

    `model` is "independent", "types", "given-size" or "coupled"; "auto" chooses among them by
    held-out score. `test` is scored and never fitted. `paper` runs the paper's SGD, on `sampler`,
    in place of the regularised fit. `effort` is the number of draws behind each gradient. Past
    `time_limit` seconds it raises OutOfTime.
    """
    if not all(isinstance(each, Records) for each in (records, records if test is None else test)):
        raise InputError("records and test: give Records(...) or read_records(...)")
    if model not in MODELS:
        raise InputError(f"model: no {model!r}; use {', '.join(MODELS)}")
    if paper and model not in ("auto", "coupled"):
        raise InputError(f"model: the paper's settings fit the coupled model, not {model!r}")
    if test is not None and test.sites != records.sites:
        raise InputError("test: must have the same sites as the records, in the same order")
    if effort is None:
        effort = min(max(4 * len(records.sets), 20_000), 100_000)
    if effort < 1:
        raise InputError("effort: must be at least 1")
    chosen = resolve(sampler)
    if model == "auto" and chosen.name not in ("auto", "fastest", "exact"):
        model = "coupled"  # no other model has a use for that sampler
    frame, rng = Frame.of(records), stream(seed)
    data, unseen = frame.view(records), None if test is None else frame.view(test, levelled=False)
    if unseen is not None and not len(unseen.sets):
        raise InputError("test: none of its sets has a visit to a site in the records")
    raw = np.zeros((0, len(records.sites))) if records.features is None else records.features
    features = Standardised(raw, frame.sites)
    # With mean rewards left free, shrinking the sites cannot drag the reward weight.
    means = Standardised(frame.mean_rewards[None], np.arange(len(frame.sites))).columns
    rough = rough_utilities(data.visits.sum(axis=0), len(data.sets))
    with within(time_limit):
        prior = SitePrior(*rough, np.c_[np.ones(len(means)), means], features.columns[frame.sites])
        search = Search(Fitter(data, prior, chosen, effort, rng), data.held_out(rng))
        names = np.array(records.period_names)[np.unique(data.periods)].tolist()
        sites = [records.sites[site] for site in frame.sites]

        def checked(fitted: Fitted, scores: Floats | None, weights: Floats | None = None) -> _Found:
            made = fitted.simulate(data, max(effort, 5000), rng)
            check = check_fit(data, made, fitted.sums.variance, sites, names)
            return _Found(fitted, made, check, scores, weights)

        if paper:
            found = checked(*_as_published(search, raw[:, frame.sites]))
        else:
            found = _best(search, model, checked)
        return _described(records, test, unseen, search, found, features, names)


def _best(search: Search, model: str, checked: Callable[[Fitted, Floats], _Found]) -> _Found:
    """The best model that passes the check, or else the best."""
    failed = []
    for trial in search.ranked(model):
        try:
            found = checked(search.final(trial), trial.scores)
        except OutOfReach:
            search.limited = True
            continue
        if found.check.passed:
            return found
        failed.append(found)
    plain = search.independent
    return failed[0] if failed else checked(search.final(plain), plain.scores)


def _as_published(search: Search, features: Floats) -> tuple[Fitted, Floats | None, Floats]:
    fitter, scores = search.fitter, None
    form = Form(Family(all_pairs(features.shape[1]), search.family.nonempty))

    def run(data: Data) -> tuple[Fitted, Floats]:
        point, weights = contrastive_divergence(
            data, form.family, features, fitter.sampler, fitter.rng
        )
        likelihood = Likelihood(data, fitter.prior, form, point)
        return Fitted(likelihood, likelihood.start, fitter.sums(data, form, point, True)), weights

    if search.held.any() and (fitted := run(search.train)[0]).sums.normalised:
        scores = search.scored(fitted).scores
    fitted, weights = run(fitter.data)
    return fitted, scores, weights


def _described(
    records: Records,
    test: Records | None,
    unseen: Data | None,
    search: Search,
    found: _Found,
    features: Standardised,
    periods: list[str],
) -> Fit:
    fitter, fitted, check = search.fitter, found.fitted, found.check
    data, paper = fitter.data, found.feature_weights is not None
    weight = interval = tested = None
    converged, error, replayed = {"fit": fitted.converged}, 0.0, []
    if unit := data.frame.reward_unit:
        weight = float(fitted.visit_shares @ fitted.point.weights / unit)
        if not paper:
            margin, converged["interval"] = weight_margin(fitted)
            interval = weight - margin / unit, weight + margin / unit
            error = margin / 1.96 / max(unit * abs(weight), 1e-6)
            replayed = replay(fitter, fitted, error, periods)
    ahead = outlook(fitted, error)
    notes = notes_on(records, features, interval, search, converged, replayed)
    if test is not None and unseen is not None:
        both = fitted, search.final(search.independent)
        tested = _score(*(_test_scores(fitter, each, unseen) for each in both))
        notes += [f"Test sets: {note}" for note in test.notes if note not in notes]
        if left := len(test.sets) - len(unseen.sets):
            notes.append(f"Test sets with no visit to a fitted site were not scored: {left}.")
    keys = game_keys(records, fitted, ahead, features, found.feature_weights)
    held_out = _score(found.scores, search.independent.scores)
    errors = np.full(len(records.sites), _UNFITTED_SITE_ERROR)
    errors[data.frame.sites] = ahead.uncertainty.sites
    types = len(keys.get("followers", [0]))
    report: dict[str, Any] = {
        "status": "passed" if check.passed else "failed",
        "sets": len(data.sets),
        "visitors": len(np.unique(data.visitors)),
        "periods": len(periods),
        "model": fitted.form.name,
        "types": types,
        "model_in_words": model_in_words(fitted.form, types),
        "models": {name: float(t.scores.mean()) for name, t in search.tried.items() if held_out},
        "reward_weight_interval": interval and list(interval),
        "most_rewards": None if records.rewards is None else records.rewards.max(axis=0).tolist(),
        "converged": all(converged.values()),
        "pairs": len(fitted.point.couplings),
        "ridge": fitted.form.ridge or None,
        "limited_by_reach": search.limited,
        "sampler": fitted.sums.sampler,
        "guarantee": fitted.sums.guarantee,
        "held_out": held_out and held_out._asdict(),
        "test": tested and tested._asdict(),
        "check": [asdict(each) | {"passed": each.passed} for each in check.comparisons],
        "replay": replayed,
        "uncertainty": ahead.uncertainty.model_dump() | {"sites": errors.tolist()},
        "notes": notes,
    }
    game, shown = Game(**keys, fit=report), panels(data, found.simulated, fitter.rng)
    guarantee = fitted.sums.guarantee
    return Fit(game, weight, interval, held_out, tested, guarantee, tuple(notes), check, shown)


def _test_scores(fitter: Fitter, fitted: Fitted, unseen: Data) -> Floats | None:
    """The log-likelihood of each set in the game as it is written, if the sampler gives log Z."""
    ahead = outlook(fitted, 0.0)
    point = fitted.point._replace(levels=np.array([ahead.level]))
    sums = fitter.sums(unseen, fitted.form, point, normalise=True)
    logs = sums(point.parameters(unseen)).log_partitions
    mix = fitted.mix(ahead.weights, logs.shape[1])
    return fitted.log_chances(unseen, logs, point, mix) if sums.normalised else None


def _score(fitted: Floats | None, independent: Floats | None) -> Score | None:
    if fitted is None or independent is None or not len(fitted):
        return None
    return Score(len(fitted), float(fitted.mean()), float(independent.mean()))
