"""The one way that loops are compiled, and the cache of their machine code.

Numba's own cache will not do. It sits beside the source, where it outlives an uninstall and then
shadows the next install; it misses a change to a callee in another file; and it trusts damaged
files. Here each entry is one checksummed file, named after all that went into it.
"""

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from inspect import getmodule
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from platformdirs import user_cache_path

from qrgame.runtime.errors import InputError, QrgameError
from qrgame.runtime.files import write_whole

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile on first use, and cache under NUMBA_CACHE_DIR or the user's cache folder."""
    config: Any = numba.config
    if config.DISABLE_JIT:  # our loops count on machine integers, which wrap round
        raise QrgameError("NUMBA_DISABLE_JIT is set, and qrgame runs only compiled; unset it")
    compiled: Any = numba.njit(nogil=True, error_model="numpy")(function)
    if not function.__closure__:  # the source does not say what a closure holds
        with suppress(OSError):
            compiled._cache = _Cache(function)
    return cast(Function, compiled)


class _Cache(NullCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        _source(function.__code__.co_filename)  # as it was imported, should it be edited later

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        with suppress(OSError):
            entry = self._path(signature, context.codegen()).read_bytes()
            if entry[:32] == sha256(entry[32:]).digest():
                return CompileResult._rebuild(context, *pickle.loads(entry[32:]))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # addresses mean nothing to another process
            code = dumps(result._reduce())
            with suppress(OSError, InputError):  # a read-only or full disk only costs time
                path = self._path(signature, result.codegen)
                path.parent.mkdir(parents=True, exist_ok=True)
                write_whole(path, sha256(code).digest() + code)

    def _path(self, signature: Any, codegen: Any) -> Path:
        config: Any = numba.config
        tools = sys.version, numba.__version__, codegen.magic_tuple(), config.BOUNDSCHECK
        arguments = [(str(each), getattr(each, "fields", ())) for each in signature]
        code = self.function.__code__.co_firstlineno, _ingredients(self.function.__module__)
        key = sha256(repr((tools, arguments, code)).encode()).hexdigest()[:32]
        folder = Path(config.CACHE_DIR or user_cache_path()) / "qrgame"
        return folder / f"{self.function.__name__}-{key}"


@cache
def _ingredients(name: str) -> list[object]:
    """The source and constants of a module, and of the package's others that it draws on."""
    modules = [sys.modules[name]]
    found = list[object]()
    for module in modules:
        found += [module.__name__, _source(module.__file__)]
        for value in list(vars(module).values()):
            if isinstance(value, int | float):
                found.append(value)
            elif (home := getmodule(value)) and home not in modules:
                ours = home.__name__.partition(".")[0] == name.partition(".")[0]
                modules += [home] if ours and not hasattr(home, "__path__") else []
    return found


@cache
def _source(path: str) -> bytes:
    return sha256(Path(path).read_bytes()).digest()
