"""Rewrites that exist only for speed. Each can be switched off: see `without_rewrites`."""

from research.cpu.passes import accelerate, value_and_grad
from research.cpu.switches import active_rewrites, is_active, without_rewrites

__all__ = ["accelerate", "active_rewrites", "is_active", "value_and_grad", "without_rewrites"]
