"""The operators that are right at any size, and the calls by which the sweep shows that."""
