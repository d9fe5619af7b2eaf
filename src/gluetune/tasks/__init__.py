"""What each task asks and how it is scored. Declarations only: nothing here reads a file."""
