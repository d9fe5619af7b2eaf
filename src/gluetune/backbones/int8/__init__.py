"""Integer products for the linear layers of a transformer's blocks, on x86 (`--precision int8`)."""
