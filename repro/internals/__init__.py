"""Every use of torch's private parts, under plain names. tests/internals checks them on a new torch."""
