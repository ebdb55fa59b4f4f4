"""`milena execute`: reads translated requests, calls their providers, and writes the answers back.

service.py     starts and stops it all
consumer.py    one provider's requests topic: membership of the group, and which requests are taken up
partition.py   one partition while this executor owns it, and after, for as long as its calls go on
progress.py    which of a partition's calls are unfinished, as a commit's metadata holds it
saving.py      saves that progress
notices.py     what executors and callers tell every executor: handovers and cancellations
call.py        one request from its first attempt to its ending; start here
attempt.py     one HTTP exchange
answer.py      the records of one answer
failover.py    hands a request to the next provider on its list
throttle.py    decides when a call may start, with pacing.py and breaker.py
"""
