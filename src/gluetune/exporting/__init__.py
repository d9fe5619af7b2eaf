"""A run in forms that production can load without gluetune."""
