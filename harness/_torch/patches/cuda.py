"""What the emulated GPU changes."""
