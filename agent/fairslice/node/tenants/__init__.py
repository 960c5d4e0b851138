"""Admits, changes and releases tenants, and collects their usage."""
