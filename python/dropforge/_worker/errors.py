"""What a solution can do wrong, other than raise."""

from typing import Literal

Status = Literal["COMPILE_ERROR", "INCORRECT_SHAPE", "INCORRECT_DTYPE", "RUNTIME_ERROR", "SKIPPED"]


class SolutionError(Exception):
    def __init__(self, status: Status, log: str) -> None:
        super().__init__(log)
        self.status = status


def skip_unless(supported: bool, reason: str) -> None:
    """For a baseline, on a workload that its package does not take."""
    if not supported:
        raise SolutionError("SKIPPED", reason)
