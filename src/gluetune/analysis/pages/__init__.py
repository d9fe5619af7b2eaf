"""The page frame, style sheet and chart style that the HTML of `report`, `compare` and `published` uses."""
