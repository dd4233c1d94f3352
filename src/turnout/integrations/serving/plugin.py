"""Checking the release of a plugin's engine, and taking a layer over or leaving it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging import Logger
from typing import Any, NamedTuple, TypeVar

Choice = TypeVar("Choice")


class NotCovered(Exception):
    """Its message is the reason."""


class Engine(NamedTuple):
    name: str
    version: str
    tested: tuple[str, ...]  # major.minor
    logger: Logger

    @property
    def is_tested(self) -> bool:
        return ".".join(self.version.split(".")[:2]) in self.tested

    @contextmanager
    def installing(self) -> Iterator[None]:
        """The body looks up what the plugin needs, and changes the engine last."""
        release = f"Turnout was tested with {self.name} {' and '.join(self.tested)}, and this is {self.version}"
        try:
            yield
        except (ImportError, AttributeError) as missing:
            if self.is_tested:
                raise
            self.logger.warning("%s. Every layer stays with %s: %s", release, self.name, missing)
        else:
            if not self.is_tested:
                self.logger.warning("%s. It has what the plugin needs; check your model's output.", release)

    def choose(self, layer: str, recipe_for: Callable[[], Choice]) -> Choice | None:
        """The layer's recipe, or None if it stays with the engine. The log says which."""
        try:
            recipe = recipe_for()
        except (NotCovered, AttributeError) as reason:
            if isinstance(reason, AttributeError) and self.is_tested:
                raise
            self.logger.warning("%s stays with %s: %s", layer, self.name, reason)
            return None
        self.logger.info("%s runs on Turnout, with %s", layer, recipe)
        return recipe


def require(owner: object, *names: str) -> None:
    """An override of what a release has renamed would never be called."""
    for name in names:
        getattr(owner, name)


def overridden(stock: object, overrides: type) -> Any:
    """A copy of an engine's method, with `overrides` mixed in. Loaders go by its class, and by that class's name."""
    kind: Any = type(type(stock).__name__, (overrides, type(stock)), {})
    method = object.__new__(kind)
    vars(method).update(vars(stock))
    return method
