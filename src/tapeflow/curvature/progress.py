"""Progress bars, which only appear once a run has turned out to be long."""

from tqdm import tqdm

from tapeflow import distribute

DELAY = 3.0  # Seconds.


def progress_bar(title: str, unit: str, total: int | None, wanted: bool) -> tqdm:
    hidden = not wanted or distribute.rank() != 0
    return tqdm(desc=title, unit=unit, total=total, delay=DELAY, leave=False, disable=hidden)
