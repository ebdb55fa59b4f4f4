"""One run of `milena translate` or `milena inspect`.

options.py     the options, and what they mean together
job.py         the run itself, in the main process
step.py        all that is done to one record on its own
parallel.py    runs the step on every core and keeps the order; processes.py has the child processes
counts.py      what became of the records; summary.py prints it, and progress_bar.py shows it meanwhile
"""
