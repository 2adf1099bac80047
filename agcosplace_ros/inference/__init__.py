"""Inference engines and model metadata."""
