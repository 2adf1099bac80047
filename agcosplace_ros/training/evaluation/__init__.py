"""Recall evaluation."""
