"""The `compare` command, which groups runs into arms, tests the arms against one another and formats tables.

An arm is one setup, such as a method with its options. Its runs differ only in their seed and task.
"""
