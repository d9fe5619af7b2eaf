"""Loading benchmarks and users' tables as examples, and sampling and splitting them."""
