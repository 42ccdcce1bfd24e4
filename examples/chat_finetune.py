"""Fine-tunes a 4-bit model on chat records with LoRA, and writes the adapter as a PEFT folder.

Each line of DATA is like {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", ...}]}.
The same command resumes a run that was stopped.
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

from jax_nvfp4 import models
from jax_nvfp4.nnx import PackedParam, add_lora, quantize_model

# Token ids, and for each whether the assistant wrote it.
Example = tuple[list[int], list[bool]]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", metavar="DATA", type=Path, help="a JSONL file")
parser.add_argument("out", metavar="OUT", type=Path, help="the folder for checkpoints/ and adapter/")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="dense or NVFP4")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument(
    "--save-every", type=int, default=20, help="steps between checkpoints and held-out losses"
)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--max-length", type=int, default=1024, help="longer records are cut")
parser.add_argument("--held-out", type=float, default=0.1, help="the share of records that is not trained on")
parser.add_argument("--targets", nargs="+", default=["q_proj", "v_proj", "o_proj", "down_proj"])
parser.add_argument("--rank", type=int, default=8)
parser.add_argument("--learning-rate", type=float, default=5e-4)
options = parser.parse_args()
if min(options.steps, options.save_every, options.batch_size, options.max_length, options.held_out) <= 0:
    parser.error("--steps, --save-every, --batch-size, --max-length and --held-out must be positive")


def examples_of(messages: list[dict[str, str]], tokenizer: models.Tokenizer) -> list[Example]:
    """Encodes a conversation: as one example, or several if the template rewrites earlier turns."""
    examples: list[Example] = []
    for i, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        prompt = tokenizer.encode_chat(messages[:i])
        ids = tokenizer.encode_chat(messages[: i + 1], add_generation_prompt=False)
        start = next((j for j, (a, b) in enumerate(zip(prompt, ids, strict=False)) if a != b), len(prompt))
        continues = examples and ids[: len(examples[-1][0])] == examples[-1][0]
        earlier = examples.pop()[1] if continues else []
        examples.append((ids, earlier + [j >= start for j in range(len(earlier), len(ids))]))
    cut = [(ids[: options.max_length], written[: options.max_length]) for ids, written in examples]
    return [example for example in cut if any(example[1][1:])]


def read_examples() -> tuple[list[Example], list[Example]]:
    """Returns the examples to train on, and the held-out ones. No record is split between them."""
    tokenizer, records = models.Tokenizer(options.model), []
    with options.data.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            try:
                records += [examples_of(json.loads(line)["messages"], tokenizer)] if line.strip() else []
            except (ValueError, KeyError, TypeError) as error:
                sys.exit(f"Line {number} of {options.data} is no chat record: {error!r}")
    usable = [records[i] for i in np.random.default_rng(0).permutation(len(records)) if records[i]]
    count = max(1, round(options.held_out * len(usable)))
    if len(usable) <= count:
        sys.exit(f"Too few records of {options.data} have an assistant's turn within --max-length")
    print(f"{len(usable)} of {len(records)} records have an assistant's turn; {count} are held out")
    return [e for record in usable[count:] for e in record], [e for record in usable[:count] for e in record]


def padded(examples: list[Example]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pads on the right, out of earlier tokens' sight, and to a power of two, so that few shapes compile."""
    lengths = np.zeros(options.batch_size, np.int32)
    lengths[: len(examples)] = [len(ids) for ids, _ in examples]
    shape = options.batch_size, 1 << int(lengths.max() - 1).bit_length()
    ids, written = np.zeros(shape, np.int32), np.zeros(shape, bool)
    for row, example in enumerate(examples):
        ids[row, : lengths[row]], written[row, : lengths[row]] = example
    return ids, written, lengths


def batch_at(step: int, examples: list[Example]) -> list[Example]:
    """Depends on the step alone, so a resumed run sees what an unbroken one does."""
    epoch, index = divmod(step, -(-len(examples) // options.batch_size))
    order = np.random.default_rng(epoch).permutation(len(examples))
    return [examples[i] for i in order[index * options.batch_size :][: options.batch_size]]


@nnx.jit
def summed_loss(model: models.Decoder, ids: jax.Array, written: jax.Array, lengths: jax.Array) -> jax.Array:
    """Sums the cross-entropy of the assistant's tokens."""
    return jnp.where(written, models.token_losses(model, ids, lengths), 0).sum()


@nnx.jit
def train_step(
    model: models.Decoder, optimizer: nnx.Optimizer, ids: jax.Array, written: jax.Array, lengths: jax.Array
) -> jax.Array:
    def mean_loss(model: models.Decoder) -> jax.Array:
        return summed_loss(model, ids, written, lengths) / written[:, 1:].sum()

    loss, gradients = nnx.value_and_grad(mean_loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
    optimizer.update(model, gradients)
    return loss


def held_out_loss(model: models.Decoder, examples: list[Example]) -> float:
    starts = range(0, len(examples), options.batch_size)
    total = sum(float(summed_loss(model, *padded(examples[i : i + options.batch_size]))) for i in starts)
    return total / sum(sum(written[1:]) for _, written in examples)


training, held_out = read_examples()
model = models.load(options.model, dtype=jnp.float32 if jax.default_backend() == "cpu" else None)
if not any(isinstance(module, PackedParam) for _, module in nnx.iter_modules(model)):
    quantize_model(model, include="layers")
add_lora(model, options.rank, alpha=2 * options.rank, include=options.targets, rngs=nnx.Rngs(0))
transform = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(options.learning_rate))
optimizer = nnx.Optimizer(model, transform, wrt=nnx.LoRAParam)


def trained_state() -> dict[str, nnx.State]:
    return {"adapters": nnx.state(model, nnx.LoRAParam), "optimizer": nnx.state(optimizer)}


settings = {key: value for key, value in vars(options).items() if key not in ("out", "steps", "save_every")}
settings["data"] = hashlib.sha256(options.data.read_bytes()).hexdigest()
folder, keeping = (options.out / "checkpoints").resolve(), ocp.CheckpointManagerOptions(max_to_keep=2)
with ocp.CheckpointManager(
    folder, options=keeping, item_handlers=ocp.StandardCheckpointHandler()
) as checkpoints:
    done = checkpoints.latest_step() or 0
    if done:
        if (saved := checkpoints.metadata(done).custom_metadata) != settings:
            changed = ", ".join(key for key in settings if saved.get(key) != settings[key])
            sys.exit(f"{folder} holds a run with other settings ({changed}); choose another folder")
        state = checkpoints.restore(done, args=ocp.args.StandardRestore(trained_state()))
        nnx.update(model, state["adapters"])
        nnx.update(optimizer, state["optimizer"])
    elif (options.out / "adapter").exists():
        sys.exit(f"{options.out} holds the adapter of another run; choose another folder")
    print(f"step {done}: held-out loss {held_out_loss(model, held_out):.4f}", flush=True)
    for step in range(done + 1, options.steps + 1):
        loss = train_step(model, optimizer, *padded(batch_at(step - 1, training)))
        print(f"step {step} of {options.steps}: loss {loss:.4f}", flush=True)
        if step % options.save_every == 0 or step == options.steps:
            checkpoints.save(step, args=ocp.args.StandardSave(trained_state()), custom_metadata=settings)
            print(f"step {step}: held-out loss {held_out_loss(model, held_out):.4f}", flush=True)

models.save_adapter(model, options.out / "adapter", overwrite=True)
print(f"Wrote {options.out / 'adapter'}")
