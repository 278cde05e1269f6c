"""The progress bar and the tables, in a terminal."""

import time
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table
from rich.text import Text

from router.tools.loadtest.client import Sample
from router.tools.loadtest.plan import Load, Plan, Target
from router.tools.loadtest.results import Step
from router.tools.loadtest.runner import Observer
from router.tools.loadtest.tables import notes, tables


class ProgressBar(Progress, Observer):
    """Drawn on stderr. Keeps the finished steps, so that an interrupted run can report them."""

    def __init__(self, plan: Plan) -> None:
        self.steps: list[Step] = []
        self._step_s = plan.warmup_s + plan.duration_s
        self._step_count = len(plan.targets) * len(plan.loads)
        self._label = ""
        self._started: float | None = None
        self._succeeded = self._failed = 0
        console = Console(stderr=True)
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            console=console,
            refresh_per_second=2,
            transient=True,
            disable=not console.is_terminal,
        )
        self._bar = self.add_task("Checking the targets", total=self._step_count)

    def step_started(self, target: Target, load: Load) -> None:
        position = f"[{len(self.steps) + 1}/{self._step_count}]"
        self._label = f"{position} {target.name} at {load.value:g} {load.unit}"
        self._succeeded = self._failed = 0
        self._started = time.perf_counter()
        if self.disable:
            self.console.print(Text(self._label), soft_wrap=True)

    def request_ended(self, sample: Sample) -> None:
        self._failed += bool(sample.error)
        self._succeeded += not sample.error

    def step_ended(self, step: Step) -> None:
        self._started = None
        self.steps.append(step)

    def get_renderables(self) -> Iterable[RenderableType]:
        # Brought up to date when drawn, so that a request costs the bar only two additions.
        if (started := self._started) is not None:
            share = min(1.0, (time.perf_counter() - started) / self._step_s)
            text = f"{self._label}: {self._succeeded} ok, {self._failed} failed"
            self.update(self._bar, completed=len(self.steps) + share, description=text)
        return super().get_renderables()


def print_results(steps: Sequence[Step]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for table in tables(steps):
        drawn = Table(
            title=table.title,
            title_justify="left",
            box=box.SIMPLE_HEAD,
            show_edge=False,
            padding=(0, 0, 0, 1),
            pad_edge=False,
        )
        for number, header in enumerate(table.headers):
            drawn.add_column(header, justify="right" if number else "left")
        for row in table.rows:
            drawn.add_row(*row)
        # A table that is too wide should wrap in the terminal, and never lose digits.
        console.width = 1000
        console.print(drawn)
        console.print()
    for note in notes(steps):
        console.print(note, soft_wrap=True)
