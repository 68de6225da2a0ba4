"""Records of runs: their format on disk, and how two differ."""
