"""Methods that learn from source tasks first."""

SPECS = ()
