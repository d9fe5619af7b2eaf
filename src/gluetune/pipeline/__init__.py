"""From a request to a finished run.

In order: `checking` refuses what cannot work, `rows` divides the data, `starting` finds the folder, and
`completion` has the model fitted, then scores it and writes it down.
"""
