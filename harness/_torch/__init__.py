"""Every private name of torch, every check of its version, and every patch to it."""
