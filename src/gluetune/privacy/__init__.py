"""How much of a row's privacy has been spent."""
