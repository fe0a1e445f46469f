"""Makes a training loop that we cannot edit iterate over a runner's selection instead of its `range`."""

import builtins
import ctypes
import sys
from types import FrameType
from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional, Set

from tqdm import tqdm

from ..engine.iteration_selector import IterationSelector
from .runner import Runner
from .wrapping import wrap_method

_MAX_STOP_OFFSET = 2  # of the loop's range from the iteration count; loops count from 0 or 1


class ShortenedLoop:
    def __init__(self, runner: Runner, script_globals: Dict[str, Any], named_values: Iterable[Any] = ()) -> None:
        """Shadows `range` in `script_globals` until the loop starts. Integers in `named_values` are not skipped."""
        self._runner, self._globals, self._named = runner, script_globals, _find_integers(named_values)
        self._progress_bars: List[Any] = []
        self._selector: Optional[IterationSelector] = None
        self._iteration = 0
        self.has_started = False
        script_globals["range"] = lambda *arguments: self._replace_range(builtins.range(*arguments))

    def replace_variables(self, frame: FrameType) -> None:
        """Replace the ranges that `frame` has already created, and make its progress bars count skipped iterations."""
        variables = frame.f_locals
        for name, value in list(variables.items()):
            if isinstance(value, range):
                variables[name] = self._replace_range(value)
            elif isinstance(value, tqdm) and value.total and value.total <= self._runner.run.schedule.iterations + 1:
                value.iterable = self._replace_range(value.iterable)
                self._progress_bars.append(value)
        if sys.version_info < (3, 13):  # later versions write through
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))

    def select_iteration(self, start: int) -> int:
        """For a `while` loop."""
        if self._selector is None:
            self._selector = self._runner.create_selector(self._named)
            self._start_loop()
        self._iteration = self._selector.select_iteration(start)
        return self._iteration

    def _replace_range(self, numbers: Any) -> Any:
        is_range = isinstance(numbers, range) and numbers.step == 1
        if not (is_range and abs(numbers.stop - self._runner.run.schedule.iterations) <= _MAX_STOP_OFFSET):
            return numbers
        return _SelectedRange(numbers, self._iterate_selection, self._runner.step_count)

    def _iterate_selection(self, numbers: range) -> Iterator[int]:
        self._start_loop()
        for iteration in self._runner.select_iterations(numbers, self._named):
            self._iteration = iteration
            yield iteration

    def _start_loop(self) -> None:
        self.has_started = True
        self._globals.pop("range", None)
        last = self._runner.run.schedule.iterations
        for bar in self._progress_bars:
            wrap_method(bar, "update", lambda update, *_, b=bar: update(b.total - last + int(self._iteration) - b.n))


class _SelectedRange:
    """Iterates over the selection. Its length is an estimate, for progress bars."""

    def __init__(self, numbers: range, iterate: Callable[[range], Iterator[int]], step_count: int) -> None:
        self._numbers, self._iterate, self._step_count = numbers, iterate, step_count

    def __iter__(self) -> Iterator[int]:
        return self._iterate(self._numbers)

    def __len__(self) -> int:
        return self._step_count

    def __contains__(self, iteration: int) -> bool:
        return int(iteration) in self._numbers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._numbers, name)


def _find_integers(values: Iterable[Any]) -> Set[int]:
    """A probe cannot observe a test such as `iteration in some_set`, or one after a conversion."""
    containers = (value if isinstance(value, (set, frozenset, dict, tuple)) else [value] for value in values)
    return {item for container in containers for item in container if type(item) is int}
