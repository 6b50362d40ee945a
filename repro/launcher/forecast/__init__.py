"""``repro forecast``: runs an unchanged script on a GPU that is not there.

Its "cuda" tensors are meta tensors. ``script`` puts the parts together.
"""
