"""Streams: a source's reader, one sequencer and a target's writer, all over plain resumable state."""
