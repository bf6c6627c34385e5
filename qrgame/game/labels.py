"""Other libraries' objects as plain values. Whatever has labels is matched by them.

None of those libraries is imported here: a caller who holds such an object has done that.
"""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from datetime import datetime
from typing import Any

import numpy as np

from qrgame.game.names import Names, some
from qrgame.runtime.arrays import Ints, Sets
from qrgame.runtime.errors import InputError


def is_a(given: object, module: str, *types: str) -> bool:
    return any(isinstance(given, getattr(sys.modules.get(module), each, ())) for each in types)


def is_sparse(given: object) -> bool:
    return is_a(given, "scipy.sparse", "sparray", "spmatrix")


def is_keyed(given: object) -> bool:
    return (isinstance(given, Mapping) and not is_sparse(given)) or is_a(given, "pandas", "Series")


def label(key: object) -> str:
    """The name of a key, node or variable: 7 and 7.0 are "7", ("a", 1) is "(a, 1)"."""
    if isinstance(key, float | np.floating) and float(key).is_integer():
        return str(int(key))
    if isinstance(key, datetime):
        return str(key).removesuffix(" 00:00:00")
    return f"({', '.join(map(label, key))})" if isinstance(key, tuple) else str(key)


def places(keys: Iterable[Any], names: Sequence[str], field: str, what: str = "site") -> Ints:
    """Where each key stands among the names."""
    find = Names(names).require
    return np.array([find(label(key), field, what) for key in keys], dtype=np.int64)


def order(
    keys: Any, names: Sequence[str], field: str, what: str = "site", whole: bool = True
) -> Ints:
    """For each name, where its key stands. Unless `whole`, a name with no key gets -1."""
    numbered = is_a(keys, "pandas", "RangeIndex") and list(keys) == list(range(len(keys)))
    if numbered and set(names).isdisjoint(map(str, keys)):  # pandas' own numbers are no labels
        if len(keys) != len(names):
            raise InputError(f"{field}: needs {len(names)} values, not {len(keys)}")
        return np.arange(len(names))
    found, taken = places(keys, names, field, what), np.full(len(names), -1)
    taken[found] = np.arange(len(found))
    counts = np.bincount(found, minlength=len(names))
    if counts.max(initial=0) > 1:
        raise InputError(f"{field}: the {what} {names[int(counts.argmax())]!r} is given twice")
    if whole and not counts.all():
        missing = [names[k] for k in np.flatnonzero(counts == 0).tolist()]
        raise InputError(f"{field}: has no value for {some(missing)}")
    return taken


def by_label(
    given: Any, names: Sequence[str], field: str, what: str = "site", fill: float | None = None
) -> Any:
    """A dict, Series or one-column DataFrame as a list in the order of `names`.

    A dict may leave names out if there is a `fill` for them. What has no labels comes back as it
    is, for the caller to check.
    """
    if is_sparse(given):
        if given.shape not in ((len(names),), (1, len(names)), (len(names), 1)):
            raise InputError(f"{field}: needs {len(names)} numbers, not the shape {given.shape}")
        return given.toarray().ravel()
    if is_a(given, "pandas", "DataFrame"):
        if 1 not in given.shape:
            raise InputError(f"{field}: pick one column of {some(list(map(label, given)))}")
        given = given.iloc[:, 0] if given.shape == (len(given), 1) else given.iloc[0]
    if not is_keyed(given):
        return given
    partial = isinstance(given, Mapping) and fill is not None
    values = [*(value for _, value in given.items()), fill]
    return [values[k] for k in order(given.keys(), names, field, what, whole=not partial)]


def by_column(given: Any, sites: Sequence[str], field: str, what: str = "site") -> Any:
    """The same for a table with a column for each site, or a list of rows, or one row."""
    if is_sparse(given):
        return given.toarray()
    if is_a(given, "pandas", "DataFrame"):
        return given.to_numpy()[:, order(given.columns, sites, field, what)]
    if isinstance(given, list | tuple) and any(map(is_keyed, given)):
        return [by_label(row, sites, field, what) for row in given]
    return by_label(given, sites, field, what)


