"""How a task is put to a backbone, and how its outputs become an answer."""
