"""Child processes: ``command`` runs a program, and ``child`` runs Python functions that may crash."""
