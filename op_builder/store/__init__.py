"""Where binaries are kept (cache, wheels, bundles, remote), what describes them, and which one fits."""
