"""What the engines' plugins share: the switch, the versions, and the one line that they log.

An engine loads this in each of its processes even when the switch is off, so it imports little.
"""

import functools
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata

SWITCH = "DROPFORGE_PLUGIN"


@dataclass(frozen=True)
class Engine:
    """`version` is exact, because a plugin leans on classes that change with every release."""

    name: str
    version: str

    def is_wanted(self) -> bool:
        return (os.environ.get(SWITCH) or "0") != "0"

    def obstacle(self) -> str | None:
        """What keeps a plugin that is wanted from loading."""
        if (value := os.environ[SWITCH]) != "1":
            return f"{SWITCH} must be 0 or 1, not {value!r}"
        installed = metadata.version(self.name)
        if installed.partition("+")[0] != self.version:
            return f"it supports {self.name} {self.version}, not {installed}"
        return None

    def is_switched_on(self) -> bool:
        if not self.is_wanted():
            return False
        obstacle = self.obstacle()
        return obstacle is None or self.accepts(obstacle)

    def accepts(self, obstacle: str | None) -> bool:
        """Whether there is no obstacle. Logs the outcome, once for all of a model's layers."""
        _log(self.name, obstacle)
        return obstacle is None

    def passes_over(self, replaced: str, linear_kinds: Iterable[type]) -> None:
        """Once a model is built, logs the line that no class of the plugin was there to log.

        A drafter is built after the model that it serves, and so adds no line.
        """
        if _log.cache_info().currsize == 0:
            others = " or ".join(sorted({kind.__name__ for kind in linear_kinds}))
            missing = "the model has no Gated DeltaNet layer"
            _log(self.name, f"it replaces {replaced}, not {others}" if others else missing)


@functools.cache
def _log(engine: str, obstacle: str | None) -> None:
    logger = logging.getLogger(f"{engine.lower()}.dropforge")  # under the engine's own handlers
    if obstacle is None:
        logger.info("Dropforge runs the Gated DeltaNet layers")
    else:
        logger.warning("Dropforge leaves %s's kernels in place: %s", engine, obstacle)
