"""The recipes by which ``fast=True`` defers calls, so that a chain of them runs as one kernel."""
