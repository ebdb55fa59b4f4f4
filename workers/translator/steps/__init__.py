"""Runs the steps within the worker's commit loop. What a step does with an event is in milena.workers.steps.

input ─▶ step ─▶ steps.NAME.requests ─▶ (a call like any other) ─▶ steps.NAME.answers ─▶ step ─▶ output

task.py           one partition of a step, as the commit loop sees it. Start here.
inputs.py         which input partitions are a task's own, and where it starts in each
offsets.py        what a task puts into the group's offsets
renaming.py       how a renamed step finds its state
former_steps.py   which steps have left the configuration, and may have calls out
reader.py         one partition's records and position
writer.py         requests, outputs and dead letters
status.py         what the metrics say of the present
resources.py      what the tasks share
"""
