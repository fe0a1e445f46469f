"""Combines the results of several hooks, independently of the order in which they were listed."""

import math
from typing import Callable, Dict, Iterable, List, Sequence

import torch

from ..common.errors import require
from .hook import Candidates, Hook, has_stage
from .training_state import get_hook_name

_EXCLUSIVE_ROLES: Dict[str, Callable[[Hook], bool]] = {
    "replace the trainer's split": lambda hook: has_stage(hook, "split"),
    "replace the trainer's densification": lambda hook: has_stage(hook, "plan_densification"),
    "replace the trainer's position noise": lambda hook: hook.replaces_noise,
}


def sort_and_validate_hooks(hooks: Iterable[Hook]) -> List[Hook]:
    """Return the hooks in call order, which determines each hook's random numbers and breaks ties."""
    ordered = sorted(hooks, key=lambda hook: (get_hook_name(hook), type(hook).__module__, repr(vars(hook))))
    for role, has_role in _EXCLUSIVE_ROLES.items():
        names = [get_hook_name(hook) for hook in ordered if has_role(hook)]
        require(len(names) < 2, f"{' and '.join(names)} cannot work together: each would {role}; keep one")
    return ordered


def combine_candidates(original: Candidates, results: Sequence[Candidates]) -> Candidates:
    """Merge the `results` of each hook's `select` on the trainer's `original` candidates.

    A row is selected if a hook adds it, or keeps it with a new priority, or if the trainer selects it and no hook
    removes it. Priority changes multiply, and a priority of −∞ is a veto.
    """
    if len(results) == 1:  # avoids the rounding error of the ratio
        picked, priority, _ = results[0]
        return original._replace(picked=picked & (priority != -math.inf), priority=priority)
    kept, added = original.picked.clone(), torch.zeros_like(original.picked)
    priority, reranked, vetoed = original.priority, added.clone(), added.clone()
    divisor = torch.where(priority > 0, priority, torch.ones_like(priority))
    for result in results:
        changed, new = result.priority != original.priority, result.priority.to(divisor.dtype)
        kept &= result.picked
        added |= result.picked & (changed | ~original.picked)
        vetoed |= new == -math.inf
        priority = torch.where(changed, torch.where(reranked, priority * (new / divisor), new), priority)
        reranked |= changed
    return original._replace(picked=(kept | added) & ~vetoed, priority=priority.masked_fill(vetoed, -math.inf))
