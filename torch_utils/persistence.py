"""The global that NVIDIA's pickles reference for each module, and the decorator of scripts' own network classes."""

import copy
from functools import wraps
from typing import Any

from dnnlib import EasyDict


def persistent_class[Class: type](cls: Class) -> Class:
    """Record the constructor's arguments, as `init_args` and `init_kwargs`. A pickle gets no source code."""
    initialize = cls.__init__  # type: ignore[misc]

    @wraps(initialize)
    def initialize_and_record(self: Any, *arguments: Any, **options: Any) -> None:
        initialize(self, *arguments, **options)
        self._init_args, self._init_kwargs = copy.deepcopy((arguments, options))

    attributes = {
        "__init__": initialize_and_record,
        "init_args": property(lambda self: copy.deepcopy(self._init_args)),
        "init_kwargs": property(lambda self: EasyDict(copy.deepcopy(self._init_kwargs))),
    }
    for name, value in attributes.items():
        setattr(cls, name, value)
    return cls


def _reconstruct_persistent_obj(meta: Any) -> Any:
    from aliasfree.checkpoints.foreign.scripts import restore_object

    return restore_object(meta)
