"""What is done for every call, written once. Nothing here does I/O, and no result depends on a clock.

choosing.py        which providers may get a request, and in what order
conversation.py    what a weighted choice knows a conversation by
permissions.py     whether a caller may use them
preparing.py       the request for the first of those that can take it
accounting.py      counts a record's translations, and what they lost
metering.py        what a provider's answer says that it bills for
pricing.py         what that costs
ledger.py          a call's record in the ledger, from its attempts and its ending
record_errors.py   why a record cannot be translated
"""
