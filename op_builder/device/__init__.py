"""Device ops at run time: the file that holds their code, the CUDA driver, and checked launches."""
