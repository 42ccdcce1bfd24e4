"""The public operations, each with its primitive."""
