"""Interpolation: nearest, linear and cubic, with or without antialiasing."""
