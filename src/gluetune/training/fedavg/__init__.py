"""Training on rows that stay with their clients: the rounds, and their simulation on one machine."""
