"""Holds the notes of all ranks to the audit's rules."""
