"""Changing things while a server is busy."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event


def point(link, folder):
    """Moves a link in one step."""
    (temporary := link.with_suffix(".new")).symlink_to(folder)
    return temporary.replace(link)


@contextmanager
def under_load(server, image, callers=4):
    """Gives a list to which the replies are added."""
    replies, enough = [], Event()

    def call():
        while not enough.wait(0.02):
            replies.append(server.predict(image, crops=1))

    with ThreadPoolExecutor(callers) as pool:
        calls = [pool.submit(call) for _ in range(callers)]
        try:
            yield replies
        finally:
            enough.set()
    for each in calls:
        each.result()
