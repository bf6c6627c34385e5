"""The door for other libraries' objects: pandas, scipy.sparse, networkx and dimod.

Each comes out as a list, an array or rows, in the order of the names that its labels match. What
has no labels comes out as it went in, for the caller to check. None of those libraries is imported
here: a caller who holds such an object has done that.
"""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from datetime import datetime
from typing import Any, TypeGuard

import numpy as np

from qrgame.game.names import Names, printable, some
from qrgame.runtime.arrays import Ints, Sets
from qrgame.runtime.errors import InputError

Rows = list[tuple[Any, ...]]
VIEWS = "networkx.classes.reportviews"


def is_a(given: object, module: str, *types: str) -> bool:
    return any(isinstance(given, getattr(sys.modules.get(module), each, ())) for each in types)


def is_frame(given: object) -> TypeGuard[Any]:
    return is_a(given, "pandas", "DataFrame")


def is_sparse(given: object) -> bool:
    return is_a(given, "scipy.sparse", "sparray", "spmatrix")


def is_graph(given: object) -> bool:
    return is_a(given, "networkx", "Graph")


def is_dimod(given: object) -> bool:
    return is_a(given, "dimod", "BinaryQuadraticModel")


def is_keyed(given: object) -> bool:
    return (isinstance(given, Mapping) and not is_sparse(given)) or is_a(given, "pandas", "Series")


def is_blank(value: object) -> bool:
    """NaN, or one of pandas' own marks for a missing value."""
    if isinstance(value, float | np.floating):
        return bool(np.isnan(value))
    return type(value).__name__ in ("NAType", "NaTType")


def _is_unlabelled(keys: Any) -> bool:
    """Whether these are only pandas' own numbers: 0, 1, 2..."""
    return is_a(keys, "pandas", "RangeIndex") and list(keys) == list(range(len(keys)))


def label(key: object) -> str:
    """The name of a key, node or variable: 7 and 7.0 are "7", ("a", 1) is "(a, 1)"."""
    if isinstance(key, tuple):
        return f"({', '.join(map(label, key))})"
    if isinstance(key, float | np.floating) and float(key).is_integer():
        return str(int(key))
    text = printable(str(key))
    return text.removesuffix(" 00:00:00") if isinstance(key, datetime) else text


def own_labels(given: Any, axis: int) -> list[str] | None:
    """A pandas object's labels for its rows (-2) or its columns (-1), unless they just count."""
    if not is_a(given, "pandas", "DataFrame", "Series") or given.ndim < -axis:
        return None
    keys = list(given.axes[axis])
    return None if keys == list(range(len(keys))) else list(map(label, keys))


def places(keys: Iterable[Any], names: Sequence[str], field: str, what: str = "site") -> Ints:
    """Where each key stands among the names."""
    find = Names(names).require
    return np.array([find(label(key), field, what) for key in keys], dtype=np.int64)


def order(
    keys: Any, names: Sequence[str], field: str, what: str = "site", whole: bool = True
) -> Ints:
    """For each name, where its key stands. Unless `whole`, a name with no key gets -1."""
    if _is_unlabelled(keys) and set(names).isdisjoint(map(str, keys)):
        if len(keys) != len(names):
            raise InputError(f"{field}: needs {len(names)} values, not {len(keys)}")
        return np.arange(len(names))
    found = places(keys, names, field, what)
    counts = np.bincount(found, minlength=len(names))
    if counts.max(initial=0) > 1:
        raise InputError(f"{field}: the {what} {names[int(counts.argmax())]!r} is given twice")
    if whole and not counts.all():
        missing = [names[k] for k in np.flatnonzero(counts == 0).tolist()]
        raise InputError(f"{field}: has no value for {some(missing)}")
    positions = np.full(len(names), -1)
    positions[found] = np.arange(len(found))
    return positions


def as_list(given: Any) -> Any:
    """An array, Series or view as a list, and a DataFrame as rows."""
    if isinstance(given, set | frozenset):
        raise InputError("a set has no order; give a list")
    if is_frame(given):
        return list(given.itertuples(index=False, name=None))
    if is_a(given, VIEWS, "NodeView", "OutEdgeView"):
        return list(given)
    return given.tolist() if hasattr(given, "tolist") else given


