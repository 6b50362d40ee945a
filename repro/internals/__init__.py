"""Every use of torch's private parts, under plain names. tests/internals says which a new torch changed."""
