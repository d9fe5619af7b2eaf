"""Asking a language model that has not been trained on the task, on this machine or through an API."""
