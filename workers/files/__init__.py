"""The file job: logs of LLM traffic in, translated logs out, with no broker.

Every kind of input is read into an `Exchange`, which is one call to a model, and every kind of output is written from
one. So readers and writers know nothing of each other. One record goes this way:

    read/        a container cuts a file into records, and a source turns each record into an exchange
    convert.py   translates the exchange's bodies with milena.ir
    write/       a layout renders the translated exchange as bytes, and a sink puts them in a file

Around that:

    run/         drives a whole run: options, processes, counts and the summary
    batch/       what providers' batch APIs add: legal ids, parts, the side file and the way back
    api.py       the same from Python
    transfer/    `milena send` and `milena tail`, which carry exchanges to Kafka and back
"""
