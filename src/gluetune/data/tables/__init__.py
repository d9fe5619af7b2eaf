"""Users' tables, such as CSV files and workbooks: reading them, inferring their task, and writing results."""
