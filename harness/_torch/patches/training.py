"""What the audit and the checks change."""
