"""Implementations under test: the `protocol`, a plain-torch `reference`, and a user's `own` code."""
