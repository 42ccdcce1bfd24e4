"""The class of a swapped Linen module.

It derives from the dense module's class, so it keeps that one's fields. Whichever way it is called, it hands
the work to a dense instance, through `apply`, with the packed weights in the places of the dense ones.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from flax import linen as nn

from jax_nvfp4._swap.report import Report
from jax_nvfp4.linen._plan import Plan


def swapped_module(dense: nn.Module, plan: Plan, report: Report) -> nn.Module:
    """Returns `dense` as an instance of a subclass that runs on the variables that `plan` packs."""
    dense_class = type(dense)
    own = inspect.getmembers(dense_class, lambda member: hasattr(member, "method_handler_wrapped"))
    methods = {name: _bound_method(name, method) for name, method in own if name != "setup"}
    methods |= {"apply": _apply, "init_with_output": _init_with_output, "__reduce__": _reduce}
    namespace: dict[str, Any] = {name: nn.nowrap(method) for name, method in methods.items()}
    namespace |= {"__module__": dense_class.__module__, "nvfp4_plan": plan, "nvfp4_report": report}
    return type(dense_class.__name__, (dense_class,), namespace)(**_fields(dense))


def dense_module(module: Any) -> nn.Module:
    """Returns an unbound module of the class that `module` had before any swap."""
    return type(module).__base__(**_fields(module)) if plan_of(module) else module  # type: ignore[misc]


def plan_of(module: nn.Module) -> Any:
    """Returns a swapped module's plan, or `None` for any other module."""
    return vars(type(module)).get("nvfp4_plan")


def _fields(module: nn.Module) -> dict[str, Any]:
    return {f.name: getattr(module, f.name) for f in dataclasses.fields(module) if f.init} | {"parent": None}


def _apply(self: Any, variables: Any, *args: Any, **kwargs: Any) -> Any:
    return self.nvfp4_plan.apply(dense_module(self), variables, *args, **kwargs)


def _init_with_output(self: Any, *args: Any, **kwargs: Any) -> Any:
    output, variables = dense_module(self).init_with_output(*args, **kwargs)
    return output, self.nvfp4_plan.pack(variables)


def _reduce(self: Any) -> tuple[Any, ...]:
    return swapped_module, (dense_module(self), self.nvfp4_plan, self.nvfp4_report)


@dataclasses.dataclass(frozen=True)
class _MethodCall:
    """A `method` for `apply` that keeps the call's keywords apart from those of `apply`."""

    name: str

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return getattr(module, self.name)(*args, **kwargs)


def _bound_method(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a method for a module that is bound: a submodule, or the result of `bind`."""

    @functools.wraps(method, updated=())
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.scope is None or not plan_of(self):
            return method(dense_module(self), *args, **kwargs)
        variables = {collection: tree for collection, tree in self.variables.items() if tree}
        rngs = {stream: self.make_rng(stream) for stream in self.scope.rngs}
        options = {"method": _MethodCall(name), "mutable": self.scope.mutable}
        if self.is_initializing() and not variables:
            result, updated = self.init_with_output(rngs, args, kwargs, **options)
        elif self.scope.mutable is False:
            result, updated = self.apply(variables, args, kwargs, rngs=rngs, **options), {}
        else:
            result, updated = self.apply(variables, args, kwargs, rngs=rngs, **options)
        if self.is_initializing():
            updated = self.nvfp4_plan.pack(updated)
        for collection, tree in updated.items():
            for key, value in tree.items():
                self.put_variable(collection, key, value)
        return result

    return call
