"""Layer, RMS, group, instance and batch norm."""
