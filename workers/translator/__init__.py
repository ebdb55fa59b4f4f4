"""The translator: a Faust app that reads providers' traffic from Kafka, and writes it back in other formats.

One record passes through these modules, in this order:

    driver/task.py     fetches it, in a batch of one partition's records
    app.py             the Faust agent hands the batch to that partition's translator
    partition.py       takes the record through the next four steps
      routing.py         reads its headers, and finds its source format and its targets
      table.py           says what is known of the stream under its key
      state_machine.py   decides what to do with it: translate it, drop it as a repeat, or reject it
      whole_records.py   translates a request or a whole answer, or
      open_stream.py     translates a chunk, with a target_stream.py and a chunk_writer.py for each target
    publisher.py       puts the output, loss report or dead letter in the outbox
    driver/task.py     commits the outbox, the table's changes (changelog.py) and the offset in one transaction

Only driver/ does any I/O. The rest turns records into records, and is tested with no broker.
"""
