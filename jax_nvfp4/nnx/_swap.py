"""`quantize_model`."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jax_nvfp4._layers.conversion import convert, largest_magnitudes
from jax_nvfp4._layers.patterns import Patterns
from jax_nvfp4._layers.report import LayerReport, Report, tree_bytes
from jax_nvfp4._reference import METHODS
from jax_nvfp4._validation import check_option
from jax_nvfp4.nnx._kernel import PackedKernel, QuantizeX
from jax_nvfp4.nnx._survey import Target, survey
from jax_nvfp4.nnx._weights import apply_options


def quantize_model(
    model: Any,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    method: str = "mse",
    calibration: Iterable[Any] | None = None,
    calibration_memory: int = 4 * 2**30,
    share_scales: Iterable[Sequence[str]] = (),
    quantize_x: QuantizeX = False,
    prepack: bool = False,
    progress: Callable[[int, int, str], None] | None = None,
) -> Report:
    """Swaps a model's linear layers for NVFP4 ones, in place.

    Patterns, options and weights are all checked, and calibration is run, before the first layer changes.
    Then each dense kernel is let go as soon as it is packed.

    Args:
        model: An NNX model, concrete or abstract.
        include: Globs over dotted paths, or compiled regexes. A glob matches any run of a path's components.
            The default is every layer but embeddings.
        exclude: Layers to leave dense, whatever `include` says.
        method: "mse" or "absmax". With `calibration`, it serves the layers that got too little data.
        calibration: Batches for `model(batch)`. Turns on GPTQ, and records each layer's `input_scale`.
        calibration_memory: The bytes of activations that calibration may hold. Batches past it are not
            used, with a warning.
        share_scales: Groups of sibling layers' names, such as `("q_proj", "k_proj", "v_proj")`, that get one
            second-level scale.
        quantize_x, prepack: As for `configure`.
        progress: Called with `(done, total, path)` after each layer.

    Returns:
        A report that prints as a table.
    """
    check_option("method", method, METHODS)
    check_option("quantize_x", quantize_x, (False, True, "static"))
    targets = survey(model, include, exclude)
    lines = {t: LayerReport.of_skipped(t.path, _stored(t), t.reason_to_skip or "") for t in targets}
    chosen = [target for target in targets if not target.reason_to_skip]
    largest = {t: largest_magnitudes(t.path, t.kernel.get_value(), t.layout) for t in chosen}
    _share(largest, share_scales, targets)

    # If memory runs out, it does so on the first layer: the largest, packed while all the others are dense.
    chosen.sort(key=lambda target: -lines[target].bytes_before)
    for done, target in enumerate(chosen, 1):
        weight, error = convert(target.kernel.get_value(), target.layout, method, largest[target])
        target.install(PackedKernel.replacing(target.kernel, target.layout, weight))
        apply_options(target, quantize_x, prepack)
        lines[target] = dataclasses.replace(
            lines[target], bytes_after=tree_bytes(target.kernel.weight), method=method, error=error
        )
        if progress:
            progress(done, len(chosen), target.path)
    return Report(tuple(lines.values()))


def _stored(target: Target) -> Any:
    return target.kernel.weight if isinstance(target.kernel, PackedKernel) else target.kernel.get_value()


def _share(largest: dict[Target, Any], groups: Iterable[Sequence[str]], targets: list[Target]) -> None:
    """Gives the siblings that each group names the largest of their magnitudes."""
    names = {target.path.rpartition(".")[2] for target in targets}
    for group in groups:
        if isinstance(group, str) or not names.issuperset(group):
            raise ValueError(f"share_scales takes groups of layers' last names, got {group!r}.")
        families: dict[str, list[Target]] = {}
        for target, magnitudes in largest.items():
            parent, _, name = target.path.rpartition(".")
            if name in group and magnitudes is not None:
                families.setdefault(parent, []).append(target)
        for siblings in families.values():
            shared = np.max([largest[target] for target in siblings], axis=0)
            largest.update(dict.fromkeys(siblings, shared))
