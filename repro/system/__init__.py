"""What this process has loaded, and whether the parts fit each other. Imports without torch."""
