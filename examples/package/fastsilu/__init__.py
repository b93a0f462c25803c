"""`from fastsilu.functional import silu`. This file imports no torch, so the package's metadata needs none."""
