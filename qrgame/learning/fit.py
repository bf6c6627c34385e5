"""From records to a game, with what is known of how good the fit is."""

import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import ndtri

from qrgame.followers.crowd import within
from qrgame.followers.forecast import Tabular
from qrgame.game.fit_report import FitReport
from qrgame.game.game import Game
from qrgame.game.records import Records
from qrgame.learning.check import Check, check_fit
from qrgame.learning.data import Data, Frame
from qrgame.learning.description import game_keys, model_in_words, notes_on, site_labels
from qrgame.learning.fitted import Fitted
from qrgame.learning.fitter import Fitter
from qrgame.learning.likelihood import Form, Point
from qrgame.learning.outlook import Outlook, outlook, replay
from qrgame.learning.priors import SitePrior, Standardised, all_pairs
from qrgame.learning.selection import Search, Trial
from qrgame.learning.site_effects import SiteEffects
from qrgame.learning.sums import Family
from qrgame.learning.uncertainty import weight_margin
from qrgame.paper.components import Panel, panels, save_figure
from qrgame.paper.xor_cd import Batch, contrastive_divergence
from qrgame.results import ResultTable
from qrgame.runtime.arrays import Floats
from qrgame.runtime.deadline import seconds_left
from qrgame.runtime.errors import InputError, OutOfReach, OutOfTime
from qrgame.runtime.seeds import stream
from qrgame.runtime.threads import one_blas_thread
from qrgame.samplers.base import Guarantee, Sampler
from qrgame.samplers.exact import ExactSampler
from qrgame.samplers.selection import resolve

MODELS = ("auto", "independent", "types", "given-size", "coupled")
_DRAWS_FOR_A_SET = 4
_EFFORTS = 20_000, 100_000
_FEWEST_SIMULATED = 5000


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
    """Where types or sites have their own, their mean by share of the visits."""
    interval: tuple[float, float] | None
    """95%, for `reward_weight`."""
    held_out: Score | None
    """On the later periods, or the fifth of the visitors, that chose the model."""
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
        told = ("status", "model_in_words", "visitors", "periods")
        own = ("reward_weight", "interval", "guarantee")
        figures = {key: self.report[key] for key in told} | {key: getattr(self, key) for key in own}
        return figures | {"notes": " ".join(self.notes)}

    def _tables(self) -> dict[str, ResultTable]:
        return {key: _table(self.report[key]) for key in ("check", "replay")}

    def _noting(self, note: str) -> "Fit":
        notes = (*self.notes, note)
        game = self.game.replace(fit=self.report | {"notes": list(notes)})
        return replace(self, game=game, notes=notes)


def _table(rows: list[dict[str, Any]]) -> ResultTable:
    """The first key labels the rows, and a range takes a column for each of its figures."""
    columns: dict[str, list[Any]] = {}
    for key, value in (cell for row in rows for cell in row.items()):
        for part, each in (value if isinstance(value, dict) else {"": value}).items():
            columns.setdefault(f"{key}_{part}" if part else key, []).append(each)
    return ResultTable(columns.pop(next(iter(columns), ""), []), columns)


@one_blas_thread()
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
    in place of the regularised fit. `effort` is the number of draws behind each gradient. At
    `time_limit` seconds it gives the best model that has passed its check, or raises OutOfTime.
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
        effort = int(np.clip(_DRAWS_FOR_A_SET * len(records.sets), *_EFFORTS))
    if effort < 1:
        raise InputError("effort: must be at least 1")
    selector = resolve(sampler).for_paper() if paper else resolve(sampler)
    if model == "auto" and not isinstance(selector.named, ExactSampler | None):
        model = "coupled"  # no other model has a use for that sampler
    rng = stream(seed)
    frame = Frame.of(records)
    data = frame.view(records)
    if test is not None and frame.nonempty and not test.sets.any():
        raise InputError("test: none of its sets has a visit, as all those in the records do")
    features = Standardised.of(_features(records))
    # With mean rewards left free, shrinking the sites cannot drag the reward weight.
    free = np.c_[np.ones(frame.size), Standardised.of(frame.mean_rewards[None]).columns]
    with within(time_limit):
        prior = SitePrior(frame, free, features.columns)
        fitter = Fitter(prior, features.columns, selector, effort, rng)
        search = Search(fitter, data, model)
        job = _Job(records, test, search, features, seed)
        return job.as_published() if paper else job.best()


