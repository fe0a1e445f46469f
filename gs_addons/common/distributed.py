"""Collective operations on torch.distributed's default process group."""

import contextlib
from typing import Iterator, List, Optional

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import require

LAYOUTS = "sharded", "replicated", "independent"


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class DistributedContext:
    """With one process nothing communicates. With several, all ranks must make the same calls in the same order."""

    def __init__(self, layout: Optional[str], device: torch.device) -> None:
        choices = ", ".join(map(repr, LAYOUTS))
        require(layout is None or layout in LAYOUTS, f"distributed= must be one of {choices}, not {layout!r}")
        require(
            layout is not None or get_world_size() == 1,
            f"{get_world_size()} processes are training; set distributed= to the model's layout, one of {choices}",
        )
        self._device = device
        self.size = 1 if layout == "independent" else get_world_size()
        self.rank = dist.get_rank() if self.size > 1 else 0
        self.sharded = self.size > 1 and layout == "sharded"
        self.replicated = self.size > 1 and layout == "replicated"

    def gather_values(self, number: int) -> List[int]:
        """Return every rank's `number`, in rank order."""
        if self.size == 1:
            return [number]
        return self.gather_rows(torch.tensor([number], device=self._device), [1] * self.size).tolist()

    def get_global_count(self, count: int) -> int:
        """Return the global Gaussian count, given this rank's `count`."""
        return sum(self.gather_values(count)) if self.sharded else count

    def is_true_on_all_ranks(self, condition: bool) -> bool:
        return all(self.gather_values(int(condition)))

    def get_local_quota(self, amount: int, count: int) -> int:
        """Return this rank's part of `amount`, proportional to its row `count`. The parts sum to `amount` exactly."""
        if not self.sharded:
            return amount
        counts = self.gather_values(count)
        offset, global_count = sum(counts[: self.rank]), max(1, sum(counts))
        return amount * (offset + count) // global_count - amount * offset // global_count

    def gather_rows(self, rows: Tensor, counts: List[int]) -> Tensor:
        """Concatenate every rank's `rows` in rank order. `counts` holds their lengths."""
        # Backends require equal lengths, and uint8 is the only dtype that all of them support.
        padded = rows.new_zeros(max(1, *counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather([part.view(-1).view(torch.uint8) for part in parts], padded.view(-1).view(torch.uint8))
        return torch.cat([part[:count] for part, count in zip(parts, counts)])

    def gather_shards(self, rows: Tensor) -> Tensor:
        """Return the rows of the full model, given this rank's `rows`."""
        return self.gather_rows(rows, self.gather_values(len(rows))) if self.sharded else rows

    def reduce_mean(self, values: Tensor) -> Tensor:
        """Average per-row `values` over the ranks. For a sharded model the backward pass has already summed them."""
        if self.replicated:
            values = values.contiguous().clone()
            dist.all_reduce(values)
        return values if self.size == 1 else values / self.size

    @contextlib.contextmanager
    def sync_rng(self, seed: int) -> Iterator[None]:
        """Seed the global generators identically on all replicas, and restore their states on exit."""
        if not self.replicated:
            yield
            return
        with preserve_rng_state(self._device):
            torch.default_generator.manual_seed(seed)
            if self._device.type == "cuda":
                with torch.cuda.device(self._device):
                    torch.cuda.manual_seed(seed)
            yield


def preserve_rng_state(device: torch.device) -> contextlib.AbstractContextManager:
    """Restore the global CPU and `device` generator states on exit."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
