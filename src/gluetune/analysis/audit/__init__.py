"""The `check` command's audit, which describes labelled rows and finds their problems before training."""
