"""`attach`: explains a hang in a job that we did not start, while it lasts."""
