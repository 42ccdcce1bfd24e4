"""What the table asks of an implementation, and the plain data that they exchange."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.groups import group_ends
from jax_nvfp4._format import fp8, specification
from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._format.epilogue import Epilogue, apply_epilogue, epilogue_in
from jax_nvfp4._format.fusion import AFTER, Fusion, Operands

FORCED = "forced"  # The reason of a plan whose implementation the caller named.


@dataclasses.dataclass(frozen=True)
class Gpu:
    """An accelerator, and what this installation can run on it. Where one is expected, None is the CPU."""

    name: str
    capability: int  # 90 for SM90
    sm_count: int
    shared_memory: int  # The most that one block can opt in to, in bytes.
    architecture: int  # Of the code that it runs, or 0 if there is none.
    implementations: frozenset[str]  # Those with kernels for it.
    trouble: str | None = None  # The cause and the cure, when kernels that would suit it are missing.


@dataclasses.dataclass(frozen=True)
class Problem:
    """A product on one device. A size may be symbolic, in an exported program."""

    m: Any  # Over all groups.
    n: Any  # Over all weights, and over both gate and up.
    k: Any
    x_dtype: np.dtype
    out_dtype: np.dtype
    # "stacked" is a stack of weights that each meet equally many rows, and "ragged" one with group sizes.
    kind: Literal["dense", "stacked", "ragged"] = "dense"
    groups: Any = 1
    quantized_x: bool | str = False  # A value of `quantize_x`, and True for a packed x.
    precision: str | None = None  # XLA's, for float32 x.
    # The fused forms, by their names in _format/fusion.py, and what a kernel may need to know of them.
    forms: frozenset[str] = frozenset()
    fusion: Fusion = Fusion()  # noqa: RUF009
    widths: tuple[Any, ...] = ()  # Each weight's N, if there are several.
    gathered_rows: Any = None  # How many rows x has, with "gather".
    combined: tuple[Any, ...] = ()  # The shape of the positions, with "combine".

    @property
    def sizes(self) -> tuple[Any, ...]:
        gathered = () if self.gathered_rows is None else (self.gathered_rows,)
        return self.m, self.n, self.k, self.groups, *self.widths, *gathered, *self.combined

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        rows = self.combined[0] if self.combined else self.m
        widths = (self.n // 2,) if "gated" in self.forms else self.widths or (self.n,)
        return [jax.ShapeDtypeStruct((rows, n), self.out_dtype) for n in widths]

    def launches(self, kept: frozenset[str] = frozenset()) -> list[Problem]:
        """The products that remain if plain JAX does all forms but the `kept` ones."""
        rest = dataclasses.replace(
            self,
            out_dtype=np.dtype(np.float32) if (self.forms - kept) & AFTER else self.out_dtype,
            forms=kept,
            fusion=self.fusion.only(kept),
            gathered_rows=self.gathered_rows if "gather" in kept else None,
            combined=self.combined if "combine" in kept else (),
        )
        if kept & {"weights", "gated"}:
            return [rest]
        return [dataclasses.replace(rest, n=n, widths=()) for n in self.widths or (self.n,)]

    @property
    def is_symbolic(self) -> bool:
        return not all(isinstance(size, int) for size in self.sizes)

    @property
    def is_empty(self) -> bool:
        return any(isinstance(size, int) and size == 0 for size in self.sizes)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Which implementation a call gets, and why."""

    implementation: str
    reason: str
    tiling: Mapping[str, int] = dataclasses.field(default_factory=dict, repr=False, hash=False)
    microseconds: float | None = dataclasses.field(default=None, repr=False)  # Where a cost model knows.
    fused: frozenset[str] = frozenset()  # The forms that its kernel computes. Plain JAX does the others.

    def __str__(self) -> str:
        fused = f"; it fuses {', '.join(sorted(self.fused))}" if self.fused else ""
        return f"{self.implementation}: {self.reason}{fused}"


class Implementation:
    """One value of `implementation=`. By default it is a CUDA kernel for SM75 and later."""

    name: ClassVar[str]
    priority: ClassVar[int]  # The table asks the lowest first.
    handler: ClassVar[str | None]  # One that it calls, or None if it runs on any device.
    needed_gpu: ClassVar[str] = "SM75 or later"

    def suits(self, capability: int) -> bool:
        """Whether GPUs of this compute capability have the instructions that it needs."""
        return capability >= 75

    def is_built_for(self, architecture: int) -> bool:
        """Whether the module has its kernels, given the architecture of the code that a GPU runs."""
        return self.handler is not None and extension.has_handler(self.handler) and self.suits(architecture)

    def device_obstacle(self, gpu: Gpu | None) -> str | None:
        """Why it cannot run on this device."""
        if self.handler is None:
            return None
        if gpu is None:
            return "the device is no CUDA GPU"
        if self.name in gpu.implementations:
            return None
        return gpu.trouble or f"it needs a GPU and a build for {self.needed_gpu}, and this is {gpu.name}"


