"""The functions that the commands call, each in the module of its name.

They share `models` (what a MODEL argument names), `results` (scores as a run) and `outputs`. `train`
leaves its work to `running`, and to `stages` where a method learns from others first. torch is imported
only once a request has been checked.
"""
