"""RoPE's scalings, against the frequencies and amplitudes that transformers 5.27 computes."""

import decoders
import numpy as np
import pytest

from jax_nvfp4 import models

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
CASES = {
    "linear": (
        {"rope_type": "linear", "factor": 4.0},
        [0.25, 0.1054241, 0.04445698, 0.01874735, 0.007905695, 0.003333804, 0.001405853, 0.0005928435],
        1.0,
    ),
    "yarn": (
        YARN,
        [1.0, 0.4216965, 0.1511537, 0.05249259, 0.01739253, 0.005334086, 0.001405853, 0.0005928435],
        1.1386294,
    ),
    "yarn with every option": (
        YARN
        | {"factor": 8.0, "original_max_position_embeddings": 256, "beta_fast": 8, "beta_slow": 2}
        | {"truncate": False, "attention_factor": 1.5},
        [1.0, 0.4216965, 0.1667071, 0.02943027, 0.003952847, 0.001666902, 0.0007029267, 0.0002964217],
        1.5,
    ),
}


def old_keys(scaling):
    renamed = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
    return {"rope_theta": 1000.0, "rope_scaling": renamed}


def new_keys(scaling):
    return {"rope_parameters": scaling | {"rope_theta": 1000.0}}


@pytest.mark.parametrize("spell", [old_keys, new_keys])
@pytest.mark.parametrize("case", CASES)
def test_a_scaled_rotation(case, spell):
    scaling, frequencies, amplitude = CASES[case]
    rope = models.Config.from_dict(decoders.LLAMA | spell(scaling)).rope
    positions = np.array([[0, 1, 7, 300]], np.int32)
    x = np.random.default_rng(0).normal(size=(1, 4, 2, 16)).astype(np.float32)
    expected = (
        (x[..., :8] + 1j * x[..., 8:]) * amplitude * np.exp(1j * positions[..., None, None] * frequencies)
    )
    rotated = rope.at(positions, 16, np.array([301]))(x)
    np.testing.assert_allclose(rotated, np.concatenate([expected.real, expected.imag], -1), atol=2e-4)
