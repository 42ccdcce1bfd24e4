"""The tiny checkpoints in tests/data, and copies of them that a test may edit."""

import json
import shutil
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

CHECKPOINTS = Path(__file__).parent / "data" / "checkpoints"
STACKED = CHECKPOINTS.parent / "stacked_experts"
DENSE = CHECKPOINTS / "llama_source_bf16"
MODELOPT = CHECKPOINTS / "llama_modelopt_nvfp4"
# These folders hold only a config. Their tensors are those of another, less the activation scales.
WEIGHT_ONLY = {"llama_modelopt_w4a16": "llama_modelopt_nvfp4", "llama_ct_nvfp4a16": "llama_ct_nvfp4"}
QUANTIZED = sorted(path.name for path in CHECKPOINTS.iterdir() if path.is_dir() and path != DENSE)

_DTYPES = {
    "U8": np.uint8,
    "I8": np.int8,
    "I32": np.int32,
    "F32": np.float32,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
}


def split_file(file):
    """A safetensors file's header and data."""
    content = file.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def join_file(file, header, data):
    encoded = json.dumps(header).encode()
    file.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def read_raw(folder):
    """Every tensor as it is stored, read without the package's help."""
    tensors = {}
    for file in sorted(folder.glob("model*.safetensors")):
        header, data = split_file(file)
        header.pop("__metadata__", None)
        for name, entry in header.items():
            values = np.frombuffer(data[slice(*entry["data_offsets"])], _DTYPES[entry["dtype"]])
            tensors[name] = values.reshape(entry["shape"]).copy()
    return tensors


def write_raw(folder, tensors, file="model.safetensors"):
    names, header, data = {np.dtype(dtype): name for name, dtype in _DTYPES.items()}, {}, b""
    for name, value in tensors.items():
        offsets = [len(data), len(data) + value.nbytes]
        header[name] = {"dtype": names[value.dtype], "shape": value.shape, "data_offsets": offsets}
        data += value.tobytes()
    join_file(folder / file, header, data)


def create(folder, tensors, **config):
    """A checkpoint of these tensors, written without the package's help. A shape stands for random values."""
    random = np.random.default_rng(0)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    write_raw(
        folder,
        {
            name: random.normal(0, 0.1 + i % 3, value).astype(ml_dtypes.bfloat16)
            if type(value) is tuple
            else value
            for i, (name, value) in enumerate(tensors.items())
        },
    )
    return folder


def files_in(folder):
    """The content of every file that can be read, by its name."""
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_same_leaves(ours, theirs):
    """The bits of a second-level scale may be 1 apart, as compressed-tensors stores its inverse."""
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert (
            np.abs(a.astype(np.int64) - b).max() <= 1 if a.dtype == np.uint32 else a.tobytes() == b.tobytes()
        )


def read_json(file):
    return json.loads(file.read_text())


def copy(name, parent):
    folder = shutil.copytree(CHECKPOINTS / name, parent / name)
    if name in WEIGHT_ONLY:
        tensors = read_raw(CHECKPOINTS / WEIGHT_ONLY[name])
        write_raw(
            folder,
            {
                key: value
                for key, value in tensors.items()
                if not key.endswith(("input_scale", "input_global_scale"))
            },
        )
    return folder


def expected(name):
    return load_file(CHECKPOINTS / WEIGHT_ONLY.get(name, name) / "expected.safetensors")


def edit_json(file, **changes):
    """A change to `...` removes the key."""
    merged = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))


def add_tokenizer(folder):
    """One token a byte, and a chat template."""
    # Byte-level BPE spells the printable bytes as themselves, and the other 68 from U+0100 on.
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 256 + 68)])
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {char: i for i, char in enumerate(alphabet)}, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<reply>"
    )
    return folder
