"""Convolutions and their gradients. ``operation.py`` ties the parts together."""
