"""Short programs, which a hunt or a case runs under ``torch.compile``. The guard never sees one whole."""
