"""Which pages of the KV cache are in use, and which hold a prefix that can be used again."""

from collections import Counter, OrderedDict


class PagePool:
    """Pages are numbers below `count`. A full page can be published under a key, which stands for
    its tokens and all before them. It never changes after that, so sequences can share it.

    A published page that nobody uses is idle. It stays until its room is needed, the least recently
    used going first. Beyond `most_idle`, idle pages go before any new memory is touched.
    """

    def __init__(self, count: int, most_idle: int) -> None:
        self.count, self._most_idle = count, most_idle
        self._touched = 0
        self._blank: list[int] = []
        self._idle = OrderedDict[int, None]()
        self._users = Counter[int]()
        self._published: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.count - self.used

    def take(self) -> int:
        """A page to write to. One must be `available`."""
        if self._blank:
            page = self._blank.pop()
        elif self._touched < self.count and self.idle <= self._most_idle:
            page, self._touched = self._touched, self._touched + 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._published[self._keys.pop(page)]
        self._users[page] = 1
        return page

    def share(self, key: bytes) -> int | None:
        """The page that is published under this key, with one more user."""
        if (page := self._published.get(key)) is not None:
            self._idle.pop(page, None)
            self._users[page] += 1
        return page

    def publish(self, key: bytes, page: int) -> None:
        if self._published.setdefault(key, page) == page:
            self._keys[page] = key

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        del self._users[page]
        if page in self._keys:
            self._idle[page] = None
        else:
            self._blank.append(page)

    def clear(self) -> None:
        """Takes back all pages, and forgets what they hold."""
        self._blank = list(reversed(range(self._touched)))
        for each in self._idle, self._users, self._published, self._keys:
            each.clear()
