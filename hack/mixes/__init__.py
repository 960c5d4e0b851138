"""Searches for mixes of tenants in which a promise is broken or a bill is wrong: `python -m hack.mixes`."""
