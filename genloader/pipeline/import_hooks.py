"""Acts on a library as it is imported, so that a worker need not import it to set it up."""

import sys
from collections.abc import Callable
from typing import Any


def after_import(is_wanted: Callable[[str], bool], action: Callable[[str], None]) -> None:
    """From now on, calls `action` with the name of each wanted module once that has run."""
    sys.meta_path.insert(0, _Hook(is_wanted, action))


def spec_after(hook: Any, name: str, path: Any) -> Any:
    """What the finders after a hook find. Among them are other hooks, and those of editable installs."""
    later = sys.meta_path[sys.meta_path.index(hook) + 1 :]
    specs = (finder.find_spec(name, path) for finder in later if hasattr(finder, "find_spec"))  # old ones lack it
    return next(filter(None, specs), None)


class _Hook:
    def __init__(self, is_wanted: Callable[[str], bool], action: Callable[[str], None]) -> None:
        self._is_wanted, self._action = is_wanted, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not self._is_wanted(name):
            return None
        spec = spec_after(self, name, path)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # as one loader may serve a whole archive
                    self._action(name)

            spec.loader.exec_module = execute_and_act
        return spec
