"""What `matmul` and `ragged_dot` share: their axes, their backend, and the forms left to plain JAX."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nvfp4._backends import table
from jax_nvfp4._backends.common.interface import Gpu, Problem
from jax_nvfp4._format import fp8, specification
from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._format.epilogue import EPILOGUE_AXES
from jax_nvfp4._format.fusion import BEFORE, SUFFIXES, Fusion, around, each_weight, operands_of
from jax_nvfp4._primitive import sharding
from jax_nvfp4._primitive.operation import Operands, Operation, Results, Shape, Signature, max_k_shards


@dataclasses.dataclass(frozen=True)
class ProductOperation(Operation):
    """The operand `x` times each NVFP4Array `w` `[..., K, N]`, or with `transposed`, times its transpose."""

    dtype: np.dtype  # Of the results.
    implementation: str | None
    precision: str | None
    transposed: bool = False
    quantize_x: bool | str = False
    fusion: Fusion = Fusion()  # noqa: RUF009
    weight_count: int = 1

    @property
    def weight_axes(self) -> str:
        """Each weight's N. One that joins a gate and an up is no axis of the result, and is never split."""
        if self.fusion.activation is None:
            return "nop"[: self.weight_count]
        return "j" if self.weight_count == 1 else "nn"

    @property
    def result_axes(self) -> str:
        """The last axis of each result."""
        return "k" if self.transposed else "n" if self.fusion.activation else self.weight_axes

    @property
    def parallel_axes(self) -> tuple[str, ...]:
        return tuple(self.result_axes)

    def axes_of_weights(self, leading: str = "") -> dict[str, str]:
        """The core axes of the weights and of their epilogues' operands."""
        return {
            name + suffix: axes.replace("n", n)
            for suffix, n in zip(SUFFIXES, self.weight_axes, strict=False)
            for name, axes in {"w": leading + "nk", **EPILOGUE_AXES}.items()
        }

    def max_shards(self, operands: Operands) -> Mapping[str, int]:
        widths = zip(self.weight_axes, _widths(operands), strict=True)
        return {"k": max_k_shards(operands["w"].shape[-2])} | {axis: n for axis, n in widths if axis != "j"}

    def result_rows(self, operands: Operands) -> Shape:
        """The core axes of a result, but for its last."""
        raise NotImplementedError

    def result_types(self, operands: Operands) -> Sequence[tuple[Shape, Any]]:
        widths = [self.columns(one["w"]) for one in each_weight(operands)]
        widths = [sum(widths) // 2] if self.fusion.activation else widths
        return [((*self.result_rows(operands), n), self.dtype) for n in widths]

    def problem(self, operands: Operands) -> Problem:
        """Describes the product to the table. A subclass adds its rows and groups."""
        x, widths = operands["x"], _widths(operands)
        quantized = self.quantize_x or isinstance(x, NVFP4Array)
        return Problem(
            m=0,
            n=sum(widths),
            k=operands["w"].shape[-2],
            x_dtype=np.dtype(x.dtype),
            out_dtype=self.dtype,
            quantized_x=quantized,
            precision=self.precision if x.dtype == np.float32 and not quantized else None,
            forms=self.fusion.forms(operands),
            fusion=self.fusion,
            widths=widths if len(widths) > 1 else (),
        )

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        problem = self.problem(operands)
        if self.transposed:
            plan = table.plan_gradient(problem, gpu, self.implementation)
            dy, w, sizes = operands["x"], operands["w"], operands.get("group_sizes")
            return [table.GRADIENTS[plan.implementation].compute(plan, problem, dy, w, sizes)]
        plan = table.plan(problem, gpu, self.implementation)
        if plan.fused == problem.forms:
            return table.BACKENDS[plan.implementation].compute(plan, problem, operands)
        return self.around(lambda rest, inner: rest.compute(gpu, inner), plan.fused | {"epilogue"}, operands)

    def columns(self, w: NVFP4Array) -> int:
        """The size of the result's last axis."""
        return w.shape[-2 if self.transposed else -1]

    def transpose(self, dtype: np.dtype) -> ProductOperation:
        """The operation that takes this one's cotangent to that of `x`, which has this dtype.

        A forced kernel may not fit the products that follow from it. One that has a transpose stays forced.
        """
        implementation = self.implementation if self.implementation in table.GRADIENTS else None
        return type(self)(dtype, implementation, self.precision, not self.transposed)

    def with_forms(self, fusion: Fusion, dtype: np.dtype) -> ProductOperation:
        return dataclasses.replace(self, fusion=fusion, dtype=dtype)

    def around(
        self,
        compute: Callable[[ProductOperation, Operands], Results],
        kept: AbstractSet[str],
        operands: Operands,
        mesh_axes: tuple[Any, ...] = (),
    ) -> Results:
        """The results, from plain JAX around what `compute` gives for operations of the `kept` forms."""

        def product(fusion: Fusion, inner: Operands, dtype: np.dtype) -> Results:
            rest = dataclasses.replace(self, fusion=fusion, dtype=dtype, weight_count=len(_widths(inner)))
            return compute(rest, inner)

        return around(product, kept, self.fusion, operands, self.dtype, mesh_axes)

    def apply(self, operands: Operands) -> Results:
        """The results, for operands that may be sharded in any way."""
        if self.weight_axes == "j" and jax.typeof(operands["w"].scale_bits).sharding.spec[-1] is not None:
            return self._with_plain_gate(operands)
        return sharding.apply(self, operands)

    def for_partitioner(self, signature: Signature, operands: Operands) -> Results | None:
        return signature.over_batch(self._with_plain_gate, operands) if self.weight_axes == "j" else None

    def _with_plain_gate(self, operands: Operands) -> Results:
        """Splitting a joined weight's N parts the gate from its up. So the products move, and it does not."""
        return self.around(sharding.apply, BEFORE | {"epilogue"}, operands)

    def unbatchable(self, signature: Signature, axes: set[int], stack_axes: set[int]) -> bool:
        batched = {leaf.operand: set(leaf.batch_axes) for leaf in signature.leaves}
        looped = any(own - stack_axes for own in operands_of({"epilogue"}, batched).values())
        return looped or bool(self.fusion.forms(batched))

    def unfused(self, signature: Signature, operands: Operands) -> Results:
        return signature.over_batch(lambda one: self.around(_bind, frozenset(), one), operands)

    def reduce(self, signature: Signature, operands: Operands, mesh_axes: tuple[Any, ...]) -> Results:
        """Sums in float32 across devices too, before the epilogue, so that the result is rounded once."""

        def partial_sums(rest: ProductOperation, inner: Operands) -> Results:
            # A row's scale depends on all of the row.
            if self.quantize_x is True and "input_scale" not in inner:
                largest = specification.largest_magnitude(inner["x"], -1, mesh_axes)
                inner = inner | {"input_scale": specification.second_level_scale(largest, "absmax")}
            if self.quantize_x == "fp8":
                inner = inner | {"input_scale": fp8.row_scales(inner["x"], mesh_axes)}
            return lax.psum(_bind(rest.with_forms(rest.fusion, np.dtype(jnp.float32)), inner), mesh_axes)

        return signature.over_batch(
            lambda one: self.around(partial_sums, frozenset(), one, mesh_axes), operands
        )


def _bind(operation: ProductOperation, operands: Operands) -> Results:
    """Applies an operation to one device's operands."""
    return Signature.of(operation, operands).bind(jax.tree.leaves(operands))


def _widths(operands: Operands) -> tuple[Any, ...]:
    return tuple(one["w"].shape[-1] for one in each_weight(operands))


def default_precision() -> str | None:
    """What `jax.default_matmul_precision` asks of float32 products here."""
    return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
