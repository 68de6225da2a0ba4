"""What runs on a rank, whoever launched it."""
