"""Is training right? `audit` watches any loop, and `checks` drives one of the `subjects`."""
