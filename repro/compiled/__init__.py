"""All that touches Dynamo and Inductor. Neither is imported until the user compiles something."""
