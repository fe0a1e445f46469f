"""Checks that an adapter meets the hooks' requirements."""

from typing import Callable, List, Optional, Sequence

import torch
from torch import Tensor

from .common.errors import require
from .core.edit import Edit
from .core.hook import Candidates, Hook
from .core.run import Run
from .engine.trainer_checks import has_opacity_gradient
from .hooks import LongAxisSplitter
from .hosts.runner import Runner

TrainFunction = Callable[[Sequence[Hook], Optional[int]], Runner]

_TAG_KEY = "conformance.tag"


def check_host(train: TrainFunction, repeatable: bool = True) -> None:
    """Raise an `AddonsError` that names the first requirement that the adapter violates.

    `train(hooks, max_gaussians)` builds a new small model with fixed seeds, attaches the hooks with `views=` and
    `render=`, trains through at least two densifications and a few iterations more, and returns the runner.
    Pass `repeatable=False` if runs are not bitwise reproducible, as on CUDA.
    """
    baseline = train([], None).run.primitives
    probe = _ProbeHook()
    probed = train([probe], None).run
    require(probe.densification_count >= 2, "the adapter reported fewer than two densifications")
    require(probe.gradient_count, "hooks never received a gradient after the backward pass")
    require(probe.update_count, "hooks were never called after the optimizer's step")
    require(
        not repeatable or all(torch.equal(*pair) for pair in zip(probed.primitives, baseline)),
        "a hook that only renders changed the run; render= must not affect the trainer's gradients or RNG state",
    )
    _check_budget(train, probed.start_count)
    _check_selection(train)
    _check_edits(train)


def _check_budget(train: TrainFunction, start_count: int) -> None:
    budget = start_count + max(1, start_count // 20)
    for splitter in ([], [LongAxisSplitter()]):
        hook = _SelectAllHook()
        train([hook, *splitter], budget)
        require(max(hook.counts) == budget, f"with all rows selected, the peak is {max(hook.counts)}, not {budget}")


def _check_selection(train: TrainFunction) -> None:
    """A trainer may fill a budget without the hooks, so this check sets none."""
    hook = _SelectAllOnceHook()
    train([hook], None)
    require(
        hook.densified_count is None or hook.densified_count > hook.baseline_count,
        f"selecting every row gave {hook.densified_count} rows, no more than the trainer's own selection",
    )


def _check_edits(train: TrainFunction) -> None:
    hook = _PruneHalfHook()
    run = train([hook], None).run
    require(len(hook.counts) == 2, "after_step did not run both at a densification and at growth_end")
    require(len(run.primitives.means) <= hook.counts[-1], "the model grew back after growth_end")
    require(bool(run.primitives.finite.all()), "training after a prune gave values that are not finite")


class _ProbeHook(Hook):
    """Renders at each densification, and tags the rows to check that hook state stays aligned."""

    def __init__(self) -> None:
        self.densification_count = self.gradient_count = self.update_count = 0
        self._means = torch.zeros(0, 3)

    def setup(self, run: Run) -> None:
        run.require(self, render=True, views=True, paint=True)
        run.rows.declare(_TAG_KEY, -1, torch.long)

    def after_backward(self, run: Run) -> None:
        self.gradient_count += run.gradient("opacity_logits") is not None

    def after_update(self, run: Run) -> None:
        self.update_count += 1

    def before_densify(self, run: Run) -> None:
        self.densification_count += 1
        self._means = run.primitives.means.clone()
        run.rows[_TAG_KEY].copy_(torch.arange(len(self._means)))
        view = run.renderer.views[0]
        require(has_opacity_gradient(run, view), "the rendered image does not depend on the opacity parameter")

    def after_step(self, run: Run) -> None:
        if run.densified:
            tags = run.rows[_TAG_KEY]
            is_old = tags >= 0
            require(bool(is_old.any()), "hook state was reset by a densification")
            # A step may have moved the means, so a row need only be nearer to its old position than to another row's.
            current, previous = run.primitives.means[is_old], self._means[tags[is_old]]
            distance, shifted = ((current - means).norm(dim=1) for means in (previous, previous.roll(1, 0)))
            require(float((distance <= shifted).float().mean()) > 0.9, "hook state does not follow the trainer's edits")


class _SelectAllHook(Hook):
    def __init__(self) -> None:
        self.counts: List[int] = []

    def select(self, run: Run, candidates: Candidates) -> Candidates:
        return candidates._replace(picked=torch.ones_like(candidates.picked))

    def after_step(self, run: Run) -> None:
        self.counts.append(len(run.primitives.means))


class _SelectAllOnceHook(Hook):
    """Selects every row once, at a densification where the trainer's threshold selects under half of them."""

    def __init__(self) -> None:
        self.baseline_count = 0
        self.densified_count: Optional[int] = None

    def select(self, run: Run, candidates: Candidates) -> Candidates:
        row_count, selected_count = len(candidates.picked), int(candidates.picked.sum())
        if self.densified_count is not None or candidates.gradient is None or 2 * selected_count >= row_count:
            return candidates
        self.baseline_count = row_count + selected_count
        return candidates._replace(picked=torch.ones_like(candidates.picked))

    def after_step(self, run: Run) -> None:
        if self.baseline_count and self.densified_count is None:
            self.densified_count = len(run.primitives.means)


class _PruneHalfHook(Hook):
    ends_growth = True

    def __init__(self) -> None:
        self.counts: List[int] = []

    def after_step(self, run: Run) -> Optional[Edit]:
        if not ((run.densified and not self.counts) or run.iteration == run.schedule.growth_end):
            return None
        pruned: Tensor = torch.arange(len(run.primitives.means), device=run.primitives.means.device) % 2 == 1
        self.counts.append(int((~pruned).sum()))
        return Edit(prune=pruned)
