"""The scripts and data behind the constants of the planners and of the prior. They are not installed."""
