"""Finding arms among run folders, judging them against one another, and laying out the tables."""
