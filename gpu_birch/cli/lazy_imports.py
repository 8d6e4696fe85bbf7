"""Import scikit-learn while deferring those of its dependencies that no command uses."""

import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

# Importing these modules would double the run time of a short command.
_DEFERRED_MODULES = ("numpy.f2py", "numpy.testing", "pandas", "scipy.special", "scipy.stats")


class _LazyModule(ModuleType):
    """A stub that imports the real module on the first attribute access."""

    def __getattr__(self, name: str) -> Any:
        self.remove_stub()
        return getattr(import_module(self.__name__), name)

    def _list_bindings(self) -> list[tuple[dict[str, Any], str]]:
        """Return the (namespace, name) pairs that an import of this module would bind."""
        package, _, name = self.__name__.rpartition(".")
        return [(sys.modules, self.__name__), *([(vars(import_module(package)), name)] if package else [])]

    def install_stub(self) -> None:
        for namespace, name in self._list_bindings():
            namespace[name] = self

    def remove_stub(self) -> None:
        for namespace, name in self._list_bindings():
            if namespace.get(name) is self:
                del namespace[name]


def import_scikit_learn() -> None:
    """Import scikit-learn. Call this before starting threads, which could otherwise import a stub."""
    with ExitStack() as stack:
        for name in _DEFERRED_MODULES:
            if name not in sys.modules and find_spec(name):
                stack.callback((module := _LazyModule(name)).remove_stub)
                module.install_stub()
        import_module("sklearn.base")
