"""What mesh a Composer or llm-foundry config asks for. Imports no torch."""
