"""Prebuilt ops in wheels."""
