"""`milena execute`: reads translated requests, calls their providers, and writes the answers back.

service.py            starts and stops it all
served_providers.py   which providers it serves, through reloads and removals
consumer.py           one provider's requests topic: membership of the group, and reading it
intake.py             which of the requests are taken into memory, and which wait in Kafka, by their lanes.py
partition.py          one partition while this executor owns it, and after, for as long as its calls go on
progress.py           which of a partition's calls are unfinished, as a commit's metadata holds it
saving.py             saves that progress
contact.py            whether Kafka answers, and since when
notices.py            what executors and callers tell every executor: handovers and cancellations
state_machine.py      decides what happens next to a call: a retry, a failover or its ending; start here
call.py               carries that out, with request.py to read the request's headers, and call_log.py to tell of it
attempt.py            one HTTP exchange, and a second without usage_option.py if the server refuses that
account.py            the attempts and their cost, for the ledger
answer.py             the records of one answer
originals.py          reads a caller's own request again, for a failover
call_quota.py         holds a call to its caller's budget and rate, which quotas.py keeps and quota_log.py shares
throttle.py           decides when a call may start, with pacing.py, and model_health.py and its breaker.py
local.py              the same calls with no Kafka, for `milena run --local`, within its dollar_cap.py
"""
