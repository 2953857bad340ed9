"""The way from a public operation to its kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from finegemm import backends
from finegemm.base import options, tracing
from finegemm.ops.calls import Routes, signature
from finegemm.ops.checks import check_plain

Route = Callable[..., Any]  # takes a call's values


class Operation:
    """A call has values, which are tensors, Quantized or None, and choices, which are hashable.

    Args:
        names: of the values. The first is never None.
        check: takes the values and the choices, raises for bad ones, and gives what it learnt of the result.
        find_route: takes that, the settings, the values and the choices. Its route must serve all values with their
            signatures.
        traced: takes the same, but the settings as keywords, and calls an operator of library.py.
    """

    def __init__(
        self,
        names: Sequence[str],
        check: Callable[..., Any],
        find_route: Callable[..., Route],
        traced: Callable[..., Any],
    ) -> None:
        self._names, self._check, self._find_route, self._traced = names, check, find_route, traced
        self.routes: Routes[Route] = Routes()

    def __call__(self, values: tuple[Any, ...], choices: tuple[Any, ...], settings: Mapping[str, Any]) -> Any:
        if not (tracing.is_traced() or tracing.may_have_tangents()):
            return self.eagerly(values, choices, settings)
        return self._traced(self._check(*values, *choices), settings, *values, *choices)

    def eagerly(self, values: tuple[Any, ...], choices: tuple[Any, ...], settings: Mapping[str, Any]) -> Any:
        chosen = options.current(settings)
        try:
            partition = backends.partition_of(values[0].device)
            # With the types, since 1.0 equals True but is refused.
            key = *map(signature, values), choices, *map(type, choices), chosen, partition
            route = self.routes.get(key)
        except (AttributeError, RuntimeError, TypeError):
            self._checked(values, choices)  # names the argument at fault
            raise
        if route is None:
            route = self.routes.keep(key, lambda: self._route(values, choices, chosen))
        return route(*values)

    def _checked(self, values: tuple[Any, ...], choices: tuple[Any, ...]) -> Any:
        result = self._check(*values, *choices)
        check_plain(**dict(zip(self._names, values, strict=True)))
        return result

    def _route(self, values: tuple[Any, ...], choices: tuple[Any, ...], settings: options.Settings) -> Route:
        result = self._checked(values, choices)
        backends.choose(settings.backend, values[0].device)  # a back end that cannot run is refused on every route
        return self._find_route(result, settings, *values, *choices)
