"""What a worker of release 0.1 left in Kafka, as upgrade.py recorded it from commit 9c2881f."""

from pathlib import Path

from tests.faults import upgrade
from tests.workers.translator.process import make_topics
from tests.workers.translator.site import Site


def test_its_open_streams_are_finished_and_its_dead_letter_is_replayed(kafka, tmp_path):
    make_topics(kafka.bootstrap_servers, upgrade.PREFIX, upgrade.PARTITIONS)
    site = Site(kafka.bootstrap_servers, upgrade.PREFIX, tmp_path)
    to_come = upgrade.load(site, Path(__file__).with_name("left-by-0.1.json.gz"))
    assert upgrade.finish(site, to_come) == 50
