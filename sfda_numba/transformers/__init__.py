"""One call that runs a `transformers` model's delta layers on this library."""

from ._accelerate import accelerate, restore

__all__ = ["accelerate", "restore"]
