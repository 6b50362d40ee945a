"""What the notebooks call. Only ``publishing.publish`` is meant for users' own notebooks."""
