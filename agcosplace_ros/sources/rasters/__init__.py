"""Readers for georeferenced imagery and terrain."""