def by_label(
    given: Any, names: Sequence[str], field: str, what: str = "site", fill: float | None = None
) -> Any:
    """A dict, a Series, or a DataFrame or sparse matrix of one column or row, in order.

    A dict may leave names out if there is a `fill` for them.
    """
    if is_sparse(given):
        if given.shape not in ((len(names),), (1, len(names)), (len(names), 1)):
            raise InputError(f"{field}: needs {len(names)} numbers, not the shape {given.shape}")
        return given.toarray().ravel()
    if is_frame(given):
        if 1 not in given.shape:
            raise InputError(f"{field}: pick one column of {some(list(map(label, given)))}")
        given = given.iloc[:, 0] if given.shape[1] == 1 else given.iloc[0]
    if not is_keyed(given):
        return given
    whole = fill is None or not isinstance(given, Mapping)
    values = [*(value for _, value in given.items()), fill]
    return [values[k] for k in order(given.keys(), names, field, what, whole)]


def by_row(given: Any, names: Sequence[str] | None, field: str, what: str = "site") -> Any:
    """A pandas object with its rows in the order of these names, if there are any."""
    if not names or not is_a(given, "pandas", "DataFrame", "Series"):
        return given
    in_order = list(names) == list(map(label, given.index))  # so that labels may repeat
    return given if in_order else given.iloc[order(given.index, names, field, what)]


def by_column(given: Any, sites: Sequence[str], field: str, what: str = "site") -> Any:
    """A table with a column for each site, or a list of rows, or one row, in order."""
    if is_sparse(given):
        return given.toarray()
    if is_frame(given):
        return given.to_numpy()[:, order(given.columns, sites, field, what)]
    if _has_keyed_rows(given):
        return [by_label(row, sites, field, what) for row in given]
    return by_label(given, sites, field, what)


def _has_keyed_rows(given: Any) -> bool:
    return isinstance(given, list | tuple) and any(map(is_keyed, given))


def square(given: Any, sites: Sequence[str], field: str) -> Any:
    """A matrix with the sites on both axes, in order."""
    if _has_keyed_rows(given):
        raise InputError(f"{field}: a list's rows have no labels; give a DataFrame")
    if is_frame(given) or is_sparse(given):
        return by_column(by_row(given, sites, field), sites, field)
    return given


def per_reward(
    given: Any, names: Sequence[str], sites: Sequence[str], field: str, fill: float | None = None
) -> Any:
    """Rewards in order, or those of a solution or a plan. `sites` is for rewards on all pairs."""
    solution = getattr(given, "solution", given)
    if isinstance(getattr(solution, "rewards", None), np.ndarray):
        own = tuple(getattr(solution, "reward_names", ()))
        if own in ((), tuple(names)):
            return solution.rewards
        given = dict(zip(own, solution.rewards.ravel(), strict=True))
        fill = None
    if not sites:
        return by_label(given, names, field, "reward", fill)
    if is_keyed(given) and all(isinstance(key, tuple) for key, _ in given.items()):
        fill = fill if isinstance(given, Mapping) else None
        given = {" & ".join(map(label, key)): value for key, value in given.items()}
    is_vector = is_keyed(given) or (is_frame(given) and 1 in given.shape)
    if is_vector or (is_sparse(given) and given.shape != (len(sites),) * 2):
        return np.reshape(by_label(given, names, field, "reward", fill), (len(sites), -1))
    return square(given, sites, field)


def features(
    given: Any, names: Iterable[Any] | None, sites: Sequence[str], field: str
) -> tuple[Any, list[str] | None]:
    """Features by sites, and their names, from a DataFrame either way up or a dict of columns.

    `names` say which feature is which, if they are given.
    """
    if is_frame(given):
        down, across = (len(set(map(label, axis)) & set(sites)) for axis in given.axes)
        upright = (down, len(given) == len(sites)) > (across, given.shape[1] == len(sites))
        given = dict((given if upright else given.T).items())
    if not is_keyed(given):
        rows = by_column(given, sites, field) if _has_keyed_rows(given) else given
        return rows, as_list(names)
    names = list(map(label, given.keys() if names is None else names))
    columns = by_label(given, names, field, "feature")
    return [by_label(column, sites, field) for column in columns], names


def couplings(given: Any, sites: Sequence[str], field: str) -> Rows | None:
    """Rows (site, site, value) from a sparse form, or else None. (a, a, v) is a linear term."""
    if is_sparse(given):
        if given.shape != (len(sites),) * 2:
            raise InputError(f"{field}: needs {len(sites)} rows and columns, not {given.shape}")
        return _entries(given, sites, sites)
    if is_graph(given):
        rows = list(given.edges(data="weight", default=1))
    elif is_dimod(given):
        energy = given.change_vartype("BINARY", inplace=False)
        rows = [(site, site, -bias) for site, bias in energy.iter_linear()]
        rows += [(first, second, -bias) for first, second, bias in energy.iter_quadratic()]
    elif is_keyed(given):
        rows = _keyed_by_pairs(given, field)
    else:
        return None
    ends = places((end for row in rows for end in row[:2]), sites, field).reshape(-1, 2).tolist()
    return [(sites[i], sites[j], row[2]) for (i, j), row in zip(ends, rows, strict=True)]


