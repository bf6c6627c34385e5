"""A fitted crowd written down: as the keys of a game, and in plain words."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from qrgame.game.fit_report import FitReport
from qrgame.game.names import some
from qrgame.game.records import Records
from qrgame.learning.data import FEWEST_SETS_TO_SPLIT, FEWEST_VISITORS, Data
from qrgame.learning.fitted import Fitted
from qrgame.learning.likelihood import Form
from qrgame.learning.outlook import Outlook
from qrgame.learning.selection import Search
from qrgame.runtime.arrays import Floats

_DECIMALS = 5
_COLLINEAR = 1e-3
"""A feature is determined by others if they leave this share of its variance."""


def game_keys(
    records: Records, fitted: Fitted, ahead: Outlook, feature_weights: Floats
) -> dict[str, Any]:
    frame = fitted.data.frame
    point = ahead.point
    multipliers = fitted.data.multipliers
    shares = ahead.mix.sum(axis=1)
    types: list[dict[str, Any]] = []
    for number in np.lexsort((-shares, point.weights)):
        if not shares[number]:
            continue
        keys = {"name": f"type {len(types) + 1}", "share": round(shares[number], 7)}
        if frame.reward_unit:
            weight = point.weights[number] / frame.reward_unit
            keys["reward_weight"] = weight * multipliers if np.ptp(multipliers) else weight
        if fitted.form.given_size:
            keys["sizes"] = np.trim_zeros(ahead.mix[number] / shares[number], "b").round(7)
        keys["utility"] = (point.utilities[number] + point.levels[0]).round(_DECIMALS)
        types.append(keys)
    unvisited = (frame.visits == 0).tolist()
    game: dict[str, Any] = {
        "sites": list(records.sites),
        "site_details": records.details.model_dump(exclude_none=True) | {"unvisited": unvisited},
        "crowd": float(f"{ahead.crowd:.4g}"),
    }
    if frame.nonempty and not fitted.form.given_size:
        game["constraints"] = [{"weights": np.ones(frame.size), "lower": 1}]
    if len(types) > 1:
        return game | {"followers": types}
    only = {key: value for key, value in types[0].items() if key not in ("name", "share")}
    if records.features is not None and records.feature_names:
        only["utility"] -= feature_weights @ records.features
        only["feature_names"] = list(records.feature_names)
        only["feature_weights"] = feature_weights
        only["features"] = records.features
    if len(point.couplings):
        rows = zip(fitted.form.family.graph.pairs, point.couplings.round(_DECIMALS), strict=True)
        only["pairs"] = [(records.sites[i], records.sites[j], value) for (i, j), value in rows]
    return game | {"follower": only}


def site_labels(records: Records) -> list[str]:
    labels = records.details.label or records.sites
    return [label or site for label, site in zip(labels, records.sites, strict=True)]


def model_in_words(form: Form, types: int, rewarded: bool) -> str:
    ways = {
        "their response to points": form.responses,
        "how much they visit": not form.given_size,
        "their tastes": form.tastes,
    }
    words = "One type of visitor"
    if types > 1:
        *first, last = (way for way, differ in ways.items() if differ)
        listed = f"{', '.join(first)} and {last}" if first else last
        words = f"{types} types of visitor, who differ in {listed}"
    if pairs := len(form.family.graph.pairs):
        words += f", with links between {pairs:,} pairs of sites"
    if not rewarded:
        return f"{words}."
    if form.given_size:
        return f"{words}. Points move visits between sites, and add none."
    return f"{words}. Points can add visits."


def notes_on(
    records: Records, test: Records | None, search: Search, report: FitReport
) -> Iterator[str]:
    """What the user should know, the most pressing first."""
    yield from records.notes
    yield from _on_rewards(records, search, report)
    yield from _on_visitors(records, search.data)
    if not report.converged:
        yield (
            "The fit did not converge, so take the figures as rough. More records, or a simpler "
            "--model, may help."
        )
    replayed = report.replay or []
    missed = sum(not row.payout.low <= row.paid <= row.payout.high for row in replayed)
    if missed > 1:
        yield (
            f"{missed} of the last {len(replayed)} payouts fell outside their forecast's range, so "
            "leave more room in the budget than the next range suggests."
        )
    if search.limited:
        yield (
            "Stronger links between sites may fit better, but are beyond the sampler's reach. "
            "This is the best fit within it."
        )
    if search.out_of_work:
        yield "Richer models would take long, and were not tried. One named with --model is."
    yield from _collinear(search.fitter.features, records.feature_names)
    if test is not None:
        yield from (f"Test sets: {note}" for note in test.notes if note not in records.notes)
        if search.data.frame.nonempty and (empty := np.sum(~test.sets.any(axis=1))):
            yield f"Test sets with no visit were not scored: {empty}."


def _on_rewards(records: Records, search: Search, report: FitReport) -> Iterator[str]:
    frame = search.data.frame
    if frame.reward_unit is None:
        posted = records.rewards is not None and records.rewards.any()
        reason = "There is no reward history"
        if posted:
            reason = "No site's reward changes over time against the others'"
        yield (
            f"{reason}, so what points do cannot be learned. Run `qrgame pilot` to measure it, or "
            "state it with `solve --points-to-double`."
        )
        if posted:
            yield "The sites' utilities include the pull of the rewards that they always carried."
    if report.reward_weight_interval is None:
        return
    if frame.mean_rewards.mean() < 0:
        yield (
            "Past rewards were mostly costs, and the game describes a world without them. To plan "
            "on top of them, give the rewards file to `solve --on-top-of`."
        )
    if report.effect_unclear:
        yield (
            "The records cannot rule out that points do nothing, so `solve` will not plan on them. "
            "Vary the points more, or for longer: `qrgame pilot` designs such a trial."
        )
    elif report.reward_weight_interval[1] < 0:
        yield "Higher rewards went with fewer visits."
    elif search.unsure:
        yield (
            "So far the records barely tell whether points add visits or only move them. Periods "
            "with many points between periods with few would show it."
        )


def _on_visitors(records: Records, data: Data) -> Iterator[str]:
    frame = data.frame
    labels = np.array(site_labels(records), dtype=object)
    if not data.by_visitor:
        yield f"With fewer than {FEWEST_VISITORS} visitors, the fit describes these visitors only."
    if len(data) < FEWEST_SETS_TO_SPLIT:
        yield f"With fewer than {FEWEST_SETS_TO_SPLIT} records, only the simplest model is fitted."
    if frame.nonempty:
        yield (
            "No record shows a period without a visit, so the game describes people who visit at "
            "least one site."
        )
    if unvisited := labels[(frame.visits == 0) & (frame.open_to > 0)].tolist():
        yield (
            f"The game expects almost no visits at {some(unvisited)}, as none were recorded. Only "
            "posting points there can show what they would draw."
        )
    if never_open := labels[frame.open_to == 0].tolist():
        source = "their features" if records.feature_names else "the average site"
        yield f"{some(never_open)} never opened, so the visits there are a guess from {source}."


def _collinear(columns: Floats, names: Sequence[str]) -> Iterator[str]:
    """A sentence for each standardised feature that those before it already determine."""
    kept: list[int] = []
    basis = np.zeros((len(columns), 0))
    for number, (name, column) in enumerate(zip(names, columns.T, strict=True)):
        rest = column - basis @ (column @ basis)
        if not column.any():
            yield f"The feature {name!r} is the same at every site, so it has no weight."
        elif len(kept) == len(columns) - 1:
            yield (
                f"There are too few sites to tell the features apart: {name!r} and all after it "
                "are collinear with those before."
            )
            return
        elif rest @ rest < _COLLINEAR * (column @ column):
            parts = np.abs(np.linalg.lstsq(columns[:, kept], column)[0])
            others = ", ".join(repr(names[k]) for k in np.array(kept)[parts > 0.02 * parts.max()])
            yield (
                f"The feature {name!r} is collinear with {others}: they share one effect, "
                "so their separate weights mean little."
            )
        else:
            kept.append(number)
            basis = np.c_[basis, rest / np.linalg.norm(rest)]
