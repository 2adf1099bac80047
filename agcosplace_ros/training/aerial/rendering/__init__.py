"""Rendering of training pairs in torch. Every tensor goes on the default device."""
