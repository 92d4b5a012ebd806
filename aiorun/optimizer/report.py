"""What the optimizer did, pass by pass."""

from typing import NamedTuple


class PassRun(NamedTuple):
    """One run of one pass. `function` is None for the main graph; `error` means it was undone."""

    name: str
    function: str | None
    iteration: int
    nodes_before: int
    nodes_after: int
    seconds: float
    changed: bool
    error: Exception | None

    def __str__(self) -> str:
        if self.error is not None:
            outcome = f"undone after {self.error!r}"
        elif self.changed:
            outcome = f"{self.nodes_before} -> {self.nodes_after} nodes"
        else:
            outcome = "no change"
        return f"{self.name}: {outcome} ({self.seconds * 1e3:.2f} ms)"


class Report(tuple[PassRun, ...]):
    """The runs of passes, in order. Printing it gives a line for each."""

    def __str__(self) -> str:
        lines, heading = [], None
        for run in self:
            title = f"{run.function or 'main'}, iteration {run.iteration}"
            if title != heading:
                lines.append(heading := title)
            lines.append(f"  {run}")
        return "\n".join(lines)
