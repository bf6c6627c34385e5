"""Binary pairwise models in the format of the UAI inference competitions.

A file is words separated by any white space: MARKOV or BAYES; the number of variables and each
one's number of states; the number of tables and each one's scope; then each table's entries, with
the last variable of its scope changing fastest. Variable i is site i, and state 1 is a visit.
A # starts a comment. Evidence is a count, then that many pairs of a variable and its state; the
older form puts the number of such samples first.
"""

import math
import sys
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from pathlib import Path

import numpy as np

from qrgame.formats.text import read_text
from qrgame.game.choice import ChoiceModel, Constraints
from qrgame.runtime.errors import InputError

MOST_CONSTRAINT_WEIGHTS = 4_000_000
"""Each zero entry becomes a constraint, which has a weight for every variable."""
ROUNDING = 0.011
"""How far from 1 two probabilities, each given to two decimals, may add up."""

Scope = tuple[int, ...]


class _Words:
    """A file's words in order. Its errors name the line of the last one read."""

    def __init__(self, path: str | Path) -> None:
        lines = enumerate(read_text(path).splitlines(), 1)
        words = [(k, word) for k, line in lines for word in line.partition("#")[0].split()]
        self.path = path
        self.line = 1
        self.total = len(words)
        self._words = iter(words)

    def fault(self, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {cause}")

    def take(self, what: str) -> str:
        self.line, word = next(self._words, (self.line, ""))
        if not word:
            raise self.fault(f"the file is cut short: it ends before {what}")
        return word

    def count(self, what: str) -> int:
        word = self.take(what)
        if not word.isdecimal() or len(word) > 18:
            raise self.fault(f"{what} must be a whole number, not {word[:40]!r}")
        return int(word)

    def log_entry(self, table: str) -> float:
        word = self.take(f"the last entry of {table}")
        try:
            entry = Decimal(word)
        except InvalidOperation:
            entry = Decimal("NaN")
        if not entry.is_finite():
            raise self.fault(f"an entry of {table} must be a finite number, not {word[:40]!r}")
        if entry < 0:
            raise self.fault(f"{table} has the negative entry {word}; give weights, not their logs")
        # As a float, 1e-400 would be zero and so forbid a state.
        in_range = sys.float_info.min < float(entry) < math.inf
        return math.log(entry) if in_range else float(entry.ln())

    def finish(self, last: str) -> None:
        self.line, word = next(self._words, (self.line, ""))
        if word:
            raise self.fault(f"{word[:40]!r} follows {last}")


def read_uai(path: str | Path) -> ChoiceModel:
    """The model whose exp(utility) is the product of the tables.

    Zeros, variables with one state and the evidence file beside the model become constraints.
    """
    words = _Words(path)
    kind = words.take("the word MARKOV or BAYES")
    if kind.upper() not in ("MARKOV", "BAYES"):
        raise words.fault(f"a UAI model begins with MARKOV or BAYES, not {kind[:40]!r}")
    states = _read_variables(words)
    size = len(states)
    scopes = [_read_scope(words, k, states) for k in range(words.count("the number of tables"))]
    offset = 0.0
    linear = np.zeros(size)
    pairs = []
    couplings = []
    forbidden: list[tuple[Scope, int]] = []
    for number, whole_scope in enumerate(scopes):
        scope = _binary(whole_scope, states)
        logs = _read_table(words, number, scope)
        if kind.upper() == "BAYES" and whole_scope:
            _check_conditional(words, number, logs, states[whole_scope[-1]])
        forbidden += [(scope, state) for state, log in enumerate(logs) if log == -math.inf]
        logs = [max(logs) if log == -math.inf else log for log in logs]  # any number would do
        offset += logs[0]
        for bit, site in enumerate(reversed(scope)):
            linear[site] += logs[1 << bit] - logs[0]
        if len(scope) == 2:
            pairs.append(scope)
            couplings.append(logs[3] - logs[2] - logs[1] + logs[0])
    words.finish("the last table")
    fixed = {variable: 0 for variable, count in enumerate(states) if count == 1}
    if evidence := _evidence_file(path):
        fixed |= _read_evidence(evidence, states)
    if len(forbidden) * size > MOST_CONSTRAINT_WEIGHTS:
        raise InputError(
            f"{path}: {len(forbidden):,} entries are zero; with {size:,} variables, at most "
            f"{MOST_CONSTRAINT_WEIGHTS // size:,} can become constraints"
        )
    model = ChoiceModel.from_terms(linear, pairs, couplings, _forbid(forbidden, fixed, size))
    return replace(model, offset=offset)


def evidence_note(path: str | Path) -> str | None:
    """What to tell the user, if `read_uai` applies evidence to this model."""
    evidence = _evidence_file(path)
    if not evidence or not (count := len(_read_evidence(evidence))):
        return None
    return f"Applied the evidence in {evidence}, which fixes {count:,} of the variables."


def _evidence_file(model: str | Path) -> Path | None:
    return next(
        filter(Path.is_file, (Path(f"{model}.evid"), Path(model).with_suffix(".evid"))), None
    )


def _read_evidence(path: Path, states: list[int] | None = None) -> dict[int, int]:
    words = _Words(path)
    fixed: dict[int, int] = {}
    count = words.count("the number of observed variables") if words.total else 0
    if words.total and words.total != 1 + 2 * count:
        if count != 1:
            raise words.fault(f"neither {count} pairs of a variable and its state, nor one sample")
        count = words.count("the number of observed variables")
    for _ in range(count):
        variable = words.count("an observed variable")
        state = words.count("its state")
        if states and not (variable < len(states) and state < states[variable]):
            raise words.fault(f"the model has no variable {variable} with a state {state}")
        if fixed.setdefault(variable, state) != state:
            raise words.fault(f"variable {variable} is given both states")
    words.finish("the evidence")
    return fixed


def _read_variables(words: _Words) -> list[int]:
    """Each one's number of states."""
    size = words.count("the number of variables")
    if not size:
        raise words.fault("the model has no variables")
    states = []
    for variable in range(size):
        states.append(count := words.count(f"the cardinality of variable {variable}"))
        if count not in (1, 2):
            raise words.fault(
                f"variable {variable} has cardinality {count}; only binary models can be read"
            )
    return states


def _read_scope(words: _Words, number: int, states: list[int]) -> Scope:
    name = f"the scope of table {number}"
    last = len(states) - 1
    length = words.count(f"the size of {name}")
    scope = tuple(words.count(f"a variable in {name}") for _ in range(length))
    if max(scope, default=0) > last:
        raise words.fault(f"{name} has variable {max(scope)}, but they run from 0 to {last}")
    binary = _binary(scope, states)
    if len(binary) > 2:
        raise words.fault(f"{name} has {len(binary)} variables; only pairwise models can be read")
    if len(set(binary)) < len(binary):
        raise words.fault(f"{name} has variable {binary[0]} twice")
    return scope


def _binary(scope: Scope, states: list[int]) -> Scope:
    """Less the variables with one state, which add no entry to the table."""
    return tuple(variable for variable in scope if states[variable] == 2)


def _check_conditional(words: _Words, number: int, logs: list[float], child_states: int) -> None:
    """In a Bayesian network, the entries for each state of the parents add up to 1."""
    totals = np.logaddexp.reduce(np.reshape(logs, (-1, child_states)), axis=1)
    if (np.abs(totals) > ROUNDING).any():
        raise words.fault(
            f"table {number} of this BAYES model does not sum to 1 over its last variable, which "
            "must change fastest; reorder its entries, or write MARKOV if they are weights"
        )


def _read_table(words: _Words, number: int, scope: Scope) -> list[float]:
    name = f"table {number}"
    length = words.count(f"the size of {name}")
    if length != 2 ** len(scope):
        raise words.fault(f"{name} has {length} entries, but its scope needs {2 ** len(scope)}")
    logs = [words.log_entry(name) for _ in range(length)]
    if max(logs) == -math.inf:
        raise words.fault(f"every entry of {name} is zero, so no state is possible")
    return logs


def _forbid(states: list[tuple[Scope, int]], fixed: dict[int, int], size: int) -> Constraints:
    """For each state: the sum of x over its zeros and of 1 - x over its ones is at least 1."""
    weights = np.zeros((len(states), size))
    lower = np.zeros(len(states))
    for row, (scope, state) in enumerate(states):
        for bit, site in enumerate(reversed(scope)):
            weights[row, site] = -1 if state >> bit & 1 else 1
        lower[row] = 1 - state.bit_count()
    if fixed:  # one row, at its largest value, holds them all
        signs = np.zeros(size)
        signs[list(fixed)] = [2 * state - 1 for state in fixed.values()]
        weights = np.vstack([weights, signs])
        lower = np.append(lower, sum(fixed.values()))
    return Constraints(weights, lower, np.full(len(lower), np.inf))
