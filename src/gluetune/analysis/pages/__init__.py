"""What the pages of `report`, `compare` and `published` share: a frame, a style sheet and charts."""
