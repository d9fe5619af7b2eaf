"""Tables as people save them: reading them, finding the task in them, and writing results."""
