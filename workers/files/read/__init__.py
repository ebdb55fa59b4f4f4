"""From files to exchanges, in three independent layers.

1. listing.py finds the files, and inputs.py opens each whatever its compression and encoding.
2. A container (containers/) cuts a file into records: JSON Lines, an array, a HAR, events, CSV, Parquet.
3. A source (sources/) knows how one program wraps a call, and takes the bodies out of a record. Where the
   program kept only pieces, rebuild/ makes bodies of them. Where many lines are one call, sessions.py joins them first.

parsing.py does the third step for one record, and then detects the bodies' wire format. Each layer is recognised by
content, so any source can come in any container. A new kind of log is therefore a new source, and only a new way to
store records is a new container.
"""
