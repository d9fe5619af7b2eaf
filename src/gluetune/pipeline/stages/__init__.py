"""What a method learns from besides its rows: earlier runs and teachers. Both are cached.

A run enters at `needs`, which hands the method a `lab`. That turns each stage into a `planned` run on
`source_rows`, and keeps it on the `shelf`. What is slow but no run, such as a teacher's answers, is a memo.
"""
