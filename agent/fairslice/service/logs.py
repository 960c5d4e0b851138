"""The form of the logs. The agent's children write to its stderr, so each line names its program."""

import logging


def log_as(program: str) -> None:
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s %(levelname)s {program}: %(message)s")
