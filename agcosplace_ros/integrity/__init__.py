"""Integrity monitoring and the GPS failover."""