def square(given: Any, sites: Sequence[str], field: str) -> Any:
    """A DataFrame with the sites on both axes, as an array in their order."""
    if isinstance(given, list | tuple) and any(map(is_keyed, given)):
        raise InputError(f"{field}: a list's rows have no labels; give a DataFrame")
    if not is_a(given, "pandas", "DataFrame"):
        return given
    return by_column(given, sites, field)[order(given.index, sites, field)]


def per_reward(
    given: Any, names: Sequence[str], sites: Sequence[str], field: str, fill: float | None = None
) -> Any:
    """The same for rewards, which a solution may stand for. `sites` is for rewards on all pairs."""
    if is_a(given, "qrgame.planning.plan", "Plan"):
        given = given.solution
    if isinstance(getattr(given, "rewards", None), np.ndarray):
        own, given = getattr(given, "reward_names", ()), given.rewards
        if own and tuple(own) != tuple(names):
            given, fill = dict(zip(own, given.ravel(), strict=True)), None
    if sites and 1 not in getattr(given, "shape", ()):
        given = square(given, sites, field)
    if sites and is_sparse(given) and given.shape == (len(sites),) * 2:
        given = given.toarray()
    if sites and is_keyed(given) and all(isinstance(key, tuple) for key, _ in given.items()):
        fill = fill if isinstance(given, Mapping) else None
        given = {" & ".join(map(label, key)): value for key, value in given.items()}
    found = by_label(given, names, field, "reward", fill)
    return np.reshape(found, (len(sites), -1)) if sites and found is not given else found


def features(keys: Any, sites: Sequence[str]) -> dict[str, Any]:
    """A utility's three keys on features, from a DataFrame either way up or a dict of columns."""
    table, weights, plain = keys.get("features"), keys.get("feature_weights"), dict[str, Any]()
    if is_a(table, "pandas", "DataFrame"):
        down, across = (len(set(map(label, axis)) & set(sites)) for axis in table.axes)
        upright = (down, len(table) == len(sites)) > (across, table.shape[1] == len(sites))
        table = table if upright else table.T
    if is_keyed(table) or is_a(table, "pandas", "DataFrame"):
        plain["features"] = [by_label(column, sites, ".features") for _, column in table.items()]
        plain["feature_names"] = [label(name) for name, _ in table.items()]
        if keys.get("feature_names") is not None:  # they say which weight is whose
            plain["feature_names"] = chosen = list(map(label, keys["feature_names"]))
            rows = order(table.keys(), chosen, ".features", "feature")
            plain["features"] = [plain["features"][row] for row in rows]
    elif isinstance(table, list | tuple):
        plain["features"] = by_column(table, sites, ".features")
    if is_keyed(weights):
        names = plain.get("feature_names", keys.get("feature_names"))
        if names is None and not is_a(weights.keys(), "pandas", "RangeIndex"):
            raise InputError(".feature_weights: they have labels, so the features need names")
        if names is not None:
            plain["feature_weights"] = by_label(weights, list(names), ".feature_weights", "feature")
    return plain


def entries(given: Any, sites: Sequence[str], field: str) -> list[tuple[Any, ...]] | None:
    """Rows (site, site, value) of couplings that come in a sparse form, or else None.

    A site that stands twice has a linear term.
    """
    if is_sparse(given):
        if given.shape != (len(sites),) * 2:
            raise InputError(f"{field}: needs {len(sites)} rows and columns, not {given.shape}")
        matrix, names = given.tocoo(), np.array(sites, dtype=object)
        return list(zip(names[matrix.row], names[matrix.col], matrix.data.tolist(), strict=True))
    if is_a(given, "networkx", "Graph"):
        rows = list(given.edges(data="weight", default=1))
    elif is_a(given, "dimod", "BinaryQuadraticModel"):
        energy = given.change_vartype("BINARY", inplace=False)
        rows = [(site, site, -bias) for site, bias in energy.iter_linear()]
        rows += [(first, second, -bias) for first, second, bias in energy.iter_quadratic()]
    elif is_keyed(given):
        if not all(isinstance(key, tuple) and len(key) == 2 for key, _ in given.items()):
            raise InputError(f"{field}: each key must be a pair of sites")
        rows = [(*key, value) for key, value in given.items()]
    else:
        return None
    ends = places((end for row in rows for end in row[:2]), sites, field).reshape(-1, 2).tolist()
    return [(sites[i], sites[j], row[2]) for (i, j), row in zip(ends, rows, strict=True)]


