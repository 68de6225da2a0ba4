"""Decides from the records alone, with no torch and no prose."""
