"""The implementations."""
