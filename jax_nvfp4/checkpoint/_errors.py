"""The error that every damaged or unsupported file raises."""


class CheckpointError(ValueError):
    """A checkpoint cannot be read or written. The message names the file, and the tensor if there is one."""
