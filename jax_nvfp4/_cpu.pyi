"""The compiled module for the CPU. ffi/handlers/cpu.cc defines it."""

PATHS: list[str]  # The vector paths that this CPU can run, fastest first.

def handlers() -> dict[str, object]: ...  # By target.
