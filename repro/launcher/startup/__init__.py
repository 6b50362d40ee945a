"""A folder for a script's PYTHONPATH. It holds nothing else, since whatever it held could be imported."""