def pairs(given: Any, sites: Sequence[str], field: str) -> Any:
    """The same, or from a table of such rows."""
    is_matrix = is_frame(given) and all(set(map(label, each)) == set(sites) for each in given.axes)
    if is_matrix or is_dimod(given):
        raise InputError(f"{field}: a matrix or a dimod model belongs under `interaction`")
    rows = couplings(given, sites, field)
    return as_list(given) if rows is None else rows


def trips(given: Any, nodes: Set[str]) -> Any:
    """Rows (from, to, demand) from a table of them, keys (from, to), or a matrix of demand.

    A matrix has a row for each origin. With no labels, it covers the numbered nodes in order.
    """
    if is_keyed(given):
        return _keyed_by_pairs(given, "")
    if is_frame(given) and not _is_unlabelled(given.columns):
        if set(given.columns) == {"from", "to", "demand"}:
            return as_list(given[["from", "to", "demand"]])
        if given.shape[1] == 3 and nodes.isdisjoint(map(label, given.columns)):
            return as_list(given)
        return _entries(given.fillna(0).to_numpy(), given.index, given.columns)
    if getattr(given, "ndim", None) != 2:
        return given
    is_matrix = given.shape == (len(nodes),) * 2 and all(map(str.isdecimal, nodes))
    is_rows = given.shape[1] == 3 and not is_sparse(given)
    if is_matrix == is_rows:
        raise InputError(
            "give a list of [from, to, demand], or a DataFrame with nodes on both axes"
        )
    if is_rows:
        return as_list(given)
    in_order = sorted(nodes, key=int)
    return _entries(given.to_numpy() if is_frame(given) else given, in_order, in_order)


def _keyed_by_pairs(given: Any, field: str) -> Rows:
    if not all(isinstance(key, tuple) and len(key) == 2 for key, _ in given.items()):
        raise InputError(f"{field}: each key must be a pair")
    return [(*key, value) for key, value in given.items()]


def _entries(matrix: Any, rows: Sequence[Any], columns: Sequence[Any]) -> Rows:
    """Those of a matrix, dense or sparse, that are not zero."""
    if not is_sparse(matrix):
        return [(rows[i], columns[j], matrix[i, j]) for i, j in np.argwhere(matrix)]
    matrix = matrix.tocoo()
    found = zip(matrix.row, matrix.col, matrix.data.tolist(), strict=True)
    return [(rows[i], columns[j], value) for i, j, value in found]


def links(given: Any, sites: Sequence[str]) -> Any:
    """Each site's tail and head, from a graph, its edges, or a table indexed by site."""
    if is_graph(given):
        given = named_links(given)
        if given.keys().isdisjoint(sites):
            raise InputError("leave `sites` out, or give each edge its name as a `site` attribute")
    elif is_a(given, VIEWS, "EdgeView", "MultiEdgeView"):
        raise InputError("an undirected graph's edges have no direction; give the graph itself")
    elif is_a(given, VIEWS, "OutEdgeView"):
        return [edge[:2] for edge in given]
    return as_list(by_row(given, sites, "") if is_frame(given) else by_label(given, sites, ""))


def named_links(graph: Any) -> dict[str, tuple[Any, Any]]:
    """A graph's one-way links, each under its `site` attribute or else its own key."""
    edges = (graph if graph.is_directed() else graph.to_directed(as_view=True)).edges
    named = {label(data.get("site", key)): key[:2] for key, data in edges.items()}
    if len(named) < len(edges):
        raise InputError("route.links: two links share a `site`; each direction needs its own")
    return named


def read_sets(given: Any, sites: Sequence[str]) -> Sets:
    """Sets from rows of 0 and 1, a DataFrame's columns, or collections of names."""
    if is_sparse(given) or is_frame(given):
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
    sets = np.zeros((len(rows), len(sites)), dtype=bool)
    find = Names(sites).require
    for row, members in zip(sets, rows, strict=True):
        if not isinstance(members, Collection) or isinstance(members, str):
            raise InputError("sets: needs a list of sets; put a single one in a list")
        if any(map(is_blank, members)):
            raise InputError("sets: a value is missing")
        is_full_row = len(members) == len(sites) and not isinstance(members, Set)
        if is_full_row and all(x in (0, 1) for x in members):
            row[:] = members
        else:
            row[[find(label(name), "sets") for name in members]] = True
    return sets
