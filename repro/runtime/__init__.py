"""Decides, runs and checks a call of any operation in the table. It knows none of them by name."""
