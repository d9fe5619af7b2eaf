"""One module for each `federate` command, with the public function of the same name."""
