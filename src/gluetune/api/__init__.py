"""The public functions, each in the module of its name. They validate their arguments and call `pipeline`."""
