"""Measurements of any loss and model, one in each file."""
