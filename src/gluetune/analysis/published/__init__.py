"""Results from the public leaderboards, and where a user's runs stand among them.

To give a row its command, fill in the last cell of its line in `results.csv`.
"""
