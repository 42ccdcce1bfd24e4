"""Markdown tables from the rows of each part of the results."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

Rows = list[dict[str, Any]]


def where(rows: Rows, **fields: Any) -> Rows:
    return [row for row in rows if "us" in row and all(row.get(key) == fields[key] for key in fields)]


def values(rows: Rows, *keys: str) -> list[Any]:
    """The distinct values of a field, or tuples of those of several, in order."""
    found = dict.fromkeys(tuple(row[key] for key in keys) for row in rows)
    return [value[0] if len(keys) == 1 else value for value in found]


def time_of(rows: Rows, **fields: Any) -> float:
    """The geometric mean over shapes of the fastest form of each, or NaN if there is none."""
    rows = where(rows, **fields)
    best = [min(row["us"] for row in where(rows, n=n, k=k)) for n, k in values(rows, "n", "k")]
    return statistics.geometric_mean(best) if best else float("nan")


def speed(rows: Rows, peer: str, **fields: Any) -> float:
    return time_of(rows, peer=peer, **fields) / time_of(rows, peer="nvfp4", **fields)


def _table(header: Sequence[Any], lines: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        return "" if value != value else f"{value:.{2 if value < 10 else 1}f}"

    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in (header, ["---"] * len(header), *lines))


def shapes(rows: Rows) -> str:
    batches, peers = values(rows, "m"), {"Humming": "humming", "bf16": "bf16", "plain JAX": "plain"}
    lines: list[Sequence[Any]] = [["Time, µs", *(time_of(rows, peer="nvfp4", m=m) for m in batches)]]
    lines += [
        [f"Speed over {name}", *(speed(rows, peer, m=m) for m in batches)] for name, peer in peers.items()
    ]
    default = where(rows, peer="nvfp4") + where(rows, pdl=False)
    lines.append(["Speed over Humming without PDL", *(speed(default, "humming", m=m) for m in batches)])
    lines.append(["Share of the floor's speed", *(speed(rows, "floor", m=m) for m in batches)])
    return f"{_table(['M', *batches], lines)}\n\n{models(rows)}"


def models(rows: Rows, peer: str = "Humming") -> str:
    def cell(**case: int) -> str:
        return f"{time_of(rows, peer='nvfp4', **case):.1f} ({speed(rows, peer.lower(), **case):.2f})"

    batches = values(rows, "m")
    names = {(row["n"], row["k"]): f"{row['n']} x {row['k']} {row.get('layer', '')}".strip() for row in rows}
    lines = [[name, *(cell(n=n, k=k, m=m) for m in batches)] for (n, k), name in names.items()]
    lines.append(["Geometric mean", *(cell(m=m) for m in batches)])
    return _table([f"N x K: µs (speed over {peer})", *(f"M = {m}" for m in batches)], lines)


def fp8(rows: Rows) -> str:
    five = where(rows, layer="")
    return f"{models(five, 'bf16')}\n\n{models([row for row in where(rows) if row not in five], 'bf16')}"


def dtypes(rows: Rows) -> str:
    batches = values(rows, "m")
    lines = [
        [dtype, *(time_of(rows, dtype=dtype, m=m) / time_of(rows, dtype="bfloat16", m=m) for m in batches)]
        for dtype in ("float16", "float32")
    ]
    return _table(["Time over bfloat16's", *(f"M = {m}" for m in batches)], lines)


def sweep(rows: Rows) -> str:
    lines = []
    for n, k in values(rows, "n", "k"):
        times = {row["m"]: row["us"] for row in where(rows, n=n, k=k)}
        step, m = max((times[m + 1] / times[m], m) for m in times if m + 1 in times)
        first = {row["implementation"]: row["m"] for row in reversed(where(rows, n=n, k=k))}
        kernels = ", ".join(f"`{name}` from M = {first[name]}" for name in sorted(first, key=first.get))
        lines.append([f"{n} x {k}", kernels, f"{step - 1:.0%}, from M = {m} to {m + 1}"])
    return _table(["N x K", "Kernels", "Largest rise in time for one more row"], lines)


def stack(rows: Rows) -> str:
    dense = min(row["us"] for row in rows if "bf16" in row["peer"])
    lines = [[f"{row['peer']}, {row['form']}", row["us"], dense / row["us"]] for row in rows]
    return _table(["", "µs a layer", "Speed over the faster bf16"], lines)


def einsums(rows: Rows) -> str:
    lines = [[f"{row['peer']}, {row['form']}", row["us"], f"{row['spread']:.0%}"] for row in rows]
    return _table(["", "µs", "Spread of the repeats"], lines)


def decoders(rows: Rows) -> str:
    rows = [
        row | {"bandwidth": (row["step_bytes"] or 0) * row["tokens_per_second"] / row["batch"]}
        for row in rows
        if "failed" not in row
    ]
    found = {(row["model"], row["batch"], row["context"], row["peer"]): row for row in rows}
    columns = [
        ("Tokens per second", "nvfp4", "tokens_per_second", 1),
        ("in bf16", "bf16", "tokens_per_second", 1),
        ("TB/s read", "nvfp4", "bandwidth", 1e12),
        ("First token, ms", "nvfp4", "first_token_ms", 1),
        ("with FP8 activations", "fp8", "first_token_ms", 1),
        ("in bf16", "bf16", "first_token_ms", 1),
        ("Memory, GB", "nvfp4", "memory_bytes", 1e9),
        ("in bf16", "bf16", "memory_bytes", 1e9),
        ("Files, GB", "nvfp4", "file_bytes", 1e9),
    ]

    def cells(*case: Any) -> list[float]:
        return [(found.get((*case, peer), {}).get(key) or math.nan) / unit for _, peer, key, unit in columns]

    lines = [
        [model, f"{batch} x {context:,}", *cells(model, batch, context)]
        for model, batch, context in values(rows, "model", "batch", "context")
    ]
    return _table(["Model", "Batch x context", *(title for title, *_ in columns)], lines)


def moe(rows: Rows) -> str:
    lines = []
    for layer, routing, tokens in sorted(
        values(rows, "layer", "routing", "tokens"), key=lambda case: case[:2], reverse=True
    ):
        case = where(rows, layer=layer, routing=routing, tokens=tokens)
        times = [time_of(case, peer=peer) for peer in ("nvfp4", "humming", "bf16", "ragged_dot")]
        share = f"{speed(case, 'floor'):.0%}" if where(case, peer="floor") else ""
        lines.append([layer, routing, tokens, *times, share])
    header = [
        "Layer",
        "Routing",
        "Tokens",
        "Ours, µs",
        "Humming",
        "Batched bf16",
        "`lax.ragged_dot`",
        "Share of the floor's speed",
    ]
    return _table(header, lines)


def codec(rows: Rows) -> str:
    copy, *others = rows
    rates = [row["bytes"] / row["us"] / 1e6 for row in rows]
    lines = [
        [row["operation"], row["dtype"], row["axis"], row["us"], rate, f"{rate / rates[0]:.0%}"]
        for row, rate in zip(others, rates[1:], strict=True)
    ]
    return _table(
        [
            "Operation",
            "dtype",
            "`axis`",
            "µs",
            "TB/s",
            f"Share of a {copy['operation']}'s {rates[0]:.2f} TB/s",
        ],
        lines,
    )


def onnxruntime(rows: Rows) -> str:
    documented = (108.3, 2.99, 2.52, 15.5)  # In the order of `matmul.onnxruntime`.
    lines = [
        [f"{row.get('operation', 'matmul')}, {row['n']} x {row['k']}", row["us"], row["busy_us"], theirs]
        for row, theirs in zip(rows, documented, strict=True)
    ]
    return _table(["", "Ours, µs", "Ours, kernel alone", "ONNX Runtime's documentation"], lines)


def layers(rows: Rows) -> str:
    forms = values(rows, "form")
    lines = [
        [dtype, m, *(time_of(rows, dtype=dtype, m=m, form=form) for form in forms)]
        for dtype, m in values(rows, "dtype", "m")
    ]
    return _table(["dtype", "M", *(f"`{form}`, µs" for form in forms)], lines)


def gradients(rows: Rows) -> str:
    return models(rows, "bf16")


def ragged_gradients(rows: Rows) -> str:
    lines = []
    for layer, routing in values(rows, "layer", "routing"):
        forward, gradient = (
            time_of(rows, layer=layer, routing=routing, peer=peer) for peer in ("nvfp4", "gradient")
        )
        lines.append([layer, routing, forward, gradient, gradient / forward])
    return _table(["Layer", "Routing", "Forward, µs", "Gradient, µs", "Gradient over forward"], lines)


def lora(rows: Rows) -> str:
    lines = [
        [row["model"], row["peer"], row["adapted"], row["us"] / 1e3, row["peak_bytes"] / 1e9]
        for row in where(rows)
    ]
    return _table(["Model", "Base", "Adapted", "Step, ms", "Peak memory, GB"], lines)


def sm120(rows: Rows) -> str:
    peers = values(rows, "peer")
    lines = [
        [n, *(time_of(rows, n=n, peer=peer) for peer in peers), speed(rows, "bf16", n=n)]
        for n in values(rows, "n")
    ]
    return _table(["M = N = K", *(f"{peer}, µs" for peer in peers), "Speed over bf16"], lines)


def cpu(rows: Rows) -> str:
    return models(rows, "float32")


TABLES: dict[str, Callable[[Rows], str]] = {
    table.__name__: table
    for table in (
        shapes,
        models,
        fp8,
        dtypes,
        sweep,
        stack,
        einsums,
        decoders,
        moe,
        codec,
        onnxruntime,
        layers,
        gradients,
        ragged_gradients,
        lora,
        sm120,
        cpu,
    )
}
