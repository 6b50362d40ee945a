"""The hook in torch's dispatcher, what it does with a call, and which guards and audits are on."""
