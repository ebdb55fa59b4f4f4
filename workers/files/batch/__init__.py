"""Moving a batch to another provider, and bringing its results back.

On the way out, each request gets an id that the provider accepts, the batch is cut into parts that fit the provider's
limits (batch_sink.py, parts.py), and a side file keeps what the way back will need (side_file.py).

On the way back, the side file is loaded into an index, and each result finds its request there by id
(request_index.py). Where retries gave one id several results, retries.py chooses the one that counts.

retry_batch.py builds the batch of what failed or is missing.

lines.py renders one request or result. Each provider's limits and line shapes are with its reader, in read/sources/.
"""