def read_sets(given: Any, sites: Sequence[str]) -> Sets:
    """Sets from rows of 0 and 1, a DataFrame's columns, or collections of names."""
    if is_sparse(given) or is_a(given, "pandas", "DataFrame"):
        given = by_column(given, sites, "sets")
    elif isinstance(getattr(given, "sets", None), np.ndarray):  # a sample, or records
        given = given.sets[:, order(given.sites, sites, "sets")]
    if not isinstance(given, Iterable) or isinstance(given, Mapping):
        raise InputError("sets: needs a list of sets")
    if isinstance(given, np.ndarray) and given.dtype.kind in "biuf":
        if given.shape[1:] != (len(sites),) or ((given != 0) & (given != 1)).any():
            raise InputError(f"sets: an array needs {len(sites)} columns of 0 and 1")
        return given.astype(bool)
    rows = [by_label(row, sites, "sets", fill=0) for row in given]
    if not all(isinstance(row, Collection) and not isinstance(row, str) for row in rows):
        raise InputError("sets: needs a list of sets; put a single one in a list")
    sets, members = np.zeros((len(rows), len(sites)), dtype=bool), []
    for k, row in enumerate(rows):
        if len(row) == len(sites) and not isinstance(row, Set) and all(x in (0, 1) for x in row):
            sets[k] = row
        else:
            members += [(k, name) for name in row]
    sets[[k for k, _ in members], places((name for _, name in members), sites, "sets")] = True
    return sets


def links(network: Any) -> dict[str, tuple[Any, Any]]:
    """A networkx graph's one-way links, each under its `site` attribute or else its own key."""
    edges = (network if network.is_directed() else network.to_directed(as_view=True)).edges
    named = {label(data.get("site", key)): key[:2] for key, data in edges.items()}
    if len(named) < len(edges):
        raise InputError("route.links: two links share a `site`; each direction needs its own")
    return named


def trips(given: Any, nodes: Set[str]) -> Any:
    """Rows (from, to, demand) from a table of them, keys (from, to), or a matrix of demand.

    A matrix has a row for each origin. With no labels, it covers the numbered nodes in order.
    """
    if is_keyed(given):
        if not all(isinstance(key, tuple) for key, _ in given.items()):
            raise InputError(": each key must be a pair of nodes")
        return [(*ends, demand) for ends, demand in given.items()]
    if is_a(given, "pandas", "DataFrame"):
        if set(given.columns) == {"from", "to", "demand"}:
            return list(given[["from", "to", "demand"]].itertuples(index=False, name=None))
        if not isinstance(given.columns, sys.modules["pandas"].RangeIndex) or given.columns.start:
            if given.shape[1] == 3 and nodes.isdisjoint(map(label, given.columns)):
                return list(given.itertuples(index=False, name=None))
            return _demands(given.to_numpy(), given.index, given.columns)
        given = given.to_numpy()
    if not is_sparse(given) and not (isinstance(given, np.ndarray) and given.ndim == 2):
        return given
    is_matrix = given.shape == (len(nodes),) * 2 and all(map(str.isdecimal, nodes))
    is_rows = given.shape[1:] == (3,) and not is_sparse(given)
    if is_matrix == is_rows:
        raise InputError(
            ": give a list of [from, to, demand] rows, or a DataFrame with nodes on both axes"
        )
    in_order = sorted(nodes, key=int) if is_matrix else []
    return _demands(given, in_order, in_order) if is_matrix else given.tolist()


def _demands(matrix: Any, origins: Sequence[Any], destinations: Sequence[Any]) -> list[Any]:
    matrix = matrix.toarray() if is_sparse(matrix) else matrix
    return [(origins[i], destinations[j], matrix[i, j]) for i, j in np.argwhere(matrix)]
