"""The board's web server: a JSON API and HTML pages, on FastAPI."""
