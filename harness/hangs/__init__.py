"""Finds hangs and mismatches. `rank` makes records, `judge` decides, and `report` words the verdict."""
