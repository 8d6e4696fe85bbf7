"""Test dependencies whose absence skips only the tests that use them."""

import pytest


class OptionalModule:
    """Imports the module `name` at the first attribute access, and skips the running test if that fails."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # pytest probes private attributes during collection.
            raise AttributeError(attribute)
        return getattr(pytest.importorskip(self._name), attribute)
