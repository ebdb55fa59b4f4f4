"""Finds Java, and has Maven fetch Kafka's jars into the user's cache."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from milena.topics.exceptions import SetupError

# 4.3.0 to 4.4.0 can leave a transaction open for ever after a crash (KAFKA-20734): see docs/guarantees.md.
KAFKA_VERSION = "4.2.2"
OLDEST_JAVA = 17

_POM = Path(__file__).with_name("pom.xml")
_COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
_INSTALL_JAVA = (
    f"Install Java {OLDEST_JAVA} or later: `apt install default-jre-headless`, `dnf install java-21-openjdk-headless` "
    "or `brew install openjdk`."
)


@cache
def find_java() -> str:
    """The `java` under JAVA_HOME, else the one on PATH, checked to be new enough for Kafka 4."""
    home = os.environ.get("JAVA_HOME")
    java = (home and shutil.which("java", path=Path(home, "bin"))) or shutil.which("java")
    if not java:
        raise SetupError(f"The local broker needs Java, and there is no `java` on PATH. {_INSTALL_JAVA}")
    banner = subprocess.run([java, "-version"], capture_output=True, text=True, errors="replace").stderr
    version = re.search(r'version "(?:1\.)?(\d+)', banner)
    if not version:
        raise SetupError(f"`{java} -version` names no Java version. {_INSTALL_JAVA}")
    if int(version[1]) < OLDEST_JAVA:
        raise SetupError(f"{java} is Java {version[1]}, which is too old for Kafka {KAFKA_VERSION}. {_INSTALL_JAVA}")
    return java


def find_jars() -> Path:
    """The folder of Kafka's jars, fetched on first use."""
    root = Path(os.environ.get("MILENA_CACHE_DIR") or user_cache_path("milena")).absolute()
    jars = root / f"kafka-{KAFKA_VERSION}"
    if not _holds_kafka(jars):
        _fetch(jars)
    return jars


def _holds_kafka(jars: Path) -> bool:
    return (jars / f"kafka_2.13-{KAFKA_VERSION}.jar").exists()


def _fetch(jars: Path) -> None:
    maven = shutil.which("mvn")
    if not maven:
        raise SetupError(
            "The local broker needs Maven once, to fetch Apache Kafka, and there is no `mvn` on PATH. "
            "Install it: `apt install maven`, `dnf install maven` or `brew install maven`."
        )
    print(f"Fetching Apache Kafka {KAFKA_VERSION} with Maven into {jars} (once; about a minute)", file=sys.stderr)
    jars.parent.mkdir(parents=True, exist_ok=True)
    # Filled under another name, so that an interrupted or concurrent fetch never leaves half a classpath.
    with tempfile.TemporaryDirectory(dir=jars.parent, prefix="fetching-") as scratch:
        shutil.copy(_POM, scratch)
        options = ["--batch-mode", "--quiet", "-DincludeScope=runtime", "-DoutputDirectory=jars"]
        run = subprocess.run(
            [maven, *options, _COPY_JARS], cwd=scratch, capture_output=True, text=True, errors="replace"
        )
        if run.returncode:
            output = "\n".join((run.stdout + run.stderr).strip().splitlines()[:8])
            raise SetupError(f"Maven could not fetch Apache Kafka. Check the network and ~/.m2/settings.xml.\n{output}")
        try:
            Path(scratch, "jars").rename(jars)
        except OSError as error:
            if not _holds_kafka(jars):  # Otherwise another process finished first.
                raise SetupError(f"Cannot put Kafka in {jars}: {error.strerror}. Remove that folder.") from error
