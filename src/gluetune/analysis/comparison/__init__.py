"""Whether one result really beats another.

`differences` and `ranks` are pure functions of predictions. The rest find arms among run folders, and
lay out the tables.
"""
