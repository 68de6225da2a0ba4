"""The public home of `strategies`. Plans themselves are in `harness.mesh`."""