def _features(records: Records) -> Floats:
    return np.zeros((0, len(records.sites))) if records.features is None else records.features


@dataclass(frozen=True)
class _Job:
    """One call of `learn`."""

    records: Records
    test: Records | None
    search: Search
    features: Standardised
    seed: int

    @property
    def periods(self) -> list[str]:
        return [self.records.period_names[k] for k in np.unique(self.search.data.periods)]

    def best(self) -> Fit:
        """The best model that passes the check, or else the best."""
        kept: list[Fit] = []

        def keep(leader: Trial) -> None:
            """Under a time limit, there must always be a finished answer."""
            if seconds_left() < math.inf and (fit := self._finished(leader)) and fit.check.passed:
                kept[:] = [fit]

        failed = []
        try:
            for trial in self.search.ranked(keep):
                if fit := self._finished(trial):
                    if fit.check.passed:
                        return fit
                    failed.append(fit)
        except OutOfTime:
            if not kept:
                raise
            return kept[0]._noting("The time limit ended the search: this is the best so far.")
        return failed[0]

    def _finished(self, trial: Trial) -> Fit | None:
        """This has a stream of its own, so that it changes nothing in the search."""
        rng = stream(self.seed, 1)
        try:
            fitted, effects = self.search.final(trial, rng)
        except OutOfReach:
            self.search.limited = True
            return None
        return self._described(fitted, effects, trial.scores, rng)

    def as_published(self) -> Fit:
        fitter = self.search.fitter
        data = self.search.plain.data
        size = data.frame.size
        unit = data.frame.reward_unit or 0.0
        family = Family(all_pairs(size), data.frame.nonempty)
        sheets = data.sheets[data.schemes]
        batches = []
        for sheet in np.unique(sheets):
            own = data.take(sheets == sheet)
            scheme = own.schemes[0]
            sets = own.visits.astype(bool).toarray()
            batches.append(Batch(sets, unit * data.posted[scheme], data.closures[scheme]))
        blank = family.model(np.zeros(size), np.zeros(len(family.graph.pairs)))
        features = _features(self.records)
        found = contrastive_divergence(blank, batches, features, fitter.sampler, fitter.rng)
        point = Point(
            utilities=found.model.linear[None],
            weights=np.array([unit * found.reward_weight]),
            levels=np.zeros(data.levels.max() + 1),
            couplings=found.model.couplings,
            prevalence=np.zeros((2, 1)),
        )
        fitted = fitter.at(data, Form(family), point, normalise=True)
        effects = SiteEffects.none(data)
        return self._described(fitted, effects, None, fitter.rng, found.feature_weights)

    def _described(
        self,
        fitted: Fitted,
        effects: SiteEffects,
        scores: Floats | None,
        rng: Generator,
        published_weights: Floats | None = None,
    ) -> Fit:
        """The paper's fit brings its own feature weights, and is no optimum: it has no interval."""
        records = self.records
        search = self.search
        data = fitted.data
        unit = data.frame.reward_unit
        simulated = fitted.simulate(data, max(search.fitter.effort, _FEWEST_SIMULATED), rng)
        check = check_fit(fitted, effects, simulated, site_labels(records), self.periods)

        interval = None
        error = 0.0
        solved = True
        replayed = []
        if unit and published_weights is None:
            margin, solved = weight_margin(fitted, effects)
            interval = (fitted.weight - margin) / unit, (fitted.weight + margin) / unit
            error = margin / ndtri(0.975) / max(abs(fitted.weight), 1e-6)
            replayed = replay(search.fitter, fitted, error, self.periods)
        ahead = outlook(fitted, effects, error)
        feature_weights = published_weights
        if feature_weights is None:
            utilities = fitted.likelihood.split(fitted.coordinates).sites
            feature_weights = search.fitter.prior.feature_weights(utilities) * self.features.scales
        keys = game_keys(records, fitted, ahead, feature_weights)

        held_out = _score(scores, search.independent.scores)
        tested = _score(self._test_scores(fitted, ahead, rng), self._plain_test_scores(rng))
        types = len(keys["followers"]) if "followers" in keys else 1
        report = FitReport(
            status="passed" if check.passed else "failed",
            sets=len(data),
            visitors=len(np.unique(data.visitors)),
            periods=len(self.periods),
            model=fitted.form.name,
            types=types,
            model_in_words=model_in_words(fitted.form, types, rewarded=bool(unit)),
            models=search.best_scores() if held_out else {},
            reward_weight_interval=interval,
            site_weights=effects.own_weights,
            most_rewards=None if records.rewards is None else _most_rewards(records),
            converged=fitted.converged and solved,
            pairs=len(fitted.point.couplings),
            ridge=fitted.form.ridge or None,
            limited_by_reach=search.limited,
            sampler=fitted.sums.sampler,
            guarantee=fitted.sums.guarantee,
            held_out=held_out and held_out._asdict() | {"later_periods": search.by_period},
            test=tested and tested._asdict(),
            check=[asdict(each) | {"passed": each.passed} for each in check.comparisons],
            replay=replayed,
            uncertainty=ahead.uncertainty,
        )
        notes = list(notes_on(records, self.test, search, report))
        return Fit(
            game=Game(**keys, fit=report.model_dump(mode="json") | {"notes": notes}),
            reward_weight=fitted.weight / unit if unit else None,
            interval=interval,
            held_out=held_out,
            test=tested,
            guarantee=fitted.sums.guarantee,
            notes=tuple(notes),
            check=check,
            _panels=_panels(data, simulated, rng),
        )

    def _test_scores(self, fitted: Fitted, ahead: Outlook, rng: Generator) -> Floats | None:
        """Of each test set in the game as it is written, if the sampler gives log Z."""
        if self.test is None:
            return None
        unseen = fitted.data.frame.view(self.test, levelled=False)
        unseen = replace(unseen, multipliers=fitted.data.multipliers)
        fitter = replace(self.search.fitter, rng=rng)
        sums = fitter.sums(unseen, fitted.form, ahead.point, normalise=True)
        return fitted.scores(unseen, sums, ahead.point, ahead.mix) if sums.normalised else None

    def _plain_test_scores(self, rng: Generator) -> Floats | None:
        if self.test is None:
            return None
        plain = self.search.plain
        return self._test_scores(plain, outlook(plain, SiteEffects.none(plain.data), 0.0), rng)


def _most_rewards(records: Records) -> list[float]:
    """Of those that somebody could have met."""
    assert records.rewards is not None
    periods = np.unique(records.periods)
    is_open = True if records.closed is None else ~records.closed[periods]
    return (records.rewards[periods] * is_open).max(axis=0).tolist()


def _score(fitted: Floats | None, independent: Floats | None) -> Score | None:
    if fitted is None or independent is None or not len(fitted):
        return None
    return Score(len(fitted), float(fitted.mean()), float(independent.mean()))


def _panels(data: Data, simulated: Data, rng: Generator) -> tuple[Panel, ...]:
    totals = np.full(len(data.levels), data.frame.mean_rewards.sum())
    if data.frame.reward_unit:
        totals = data.frame.reward_unit * data.posted.sum(axis=1)
    return panels(
        data.visits, totals[data.schemes], simulated.visits, totals[simulated.schemes], rng
    )
