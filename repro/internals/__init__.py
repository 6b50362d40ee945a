"""Every use of torch's private parts, under plain names. tests/internals says what a new torch has changed."""
