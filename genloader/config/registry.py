"""The names under which config files know the user's sources, transforms and samplers."""

import inspect
from collections.abc import Callable
from typing import Any

from genloader.errors import SignatureError, brief
from genloader.pipeline.generators import source_class
from genloader.pipeline.sampler import Sampler
from genloader.pipeline.source import Source
from genloader.pipeline.transform import Transform
from genloader.spec.signature import Signature, as_fields

REGISTERED: dict[str, type] = {}


def register(name: str, signature: Signature = None) -> Callable[[Any], Any]:
    """A decorator that makes a `Source`, `Transform` or `Sampler` class known to config files, as `type: name`.

    With a `signature`, a generator function becomes a source class. It takes the function's arguments, or `items=`
    in place of the first, as `FromGenerator` does. A later registration of a name replaces the earlier one.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f'register needs a name, as in @gl.register("my_source"); got {brief(name)}.')

    def decorate(target: Any) -> Any:
        if inspect.isfunction(target):
            if signature is None:
                raise SignatureError(f"To register the function {target.__name__}, give the signature of its samples.")
            target = source_class(target, signature)
        elif not (isinstance(target, type) and issubclass(target, Source | Transform | Sampler)):
            raise TypeError(
                f"register takes a Source, Transform or Sampler class, or a generator function; got {brief(target)}."
            )
        elif signature is not None:
            if not issubclass(target, Source):
                raise TypeError(f"{target.__name__} is a transform: it declares its samples in output_signature().")
            target.signature = as_fields(signature)
        REGISTERED[name] = target
        return target

    return decorate
