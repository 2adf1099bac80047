"""The stored map: views, their search index, imagery and models."""
