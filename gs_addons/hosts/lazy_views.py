"""Views that are created on access, so that a dataset's images are never all in memory."""

from typing import Any, Callable, Sequence


class LazyViews(Sequence[Any]):
    def __init__(self, view_count: int, create_view: Callable[[int], Any]) -> None:
        self._indices, self._create_view = range(view_count), create_view

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return self._create_view(self._indices[index])
