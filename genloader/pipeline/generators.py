"""Sources made of plain generator functions."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.pipeline.functions import takes_rng
from genloader.pipeline.source import Source
from genloader.spec.signature import Signature, as_fields
from genloader.user_code import travels_by_value


class FromGenerator(Source):
    """The samples of an existing generator function, unchanged.

    Without `items`, `fn(*args)` runs on one worker. With them, `fn(item, *args)` runs for each item, in parallel.
    A function that loops over a list of paths goes parallel with `items=[[p] for p in paths]`. It gets `kwargs` as
    keyword arguments, and `rng=` if it has that parameter.
    """

    _parent_only = ("_items",)

    def __init__(
        self,
        fn: Callable[..., Iterable[Any]],
        signature: Signature,
        args: Iterable[Any] = (),
        items: Iterable[Any] | None = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"FromGenerator takes the generator function itself, not its result; got {brief(fn)}.")
        if isinstance(args, str | bytes) or not np.iterable(args):
            raise TypeError(f"args is a tuple of arguments, such as ({brief(args)},).")
        if isinstance(items, Iterator):
            raise TypeError("items is an iterator, which lasts for one epoch only. Pass list(items).")
        self.fn, self.signature = fn, as_fields(signature)
        self.args, self.kwargs = tuple(args), dict(kwargs or {})
        self._items, self._is_serial = items, items is None
        self._takes_rng = takes_rng(fn)

    def _cache_facts(self) -> dict[str, Any]:
        """Each item has a key of its own, but that leaves out the methods of its class."""
        kinds = set(map(type, self._items)) if isinstance(self._items, list | tuple) else ()
        return {"items": None if self._is_serial else "given", "kinds": set(filter(travels_by_value, kinds)) or None}

    def items(self) -> Iterable[Any]:
        return [getattr(self.fn, "__name__", "fn")] if self._items is None else self._items

    def generate(self, item: Any, rng: np.random.Generator) -> Iterator[Any]:
        arguments = self.args if self._is_serial else (item, *self.args)
        samples = self.fn(*arguments, **self.kwargs, **({"rng": rng} if self._takes_rng else {}))
        if isinstance(samples, tuple | Mapping | str | bytes | np.ndarray) or not np.iterable(samples):
            raise SignatureError(f"{brief(self.fn)} returned {brief(samples)}. Use `yield` instead of `return`.")
        return iter(samples)


def source_class(fn: Callable[..., Iterable[Any]], signature: Signature) -> type[FromGenerator]:
    """A source class that takes the function's own arguments, and `items=` in place of the first of them."""
    fields = as_fields(signature)
    # A parameter of the function's that is itself called `items` stays an ordinary argument.
    offers_items = "items" not in inspect.signature(fn).parameters

    def __init__(self: FromGenerator, *args: Any, **kwargs: Any) -> None:
        items = kwargs.pop("items", None) if offers_items else None
        FromGenerator.__init__(self, fn, fields, args, items, kwargs=kwargs)

    members = {"__init__": __init__, "__doc__": fn.__doc__, "__module__": fn.__module__, "function": staticmethod(fn)}
    return type(fn.__name__, (FromGenerator,), members)
