"""What the runtime, the tap and the watch change."""
