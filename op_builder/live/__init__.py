"""Kernel ops while they are alive in a process: who holds which name, what serves a call, and how it gets there."""