class Codec(Implementation):
    """An implementation of `quantize` and `dequantize`. Lowering a primitive traces its methods."""

    def quantize(
        self, a: jax.Array, scale: jax.Array, axis: int, method: str
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Codes, block scales and row scales of `a`: `[B, N, K]` for `axis=-1`, or `[B, K, N]` for -2.

        The row scales are float32 `scale` `[B, N]`, but NaN where a row holds a value that is not finite.
        """
        raise NotImplementedError

    def dequantize(self, w: NVFP4Array, dtype: np.dtype, *, scaled: bool = True) -> jax.Array:
        """The dense array. Unless `scaled`, it lacks the row scales, and is then exact in every dtype."""
        raise NotImplementedError


class Backend(Implementation):
    """An implementation of `matmul` and `ragged_dot`. Lowering a primitive traces its products."""

    codec: ClassVar[Codec]  # What quantizes x for it, and expands x or the weight.
    kinds: ClassVar[tuple[str, ...]] = ("dense", "stacked", "ragged")  # Of `Problem`.
    quantize_x: ClassVar[tuple[bool | str, ...]] = (False, True)  # The values that it computes.

    def is_default_on(self, gpu: Gpu | None) -> bool:
        """Whether it may be chosen on a device that can run it. Otherwise it must be forced."""
        return True

    def shape_obstacle(self, problem: Problem) -> str | None:
        """Why it cannot take this problem on any device."""
        return None

    def drawback(self, problem: Problem) -> str | None:
        """Why it should take this problem only when forced."""
        return None

    def fuses(self, problem: Problem, gpu: Gpu | None) -> AbstractSet[str]:
        """The forms that its kernel should compute, in a problem whose plain products it can take.

        Its other methods see only problems with these forms, or with fewer.
        """
        return frozenset()

    def plan(self, problem: Problem, gpu: Gpu | None) -> Plan:
        """Its best plan for a problem that it can take, and that is not empty."""
        raise NotImplementedError

    def compute(self, plan: Plan, problem: Problem, operands: Operands) -> Sequence[jax.Array]:
        """The problem's `results`. A backend that fuses any form overrides this."""
        x, w, epilogue, sizes = (
            operands["x"],
            operands["w"],
            epilogue_in(operands),
            operands.get("group_sizes"),
        )
        if problem.quantized_x == "fp8":
            scale = operands["input_scale"] if "input_scale" in operands else fp8.row_scales(x)
            return [self._scaled_rows(plan, problem, fp8.round_rows(x, scale), scale, w, epilogue, sizes)]
        if problem.quantized_x:
            return [self.matmul_4_bit(plan, problem, x, w, epilogue, operands.get("input_scale"), sizes)]
        return [self.matmul(plan, problem, x, w, epilogue, sizes)]

    def matmul(
        self,
        plan: Plan,
        problem: Problem,
        x: jax.Array,
        w: NVFP4Array,
        epilogue: Epilogue,
        group_sizes: jax.Array | None = None,
    ) -> jax.Array:
        """`epilogue(x @ w)` for `x` `[M, K]`. With groups, `w` and the epilogue's operands are stacks."""
        raise NotImplementedError

    def matmul_4_bit(
        self,
        plan: Plan,
        problem: Problem,
        x: jax.Array | NVFP4Array,
        w: NVFP4Array,
        epilogue: Epilogue,
        input_scale: jax.Array | None,
        group_sizes: jax.Array | None = None,
    ) -> jax.Array:
        """The same for a 4-bit `x`. A dense one is quantized first, under `input_scale` or each row's own.

        Code x block scale is exact in bfloat16, so a 16-bit product of those is the 4-bit product.
        """
        x = self.packed_rows(x, input_scale)
        exact = self.codec.dequantize(x, np.dtype(jnp.bfloat16), scaled=False)
        return self._scaled_rows(plan, problem, exact, x.to_packed()[2], w, epilogue, group_sizes)

    def packed_rows(self, x: jax.Array | NVFP4Array, input_scale: jax.Array | None) -> NVFP4Array:
        """`x` `[M, K]` in 4 bits."""
        if isinstance(x, NVFP4Array):
            return x
        scale = specification.activation_scales(x, input_scale)
        codes, block_scales, scale = (a[0] for a in self.codec.quantize(x[None], scale[None], -1, "absmax"))
        return NVFP4Array(codes, block_scales, scale.view(jnp.uint32))

    def _scaled_rows(
        self,
        plan: Plan,
        problem: Problem,
        exact: jax.Array,
        scale: jax.Array,
        w: NVFP4Array,
        epilogue: Epilogue,
        group_sizes: jax.Array | None,
    ) -> jax.Array:
        """`matmul` for a quantized `x`, which is bfloat16 `exact` times each row's `scale`."""
        accumulators = self.matmul(
            plan, dataclasses.replace(problem, out_dtype=np.dtype(np.float32)), exact, w, {}, group_sizes
        )
        if group_sizes is not None:  # Rows in no group are zeros, whatever they hold.
            scale = jnp.where(
                jnp.arange(problem.m, dtype=jnp.int32) < group_ends(group_sizes, problem.m)[-1], scale, 0
            )
        accumulators *= scale[:, None]
        if problem.kind != "stacked":
            return apply_epilogue(epilogue, accumulators, problem.out_dtype)
        stacked = accumulators.reshape(problem.groups, problem.m // problem.groups, problem.n)
        return jax.vmap(apply_epilogue, (0, 0, None))(epilogue, stacked, problem.out_dtype).reshape(
            accumulators.shape
        )
