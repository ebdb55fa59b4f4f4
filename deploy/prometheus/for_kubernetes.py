"""Prints alerts.yml as a PrometheusRule. `make docs` writes that to deploy/kubernetes/alerts.yaml."""

import textwrap
from pathlib import Path

HEAD = """\
# Generated from deploy/prometheus/alerts.yml by `make docs`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: milena
spec:
"""

if __name__ == "__main__":
    print(HEAD + textwrap.indent(Path(__file__).with_name("alerts.yml").read_text(), "  "), end="")
