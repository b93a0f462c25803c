"""From a kernel op's schemas to C++, and to torch's dispatcher."""
