"""Operations that plain JAX defines and differentiates, and that a kernel computes faster from SM80 on."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax

from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.interface import Gpu
from jax_nvfp4._primitive import sharding
from jax_nvfp4._primitive.operation import Operands, Operation, Results
from jax_nvfp4._primitive.product import default_precision


@dataclasses.dataclass(frozen=True)
class Shortcut(Operation):
    """One whose `rows` have one batch axis, and which is split over devices along that axis alone."""

    handler: ClassVar[str]
    precision: str | None = dataclasses.field(default_factory=default_precision, kw_only=True)

    def plain(self, operands: Operands) -> Results:
        """The specification."""
        raise NotImplementedError

    def kernel(self, operands: Operands) -> Results:
        raise NotImplementedError

    def fits(self, operands: Operands) -> bool:
        """Whether the kernel takes these shapes and dtypes."""
        raise NotImplementedError

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        if gpu is not None and gpu.architecture >= 80 and extension.has_handler(self.handler):
            return self.kernel(operands)
        with jax.default_matmul_precision(self.precision):
            return self.plain(operands)


@functools.partial(jax.jit, static_argnums=0)
def take_shortcut(operation: Shortcut, operands: Operands) -> Results:
    return (
        _with_plain_derivative(operation, operands) if operation.fits(operands) else operation.plain(operands)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_plain_derivative(operation: Shortcut, operands: Operands) -> Results:
    return tuple(sharding.apply(operation, operands))


@_with_plain_derivative.defjvp
def _derivative(operation: Shortcut, primals: Any, tangents: Any) -> Any:
    return jax.jvp(operation.plain, primals, tangents)
