"""Times our compiled models beside their peers.

`run` turns a `Plan` into jobs, `processes` gives each job a process and a turn on the idle
machine, `trials` and `images` are what the jobs measure, and `tables` shows their figures.
"""
