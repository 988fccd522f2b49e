"""What `guard.folds` returns."""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Generic, TypeVar

T = TypeVar("T")


class FoldLoop(Generic[T]):
    """Can be iterated as often as its iterable can."""

    def __init__(self, iterable: Iterable[T], walk: Callable[[Iterable[T]], Iterator[T]]) -> None:
        self._iterable = iterable
        self._walk = walk

    def __iter__(self) -> Iterator[T]:
        return self._walk(self._iterable)


class SizedFoldLoop(FoldLoop[T]):
    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]


def fold_loop(iterable: Iterable[T], walk: Callable[[Iterable[T]], Iterator[T]]) -> FoldLoop[T]:
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        raise TypeError(
            "guard.folds takes an iterable, such as range(5) or KFold(5).split(x). "
            f"Received: {iterable!r}"
        )
    return (SizedFoldLoop if isinstance(iterable, Sized) else FoldLoop)(iterable, walk)
