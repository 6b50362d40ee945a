"""The notebooks' logic and pictures, one module for each notebook."""
