"""Measures how fast a model renders."""

import statistics
import time
from typing import Any, Callable, List, Sequence

import torch


def record_times(render: Callable[..., Any], seconds: List[float]) -> Callable[..., Any]:
    """Wrap `render`. The first call runs twice, to exclude the time that loads or compiles the kernels."""

    def read_clock() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    def render_and_record(*args: Any, **kwargs: Any) -> Any:
        if not seconds:
            render(*args, **kwargs)
        start_time = read_clock()
        result = render(*args, **kwargs)
        seconds.append(read_clock() - start_time)
        return result

    return render_and_record


def compute_frame_rate(seconds: Sequence[float]) -> Any:
    return 1 / statistics.mean(seconds) if seconds else None
