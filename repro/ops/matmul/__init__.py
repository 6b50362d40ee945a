"""Every form of matrix product. ``operation.py`` ties the parts together."""
