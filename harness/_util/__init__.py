"""Small parts that every layer shares. They import no torch."""
