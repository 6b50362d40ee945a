"""What users turn on around an unchanged model: the guard, the audit and the forecast."""
