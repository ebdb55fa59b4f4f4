"""The file job: logs of LLM traffic in, translated logs out, with no broker.

A file has a container (containers/), an envelope around each record (envelopes/) and a wire format (milena.ir).
The three are independent. Reading gives `Exchange`s, a layout (layouts.py) translates one and renders it, and a sink
(sinks.py) puts it in a file. job.py joins the steps.
"""

from milena.workers.files.exchange import Exchange
from milena.workers.files.outputs import Outputs
from milena.workers.files.problems import JobError, Problem
from milena.workers.files.reading import read_exchanges
from milena.workers.files.sources import Inputs

__all__ = ["Exchange", "Inputs", "JobError", "Outputs", "Problem", "read_exchanges"]
