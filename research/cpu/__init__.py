"""Rewrites that exist only for speed on CPU."""
