"""From files to exchanges, in three independent layers.

1. inputs.py finds the files, and opens each as text whatever its compression and encoding.
2. A container (containers/) cuts the text into records: JSON Lines, an array, a HAR, server-sent events.
3. A source (sources/) knows how one program wraps a call, and takes the bodies out of a record.

parsing.py does the third step for one record, and then detects the bodies' wire format. Each layer is recognised by
content, so any source can come in any container. A new kind of log is therefore a new source, and only a new way to
store records is a new container.
"""
