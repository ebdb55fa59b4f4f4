"""OTLP, the protocol in which OpenTelemetry exports spans and log events. ../readers/otel.py reads the calls in them.

values.py      its typed values, and the ids of a span
protobuf.py    its binary form, turned into its JSON
log_events.py  the events that hold a call's content, and how they join their span
"""
