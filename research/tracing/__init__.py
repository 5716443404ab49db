"""Traced programs, the one graph of their operations, and what is read from it."""
