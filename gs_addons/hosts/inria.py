"""The adapter for trainers with Inria's `GaussianModel`: vanilla 3DGS, Pixel-GS and their forks."""

import contextlib
import functools
import inspect
import re
from typing import Any, Callable, Dict, List, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.errors import require
from ..core.hook import Candidates
from ..engine.iteration_controller import IterationController
from .base import Host
from .large_inputs import patch_size_limits
from .wrapping import override_attributes, wrap_method

_SIZE_PRUNE_ARGUMENTS = "max_screen_size", "prune_large"  # 3DGS's name, and the built-in trainer's
_DENSIFY_PATTERN = re.compile(r"densify\w*(prune|clone|split|score)|prune\w*densify|^densify$")


class InriaHost(Host):
    """Passes the selection to 3DGS's clone and split as scores of 0 or 1 with a threshold of 0.5.

    Any other densification policy runs unchanged, and the hooks apply their own splits after it.
    """

    has_own_densification = skips_last_step = True
    _previous_scores: Optional[Tensor] = None
    _accepts_selection = True
    _may_bypass_selection = False  # the model has further densification methods, and has not yet used the standard ones
    _expected_added_count = _actual_added_count = 0  # in the current densification

    @staticmethod
    def supports_model(model: Any) -> bool:
        return any(re.search("densify|densification_postfix", name) for name in dir(type(model)))

    def _supports_injection(self) -> bool:
        clone, split = (getattr(self.model, name, None) for name in ("densify_and_clone", "densify_and_split"))
        if clone is None or split is None:
            return False
        clone_args, split_args = (inspect.signature(method).parameters.values() for method in (clone, split))
        return 2 <= len(clone_args) <= 3 and sum(p.default is p.empty for p in split_args) == len(clone_args)

    def install(self, runner: IterationController) -> None:
        super().install(runner)
        self._accepts_selection = self._supports_injection()
        wrappers: Dict[str, Callable[..., Any]] = {
            "prune_points": self._intercept_prune,
            "densification_postfix": self._intercept_append,
            "densify_and_clone": self._intercept_densify,
            "densify_and_split": self._intercept_densify,
            "densify_and_prune": self._intercept_densify_and_prune,
            "reset_opacity": self._intercept_reset_opacity,
            "restore": self._intercept_restore,
        }
        for name in filter(_DENSIFY_PATTERN.search, dir(type(self.model))):
            self._may_bypass_selection |= name not in wrappers
            if _returns_nothing(getattr(type(self.model), name)):
                wrappers[name] = functools.partial(self._skip_unplanned_call, wrappers.get(name))
        for name, wrapper in wrappers.items():
            if hasattr(self.model, name):
                wrap_method(self.model, name, wrapper)

    def _skip_unplanned_call(self, wrapper: Any, densify: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._ensure_iteration_begun()
        if self.runner.densification.is_skipped:
            return None
        return densify(*args, **kwargs) if wrapper is None else wrapper(densify, *args, **kwargs)

    def _densify_without_trainer(self, max_count: Optional[int] = None) -> None:
        # A trainer with its own target count may fail if it finds more rows than it has ever created.
        has_own_limit = (self._may_bypass_selection or not self._accepts_selection) and self._tracker is not None
        if self.runner.densification.can_add_splits:
            peak_count = max(self.count, getattr(self._tracker, "peak_count", 0))
            super()._densify_without_trainer(peak_count if has_own_limit else max_count)

    def end_iteration(self, iteration: int) -> None:
        if self.runner.run.densified:
            actual, expected = map(self.ranks.get_global_count, (self._actual_added_count, self._expected_added_count))
            if 2 * actual < expected:
                self._accepts_selection = False
                self.runner.densification.report_ignored_selection()
        self._expected_added_count = self._actual_added_count = 0
        super().end_iteration(iteration)

    def plain_colors(self) -> contextlib.AbstractContextManager:
        # Unlike `override_color`, this works with `separate_sh` and with render functions that ignore that argument.
        # Removing the higher SH bands is also cheaper than zeroing them.
        model = self.model
        if not hasattr(model, "_features_rest"):
            return super().plain_colors()
        overrides = {"_features_rest": model._features_rest.detach()[:, :0], "active_sh_degree": 0, "max_sh_degree": 0}
        if hasattr(model, "_exposure"):
            overrides["_exposure"] = torch.eye(3, 4, device=self.device).expand_as(model._exposure)
        return override_attributes(model, **overrides)

    def _intercept_prune(self, prune: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.sync_with_trainer()
        mask, previous_count = next(iter((*args, *kwargs.values())), None), self.count
        if not (isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.numel() == previous_count):
            return prune(*args, **kwargs)
        require(
            self.ranks.sharded or not bool(mask.all()),
            f"the trainer is about to prune every Gaussian at iteration {self.runner.run.iteration}; "
            "check the scene's scale, poses and masks",
        )
        result = prune(*args, **kwargs)
        if self.count == previous_count - int(mask.sum()):
            self.runner.run.rows.follow_prune(mask.view(-1))
        self.sync_with_trainer()
        return result

    def _intercept_append(self, append: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.sync_with_trainer()
        previous_count = self.count
        result = append(*args, **kwargs)
        self.runner.run.rows.follow_append(self.count - previous_count)
        self.sync_with_trainer()
        return result

    def _intercept_densify_and_prune(self, densify: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(densify).bind(*args, **kwargs)
        if self.runner.densification.is_replaced:  # a coarse model needs its large Gaussians until the hook splits them
            call.arguments.update({name: None for name in _SIZE_PRUNE_ARGUMENTS if name in call.arguments})
        with patch_size_limits(self.count):
            return densify(*call.args, **call.kwargs)

    def _intercept_densify(self, densify: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._ensure_iteration_begun()
        self.sync_with_trainer()
        runner, call = self.runner, inspect.signature(densify).bind(*args, **kwargs)
        arguments = list(call.args)
        scores = next((argument for argument in arguments if isinstance(argument, Tensor)), None)
        if not self._accepts_selection or scores is None or scores.dtype == torch.bool:
            return densify(*args, **kwargs)
        if runner.densification.is_skipped:  # the trainer uses this method's result, so it runs without a selection
            self._inject_selection(arguments, torch.zeros(self.count, 1, device=self.device))
            return densify(*arguments, **call.kwargs)
        # Clone and split share one selection, unless a fork passes them different scores.
        is_first, self._may_bypass_selection = not runner.run.densified, False
        if is_first or not self._matches_previous_scores(scores):
            runner.before_densify()
            runner.choose(self._read_candidates(arguments))
            # With two selections each method takes only the rows in its size range, so the count is unpredictable.
            self._previous_scores, self._expected_added_count = scores, int(runner.chosen.sum()) if is_first else 0
        self._inject_selection(arguments, runner.chosen.float()[:, None])
        previous_count = self.count
        with self.sync_rng():
            result = densify(*arguments, **call.kwargs)
        self._actual_added_count += self.count - previous_count
        return result

    def _matches_previous_scores(self, scores: Tensor) -> bool:
        previous, self._previous_scores = self._previous_scores, None
        return previous is not None and (
            scores is previous or self.ranks.is_true_on_all_ranks(torch.equal(scores, previous))
        )

    def _read_candidates(self, arguments: List[Any]) -> Candidates:
        gradient, threshold = self._compute_row_norms(arguments[0]), arguments[1]
        return Candidates(gradient >= threshold, gradient / threshold, gradient / threshold)

    def _compute_row_norms(self, scores: Tensor) -> Tensor:
        norms = (scores[:, None] if scores.dim() == 1 else scores.flatten(1)).norm(dim=1).nan_to_num_(0, 0)
        return F.pad(norms, (0, self.count - len(norms)))

    def _inject_selection(self, arguments: List[Any], selection: Tensor) -> None:
        arguments[:2] = selection, 0.5

    def _intercept_reset_opacity(self, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return reset(*args, **kwargs) if self.runner.densification.allows_opacity_reset else None

    def _intercept_restore(self, restore: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        previous_optimizer = self.optimizer
        result = restore(*args, **kwargs)
        # `restore` builds a new optimizer. One from a decorated class or factory already has its own runner.
        if self.model.optimizer is not previous_optimizer and not hasattr(self.model.optimizer, "addons"):
            self.optimizer = self.model.optimizer
            self._wrap_optimizers()
            self.adopt_optimizer_state()
        return result


def _returns_nothing(method: Any) -> bool:
    """A method whose result the trainer may use cannot be skipped, but the clone and split that it calls can."""
    try:
        return inspect.isfunction(method) and not re.search(r"(?m)^\s*return +[^\s#]", inspect.getsource(method))
    except OSError:
        return False
